"""Make vLLM's CPU platform work in a wheel that was built for CUDA."""

import torch

from . import kernels


def adapt(module):
    platform = module.CpuPlatform
    update_config = platform.check_and_update_config

    def check_and_update_config(config):
        update_config(config)
        config.kernel_config.enable_jit_warmup = False  # The interpreter compiles nothing.
        config.compilation_config.custom_ops = ["none"]  # Each layer runs its PyTorch form.

    platform.check_and_update_config = staticmethod(check_and_update_config)
    platform.import_kernels = staticmethod(kernels.register)
    # vLLM tunes block sizes here for the triton-cpu compiler, which we do not use.
    platform.register_triton_kernel_overrides = staticmethod(lambda: None)
    # vLLM picks other kernels on CPUs with these features. Every machine should run the same ones.
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def keep_triton(module):
    """vLLM turns Triton off where it finds no GPU driver, but the interpreter needs none."""
    module.HAS_TRITON = True


def keep_forking(module):
    """vLLM spawns its engine from a fork of a process that has looked for a GPU, as the tests'
    preloaded workers are. That protects CUDA, which is not in use, and repeats every import."""
    module.cuda_is_in_bad_fork = lambda: False
