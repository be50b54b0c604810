"""Locks and temporary folders on a shared disk, and cleaning up after workers that were killed.

A worker builds in a temporary `.partial-*` folder and renames the result, so the lock is not needed
for safety and only avoids duplicate work. Beside the folder is a heartbeat, an `.alive` file that
the worker rewrites every second. Other workers wait for the lock while the heartbeat changes, and
remove the folder once the heartbeat has stopped for `ABANDONED_SECONDS`. Downloads that can be
resumed are first moved out of it, and wait beside it for the next worker.
"""

import contextlib
import glob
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
UNFINISHED = ".unfinished-"  # Begins the name of a folder with a download that can be resumed.
_UNFINISHED_KEPT_SECONDS = 7 * 86400
_ABANDONED_WITHOUT_HEARTBEAT_SECONDS = 3600
_STALLED_SECONDS = 10
_HEARTBEAT_SECONDS = 1
_TEMPORARY_NAME = re.compile(r"\.partial-(?P<host>\w+)-(?P<pid>\d{1,9})-\w+")


def digest(*parts: object) -> str:
    """Return a short hash of these values, for use in cache keys and file names."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def private_name(target: Path) -> Path:
    """Return a unique temporary path beside `target` that names this host and process."""
    owner = f"{host_id()}-{os.getpid()}-{digest(target.name)}{uuid.uuid4().hex[:8]}"
    return target.with_name(f".partial-{owner}")


@contextlib.contextmanager
def build_lock(target: Path, is_done: Callable[[], object]) -> Iterator[bool]:
    """Hold the lock for building `target`, waiting while another process holds it.

    The body runs without the lock if `is_done()` becomes true, if the holder's heartbeat stops, or
    if the volume has no locks. Yields whether the lock is held.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    is_held = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # The volume may not support locks.
            lock = filelock.FileLock(f"{target}.lock")
            if is_held := _acquire(lock, target, is_done):
                stack.callback(lock.release)
        yield is_held


def _acquire(lock: filelock.BaseFileLock, target: Path, is_done: Callable[[], object]) -> bool:
    """Wait for the lock. Return False if `target` is done or the lock's holder has stalled."""
    last_seen, since = None, time.monotonic()
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=_HEARTBEAT_SECONDS)
            return True
        if last_seen is None:
            logger.info("Waiting for another process, which is making %s.", target)
        if is_done():
            return False
        if (heartbeats := _read_heartbeats(target)) != last_seen:
            last_seen, since = heartbeats, time.monotonic()
        elif time.monotonic() - since >= _STALLED_SECONDS:
            logger.warning("The process that holds the lock on %s has stalled; going on.", target)
            return False


def _read_heartbeats(target: Path) -> set[bytes]:
    """Return the current heartbeat of each process that is building `target`."""
    found = set()
    for heartbeat in target.parent.glob(f".partial-*-{digest(target.name)}*.alive"):
        with contextlib.suppress(OSError):
            # The content is compared because NFS caches modification times for a minute.
            found.add(heartbeat.read_bytes())
    return found


@contextlib.contextmanager
def private_folder(target: Path) -> Iterator[Path]:
    """Yield an empty temporary folder beside `target`, with a heartbeat, and remove it after."""
    folder, ended = private_name(target), threading.Event()

    def beat() -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError), _heartbeat_file(folder).open("r+") as file:
                file.write(str(time.time_ns()))

    _heartbeat_file(folder).touch()
    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        folder.mkdir()
        sweep(target.parent)
        yield folder
    except Exception:
        require_not_removed(folder)
        raise
    finally:
        _keep_unfinished(folder)
        shutil.rmtree(folder, ignore_errors=True)
        ended.set()
        thread.join()
        _heartbeat_file(folder).unlink(missing_ok=True)


def require_not_removed(folder: Path) -> None:
    """Raise `HostError` if another worker has cleaned up this temporary folder.

    That happens when this process was frozen for so long that its heartbeat looked abandoned.
    """
    if not _heartbeat_file(folder).exists():
        raise HostError(
            f"This worker stood still for so long that its work in {folder.parent} was removed.",
            "Start it again.",
        )


def sweep(parent: Path) -> None:
    """Remove the temporary files and folders that killed workers left in `parent`."""
    for path in list(parent.glob(".partial-*")):
        with contextlib.suppress(OSError):
            if (name := _TEMPORARY_NAME.match(path.name)) and _is_abandoned(path, name):
                _clean_up(parent / name[0])
    for path in list(parent.glob(f"{UNFINISHED}*")):
        with contextlib.suppress(OSError):
            if seconds_unchanged(path) > _UNFINISHED_KEPT_SECONDS:
                remove(path)


def recover_unfinished(target: Path) -> None:
    """Recover the downloads of a worker that was killed a moment ago in another container.

    The caller holds the lock on `target`, so that worker has most likely ended. A lock may not
    reach other hosts, though, so its heartbeat has to stay silent for a while too.
    """
    for folder in list(target.parent.glob(f".partial-*-{digest(target.name)}*/")):
        with contextlib.suppress(OSError):
            if not any(folder.glob(f"{UNFINISHED}*")):
                continue
            heartbeat = _heartbeat_file(folder)
            last = heartbeat.read_bytes()
            silent = max(seconds_unchanged(heartbeat), 0)
            while silent < _STALLED_SECONDS and heartbeat.read_bytes() == last:
                time.sleep(_HEARTBEAT_SECONDS / 4)
                silent += _HEARTBEAT_SECONDS / 4
            if silent >= _STALLED_SECONDS:
                _clean_up(folder)


def _clean_up(path: Path) -> None:
    # Remove the heartbeat file first, because `require_not_removed` looks for it.
    _heartbeat_file(path).unlink(missing_ok=True)
    _keep_unfinished(path)
    remove(path)


def _keep_unfinished(folder: Path) -> None:
    """Move the downloads that can be resumed out of a temporary folder, to lie beside it."""
    for name in glob.glob(f"{UNFINISHED}*", root_dir=folder):
        with contextlib.suppress(OSError):  # Another worker may have left the same download.
            os.utime((folder / name).rename(folder.parent / name))


def remove_stale_files(paths: Iterable[Path]) -> None:
    """Remove each unfinished download in `paths` that has not been written to for a long time."""
    for path in paths:
        with contextlib.suppress(OSError):
            if seconds_unchanged(path) > ABANDONED_SECONDS:
                path.unlink()


def remove(path: Path) -> None:
    """Remove a file or folder. A folder is renamed first, so that nobody sees half of it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(private_name(path)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def seconds_unchanged(path: Path) -> float:
    """Return the seconds since `path`, or anything inside it, was last modified."""
    return time.time() - max(inner.lstat().st_mtime for inner in (path, *path.rglob("*")))


def _is_abandoned(path: Path, name: re.Match[str]) -> bool:
    """Whether the process that made this temporary path has ended or has long been silent."""
    # Releases without heartbeats identified the host by its host name alone.
    if name["host"] in (host_id(), digest(socket.gethostname())) and has_ended(int(name["pid"])):
        return True
    if (heartbeat := _heartbeat_file(path.with_name(name[0]))).exists():
        return seconds_unchanged(heartbeat) > ABANDONED_SECONDS
    return seconds_unchanged(path) > _ABANDONED_WITHOUT_HEARTBEAT_SECONDS


def has_ended(pid: int) -> bool:
    try:  # A killed process often stays a zombie in a container, where nothing reaps orphans.
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _heartbeat_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.alive")


def boot_id() -> str:
    """Identify this boot of this host."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else digest(host_id(), psutil.boot_time())


def host_id() -> str:
    """Identify this host and its PID namespace.

    Containers can share a host name without seeing each other's processes.
    """
    namespace = Path("/proc/self/ns/pid")
    return digest(socket.gethostname(), namespace.is_symlink() and namespace.readlink())
