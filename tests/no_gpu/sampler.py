"""Make vLLM's sampler quick enough in Triton's interpreter."""

import inspect

_GPU_BLOCKS = (1024, 8192)
# Large blocks are quicker. This size still splits a real vocabulary into several blocks, so that
# the tests run vLLM's code for combining them.
_BLOCK = 16384


def widen_blocks(module):
    """Have the module's kernels go through the vocabulary in fewer, wider blocks.

    The interpreter's cost is by the block. vLLM writes each block size as a literal in the function
    that launches the kernel, and computes the number of blocks from it.
    """
    for function in vars(module).values():
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            code = function.__code__
            wider = tuple(_BLOCK if value in _GPU_BLOCKS else value for value in code.co_consts)
            function.__code__ = code.replace(co_consts=wider)


def sort_for_top_k_and_top_p(module):
    """Use vLLM's PyTorch form. Its Triton form searches the vocabulary many times over."""
    in_pytorch = module.apply_top_k_top_p_pytorch
    # Some releases also pass hints by keyword, which only the Triton form takes.
    module.apply_top_k_top_p = lambda logits, k, p, **_: in_pytorch(logits, k, p)
