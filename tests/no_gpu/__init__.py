"""A stand-in for the kernels of vLLM's official CUDA wheel, so that the wheel runs without a GPU.

vLLM runs as on its CPU platform, whose compiled kernels the official wheel lacks. This package
supplies them in PyTorch. Everything else is vLLM's own code, including the model runner and the
sampler that a GPU uses: their Triton kernels run in Triton's interpreter.

Covered: attention (sliding windows, soft caps, ALiBi, sinks, encoders), latent attention (MLA),
mixtures of experts and Mamba 2, all without quantization. A model that needs any other kernel fails
with `MissingKernel`, which names it. CUDA kernels, CUDA graphs, asynchronous scheduling and memory
profiling never run.

`make install ENGINE=official` links this folder into its environment as the package `no_gpu`, and
writes a .pth file that calls `no_gpu.startup.install` in every Python process. That is why the
imports in here are relative. To turn the stand-in off for one process, set VLLM_TARGET_DEVICE=cuda.
"""
