"""Make room on a disk, by removing what the worker stored and no worker has used for longest."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from worker.errors import gib
from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import staging, usage
from worker.storage.roots import FORMAT, cache_roots

T = TypeVar("T")

_LEAST_TO_FREE = 2**20


def first_writable(settings: Settings, candidates: Sequence[Path], purpose: str) -> Path:
    """Return the first writable folder of `candidates`, making room if the best one is full."""
    while disks.is_full(candidates[0]) and _room(settings, candidates[0]).free(_LEAST_TO_FREE):
        pass
    return disks.first_writable(candidates, purpose)


def require(settings: Settings, folder: Path, needed: int, what: str) -> None:
    """See to it that `folder` has `needed` bytes free, or raise.

    Nothing is removed unless that frees enough.
    """
    if (lacking := needed - shutil.disk_usage(folder).free) > 0:
        room = _room(settings, folder)
        if room.removable_bytes() < lacking or room.free(lacking) < lacking:
            disks.require_space(folder, needed, what)


def retry_if_full(settings: Settings, folder: Path, write: Callable[[], T]) -> T:
    """Return the result of `write`, making room and calling it again if the disk fills up.

    `require` cannot foresee that: a network volume may report the free space of its whole cluster
    and not its own quota, and other workers write too.
    """
    needed = _LEAST_TO_FREE
    while True:
        try:
            with disks.disk_errors(folder):
                return write()
        except disks.DiskFull as error:
            room = _room(settings, error.folder)
            # Spare the downloads that have just stopped, since the next attempt resumes them.
            if not (freed := room.free(needed, spare_seconds=staging.ABANDONED_SECONDS)):
                room.drop_unfinished(math.inf)
                raise
            needed = 2 * freed


def _room(settings: Settings, folder: Path) -> "_Room":
    roots = [root / FORMAT / inner for root in cache_roots(settings) for inner in ("", "engine")]
    roots += [Path(settings.compile_cache).expanduser()] if settings.compile_cache else []
    for hub_cache in disks.hub_caches(settings):
        with contextlib.suppress(OSError):
            roots += hub_cache.glob("models--*")
    return _Room(roots, folder)


class _Room:
    """What can be removed from those of the caches at `roots` that are on the disk of `folder`."""

    def __init__(self, roots: Iterable[Path], folder: Path) -> None:
        device = _device(next(filter(os.path.exists, (folder, *folder.absolute().parents))))
        self._roots = list({r.resolve(): r for r in roots if _device(r) == device}.values())

    def removable_bytes(self) -> int:
        entries = [entry.path for entry in self._unused()]
        return _bytes_only_in(entries) + _bytes_only_in(self._unfinished(0))

    def free(self, needed: int, *, spare_seconds: float = 0) -> int:
        """Remove entries until `needed` bytes are freed or none is left. Returns the bytes freed.

        Unfinished downloads go first, unless they were written within `spare_seconds`.
        """
        freed = self.drop_unfinished(needed, spare_seconds)
        for entry in self._unused():
            if freed >= needed:
                break
            with contextlib.suppress(OSError), entry.removing() as removable:
                if removable:
                    size = _bytes_only_in([entry.path])
                    _remove(entry)
                    freed += size
                    logger.info("Removed %s (%s) to make room.", entry.path, gib(size))
        return freed

    def drop_unfinished(self, needed: float, spare_seconds: float = 0) -> int:
        freed = 0
        for folder in self._unfinished(spare_seconds):
            with contextlib.suppress(OSError):
                if freed < needed:
                    size = _bytes_only_in([folder])
                    staging.remove(folder)
                    freed += size
        return freed

    def _unused(self) -> list[usage.Entry]:
        """Return the entries that may be removed, starting with the one unused for longest."""
        found = (entry for root in self._roots for entry in usage.entries(root))
        return sorted(filter(usage.Entry.is_removable, found), key=lambda entry: entry.last_used)

    def _unfinished(self, seconds: float) -> list[Path]:
        patterns = [f"{parent}/{staging.UNFINISHED}*" for parent in ("llm-worker", "s3/*")]
        found = []
        for folder in (f for root in self._roots for one in patterns for f in root.glob(one)):
            with contextlib.suppress(OSError):
                found += (
                    [folder] if not seconds or staging.seconds_unchanged(folder) > seconds else []
                )
        return found


def _remove(entry: usage.Entry) -> None:
    if _is_snapshot(entry.path):
        _remove_snapshot(entry.root, entry.path)
    elif entry.path.is_dir():
        shutil.rmtree(entry.path)
    else:
        entry.path.unlink(missing_ok=True)


def _is_snapshot(path: Path) -> bool:
    return path.parent.name == "snapshots"


def _remove_snapshot(repo: Path, snapshot: Path) -> None:
    """Remove a snapshot of a Hub repository, with the blobs that no other snapshot links to.

    The record goes after the files, so that a worker that is killed here leaves a snapshot that is
    known to be incomplete.
    """

    def linked_elsewhere() -> set[Path]:
        others = (other for other in snapshot.parent.iterdir() if other != snapshot)
        return {blob for other in others for blob in _blobs(other)}

    if snapshot.is_dir():
        blobs = filter(Path.exists, _blobs(snapshot) - linked_elsewhere())
        moved = {blob: blob.rename(blob.with_name(f"{blob.name}.incomplete")) for blob in blobs}
        needed = linked_elsewhere()  # A new commit may have been linked to a blob meanwhile.
        for blob, path in moved.items():
            if blob in needed:
                path.rename(blob)
            path.unlink(missing_ok=True)
        shutil.rmtree(snapshot)
    (repo / "llm-worker" / f"{snapshot.name}.json").unlink(missing_ok=True)
    # Without `refs/main`, an older snapshot would be taken for the main branch.
    kept = repo / "refs" / "main" if any(repo.glob("snapshots/*")) else None
    for ref in list(filter(Path.is_file, (repo / "refs").rglob("*"))):
        if ref != kept and ref.read_bytes().strip() == snapshot.name.encode():
            ref.unlink()


def _blobs(snapshot: Path) -> set[Path]:
    """Return the files in the repository's `blobs` folder that a snapshot links to."""
    folder = (snapshot.parents[1] / "blobs").resolve()
    targets = (Path(os.path.realpath(snapshot / name)) for name in usage.files_in(snapshot))
    return {target for target in targets if target.parent == folder}


def _bytes_only_in(entries: Sequence[Path]) -> int:
    """Return the bytes that removing `entries` frees.

    Snapshots of a repository share blobs, and versions of an S3 prefix share hard links.
    """
    own = {inode: size for entry in entries for inode, size in _sizes(entry).items()}
    for parent in {entry.parent for entry in entries}:
        with contextlib.suppress(OSError):
            for other in set(parent.iterdir()).difference(entries):
                for inode in _sizes(other):
                    own.pop(inode, None)
    return sum(own.values())


def _sizes(entry: Path) -> dict[int, int]:
    """Return the disk space that each of an entry's files takes, by inode."""
    sizes = {}
    paths = [entry / name for name in usage.files_in(entry)]
    for path in (*paths, *(_blobs(entry) if _is_snapshot(entry) else ())):
        with contextlib.suppress(OSError):
            stat = path.lstat()
            # An unfinished download has holes. Windows does not count blocks.
            sizes[stat.st_ino] = min(stat.st_size, 512 * getattr(stat, "st_blocks", stat.st_size))
    return sizes


def _device(path: Path) -> int | None:
    return path.stat().st_dev if os.path.exists(path) else None
