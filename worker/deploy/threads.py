"""Send many requests through one client, a fixed number at a time."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from worker.deploy.client import Client

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_END = object()


def results(
    client: Client,
    work: Callable[[_Item, threading.Event], _Result],
    items: Iterable[_Item],
    concurrency: int,
) -> Generator[_Result, None, None]:
    """Call `work` for each item on `concurrency` threads, and yield the results as they come.

    An exception from `work` is raised here. When the generator ends or is closed, the event that
    `work` gets is set, no further item begins, and the client cancels what is still running. The
    threads are daemons, so Ctrl-C does not wait for an answer, as it would with a thread pool.
    """
    pending, taking, stopped = iter(items), threading.Lock(), threading.Event()
    done: queue.SimpleQueue[object] = queue.SimpleQueue()

    def run() -> None:
        try:
            while not stopped.is_set():
                with taking:
                    item = next(pending, _END)
                if item is _END:
                    break
                done.put(work(item, stopped))  # type: ignore[arg-type]
        except Exception as error:  # It is raised again on the caller's thread.
            done.put(error)
        done.put(_END)

    client.is_shared = True
    try:
        for _ in range(concurrency):
            threading.Thread(target=run, daemon=True).start()
        while concurrency:
            try:
                result = done.get(timeout=0.5)  # On Windows, Ctrl-C cannot end an endless wait.
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            if result is _END:
                concurrency -= 1
            else:
                yield result  # type: ignore[misc]
    finally:
        stopped.set()
        client.close()
