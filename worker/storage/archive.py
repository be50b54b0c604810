"""Unpack a `.tar.gz` of a model into the cache."""

import contextlib
import dataclasses
import gzip
import io
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from worker.errors import ModelError
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files, room
from worker.storage.checksums import Expected, Hasher
from worker.storage.source import Source
from worker.storage.transfer import Blocks

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]  # Opens an archive for reading.

SUFFIXES = (".tar.gz", ".tgz")
# What reading a damaged archive raises.
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error)
_BLOCK_BYTES = 2**18
_NAME = re.compile(r"(?P<archive>.*\.(tar\.gz|tgz))(/(?P<folder>.*?)/*)?")


def split(name: str) -> tuple[str, str]:
    """Split a name such as `model.tar.gz/checkpoint-500` into the archive and a folder in it.

    Both are empty if the name has no archive.
    """
    found = _NAME.fullmatch(name)
    return (found["archive"], found["folder"] or "") if found else ("", "")


def inside(unpacked: Source, inner: str, name: str) -> Source:
    """Return the folder `inner` of an unpacked archive as a source that is called `name`."""
    root = unpacked.folder
    # If one folder wraps all files, `root` is that folder, and `inner` may begin with its name.
    for path in (root / inner, root.parent / inner):
        if path.is_dir() and path.resolve().is_relative_to(root.resolve()):
            folder = files.unwrapped(path)
            found = dataclasses.replace(unpacked, name=name, folder=folder)
            found.listing, found.subfolder = files.listing(folder), str(folder.relative_to(root))
            found.address = f"{unpacked.name}/{found.subfolder}"
            return found
    raise ModelError(
        f"{unpacked.name} ({unpacked.variable}) has no folder {inner}.",
        "`tar -tzf` lists what the archive holds.",
    )


def entry(name: str, version: str) -> str:
    """Return the name of the cache entry that holds this version of an archive, unpacked."""
    return f"archives/{cache.digest(name, version)}"


def from_file(settings: Settings, name: str, variable: str, path: Path) -> Source:
    """Unpack a local archive into the cache, unless it is there already."""
    stat = path.stat()
    with path.open("rb") as file:
        file.seek(max(stat.st_size - 8, 0))
        # A gzip file ends with a checksum, which tells apart two archives that have the same size
        # and modification time.
        checksum = file.read().hex()
    version = f"{stat.st_size}-{int(stat.st_mtime)}"
    return unpack(settings, name, variable, version, lambda: path.open("rb"), checksum)


def unpack(
    settings: Settings, name: str, variable: str, version: str, stream: Opener, checksum: str = ""
) -> Source:
    """Unpack the archive that `stream` opens into the cache, unless it is there already.

    `version` or `checksum` must change whenever the archive's content does.
    """

    def extract(folder: Path) -> None:
        logger.info("Unpacking %s.", name)
        try:
            # tarfile's own "r|gz" mode never verifies the checksum at the end of the gzip data, so
            # gzip decompresses here and is read to its end.
            with stream() as file, gzip.open(file) as data:
                with tarfile.open(
                    fileobj=data, mode="r|", bufsize=_BLOCK_BYTES, tarinfo=_Member
                ) as tar:
                    for member in tar:
                        room.require(settings, folder, member.size, name)
                        _extract(tar, member, folder, name)
                while data.read(_BLOCK_BYTES):
                    pass
        except (*_DAMAGE, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            raise ModelError(
                f"{name} ({variable}) cannot be unpacked: {error}.",
                "Pack it again with `tar -czhf model.tar.gz -C FOLDER .`.",
            ) from None

    unpacked = cache.build_once(settings, entry(name, version), extract, stamp=checksum)
    folder = files.unwrapped(unpacked)
    source = Source(name, variable, folder, files.listing(folder), cache.identity(unpacked))
    source.healed = cache.healed(settings, entry(name, version))
    return source


@contextlib.contextmanager
def streamed(blocks: Blocks, expected: Expected) -> Iterator[IO[bytes]]:
    """Yield a download as a file to unpack. Raises `Mismatch` if it does not have its hash."""
    hasher = Hasher(expected)
    with contextlib.closing(blocks):
        try:
            yield io.BufferedReader(_Stream(blocks, hasher))
        except _DAMAGE:
            for block in blocks if expected else ():  # Was it damaged on the way, or before?
                hasher.update(block)
            hasher.verify()
            raise
    hasher.verify()


class _Stream(io.RawIOBase):
    """A readable file over an iterator of byte blocks, which it also gives to `hasher`."""

    def __init__(self, blocks: Blocks, hasher: Hasher) -> None:
        self._blocks, self._hasher = blocks, hasher
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (block := self._rest):
            self._hasher.update(data := next(self._blocks, b""))
            block = memoryview(data)
        count = min(len(buffer), len(block))
        buffer[:count], self._rest = block[:count], block[count:]
        return count


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """Read the next member's header, and raise if that is missing, truncated or garbled.

        `TarFile.next` would take such a header for the end of the archive.
        """
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path, name: str) -> None:
    # Refuse an absolute path. tarfile's data filter would drop the slash and extract the file.
    if member.name.startswith("/"):
        raise tarfile.TarError(f"{member.name!r} lies outside the archive's folder")
    if member.size > 2**27:
        logger.info("Unpacking %s from %s.", member.name, name)
    if member.islnk():
        _link(tarfile.data_filter(member, str(folder)), folder)
    else:
        tar.extract(member, folder, set_attrs=False, filter="data")


def _link(member: tarfile.TarInfo, folder: Path) -> None:
    """Extract a hard link, which is how `tar -h` stores a second name of a file.

    tarfile's own code may seek back to the first name, which a stream does not allow.
    """
    original, link = (folder / member.linkname).resolve(), folder / member.name
    if not (original.is_file() and original.is_relative_to(folder.resolve())):
        raise tarfile.TarError(f"{member.name!r} is a link to a file that it lacks")
    if link.resolve() != original:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            os.link(original, link)
        except OSError:  # The volume does not support hard links.
            shutil.copyfile(original, link)
