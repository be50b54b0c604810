"""Run work that cannot be cancelled in processes that the kernel ends when their CPU time is up.

One child, the fork server, is forked before any request has arrived. It prepares each kind of work
once, and forks the processes that do it. Those are reused, so cheap work costs one round trip.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import psutil

from worker.host import child, process

Work = Callable[[Any], Any]
_MOST_ADDED_BYTES = 2 * 2**30
_REUSE_SECONDS = 0.2  # A process ends after longer work than this, to give its memory back.


class TooCostlyError(Exception):
    """The work ran out of time or memory, or crashed its process."""


class ForkServer:
    """`kinds` maps the name of each kind of work to a function that prepares and returns it."""

    def __init__(self, kinds: Mapping[str, Callable[[], Work]]) -> None:
        self.child = child.fork("Bounded work", functools.partial(_serve, kinds))
        self._sending = threading.Lock()

    def connect(self, kind: str) -> Connection:
        """Return a connection to a new process that does this kind of work."""
        ours, theirs = multiprocessing.Pipe()
        with self._sending, theirs:
            self.child.pipe.send(kind)
            reduction.send_handle(self.child.pipe, theirs.fileno(), None)
        return ours


class Lane:
    """Runs up to `width` pieces of work at once, each for at most `seconds` of CPU time.

    The newest piece goes first, so that a burst of costly work does not delay later callers.
    """

    def __init__(self, server: ForkServer, width: int, seconds: float) -> None:
        self.seconds = seconds
        self._server = server
        self._threads = concurrent.futures.ThreadPoolExecutor(width, "bounded")
        self._connections = threading.local()
        self._waiting: list[tuple[concurrent.futures.Future[Any], str, object]] = []

    async def run(self, kind: str, argument: object, share: float = 1) -> Any:
        """Return the work's result, or raise `TooCostlyError` after `share` of the lane's time."""
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._waiting.append((result, kind, (self.seconds * share, argument)))
        self._threads.submit(self._run_newest)
        return await asyncio.wrap_future(result)

    def _run_newest(self) -> None:
        result, kind, message = self._waiting.pop()
        if not result.set_running_or_notify_cancel():
            return
        idle = vars(self._connections)
        try:
            connection = idle.pop(kind, None) or self._server.connect(kind)
            connection.send(message)
            value, reusable = connection.recv()
        except (EOFError, OSError):
            result.set_exception(TooCostlyError())
        except Exception as error:  # It is raised again in the caller's task.
            result.set_exception(error)
        else:
            if reusable:
                idle[kind] = connection
            result.set_result(value)


def _serve(kinds: Mapping[str, Callable[[], Work]], pipe: Connection) -> None:
    gc.freeze()  # A collection would copy the pages that this process shares with its parent.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    prepared = functools.cache(lambda kind: kinds[kind]())
    with contextlib.suppress(EOFError):
        while True:
            kind, connection = pipe.recv(), Connection(reduction.recv_handle(pipe))
            work = prepared(kind)
            if not os.fork():
                try:
                    _work_until_done(work, connection)
                finally:
                    os._exit(0)
            connection.close()


def _work_until_done(work: Work, connection: Connection) -> None:
    process.silence()
    most = psutil.Process().memory_info().data + _MOST_ADDED_BYTES
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)  # By default, both signals end the process.
    reusable = True
    while reusable:
        seconds, argument = connection.recv()
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, 60 + 10 * seconds)  # For work that hangs idle.
        value = work(argument)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        reusable = time.process_time() - began < _REUSE_SECONDS
        connection.send((value, reusable))
