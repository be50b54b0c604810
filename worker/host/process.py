"""Set up the worker's processes, collect their errors, and end them.

No process can wait on stdin, and no child outlives the worker. A child's errors reach the parent
through a shared file, because vLLM itself reports only "engine core initialization failed".
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TextIO

import psutil

from worker import log

_REPORTS = "LLM_WORKER_REPORTS"  # Names the file that children write their errors to.
_PR_SET_PDEATHSIG = 1
# Windows runs only the commands that start no worker, and cannot load a library without a name.
_libc: Any = None if sys.platform == "win32" else ctypes.CDLL(None)
_private_sockets: list[socket.socket] = []


def enter() -> None:
    """Set up the main process: detach stdin, set up logging, and tie later children's lives to it.

    Call this before anything else.
    """
    # Without this variable, torch.cuda.is_available() makes CUDA unusable in a later fork. vLLM
    # sets it too, but only once vLLM is imported.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if (nothing := os.open(os.devnull, os.O_RDONLY)) != 0:
        os.dup2(nothing, 0)
        os.close(nothing)
    os.set_inheritable(0, True)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    log.configure()
    os.environ[_REPORTS] = f"/proc/{os.getpid()}/fd/{_nameless_file()}"
    _follow_forks()


def become_a_worker() -> None:
    """Make this fork collect the errors of its own children, apart from those of its parent's."""
    level = log.logger.level
    log.configure()
    log.logger.setLevel(level)
    os.environ[_REPORTS] = f"/proc/{os.getpid()}/fd/{_nameless_file()}"


def enter_if_spawned() -> None:
    """Set up this process as a child of the worker, if it was started with spawn.

    A spawned child calls this when it imports the main module.
    """
    if "--multiprocessing-fork" in sys.orig_argv and _REPORTS in os.environ:
        _become_child()
        _follow_forks()
        if not os.path.exists(os.environ[_REPORTS]):  # The worker ended while we were starting.
            os._exit(1)


def on_stop_signal(action: Callable[[int], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: action(number))


def keep_from_children(listener: socket.socket) -> None:
    """Have each child that is forked from now on close its copy of this socket."""
    _private_sockets.append(listener)


def reserve_stdout() -> TextIO:
    """Redirect stdout to stderr, and return the original stdout for printing the result."""
    sys.stdout.flush()
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return result


def silence() -> None:
    """Discard everything that this process and its later children write to stdout and stderr."""
    with open(os.devnull, "w") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


def first_child_error(since: float) -> str | None:
    """Return the first error that a child logged at or after `since`, a `time.time()` value.

    The first error is the useful one, because later errors follow from it.
    """
    with contextlib.suppress(KeyError, OSError), open(os.environ[_REPORTS]) as reports:
        for when, message in map(json.loads, reports):
            if when >= since:
                return str(message)
    return None


def describe(error: BaseException) -> str:
    """Return an error's type and text, followed by its root cause if that adds anything."""
    *_, root = log.causes(error)
    text = f"{type(error).__name__}: {error}"
    return text if str(root) in text else f"{text} (caused by {type(root).__name__}: {root})"


def ending(child: BaseProcess) -> str:
    """Return how a process ended, such as "exited with 1", to follow its name in a sentence."""
    code = child.exitcode or 0
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that the machine ran out of memory"
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def stop_children() -> None:
    children = psutil.Process().children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            # Spare multiprocessing's resource tracker. It frees the engine's shared memory, and
            # ends by itself once the processes that use it are gone.
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()
    # Close our own pipe to the tracker, so that it ends now and does not log after our last line.
    tracker: Any = resource_tracker._resource_tracker
    if tracker._fd is not None:
        os.close(tracker._fd)
        tracker._fd = None
    deadline = time.monotonic() + 3
    for child in children:
        with contextlib.suppress(psutil.Error):
            while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def leave(status: int, last_words: str = "") -> NoReturn:
    """Kill the children, log `last_words` as the log's last line, and exit with `status`."""
    stop_children()
    if last_words:
        log.logger.critical("%s", last_words)
    with contextlib.suppress(OSError, ValueError):  # A broken pipe, or a closed file.
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # Tearing down torch takes seconds, and other threads may be stuck.


def _nameless_file() -> int:
    """Open a file that has no path, and so disappears with the worker. Returns its descriptor."""
    # memfd_create needs no writable folder, but uv's older builds of Python lack it.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("llm-worker-reports")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _follow_forks() -> None:
    """Make every process that is forked from this one call `_become_child`."""
    parent = os.getpid()

    def before() -> None:
        nonlocal parent
        parent = os.getpid()

    def in_child() -> None:
        _become_child()
        if os.getppid() != parent:
            os._exit(1)

    os.register_at_fork(before=before, after_in_child=in_child)


def _become_child() -> None:
    # Die with the parent. Linux sends this signal when the thread that forked us ends, so the
    # worker must fork only from threads that live as long as it does.
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGINT):  # The parent's handlers must not run here.
        signal.signal(number, signal.SIG_DFL)
    while _private_sockets:
        _private_sockets.pop().close()
    level = log.logger.level
    log.configure(_report)
    log.logger.setLevel(level or "INFO")


def _report(error: BaseException) -> None:
    with contextlib.suppress(OSError), open(os.environ[_REPORTS], "a") as reports:
        reports.write(json.dumps([time.time(), describe(error)[:3000]]) + "\n")
