"""Carry what vLLM is slow to rebuild (model registry, compiled code, start-up plan) between hosts.

vLLM works on the container's own disk. The volume holds one archive per key, written under a
private name and renamed, so workers never share a file that is being written.
"""

import os
import shutil
import tempfile
import uuid
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from worker.config import table
from worker.host import hardware
from worker.log import logger
from worker.model import cache
from worker.model.resolve import Model
from worker.settings import Settings

_REGISTRY = "modelinfos"


@dataclass
class EngineCache:
    settings: Settings = field(repr=False)
    root: Path  # vLLM's cache folder.
    model: Model

    def restore(self) -> None:
        for entry in self._entries():
            if archive := next(filter(Path.is_file, cache.places(self.settings, entry)), None):
                try:
                    self._unpack(archive)
                    logger.info("Restored vLLM's cache from %s.", archive)
                except (OSError, zipfile.BadZipFile) as error:
                    logger.warning("Ignoring the damaged cache %s: %s.", archive, error)

    def contents(self) -> set[str]:
        paths = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)) for path in paths if path.suffix != ".lock"}

    def publish(self, before: set[str]) -> None:
        """Add what this start made, beyond the `contents` it began with, to the volume."""
        if not cache.lasting_roots(self.settings):
            return
        now = self.contents()
        registry = {name for name in now if name.startswith(_REGISTRY)}
        for entry, names in zip(self._entries(), (registry, now - before - registry), strict=True):
            try:
                self._pack(cache.writable_place(self.settings, entry), names, now)
            except OSError as error:
                logger.warning("Could not keep vLLM's cache on the volume: %s.", error)

    def _entries(self) -> tuple[str, str]:
        versions = table.versions(), table.vllm_version()
        build = cache.digest(
            versions,
            hardware.processor_name(self.settings),
            self.model.folder,
            self.model.adapters,
            dict(self.settings.engine),
        )
        return f"engine/registry-{cache.digest(versions)}.zip", f"engine/compiled-{build}.zip"

    def _unpack(self, archive: Path) -> None:
        with zipfile.ZipFile(archive) as source:
            missing = [name for name in source.namelist() if not (self.root / name).exists()]
            with tempfile.TemporaryDirectory(dir=self.root) as staging:
                # Extracting verifies each checksum, so nothing of a damaged archive is used.
                for path in [Path(source.extract(name, staging)) for name in missing]:
                    target = self.root / path.relative_to(staging)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, target)

    def _pack(self, archive: Path, names: set[str], available: set[str]) -> None:
        try:
            with zipfile.ZipFile(archive) as existing:
                kept = set() if existing.testzip() else set(existing.namelist())
        except (OSError, zipfile.BadZipFile):
            kept = set()
        if names <= kept:
            return
        archive.parent.mkdir(parents=True, exist_ok=True)
        partial = archive.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with partial.open("wb") as file:
                with zipfile.ZipFile(file, "w", strict_timestamps=False) as packed:
                    for name in sorted((names | kept) & available):
                        packed.write(self.root / name, name)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(archive)
        finally:
            partial.unlink(missing_ok=True)
        logger.info("Kept vLLM's cache in %s.", archive)
