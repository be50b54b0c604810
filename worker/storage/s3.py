"""Open a model under an `s3://` prefix, or in a `.tar.gz` in S3.

Each version of the objects has its own folder in the cache. `objects.json` lists the objects of the
newest version that is complete in the cache. That version is served when S3 is down.
"""

import contextlib
import functools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from worker.errors import HostError, ModelError
from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import archive, cache, checksums, files, room, staging, usage
from worker.storage.s3_client import Client, Replaced, TokenRefused
from worker.storage.s3_client import Objects as Objects
from worker.storage.source import Source, download_all, lacking, require_inside
from worker.storage.transfer import RATE_LIMIT_SECONDS, UNSPLIT_BYTES, Blocks, Retries, Transfer

# How long to retry when a complete copy is cached. The copy may be outdated, so a single failed
# request is not enough reason to use it.
_BRIEF_WINDOW_SECONDS = 1
# An archive is downloaded before it is unpacked if the disk has this many times its size free.
_ROOM_FOR_AN_ARCHIVE = 4
_ARCHIVE_FILE = "archive.tar.gz"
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
            return self._source(objects, from_record=True)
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
        window, patience = self.settings.download_retry_window, RATE_LIMIT_SECONDS
        if cached and self._is_complete(cached):
            window, patience = min(window, _BRIEF_WINDOW_SECONDS), _BRIEF_WINDOW_SECONDS
        try:
            objects = Retries(window, patience=patience).call(self._list)
        except (HostError, TokenRefused) as error:
            if not (cached and self._is_complete(cached, weights=False)):
                raise
            logger.warning("%s Using the cached copy.", error.cause)
            return self._source(cached, from_record=True)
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
            write = functools.partial(cache.write_atomically, path, json.dumps(objects))
            room.retry_if_full(self.settings, path.parent, write)

    def _folders(self, objects: Objects) -> list[Path]:
        places = cache.places(self.settings, f"{self.entry}/{cache.digest(objects)}")
        return list(filter(Path.is_dir, places))

    def _is_complete(self, objects: Objects, *, weights: bool = True) -> bool:
        if self.is_archive:
            return cache.exists(self.settings, archive.entry(self.name, cache.digest(objects)))
        load_format = self.settings.engine.get("load_format", "auto") if weights else None
        copies = (Source(self.name, "", path, _sizes(objects)) for path in self._folders(objects))
        return any(copy.is_complete(load_format) for copy in copies)

    def _link_unchanged(self, old: Objects, new: Objects) -> None:
        """Hard-link unchanged files into the new version, so that they are not stored twice."""
        folder = self._writable_folder(new)
        for source in self._folders(old):
            same = [name for name in new if old.get(name) == new[name]]
            same = [name for name in same if files.size_of(source / name) == new[name][0]]
            with contextlib.suppress(OSError):
                self._claim(folder, same)
            for name in same:
                # If linking fails, the file is already there or will be downloaded.
                with contextlib.suppress(OSError):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(source / name)

    def _writable_folder(self, objects: Objects) -> Path:
        return cache.writable_place(self.settings, f"{self.entry}/{cache.digest(objects)}")

    def _claim(self, folder: Path, names: Sequence[str]) -> None:
        cache.claim(self.settings, folder.parents[2], folder, names)

    def _source(self, objects: Objects, *, from_record: bool = False) -> Source:
        """`from_record` means that S3 has not just listed these objects, and may be unavailable."""
        version, sizes = cache.digest(objects), _sizes(objects)
        if self.is_archive:
            return self._unpack(objects)
        for folder in self._folders(objects):
            usage.hold(folder)
            if self.settings.hash_checks == "all" and from_record:
                logger.warning("The hashes of %s are not checked, since only S3 has them.", folder)
            elif self.settings.hash_checks == "all":
                self._remove_damaged_files(objects, folder)

        def read_range(name: str, start: int, length: int) -> bytes:
            return b"".join(self._read(objects, name, start, min(start + length, sizes[name])))

        download = functools.partial(self._download, objects)
        folder = download(files.small(sizes))
        source = Source(
            self.name, self.variable, folder, sizes, version, None, download, read_range
        )
        source.healed = cache.healed(self.settings, self.entry)
        return source

    def _remove_damaged_files(self, objects: Objects, folder: Path) -> None:
        """Remove each file that does not have its hash, so that it is downloaded again."""
        expected = functools.partial(self._expected, objects, self._retries)
        if damaged := checksums.damaged(folder, objects, expected):
            cache.note_healing(self.settings, self.entry)
        for path in damaged:
            # Other versions may have hard links to the file.
            copies = (version / path.relative_to(folder) for version in folder.parent.iterdir())
            for copy in [copy for copy in copies if copy.is_file() and copy.samefile(path)]:
                copy.unlink()

    def _expected(self, objects: Objects, retries: Retries, name: str) -> checksums.Expected:
        if self.settings.hash_checks == "off":
            return ()
        key, (size, etag) = self.key + name, objects[name]
        if not (expected := retries.call(lambda: self._client.checksums(key, etag, size))):
            logger.warning(
                "No hash is known for s3://%s/%s, so only its size is checked.", self.bucket, key
            )
        return expected

    def _read(self, objects: Objects, name: str, start: int, end: int) -> Blocks:
        reader = functools.partial(self._client.read, self.key + name, objects[name][1])
        return self._retries.read(reader, start, end, f"s3://{self.bucket}/{self.key}{name}")

    def _unpack(self, objects: Objects) -> Source:
        """Unpack the archive into the cache, unless it is there already.

        Only a download to disk can be resumed, but it needs room beside the unpacked files. Without
        that room, the archive is unpacked as it arrives.
        """
        size, may_download = objects[""][0], True

        @contextlib.contextmanager
        def opened() -> Iterator[IO[bytes]]:
            nonlocal may_download
            folder = self._writable_folder(objects)
            is_begun = folder.is_dir()
            has_room = shutil.disk_usage(folder.parents[2]).free >= _ROOM_FOR_AN_ARCHIVE * size
            if may_download and size > UNSPLIT_BYTES and (has_room or is_begun):
                may_download = False  # If there is a next attempt, the disk has filled up.
                usage.hold(folder)
                self._download_into(folder, objects, {_ARCHIVE_FILE: ""})
                try:
                    with (folder / _ARCHIVE_FILE).open("rb") as file:
                        yield file
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
            else:
                expected = self._expected(objects, self._retries, "")
                with archive.streamed(self._read(objects, "", 0, size), expected) as stream:
                    yield stream

        def unpack() -> Source:
            version = cache.digest(objects)
            return archive.unpack(self.settings, self.name, self.variable, version, opened)

        try:
            return checksums.until_intact(self.name, unpack)
        except disks.NoRoom:
            if may_download:
                raise
        return checksums.until_intact(self.name, unpack)

    def _download(self, objects: Objects, names: Sequence[str]) -> Path:
        for folder in self._folders(objects):
            if not lacking(folder, _sizes(objects), names):
                return folder
        if both := sorted(_folder_names(names).intersection(names)):
            raise ModelError(
                f"In {self.name} ({self.variable}), {both[0]} is both an object and the folder of "
                "other objects, which no disk can hold.",
                f"Rename or remove s3://{self.bucket}/{self.key}{both[0]}.",
            )
        folder = self._writable_folder(objects)
        keys = {name: name for name in names}
        room.retry_if_full(
            self.settings, folder, lambda: self._download_into(folder, objects, keys)
        )
        self._write_record(objects)
        return folder

    def _download_into(self, folder: Path, objects: Objects, keys: dict[str, str]) -> None:
        """Download the files that `folder` lacks. `keys` maps their names to those in `objects`."""

        def download(name: str, transfer: Transfer) -> None:
            size, etag = objects[keys[name]]
            reader = functools.partial(self._client.read, self.key + keys[name], etag)
            retries = Retries(self.settings.download_retry_window, transfer.stopped)
            file = transfer.open(name, size, etag, self._expected(objects, retries, keys[name]))
            path = transfer.fetch(reader, size, f"{name} of {self.name}", retries, into=file)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._claim(folder, [name])
            path.replace(folder / name)

        def reserve(needed: int) -> None:
            self._claim(folder, [])
            room.require(self.settings, folder, needed, self.name)

        cache.sweep(self.settings)
        self._client.connect()
        sizes = _sizes(objects) | {name: objects[key][0] for name, key in keys.items()}
        download_all(self.name, folder, sizes, download, names=list(keys), reserve=reserve)


def _sizes(objects: Objects) -> dict[str, int]:
    """Return the files' sizes, without the empty objects by which some tools mark folders."""
    folders = _folder_names(objects)
    return {name: size for name, (size, _) in objects.items() if size or name not in folders}


def _folder_names(names: Iterable[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents}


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
