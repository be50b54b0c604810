"""Touch the memory that a CPU engine will need, on another core, while vLLM is imported.

A virtual machine's host may supply each page only when it is first touched, at seconds per GiB.
Pages that a process has just freed are quick for the next one to take.
"""

import contextlib
import mmap
import multiprocessing
import os
import signal
from collections.abc import Callable

from worker.host import hardware, memory
from worker.model.resolve import Model
from worker.settings import Settings
from worker.vllm_glue import engine_options
from worker.weights import model_json

_PROCESS_BYTES = 2**29  # The engine's process, before it has weights or a KV cache.


def engine_bytes(settings: Settings, model: Model) -> int:
    """What to touch: no more than the engine will take, so that the peak stays where it is."""
    one_core = len(os.sched_getaffinity(0)) == 1
    if not hardware.on_cpu(settings) or one_core or model.merged_for:  # A merge needs the room.
        return 0
    chosen = engine_options.options(settings, model)
    weights = model_json.weight_bytes(model.weights, model.config, chosen["dtype"])
    wanted = _PROCESS_BYTES + weights + int(chosen["kv_cache_memory_bytes"] or 0)
    return min(wanted, memory.available() // 2)


def start(size: int) -> Callable[[], None]:
    """Have a child touch up to `size` bytes. Returns the function that frees them."""
    if not size:
        return lambda: None
    child = multiprocessing.get_context("fork").Process(target=_hold, args=(size,), daemon=True)
    child.start()

    def release() -> None:
        child.kill()
        child.join()

    return release


def _hold(size: int) -> None:
    with contextlib.suppress(OSError):  # The start is only slower without this.
        os.nice(19)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, mmap.PAGESIZE):
            pages[offset] = 1
        signal.pause()
