"""On the stand-in, vLLM gives transformers' log-probabilities for each kind of layer."""

import json
import sys
from unittest import mock

import pytest

from tests.harness import architectures
from tests.harness.processes import ROOT, Process
from tests.no_gpu.generate import PROMPTS
from worker.config import table

pytestmark = [
    pytest.mark.engine,
    pytest.mark.contract,
    pytest.mark.skipif("no_gpu" not in sys.modules, reason="Needs ENGINE=official."),
]
_MAMBA = {
    "num_key_value_heads": None,
    "num_attention_heads": None,
    "intermediate_size": 256,  # vLLM reads this, and transformers takes twice the hidden size.
    "state_size": 16,
    "num_heads": 4,
    "n_groups": 2,
    "chunk_size": 64,
}
MODELS = {
    "shared-kv-heads": ("LlamaForCausalLM", {"num_attention_heads": 4}),
    "window-and-soft-cap": (
        "Gemma2ForCausalLM",
        {"sliding_window": 40, "attn_logit_softcapping": 1.0},
    ),
    "alibi": ("BloomForCausalLM", {}),
    "experts": ("MixtralForCausalLM", {}),
    "sinks-and-biased-experts": ("GptOssForCausalLM", {}),
    "latent-attention": ("DeepseekV3ForCausalLM", {}),
    "mamba-2": ("Mamba2ForCausalLM", _MAMBA),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The folder of each model, with what vLLM generated in it."""
    with mock.patch.dict(architectures.RARE, Mamba2ForCausalLM={}):
        built = {
            name: architectures.build(tmp_path_factory.mktemp(name), architecture, **changes)
            for name, (architecture, changes) in MODELS.items()
        }
    env = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
        "VLLM_CACHE_ROOT": tmp_path_factory.mktemp("cache"),
        "TORCH_COMPILE_DISABLE": 1,
        "OMP_NUM_THREADS": 1,
    }
    command = [sys.executable, "-m", "tests.no_gpu.generate", *built.values()]
    with Process(command, env, cwd=ROOT) as process:
        assert process.wait() == 0
    return built


def generated(folder):
    return json.loads((folder / "generated.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_are_those_of_transformers(folders, name, request):
    import torch
    import transformers

    if name == "mamba-2" and table.vllm_release() < (0, 35):
        reason = "Before 0.35, vLLM computes Mamba 2 wrongly on a CPU, also with real kernels."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    result = generated(folders[name])
    assert "error" not in result, result["error"]
    # The default attention of transformers ignores soft caps.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folders[name], attn_implementation="eager"
    )
    # For BLOOM, vLLM computes the exact GELU and transformers an approximation.
    tolerance = 1e-3 if name == "alibi" else 5e-5
    for prompt, answer in zip(PROMPTS, result["answers"], strict=True):
        tokens, found = map(list, zip(*answer, strict=True))
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        assert tokens == logits.argmax(-1).tolist()
        assert found == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=tolerance)


def test_a_kernel_without_a_stand_in_fails_with_its_name():
    import torch
    from vllm import _custom_ops

    with pytest.raises(AttributeError, match=r"no stand-in for the kernel torch.ops._C.rms_norm\."):
        _custom_ops.rms_norm(torch.ones(1), torch.ones(1), torch.ones(1), 0)
