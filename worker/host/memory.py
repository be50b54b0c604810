"""Measure the memory that this container may use, and tune how this process frees its own.

psutil alone reports the whole host's memory.
"""

import contextlib
import ctypes
import gc
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# One row for cgroup v2 and one for v1: the controller's folder, the file with the limit, the file
# with the usage, and the prefix of the counters in memory.stat.
_VERSIONS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_DEFAULT_THRESHOLD = gc.get_threshold()[0]
_OBJECTS_PER_REQUEST = 300


def available() -> int:
    """Return the bytes that can be allocated now. The page cache counts as free memory."""
    return min([int(psutil.virtual_memory().available), *_left_in_cgroups()])


def trim_heap() -> None:
    """Return this process's freed memory to the system. Does nothing without glibc."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def scale_garbage_collection(requests: int) -> None:
    """Make Python look for reference cycles less often, the more requests are running.

    Python looks whenever the number of its objects has grown by a threshold. With hundreds of
    requests, the default has it spend a quarter of its time on objects that are all still in use.
    """
    gc.set_threshold(max(_DEFAULT_THRESHOLD, requests * _OBJECTS_PER_REQUEST))


def free_shared() -> int | None:
    """Return the free bytes in /dev/shm, or None if there is no such folder.

    vLLM's processes communicate through shared memory there.
    """
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None


def _left_in_cgroups() -> Iterator[int]:
    for controller, limit, usage, prefix in _VERSIONS:
        own = _own_cgroup(controller)
        for group in (own, *own.parents):  # A parent group may have a lower limit.
            folder = _CGROUPS / controller / group
            with contextlib.suppress(OSError, ValueError):  # No such group, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                files = (counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield max(left + sum(map(int, files)), 0)


def _own_cgroup(controller: str) -> Path:
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(path.lstrip("/"))
    return Path()
