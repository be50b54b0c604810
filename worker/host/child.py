"""Run a function in a forked process, and exchange messages with it through a pipe."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from worker.errors import HostError, ModelError, StartupError, is_transient
from worker.log import logger


@dataclass(frozen=True)
class Child:
    process: BaseProcess
    pipe: Connection

    def receive(self, seconds: float | None = None) -> Any:
        """Return the child's next message. Its last message is the result of its function.

        Raises the child's error as a `StartupError`, `EOFError` if the child has died, and
        `TimeoutError` after `seconds`.
        """
        if not self.pipe.poll(seconds):
            raise TimeoutError
        if isinstance(message := self.pipe.recv(), StartupError):
            raise message
        return message

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def fork(activity: str, work: Callable[[Connection], object], *, may_fork: bool = False) -> Child:
    """Run `work` in a forked process, passing it the child's end of the pipe.

    `activity` describes the work in error messages, as in "Preparing the model failed".
    Only with `may_fork` does multiprocessing let the child start processes of its own.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run() -> None:
        ours.close()
        try:
            result = work(theirs)
        except StartupError as error:
            result = error
        except Exception as error:
            logger.exception("%s failed.", activity)
            kind = HostError if is_transient(error) else ModelError
            result = kind(f"{activity} failed: {type(error).__name__}: {error}")
        with contextlib.suppress(OSError):  # The parent no longer listens.
            theirs.send(result)
        if isinstance(result, StartupError):
            os._exit(0)  # A normal exit would wait for threads, such as a running download.

    process = context.Process(target=run, name=activity, daemon=not may_fork)
    process.start()
    theirs.close()
    return Child(process, ours)
