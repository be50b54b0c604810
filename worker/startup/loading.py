"""Load the engine on an event loop of its own, while the calling thread prepares vLLM's app.

The engine's tasks are bound to the loop that built the engine. That loop cannot be on the main
thread, where RunPod's SDK makes and closes loops of its own.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable

from worker.engine import Engine, import_app
from worker.host import process
from worker.startup.deadline import Deadline


def load_engine(
    engine: Engine,
    deadline: Deadline,
    release_memory: Callable[[], None],
    meanwhile: Callable[[], object],
) -> asyncio.AbstractEventLoop:
    """Load the engine on a new event loop, and return that loop once the weights are loaded.

    `meanwhile` runs while the weights load. The calling thread does nothing until the engine's
    process exists, so that it holds no lock at the fork.
    """
    import uvloop

    loop, forked = uvloop.new_event_loop(), threading.Event()
    threading.Thread(target=loop.run_forever, name="engine", daemon=True).start()
    if not engine.forks:
        forked.set()
    elif engine.config.parallel_config.data_parallel_size == 1:
        os.register_at_fork(after_in_parent=forked.set)
    else:  # vLLM forks several engines, so this thread idles until all have loaded.
        release_memory()
    loading = asyncio.run_coroutine_threadsafe(engine.load(), loop)
    loading.add_done_callback(lambda _: forked.set())
    if not forked.wait(deadline.left()):
        _wait(loading, deadline, "starting its processes")
    release_memory()
    if not (loading.done() and loading.exception()):
        import_app()
        meanwhile()
        if engine.forks:  # With spawn, the loop's thread may still be using the tokenizer.
            engine.warm_app_caches()
            if engine.tokenizer:
                engine.tokenizer.warm_up()
    _wait(loading, deadline, "loading, compiling or warming up the model")
    return loop


def build_app(engine: Engine, loop: asyncio.AbstractEventLoop, deadline: Deadline) -> None:
    _wait(asyncio.run_coroutine_threadsafe(engine.build_app(), loop), deadline, "building its app")


def _wait(work: concurrent.futures.Future[None], deadline: Deadline, activity: str) -> None:
    if concurrent.futures.wait([work], deadline.left()).not_done:
        process.stop_children()
        raise deadline.missed(f"vLLM was still {activity}")
    work.result()
