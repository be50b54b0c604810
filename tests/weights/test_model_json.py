"""HF_OVERRIDES changes a config as it does in vLLM's own ModelConfig."""

import copy
import json

import pytest

from worker.config import table
from worker.weights import model_json

pytestmark = [pytest.mark.contract, pytest.mark.engine]

ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
TEXT = SIZES | {"model_type": "llama", "rope_parameters": ROPE}
LLAMA = TEXT | {"architectures": ["LlamaForCausalLM"]}
LLAVA = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "text_config": TEXT,
    "vision_config": SIZES | {"model_type": "clip_vision_model"},
}
OMNI = {
    "architectures": ["Qwen2_5OmniModel"],
    "model_type": "qwen2_5_omni",
    "thinker_config": {"text_config": SIZES | {"num_key_value_heads": 2}},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CASES = {
    "a number": (LLAMA, {"num_hidden_layers": 1}),
    "RoPE": (LLAMA, {"rope_parameters": {"rope_type": "default", "rope_theta": 7000.0}}),
    "quantization": (
        LLAMA | {"quantization_config": FP8 | {"ignored_layers": ["lm_head"]}},
        {"quantization_config": FP8},
    ),
    "a dict named like a config": (
        LLAMA | {"linear_attn_config": {"a": 1}},
        {"linear_attn_config": {"b": 2}},
    ),
    "the vision config": (LLAVA, {"vision_config": {"num_hidden_layers": 1}}),
    "a dict in a sub-config": (LLAVA, {"text_config": {"rope_parameters": {"factor": 4.0}}}),
    "a sub-config in a sub-config": (
        OMNI,
        {"thinker_config": {"text_config": {"num_hidden_layers": 1}}},
    ),
}


def leaves(config, path=()):
    if not isinstance(config, dict):
        return {path: config}
    return {at: v for key in config for at, v in leaves(config[key], (*path, key)).items()}


@pytest.mark.parametrize("case", CASES)
def test_overrides_apply_as_in_vllm(tmp_path, case):
    from vllm.config import ModelConfig

    config, overrides = copy.deepcopy(CASES[case])
    if config["architectures"][0] not in table.load().architectures:
        pytest.skip("This release of vLLM has dropped the architecture.")
    (tmp_path / "config.json").write_text(json.dumps(config))
    served = ModelConfig(
        str(tmp_path), hf_overrides=copy.deepcopy(overrides), skip_tokenizer_init=True
    )
    # transformers fills in defaults, so only the keys that were written are compared.
    written = leaves(config).keys() | leaves(overrides).keys()
    expected = {at: v for at, v in leaves(served.hf_config.to_dict()).items() if at in written}
    assert leaves(model_json.overridden(config, overrides)) == expected
    assert (config, overrides) == CASES[case]
