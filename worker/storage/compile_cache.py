"""Carry what vLLM is slow to rebuild (its model registry, compiled code and kernels) between hosts.

vLLM works on the container's own disk. A shelf holds one zip archive per key, replaced as a whole,
so workers never share a file that is being written. No fault here costs more than a compile.
"""

import contextlib
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from worker.config import table
from worker.host import hardware
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, compile_cache_stores, staging
from worker.storage.compile_cache_stores import Store

_REGISTRY = "modelinfos"


class _ServedModel(Protocol):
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
        for shelf in compile_cache_stores.to_read(self.settings):
            earlier = [self._first_releases_entry()] if not _is_remote(shelf) else []
            for entry in (*self._entries(), *earlier):
                try:
                    with _opened(shelf, entry) as archive:
                        self._unpack(archive)
                    logger.info("Restored vLLM's cache from %s/%s.", shelf.name, entry)
                except FileNotFoundError:
                    continue
                except Exception as error:
                    logger.warning("Ignoring the cache %s/%s: %s", shelf.name, entry, error)

    def contents(self) -> set[str]:
        paths = (path for path in self.root.rglob("*") if path.is_file())
        names = (str(path.relative_to(self.root)) for path in paths if path.suffix != ".lock")
        return {name for name in names if not name.startswith(".partial-")}

    def publish(self, before: set[str]) -> None:
        """Add what this start made, beyond the `contents` it began with, to the shelf."""
        if not (shelf := compile_cache_stores.to_write(self.settings)):
            return
        now = self.contents()
        registry = {name for name in now if name.startswith(_REGISTRY)}
        for entry, names in zip(self._entries(), (registry, now - before - registry), strict=True):
            try:
                if names - before if _is_remote(shelf) else names:
                    self._pack(shelf, entry, names, now)
            except Exception as error:
                logger.warning("Could not keep vLLM's cache in %s: %s", shelf.name, error)

    def _entries(self) -> tuple[str, str]:
        """No option is in the key: vLLM names its own folders by those that change the code."""
        versions = table.versions(), table.vllm_version()
        build = cache.digest(versions, hardware.processor_name(self.settings), self.model.folder)
        return f"registry-{cache.digest(versions)}.zip", f"compiled-{build}.zip"

    def _first_releases_entry(self) -> str:
        machine = (table.versions(), table.vllm_version()), hardware.processor_name(self.settings)
        options = self.model.folder, self.model.adapters, dict(self.settings.engine)
        return f"compiled-{cache.digest(*machine, *options)}.zip"

    def _unpack(self, archive: zipfile.ZipFile) -> None:
        missing = [one for one in archive.infolist() if not (self.root / one.filename).exists()]
        if not missing:
            return
        with staging.private_folder(self.root / "restored") as private:
            # Extracting verifies each checksum, so nothing of a damaged archive is used.
            paths = [Path(archive.extract(member, private)) for member in missing]
            for member, path in zip(missing, paths, strict=True):
                if member.comment:
                    os.utime(path, ns=(int(member.comment),) * 2)
                target = self.root / path.relative_to(private)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)

    def _pack(self, shelf: Store, entry: str, names: set[str], available: set[str]) -> None:
        kept: set[str] = set()
        with contextlib.suppress(Exception), _opened(shelf, entry) as existing:
            kept = set() if existing.testzip() else set(existing.namelist())
        if names <= kept:
            return
        options = {"compression": zipfile.ZIP_DEFLATED, "compresslevel": 1}
        with (
            shelf.replacing(entry) as path,
            zipfile.ZipFile(path, "w", strict_timestamps=False, **options) as archive,  # type: ignore[call-overload]
        ):
            archive.comment = entry.encode()
            for name in sorted((names | kept) & available):
                with contextlib.suppress(FileNotFoundError):  # A compiler's temporary file.
                    # FlashInfer's ninja goes by exact times, and zip's own have steps of 2 s.
                    modified = (self.root / name).stat().st_mtime_ns
                    archive.write(self.root / name, name)
                    archive.getinfo(name).comment = b"%d" % modified
        logger.info("Kept vLLM's cache in %s/%s.", shelf.name, entry)


@contextlib.contextmanager
def _opened(shelf: Store, entry: str) -> Iterator[zipfile.ZipFile]:
    with shelf.open(entry) as file, zipfile.ZipFile(file) as archive:
        if archive.comment not in (b"", entry.encode()):
            raise ValueError("it was made for another model, GPU or release.")
        yield archive


def _is_remote(shelf: Store) -> bool:
    return isinstance(shelf, compile_cache_stores.Bucket)
