"""Work in progress on a disk that workers share: whose turn it is, and what the dead left.

Each builder works under a private name and renames the result, so a lock only saves work. Beside
its folder it keeps a pulse, a file that it rewrites every second. Others wait while that changes,
and remove the folder once it has stopped for long.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import psutil

from worker.errors import HostError
from worker.log import logger

ABANDONED_SECONDS = 120
_ABANDONED_WITHOUT_PULSE_SECONDS = 3600
_STALLED_SECONDS = 10
_PULSE_SECONDS = 1
_NAME = re.compile(r"\.partial-(?P<host>\w+)-(?P<pid>\d{1,9})-\w+")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def private_name(target: Path) -> Path:
    owner = f"{_host()}-{os.getpid()}-{digest(target.name)}{uuid.uuid4().hex[:8]}"
    return target.with_name(f".partial-{owner}")


@contextlib.contextmanager
def build_lock(target: Path, is_done: Callable[[], object]) -> Iterator[None]:
    """Wait while another process makes `target`, for as long as it shows signs of life."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # A volume without locks.
            lock = filelock.FileLock(f"{target}.lock")
            if _acquire(lock, target, is_done):
                stack.callback(lock.release)
        yield


def _acquire(lock: filelock.BaseFileLock, target: Path, is_done: Callable[[], object]) -> bool:
    seen, since = None, time.monotonic()
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=_PULSE_SECONDS)
            return True
        if seen is None:
            logger.info("Waiting for another process, which is making %s.", target)
        if is_done():
            return False
        if (pulses := _pulses(target)) != seen:
            seen, since = pulses, time.monotonic()
        elif time.monotonic() - since >= _STALLED_SECONDS:
            logger.warning("The process that holds the lock on %s has stalled; going on.", target)
            return False


def _pulses(target: Path) -> set[bytes]:
    found = set()
    for pulse in target.parent.glob(f".partial-*-{digest(target.name)}*.alive"):
        with contextlib.suppress(OSError):
            found.add(pulse.read_bytes())  # Not its time, which NFS caches for a minute.
    return found


@contextlib.contextmanager
def private_folder(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`. Whatever is still in it at the end is removed."""
    folder, ended = private_name(target), threading.Event()

    def beat() -> None:
        while not ended.wait(_PULSE_SECONDS):
            with contextlib.suppress(OSError), _pulse(folder).open("r+") as file:
                file.write(str(time.time_ns()))

    _pulse(folder).touch()
    (heart := threading.Thread(target=beat, name="pulse", daemon=True)).start()
    try:
        folder.mkdir()
        sweep(target.parent)
        yield folder
    except Exception:
        require_not_removed(folder)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        ended.set()
        heart.join()
        _pulse(folder).unlink(missing_ok=True)


def require_not_removed(folder: Path) -> None:
    """A builder that was frozen may wake to find that part of its work has been swept."""
    if not _pulse(folder).exists():
        raise HostError(
            f"This worker stood still for so long that its work in {folder.parent} was removed.",
            "Start it again.",
        )


def sweep(parent: Path) -> None:
    """Remove what killed builders left in this folder."""
    for path in list(parent.glob(".partial-*")):
        with contextlib.suppress(OSError):
            if (name := _NAME.match(path.name)) and _is_abandoned(path, name):
                _pulse(parent / name[0]).unlink(missing_ok=True)  # First: `require_kept` asks it.
                remove(parent / name[0])


def remove_stale_files(paths: Iterable[Path]) -> None:
    """Remove those of these unfinished downloads that nobody has written to for a long time."""
    for path in paths:
        with contextlib.suppress(OSError):
            if seconds_unchanged(path) > ABANDONED_SECONDS:
                path.unlink()


def remove(path: Path) -> None:
    """A folder vanishes at once, so that nobody can use or rename half of it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(private_name(path)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def seconds_unchanged(path: Path) -> float:
    return time.time() - max(inner.lstat().st_mtime for inner in (path, *path.rglob("*")))


def _is_abandoned(path: Path, name: re.Match[str]) -> bool:
    # The release before the pulse named the host alone.
    if name["host"] in (_host(), digest(socket.gethostname())) and _has_ended(int(name["pid"])):
        return True
    if (pulse := _pulse(path.with_name(name[0]))).exists():
        return seconds_unchanged(pulse) > ABANDONED_SECONDS
    return seconds_unchanged(path) > _ABANDONED_WITHOUT_PULSE_SECONDS


def _has_ended(pid: int) -> bool:
    try:  # In a container often nobody collects a killed orphan.
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _pulse(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.alive")


def _host() -> str:
    """Containers can share a host name, yet not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return digest(socket.gethostname(), namespace.is_symlink() and namespace.readlink())
