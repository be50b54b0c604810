"""Share vLLM's slow caches (its model registry, compiled code and kernels) between hosts.

vLLM works on the container's own disk. A store holds one zip archive per key, and an archive is
replaced in one step, so workers never share a file that is being written. A failing store or a
damaged archive costs no more than compiling again.
"""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from worker.config import table
from worker.errors import StartupError, reraise_if_ours
from worker.host import disks, hardware
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, compile_cache_stores, room, staging
from worker.storage.compile_cache_stores import Bucket, Store

_REGISTRY = "modelinfos"


class _ServedModel(Protocol):
    """The fields of `model.resolve.Model` that are used here; `storage` may not import `model`."""

    @property
    def folder(self) -> Path: ...
    @property
    def adapters(self) -> tuple[object, ...]: ...


@dataclass
class EngineCache:
    settings: Settings = field(repr=False)
    root: Path  # vLLM's cache folder.
    model: _ServedModel

    def restore(self) -> None:
        """Unpack the archives from every store into `root`, keeping the files that exist there."""
        for store in compile_cache_stores.to_read(self.settings):
            legacy = [] if isinstance(store, Bucket) else [self._legacy_entry()]
            for entry in (*self._entries(), *legacy):
                warning = f"Ignoring the cache {store.name}/{entry}"
                with _tolerating_failure(warning), contextlib.suppress(FileNotFoundError):
                    with _opened(store, entry) as archive:
                        self._unpack(archive)
                    logger.info("Restored vLLM's cache from %s/%s.", store.name, entry)

    def contents(self) -> set[str]:
        """Return the relative names of the files in `root`, without locks and temporary files."""
        paths = (path for path in self.root.rglob("*") if path.is_file())
        names = (str(path.relative_to(self.root)) for path in paths if path.suffix != ".lock")
        return {name for name in names if not name.startswith(".partial-")}

    def publish(self, before: set[str]) -> None:
        """Add the files that vLLM created during this start to the archives in the writable store.

        `before` is what `contents` returned before vLLM started.
        """
        if not (store := compile_cache_stores.to_write(self.settings)):
            return
        now = self.contents()
        registry = {name for name in now if name.startswith(_REGISTRY)}
        for entry, names in zip(self._entries(), (registry, now - before - registry), strict=True):
            # Checking an archive in S3 costs a download, so that is done only for new files.
            if names - before if isinstance(store, Bucket) else names:
                with _tolerating_failure(f"Could not keep vLLM's cache in {store.name}"):
                    self._pack(store, entry, names, now)

    def _entries(self) -> tuple[str, str]:
        """Return the names of the archives for the model registry and for compiled code.

        The keys hold no engine options, because vLLM already names its own subfolders after the
        options that change the code.
        """
        versions = table.versions(), table.vllm_version()
        build = cache.digest(versions, hardware.processor_name(self.settings), self.model.folder)
        return f"registry-{cache.digest(versions)}.zip", f"compiled-{build}.zip"

    def _legacy_entry(self) -> str:
        """Return the archive's name in the release f4779f7, whose key has all engine options."""
        machine = (table.versions(), table.vllm_version()), hardware.processor_name(self.settings)
        options = self.model.folder, self.model.adapters, dict(self.settings.engine)
        return f"compiled-{cache.digest(*machine, *options)}.zip"

    def _unpack(self, archive: zipfile.ZipFile) -> None:
        missing = [one for one in archive.infolist() if not (self.root / one.filename).exists()]
        if not missing:
            return
        with staging.private_folder(self.root / "restored") as temporary:
            # Extracting verifies each checksum, so nothing of a damaged archive is used.
            paths = [Path(archive.extract(member, temporary)) for member in missing]
            for member, path in zip(missing, paths, strict=True):
                if member.comment:
                    os.utime(path, ns=(int(member.comment),) * 2)
                target = self.root / path.relative_to(temporary)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)

    def _pack(self, store: Store, entry: str, names: set[str], available: set[str]) -> None:
        """Write the files `names` into the archive `entry`, unless it is intact and has them.

        Files of the existing archive stay in it if they are among `available`, the local files.
        """
        archived: set[str] = set()
        with _tolerating_failure(), _opened(store, entry) as existing:
            archived = set() if existing.testzip() else set(existing.namelist())
        if names <= archived:
            return
        everything = (names | archived) & available
        if isinstance(store, Bucket):
            return self._write(store, entry, everything)
        folder = Path(store.name)

        def write(members: set[str]) -> None:
            if not (folder / entry).exists():
                cache.claim(self.settings, folder, folder / entry, ["."])
            self._write(store, entry, members)

        try:
            room.retry_if_full(self.settings, folder, lambda: write(everything))
        except disks.DiskFull:  # Leave out what was compiled for other options.
            write(names)

    def _write(self, store: Store, entry: str, names: set[str]) -> None:
        with (
            store.replacing(entry) as path,
            zipfile.ZipFile(path, "w", strict_timestamps=False) as archive,
        ):
            archive.comment = entry.encode()
            for name in sorted(names):
                # A compiler may have removed the file since it was listed.
                with contextlib.suppress(FileNotFoundError):
                    # FlashInfer builds with ninja, which compares exact modification times. Zip
                    # rounds times to 2 s, so the exact one goes into the member's comment.
                    modified = (self.root / name).stat().st_mtime_ns
                    archive.write(self.root / name, name, zipfile.ZIP_DEFLATED, compresslevel=1)
                    archive.getinfo(name).comment = b"%d" % modified
        logger.info("Kept vLLM's cache in %s/%s.", store.name, entry)


@contextlib.contextmanager
def _opened(store: Store, entry: str) -> Iterator[zipfile.ZipFile]:
    """Open an archive, and refuse it if its comment shows that it has been renamed."""
    with store.open(entry) as file, zipfile.ZipFile(file) as archive:
        if archive.comment not in (b"", entry.encode()):
            raise ValueError("it was made for another model, GPU or release.")
        yield archive


@contextlib.contextmanager
def _tolerating_failure(warning: str = "") -> Iterator[None]:
    """Suppress the errors of a failing store or a damaged archive, but not a bug in the worker.

    If `warning` is given, it is logged together with the error. The error types listed below are
    not bugs even when the worker's own code raises them: they come from the disk, from S3, from the
    archive of another model, or from a damaged modification time.
    """
    try:
        yield
    except Exception as error:  # zipfile raises many types for a damaged archive.
        if not isinstance(error, OSError | StartupError | ValueError | OverflowError):
            reraise_if_ours(error)
        if warning:
            logger.warning("%s: %s", warning, error)
