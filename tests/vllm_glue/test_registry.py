"""A first start fills vLLM's model registry without a second import of vLLM."""

import sys

import pytest

from tests.harness.processes import ROOT, Process

pytestmark = [pytest.mark.contract, pytest.mark.engine]

SCRIPT = """import os, subprocess, sys
from worker.vllm_glue import registry, vllm_config
vllm_config.import_vllm()
from vllm.model_executor.models.registry import ModelRegistry
registry.inspect_in_a_fork(["Unknown", "Qwen2ForCausalLM"])
assert "vllm.model_executor.models.qwen2" not in sys.modules
subprocess.run = os.fork = None
registry.inspect_in_a_fork(["Qwen2ForCausalLM"])
assert ModelRegistry.models["Qwen2ForCausalLM"].inspect_model_cls().is_text_generation_model"""


def test_a_fork_fills_the_registry_once(tmp_path):
    env = {"VLLM_CACHE_ROOT": tmp_path, "VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": ROOT}
    with Process([sys.executable, "-c", SCRIPT], env) as process:
        assert process.wait() == 0
