"""Check a file against the hash that the Hub or S3 states for it."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from worker.errors import HostError, ModelError
from worker.log import logger

T = TypeVar("T")

_ATTEMPTS = 3
_BLOCK_BYTES = 2**20
_FILES_AT_ONCE = 8
_LARGEST_GIT_FILE = 64 * 2**20  # The Hub keeps larger files in LFS.


@dataclass(frozen=True)
class Checksum:
    algorithm: str  # A name that hashlib knows, or "crc32".
    hex: str
    prefix: bytes = b""  # Is hashed before the content.
    # The sizes of the parts of a multipart upload. S3 hashes each part, and then those hashes.
    parts: tuple[int, ...] = ()


# A file is intact if it has any of these checksums. There are several if the source does not say
# how it computed a hash, and none if it states no hash.
Expected = Sequence[Checksum]


class Mismatch(Exception):
    """Data does not have its checksum. The argument is the hash that it has."""


def from_hub(etag: str | None, listed: str | None, size: int) -> Expected:
    """Return a Hub file's checksums, given its ETag and its hash in the repository's listing.

    The Hub gives the SHA-256 of a file in LFS, and git's hash of any other. The listing comes
    first, because a mirror may compute its ETags from its own copies.
    """
    stated = [
        one for one in (listed, etag) if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", one or "")
    ]
    # Without its LFS details, a listing gives git's hash of the pointer, which is the shorter one.
    if not (value := max(filter(None, stated), key=len, default="")):
        return ()
    algorithm = "sha1" if len(value) == 40 else "sha256"
    plain, git = Checksum(algorithm, value), Checksum(algorithm, value, b"blob %d\0" % size)
    return (plain, git) if size <= _LARGEST_GIT_FILE or algorithm == "sha1" else (plain,)


class Hasher:
    """Hashes data in order, and compares the result with `expected`."""

    def __init__(self, expected: Expected) -> None:
        self.position = 0  # The number of bytes hashed so far.
        self._expected = expected
        self._hashes = [_start(one) for one in expected]

    def update(self, block: bytes) -> None:
        self.position += len(block)
        for one in self._hashes:
            one.update(block)

    def read(self, file: IO[bytes], end: int) -> None:
        """Hash `file` from where this hasher has got to, up to `end`."""
        file.seek(self.position)
        while block := file.read(max(min(end - self.position, _BLOCK_BYTES), 0)):
            self.update(block)

    def digests(self) -> list[str]:
        return [one.digest().hex() for one in self._hashes]

    def matches(self) -> bool:
        found = zip(self._expected, self.digests(), strict=True)
        return not self._expected or any(one.hex == digest for one, digest in found)

    def verify(self) -> None:
        if not self.matches():
            raise Mismatch(self.digests()[0])


def of_file(path: Path, expected: Expected) -> Hasher:
    """Return a `Hasher` that has read the whole file, unless `expected` is empty."""
    hasher = Hasher(expected)
    with path.open("rb", buffering=0) as file:
        hasher.read(file, path.stat().st_size if expected else 0)
    return hasher


def crc32(path: Path) -> str:
    return of_file(path, [Checksum("crc32", "")]).digests()[0]


def damaged(folder: Path, names: Iterable[str], expected: Callable[[str], Expected]) -> list[Path]:
    """Return those of the files `names` in `folder` that exist and fail their checksums."""

    def is_damaged(name: str) -> bool:
        return not of_file(folder / name, expected(name)).matches()

    existing = [name for name in names if (folder / name).is_file()]
    logger.info("Checking the hashes of %d files in %s.", len(existing), folder)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        results = zip(existing, pool.map(is_damaged, existing), strict=True)
        found = [folder / name for name, result in results if result]
    for path in found:
        logger.warning("%s does not have the hash that is on record; replacing it.", path)
    return found


def until_intact(what: str, fetch: Callable[[], T]) -> T:
    """Return the result of `fetch`, calling it again if it raises `Mismatch`."""
    seen: list[str] = []
    cause = f"{what} arrived damaged: it does not have the hash that its source states."
    while True:
        try:
            return fetch()
        except Mismatch as mismatch:
            if str(mismatch) in seen:
                raise ModelError(
                    f"{cause} The same bytes came twice.",
                    "Upload it again, or use another mirror. For a server whose ETags only look "
                    "like hashes, set HASH_CHECKS=off.",
                ) from None
            seen.append(str(mismatch))
            if len(seen) == _ATTEMPTS:
                raise HostError(cause, "Check any proxy, or use another host.") from None
            logger.warning("%s Fetching it again.", cause)


def _start(checksum: Checksum) -> Any:
    if checksum.parts:
        return _Multipart(checksum.algorithm, checksum.parts)
    started = _new(checksum.algorithm)
    started.update(checksum.prefix)
    return started


def _new(algorithm: str) -> Any:
    return _Crc32() if algorithm == "crc32" else hashlib.new(algorithm, usedforsecurity=False)


class _Crc32:
    value = 0

    def update(self, block: bytes) -> None:
        self.value = zlib.crc32(block, self.value)

    def digest(self) -> bytes:
        return self.value.to_bytes(4, "big")


class _Multipart:
    def __init__(self, algorithm: str, parts: Sequence[int]) -> None:
        self._algorithm = algorithm
        self._hashes = [_new(algorithm) for _ in parts]
        self._room, self._index = list(parts), 0

    def update(self, block: bytes) -> None:
        rest = memoryview(block)
        while rest and self._index < len(self._room):
            piece, rest = rest[: self._room[self._index]], rest[self._room[self._index] :]
            self._hashes[self._index].update(piece)
            self._room[self._index] -= len(piece)
            self._index += not self._room[self._index]

    def digest(self) -> bytes:
        joined = _new(self._algorithm)
        joined.update(b"".join(one.digest() for one in self._hashes))
        return bytes(joined.digest())
