"""Tuning that only helps an engine on a CPU. On a GPU, each function here does nothing.

The main tuning is to pre-fault memory. While vLLM is being imported, a child process on another
core writes to ("touches") as many pages as the engine will need, and then frees them. A virtual
machine's host may supply each page only when it is first written, at seconds per GiB, whereas pages
that a process has just freed are quick to allocate again.
"""

import contextlib
import mmap
import os
import signal
from collections.abc import Callable
from typing import Any

from worker.host import child, hardware, memory
from worker.model.resolve import Model
from worker.settings import Settings
from worker.vllm_glue import engine_options, patches
from worker.weights import model_json

_PROCESS_BYTES = 2**29  # The memory that the engine's process uses without weights or a KV cache.


def engine_bytes(settings: Settings, model: Model) -> int:
    """Return how many bytes `start` should allocate ahead of the engine, or 0 for none.

    The amount is at most what the engine will use, so that the peak memory use does not rise.
    """
    one_core = len(os.sched_getaffinity(0)) == 1
    if not hardware.on_cpu(settings) or one_core or model.merged_for:  # A merge needs the memory.
        return 0
    chosen = engine_options.options(settings, model)
    weights = model_json.weight_bytes(model.weights, model.config, chosen["dtype"])
    wanted = _PROCESS_BYTES + weights + int(chosen["kv_cache_memory_bytes"] or 0)
    return min(wanted, memory.available() // 2)


def start(size: int) -> Callable[[], None]:
    """Have a child process allocate and write `size` bytes. Returns a function to free them."""
    return child.fork("Touching memory", lambda _: _hold(size)).stop if size else lambda: None


def _hold(size: int) -> None:
    with contextlib.suppress(OSError):  # A failure only makes the start slower.
        os.nice(19)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            pages[offset] = 1
        signal.pause()


def may_keep_forking(config: Any) -> bool:
    """Whether the engine may be forked on a CPU, although vLLM always asks for spawn there.

    Only vLLM's multi-process executor needs spawn, to bind OpenMP threads through the environment.
    """
    single = config.parallel_config.distributed_executor_backend == "uni"
    return bool(config.device_config.device_type == "cpu" and single)


def reusing_a_cpus_compiled_model(config: Any) -> contextlib.AbstractContextManager[object]:
    """Let an engine that is forked within this block load a compiled model from the cache.

    After loading a compiled model, vLLM calls `finalize_loading`, which only its GPU backend has.
    On a CPU the load would fail, so we supply an empty method.
    """
    if config.device_config.device_type != "cpu":
        return contextlib.nullcontext()
    import torch._inductor.config as inductor

    options = config.compilation_config.inductor_compile_config
    if inductor.freezing or options.get("freezing") or options.get("max_autotune"):
        # These options put the weights into the compiled code, and its cache key ignores them.
        return contextlib.nullcontext()
    return patches.applied(patches.COMPILED_MODEL_LOAD, lambda *_: lambda *_: None)
