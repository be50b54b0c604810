"""ROPE_SCALING and HF_OVERRIDES both end up in vLLM's one option, and both apply."""

import json
from pathlib import Path

import pytest

from worker.model.resolve import Model
from worker.settings import Settings
from worker.vllm_glue import engine_options

TEXT = {"num_attention_heads": 32, "rope_theta": 5.0}
SCALED = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5.0}


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        (
            {"text_config": TEXT},
            {"text_config": {"sliding_window": 8}},
            {"text_config": {"sliding_window": 8, "rope_parameters": SCALED}},
        ),
        (
            TEXT,
            {"rope_parameters": {"rope_theta": 7.0}},
            {"rope_parameters": SCALED | {"rope_theta": 7.0}},
        ),
        (
            {"rope_parameters": {"rope_theta": 5.0}},
            {"rope_theta": 7.0},
            {"rope_theta": 7.0, "rope_parameters": SCALED | {"rope_theta": 7.0}},
        ),
    ],
)
def test_both_apply(config, given, expected):
    environ = {"ROPE_SCALING": "dynamic", "ROPE_FACTOR": "2", "HF_OVERRIDES": json.dumps(given)}
    model = Model("a/b", Path("/m"), Path("/m"), config, {}, None, None)
    assert engine_options.options(Settings(environ=environ), model)["hf_overrides"] == expected
