"""The places where archives of vLLM's caches are kept: a folder, or a prefix in S3."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from worker.host.disks import is_writable
from worker.settings import Settings
from worker.storage import cache, s3_client, staging, transfer, usage


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def open(self, entry: str) -> IO[bytes]:
        usage.hold(self._path / entry)
        return (self._path / entry).open("rb")

    @contextlib.contextmanager
    def replacing(self, entry: str) -> Iterator[Path]:
        """Yield a path to write the new archive to, and then rename it over the old one.

        Readers see the old archive or the new one, never a mix.
        """
        self._path.mkdir(parents=True, exist_ok=True)
        with staging.private_folder(self._path / entry) as temporary:
            yield temporary / entry
            transfer.flush_to_disk(temporary / entry)
            (temporary / entry).replace(self._path / entry)


class Bucket:
    """A store under a prefix in S3.

    Requests are not retried, since a missing archive only slows a start.
    """

    def __init__(self, address: str) -> None:
        self.name = address.rstrip("/")
        bucket, _, prefix = self.name.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        self._client = s3_client.Client(bucket, f"{address} (COMPILE_CACHE)")

    @contextlib.contextmanager
    def open(self, entry: str) -> Iterator[IO[bytes]]:
        key = self._prefix + entry
        try:
            size, etag = self._client.head(key)[""]
        except s3_client.Missing:
            raise FileNotFoundError(entry) from None
        with tempfile.TemporaryFile() as file:
            file.writelines(self._client.read(key, etag, 0, size))
            yield file

    @contextlib.contextmanager
    def replacing(self, entry: str) -> Iterator[Path]:
        """Yield a path to write the new archive to, and then upload it."""
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary, entry)
            self._client.put(self._prefix + entry, Path(temporary, entry))


Store = Folder | Bucket


def to_write(settings: Settings) -> Store | None:
    """Return the store for new archives: COMPILE_CACHE, else a persistent cache, else None."""
    if not (named := settings.compile_cache):
        lasting = cache.lasting_roots(settings)
        return _folder_in(next(filter(is_writable, lasting), lasting[0])) if lasting else None
    return Bucket(named) if named.startswith("s3://") else Folder(Path(named).expanduser())


def to_read(settings: Settings) -> list[Store]:
    """Return the stores to restore from.

    The archives hold code that will run, so only places that the operator chose are included.
    """
    named = [to_write(settings)] if settings.compile_cache else []
    roots = dict.fromkeys([*cache.lasting_roots(settings), settings.baked_dir])
    return [*filter(None, named), *map(_folder_in, roots)]


def _folder_in(root: Path) -> Folder:
    return Folder(root / cache.FORMAT / "engine")
