"""Put our kernels where vLLM looks for its compiled ones, and name any that is missing."""

import torch

from . import attention, experts, mamba

# Our kernels, by vLLM's names for them. vLLM passes arguments by position, so their order matters.
KERNELS = {
    "causal_conv1d_update_cpu_vec": mamba.convolve,
    "compute_slot_mapping_kernel_impl": attention.map_slots,
    "cpu_attention_with_kv_cache": attention.attend,
    "cpu_attn_reshape_and_cache": attention.write_cache,
    "cpu_fused_moe": experts.run,
    "get_scheduler_metadata": lambda *_: None,  # It divides attention among threads.
    "init_cpu_memory_env": lambda *_: None,  # It binds memory to a NUMA node.
    "mamba_chunk_scan_fwd_cpu": mamba.scan_prompts,
    "mla_decode_kvcache": attention.attend_to_latents,
    "prepack_moe_weight": experts.pack,
    "selective_state_update_cpu": mamba.decode,
}
# vLLM's activation layers look these up when they are built, and then run their PyTorch form.
_NEVER_CALLED = ("gelu_new", "gelu_fast", "gelu_quick")
_NAMESPACES = ("_C", "_C_cache_ops", "_moe_C")


class MissingKernel(AttributeError):
    """An AttributeError, because vLLM uses `hasattr` to learn which kernels it was built with."""


class _Namespace(type(torch.ops._C)):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise MissingKernel(
                f"tests/no_gpu has no stand-in for the kernel torch.ops.{self.name}.{name}."
            ) from None


def register():
    for name in _NAMESPACES:
        getattr(torch.ops, name).__class__ = _Namespace
    vars(torch.ops._C).update(KERNELS | dict.fromkeys(_NEVER_CALLED))
