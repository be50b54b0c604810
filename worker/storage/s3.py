"""Open a model under an `s3://` prefix, or in a `.tar.gz` in S3.

Each version of the objects has its own folder in the cache. `objects.json` lists the objects of the
newest version that is complete in the cache. That version is served when S3 is down.
"""

import contextlib
import functools
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from worker.errors import HostError, ModelError
from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import archive, cache, files, staging
from worker.storage.s3_client import Client, Replaced, TokenRefused
from worker.storage.s3_client import Objects as Objects
from worker.storage.source import Source, download_all, lacking, require_inside
from worker.storage.transfer import Blocks, Retries, Transfer

# How long to retry when a complete copy is cached. The copy may be outdated, so a single failed
# request is not enough reason to use it.
_BRIEF_WINDOW_SECONDS = 1
_BOTO3_PARTIAL = re.compile(r"\.(safetensors|bin|json|pt)\.[0-9a-fA-F]{8}$")


class Location:
    def __init__(self, settings: Settings, name: str, variable: str) -> None:
        self.settings = settings
        self.name = name
        self.variable = variable
        self.bucket, _, key = name.removeprefix("s3://").partition("/")
        self.is_archive = key.endswith(archive.SUFFIXES)
        self.key = key if self.is_archive or not key else key.rstrip("/") + "/"
        self.entry = f"s3/{cache.digest(self.bucket, self.key)}"
        self._client = Client(self.bucket, f"{name} ({variable})")
        self._retries = Retries(settings.download_retry_window)

    def open(self) -> Source:
        """Return the model as a `Source` whose configs, tokenizer files and code are on disk.

        Objects can be replaced, so S3 is asked first, unless the model is baked into the image.
        """
        baked, *others = cache.places(self.settings, f"{self.entry}/objects.json")
        if objects := _read_record(baked):
            return self._source(objects)
        for record in others:
            _sweep(record.parent)
        cached = next(filter(None, map(_read_record, others)), None)
        try:
            return self._open_newest(cached)
        except Replaced as error:
            logger.warning("%s Listing it again.", error.cause)
            return self._open_newest(cached)

    def _open_newest(self, cached: Objects | None) -> Source:
        """Open the version that S3 has now, or the `cached` version if S3 is unavailable."""
        window = self.settings.download_retry_window
        if cached and self._is_complete(cached):
            window = min(window, _BRIEF_WINDOW_SECONDS)
        try:
            objects = Retries(window).call(self._list)
        except (HostError, TokenRefused) as error:
            if not (cached and self._is_complete(cached, weights=False)):
                raise
            logger.warning("%s Using the cached copy.", error.cause)
            return self._source(cached)
        if cached and cached != objects and not self.is_archive:
            self._link_unchanged(cached, objects)
        source = self._source(objects)
        self._write_record(objects)
        return source

    def _list(self) -> Objects:
        objects = self._client.head(self.key) if self.is_archive else self._client.list(self.key)
        if not objects:
            raise ModelError(f"{self.name} ({self.variable}) is empty.", "Check the prefix.")
        require_inside(self.name, objects)
        return objects

    def _write_record(self, objects: Objects) -> None:
        """Record `objects` as the version to serve when S3 is down.

        The old record is kept if its version is complete in the cache and the new one is not yet.
        """
        path = cache.writable_place(self.settings, f"{self.entry}/objects.json")
        old = _read_record(path)
        if old != objects and (self._is_complete(objects) or not (old and self._is_complete(old))):
            with disks.disk_errors(path.parent):
                cache.write_atomically(path, json.dumps(objects))

    def _folders(self, objects: Objects) -> list[Path]:
        places = cache.places(self.settings, f"{self.entry}/{cache.digest(objects)}")
        return list(filter(Path.is_dir, places))

    def _is_complete(self, objects: Objects, *, weights: bool = True) -> bool:
        if self.is_archive:
            return bool(cache.find(self.settings, archive.entry(self.name, cache.digest(objects))))
        load_format = self.settings.engine.get("load_format", "auto") if weights else None
        copies = (Source(self.name, "", path, _sizes(objects)) for path in self._folders(objects))
        return any(copy.is_complete(load_format) for copy in copies)

    def _link_unchanged(self, old: Objects, new: Objects) -> None:
        """Hard-link unchanged files into the new version, so that they are not stored twice."""
        folder = cache.writable_place(self.settings, f"{self.entry}/{cache.digest(new)}")
        for source in self._folders(old):
            for name in new:
                if old.get(name) == new[name] and files.size_of(source / name) == new[name][0]:
                    # If linking fails, the file is already there or will be downloaded.
                    with contextlib.suppress(OSError):
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        (folder / name).hardlink_to(source / name)

    def _source(self, objects: Objects) -> Source:
        version, sizes = cache.digest(objects), _sizes(objects)
        if self.is_archive:

            def stream() -> IO[bytes]:
                return io.BufferedReader(_Stream(self._read(objects, "", 0, sizes[""])))

            return archive.unpack(self.settings, self.name, self.variable, version, stream)

        def read_range(name: str, start: int, length: int) -> bytes:
            return b"".join(self._read(objects, name, start, min(start + length, sizes[name])))

        download = functools.partial(self._download, objects)
        folder = download(files.small(sizes))
        return Source(self.name, self.variable, folder, sizes, version, None, download, read_range)

    def _read(self, objects: Objects, name: str, start: int, end: int) -> Blocks:
        reader = functools.partial(self._client.read, self.key + name, objects[name][1])
        return self._retries.read(reader, start, end, f"s3://{self.bucket}/{self.key}{name}")

    def _download(self, objects: Objects, names: Sequence[str]) -> Path:
        sizes = _sizes(objects)
        for folder in self._folders(objects):
            if not lacking(folder, sizes, names):
                return folder
        folder = cache.writable_place(self.settings, f"{self.entry}/{cache.digest(objects)}")

        def download(name: str, transfer: Transfer) -> None:
            reader = functools.partial(self._client.read, self.key + name, objects[name][1])
            retries = Retries(self.settings.download_retry_window, transfer.stopped)
            path = transfer.fetch(reader, sizes[name], f"{name} of {self.name}", retries)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(folder / name)

        cache.sweep(self.settings)
        self._client.connect()
        download_all(self.name, folder, sizes, download, names=names)
        self._write_record(objects)
        return folder


class _Stream(io.RawIOBase):
    """A readable file over an iterator of byte blocks."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(block))
        buffer[:count], self._rest = block[:count], block[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()


def _sizes(objects: Objects) -> dict[str, int]:
    return {name: size for name, (size, _) in objects.items()}


def _read_record(path: Path) -> Objects | None:
    """Return the objects that an `objects.json` lists, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        objects: Objects = json.loads(path.read_bytes())
        return objects if _sizes(objects) else None
    return None


def _sweep(folder: Path) -> None:
    """Remove the unfinished files that killed downloads left in `folder`.

    This includes boto3's temporary files, because an earlier release downloaded with boto3.
    """
    staging.sweep(folder)
    staging.remove_stale_files(p for p in folder.glob("*/*") if _BOTO3_PARTIAL.search(p.name))
