"""Whose fault a failed start is: the job's for good, or this host's for now."""

import errno

import pytest

from worker.vllm_glue import diagnosis


@pytest.mark.parametrize("word", ["driver", "Xid", "NCCL", "NVML", "ECC error", "ConnectionError"])
def test_a_word_in_a_name_does_not_make_a_fault_the_hosts(word):
    error = ValueError(f"There is no module or parameter named '{word}' in org/{word}-bot")
    assert diagnosis.explain(error, since=0).permanent


@pytest.mark.parametrize(
    ("error", "permanent", "remedy"),
    [
        (RuntimeError("Found no NVIDIA driver on your system."), False, "Another host"),
        (RuntimeError("CUDA driver version is insufficient for CUDA runtime"), False, "Another"),
        (RuntimeError("NCCL error: unhandled system error"), False, "Another host"),
        (RuntimeError("the provided PTX was compiled with an unsupported tool"), False, "newer"),
        (RuntimeError("CUDA error: no kernel image is available for execution"), False, "a GPU"),
        (OSError(errno.ENOSPC, "Kein Platz"), False, "more disk"),
        (OSError(errno.EMFILE, "Too many open files"), False, "Try again"),
        (ConnectionResetError("by peer"), False, "Try again"),
        (RuntimeError("Server error '502 Bad Gateway' for url"), False, "Try again"),
        (OSError("Client error '403 Forbidden' for url"), True, ""),
        (PermissionError(errno.EACCES, "Permission denied"), True, ""),
        (ValueError("No available memory for the cache blocks."), True, "MAX_NUM_BATCHED_TOKENS"),
        (ValueError("FP8 KV cache on CPU requires x86 with AVX-512"), True, "Unset KV_CACHE_DTYPE"),
        (ValueError("Cannot auto-fit max_model_len"), True, "larger or more GPUs"),
        (ValueError("256 exceeds available Mamba cache blocks (90)"), True, "Lower MAX_NUM_SEQS"),
        (ValueError("Argument position_ids not found in the forward method"), True, "architecture"),
        (ModuleNotFoundError("No module named 'vllm'"), True, "pip install"),
    ],
)
def test_each_fault_has_its_class_and_remedy(error, permanent, remedy):
    explained = diagnosis.explain(error, since=0)
    assert (explained.permanent, remedy in explained.remedy) == (permanent, True)


def test_an_unsupported_architecture_is_named_without_all_the_others():
    others = dict.fromkeys(f"Model{number}ForCausalLM" for number in range(300)).keys()
    said = "Model architectures ['MPNetModel'] are not supported for now."
    explained = diagnosis.explain(ValueError(f"{said} Supported architectures: {others}"), since=0)
    assert explained.cause.endswith(said)
    assert "choose another model" in explained.remedy
