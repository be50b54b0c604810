"""Record which cache entries the worker stored, and which of them a running worker uses.

A cache's root has a folder `.usage` with one *mark* for each entry that the worker stored. A mark
is a folder with three kinds of file:

    stored-*.json   The names of the files that the worker put into the entry.
    using-*         A lease. A worker renews its leases for as long as it runs.
    removing-*      The lease of a worker that is about to remove the entry.

A user and a remover each write their own lease before they look for the other's, so at least one
of them sees the other. That needs no locks, which network volumes may lack.
"""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

from worker.storage import files, staging

_FOLDER = ".usage"
_FORMAT = 1
_RENEW_SECONDS = 10
_LEASE = re.compile(r"(using|removing)-(?P<host>\w+)-(?P<pid>\d{1,9})-(?P<started>\d+)")


class _Holder:
    """A process that holds leases, and its thread that renews them."""

    def __init__(self, *, shared: bool) -> None:
        self.pid, self.shared = os.getpid(), shared
        self.name = f"{_host()}-{self.pid}-{_start_time(self.pid)}"
        self._new_leases, self.pipe = Pipe(duplex=False)
        threading.Thread(target=self._renew, name="leases", daemon=True).start()

    def _renew(self) -> None:
        # This thread takes no lock and logs nothing, so the process can fork while it runs.
        leases, due = set[Path](), 0.0
        while True:
            if self._new_leases.poll(max(due - time.monotonic(), 0)):
                leases.add(Path(os.fsdecode(self._new_leases.recv_bytes())))
            if time.monotonic() >= due:
                due = time.monotonic() + _RENEW_SECONDS
                for lease in leases:
                    with contextlib.suppress(OSError):
                        lease.touch()


_holder: _Holder | None = None


def hold_for_children() -> None:
    """Make this process hold the leases that its forks take, so that these outlast the forks."""
    _current_holder(own=True).shared = True


def _current_holder(*, own: bool = False) -> _Holder:
    global _holder
    if not _holder or (_holder.pid != os.getpid() and (own or not _holder.shared)):
        _holder = _Holder(shared=False)
    return _holder


def hold(path: Path) -> None:
    """Keep the entry that `path` is or lies in from being removed while this worker runs.

    Check that the files exist after this call, not before. A path in no marked entry is ignored.
    """
    entries = (path, *path.parents)
    for depth, root in enumerate(path.parents, 1):
        if os.path.isdir(root / _FOLDER):
            for mark in filter(os.path.isdir, (_mark(root, one) for one in entries[:depth])):
                with contextlib.suppress(OSError):  # The volume may be read-only.
                    _take_lease(mark)


def claim(root: Path, entry: Path, names: Iterable[str]) -> None:
    """Hold `entry`, and record that the worker is about to store the files `names` in it."""
    _take_lease(mark := _mark(root, entry))
    content = json.dumps({"format": _FORMAT, "files": sorted(names)})
    record = mark / f"stored-{staging.digest(content)}.json"
    # An existing file is not written again, because a failed write on a full disk would empty it.
    if files.size_of(record) != len(content):
        record.write_text(content)


def _mark(root: Path, entry: Path) -> Path:
    return root / _FOLDER / quote(entry.relative_to(root).as_posix(), safe="")


def _take_lease(mark: Path) -> None:
    holder = _current_holder()
    lease = mark / f"using-{holder.name}"
    while True:
        mark.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A remover has just deleted the mark.
            lease.touch()
            if not any(map(_is_live, mark.glob("removing-*"))):
                break
        time.sleep(0.05)
    holder.pipe.send_bytes(os.fsencode(lease.absolute()))
    _delete_expired_leases(mark)


def files_in(entry: Path) -> set[str]:
    """Return the relative names of an entry's files and links. An entry that is a file has "."."""
    paths = [entry] if entry.is_file() else []
    for parent, folders, names in os.walk(entry):  # Unlike `rglob`, this lets folders disappear.
        links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
        paths += [Path(parent, name) for name in (*names, *links)]
    return {path.relative_to(entry).as_posix() for path in paths}


@dataclass(frozen=True)
class Entry:
    """An entry that has a mark."""

    root: Path
    path: Path
    last_used: float

    def is_removable(self) -> bool:
        """Whether no worker uses this entry, and the worker stored every file in it."""
        mark, stored = _mark(self.root, self.path), set[str]()
        with contextlib.suppress(OSError):
            for record in mark.glob("stored-*.json"):
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    content = json.loads(record.read_bytes())
                    stored.update(content["files"] if content["format"] == _FORMAT else ())
            return not any(map(_is_live, mark.glob("using-*"))) and files_in(self.path) <= stored
        return False

    @contextlib.contextmanager
    def removing(self) -> Iterator[bool]:
        """Keep other workers away from this entry, and yield whether it may be removed."""
        mark = _mark(self.root, self.path)
        lease = mark / f"removing-{_current_holder().name}"
        # A volume that is over its quota takes not even an empty file, nor any user's lease.
        with contextlib.suppress(OSError):
            lease.touch()
        try:
            yield (removable := self.is_removable())
            if removable and not os.path.lexists(self.path):
                for record in list(mark.glob("stored-*.json")):
                    record.unlink(missing_ok=True)
                _delete_expired_leases(mark)
        finally:
            lease.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # The mark stays unless it is empty.
                mark.rmdir()


def entries(root: Path) -> Iterator[Entry]:
    """Yield the marked entries of the cache at `root`."""
    for mark in (root / _FOLDER).glob("*/"):
        path = root / unquote(mark.name)
        with contextlib.suppress(OSError, ValueError):
            if root.resolve() in path.resolve().parents:
                yield Entry(root, path, max(file.stat().st_mtime for file in mark.iterdir()))


def _delete_expired_leases(mark: Path) -> None:
    for path in list(mark.iterdir()):
        if _LEASE.fullmatch(path.name) and not _is_live(path):
            with contextlib.suppress(OSError):
                path.unlink()


def _is_live(lease: Path) -> bool:
    """Whether a lease's process runs on this host, or has lately renewed the lease on another."""
    if (name := _LEASE.fullmatch(lease.name)) and name["host"] == _host():
        if staging.has_ended(int(name["pid"])):
            return False
        if name["started"] == _start_time(int(name["pid"])):  # Else its pid may have been reused.
            return True
    try:
        with lease.open("rb") as file:  # Opening a file makes NFS ask for its current time.
            return time.time() - os.fstat(file.fileno()).st_mtime <= staging.ABANDONED_SECONDS
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _host() -> str:
    return staging.digest(staging.host_id(), staging.boot_id())


def _start_time(pid: int) -> str:
    try:
        return str(int(psutil.Process(pid).create_time()))
    except psutil.Error:
        return "0"
