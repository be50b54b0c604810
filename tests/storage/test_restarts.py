"""What one process stores serves the next: after a kill, and in a new container."""

import json
import random
import shutil
import sys
import time

import boto3
import pytest

from tests.harness import architectures, models
from tests.harness.hub import Hub
from tests.harness.models import answer_of, edit_json, greedy_job
from tests.harness.processes import ROOT, Process, eventually, run_job, worker
from tests.harness.proxy import flipped
from tests.harness.queue import Queue
from tests.harness.stores import leftovers

pytestmark = pytest.mark.engine

PROMPT = "The capital of France is"
_COMPILE = """
import json
from pathlib import Path
from worker.host import environment
from worker.model.resolve import Model
from worker.settings import Settings
from worker.startup.engine_cache import EngineCache

settings = Settings()
model = Model("m", Path("/m"), Path("/m"), {}, {}, None, None)
cache = EngineCache(settings, environment.export(settings), model)
cache.restore()
before = cache.contents()
import torch

result = torch.compile(lambda x: (x * 3).relu().sum())(torch.arange(-4.0, 5)).item()
cache.publish(before)
kernels = [name for name in cache.contents() - before if name.endswith(".so")]
print(json.dumps([result, len(kernels), torch._dynamo.utils.counters["inductor"]]))
"""


def test_prepare_killed_while_it_downloads_and_merges_leaves_a_cache_that_starts(tmp_path):
    base, adapter, stored = tmp_path / "base", tmp_path / "adapter", tmp_path / "stored"
    adapted = models.adapter(adapter, base=models.tiny_llama(base), use_dora=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    rate, chance = (base / "model.safetensors").stat().st_size / 2, random.Random(13)
    with Hub({"org/base": base, "org/adapter": adapter}, bytes_per_second=rate) as hub:
        env = {"MODEL_NAME": "org/adapter", "HF_ENDPOINT": hub.url}
        env |= {"DOWNLOAD_DIR": stored / "hub", "CACHE_DIR": stored / "cache"}
        for event in (r"\d+ files of org/base", "Downloading 1 files of org/base", "Merging"):
            with worker(env, "prepare") as prepare:
                prepare.wait_for_log(event)
                time.sleep(chance.uniform(0, 0.3))
                prepare.popen.kill()
                assert eventually(lambda: prepare.family() == [], 30)
                assert "Prepared" not in prepare.log
        result, _ = run_job(env, greedy_job(PROMPT))

        # It also replaces weights that were damaged since, and the merge that may come from them.
        (weights,) = stored.glob("hub/*base/snapshots/*/model.safetensors")
        weights.write_bytes(flipped(weights.read_bytes()))
        hub.bytes_per_second = None
        with worker(env, "prepare") as prepare:
            assert prepare.wait() == 0 and "Merging" in prepare.log, prepare.log
        assert weights.read_bytes() == (base / "model.safetensors").read_bytes()
    assert answer_of(result["output"]) == models.greedy(*adapted, PROMPT)
    assert leftovers(stored) == []


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_new_container_compiles_nothing_with_the_cache_in_s3(aws, tmp_path):
    boto3.client("s3").create_bucket(Bucket="caches")
    env = aws | {"COMPILE_CACHE": "s3://caches/llm", "VLLM_CACHE_ROOT": tmp_path / "local"}
    env |= {"ENFORCE_EAGER": 0, "CACHE_DIR": None, "PYTHONPATH": ROOT}

    def new_container():
        shutil.rmtree(tmp_path / "local", ignore_errors=True)
        with Process([sys.executable, "-c", _COMPILE], env) as process:
            assert process.wait() == 0, process.log
            return json.loads(process.stdout)

    result, kernels, counts = new_container()
    assert (result, kernels > 0, counts.get("fxgraph_cache_hit")) == (30, True, None)
    result, kernels, counts = new_container()
    assert (result, kernels, counts.get("fxgraph_cache_hit")) == (30, 0, 1)


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_new_container_loads_the_compiled_model_and_answers_with_new_weights(tmp_path):
    import torch

    # Not a Llama: from 0.35 on, vLLM saves only the kernels of that, and traces it at each start.
    folder = architectures.build(tmp_path / "model", "Qwen3ForCausalLM", num_hidden_layers=1)
    env = {"MODEL_NAME": folder, "ENFORCE_EAGER": 0, "MAX_NUM_BATCHED_TOKENS": 64}
    env |= {"MAX_NUM_SEQS": 4, "MAX_MODEL_LEN": 64}
    env |= {"VLLM_CACHE_ROOT": tmp_path / "local", "CACHE_DIR": tmp_path / "volume"}
    model, tokenizer = models.load(folder)
    first = models.greedy(model, tokenizer, PROMPT)
    with Queue() as queue, worker(env | queue.env) as process:
        process.wait_for_log("Kept vLLM's cache in .*compiled-", 600)
        assert answer_of(queue.submit(greedy_job(PROMPT)).output()) == first

    shutil.rmtree(tmp_path / "local")
    torch.manual_seed(1)
    for weight in model.model.layers.parameters():  # The part that is compiled.
        weight.data += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    result, log = run_job(env, greedy_job(PROMPT))
    assert answer_of(result["output"]) == models.greedy(model, tokenizer, PROMPT) != first
    assert "Directly load AOT compilation" in log
    assert "saved AOT compiled function" not in log
