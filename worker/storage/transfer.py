"""Download files in parallel parts, check their hashes, and resume after a transient failure."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from worker import backoff
from worker.errors import HostError
from worker.log import logger
from worker.storage import checksums, partial_file
from worker.storage.partial_file import PartialFile, Range

T = TypeVar("T")
Blocks = Generator[bytes, None, None]
Reader = Callable[[int, int], Blocks]  # Yields a file's bytes from one offset up to another.

CONNECTIONS = 32
UNSPLIT_BYTES = 8 * 2**20  # A file up to this size is downloaded in one request.
_FILES_AT_ONCE = 8
_SMALLEST_PART = 2**20
_LARGEST_PART = 64 * 2**20
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 8
# The Hub counts requests in windows of five minutes, and asks to wait until the window ends.
RATE_LIMIT_SECONDS = 310


class Outage(HostError):
    """A transient failure. `retry_after` is how many seconds the server asked us to wait."""

    def __init__(self, cause: str, remedy: str = "", retry_after: float = 0) -> None:
        super().__init__(cause, remedy)
        self.retry_after = retry_after


def is_transient_status(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


class Retries:
    """Retries after an `Outage`, until `window` seconds have passed without progress.

    A server may ask for a wait of `window` or `patience` seconds, whichever is longer. Setting
    `stopped` cancels a wait.
    """

    def __init__(
        self,
        window: float,
        stopped: threading.Event | None = None,
        patience: float = RATE_LIMIT_SECONDS,
    ) -> None:
        self._window, self._longest_wait = window, max(window, patience)
        self._stopped = stopped or threading.Event()

    def call(self, request: Callable[[], T]) -> T:
        pauses = None
        while True:
            try:
                return request()
            except Outage as outage:
                pauses = self._wait(outage, pauses)

    def read(self, reader: Reader, start: int, end: int, what: str) -> Blocks:
        """Yield exactly the bytes from `start` up to `end`, resuming after each `Outage`."""
        pauses = None
        while start < end:
            try:
                with contextlib.closing(reader(start, end)) as blocks:
                    for block in filter(None, blocks):
                        start, pauses = start + len(block), None
                        if start > end:
                            raise HostError(f"{what} is longer than was listed.", "Try again.")
                        yield block
                if start < end:
                    raise Outage(f"The download of {what} broke off.", "Try again.")
            except Outage as outage:
                pauses = self._wait(outage, pauses)

    def _wait(self, outage: Outage, pauses: Iterator[float] | None) -> Iterator[float]:
        """Sleep until the next attempt and return the remaining pauses, or raise `outage`.

        `pauses` is None for the first failure, which starts the retry window.
        """
        deadline = time.monotonic() + self._window
        pauses = pauses or backoff.pauses(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS, deadline)
        if not (pause := next(pauses, 0)) or outage.retry_after > self._longest_wait:
            raise outage
        pause = max(pause, outage.retry_after)
        logger.warning("%s Trying again in %.1f s.", outage.cause, pause)
        if self._stopped.wait(pause):
            raise CancelledError
        return pauses


class Transfer:
    """Downloads several files in parallel.

    The first failure stops every download, and no thread outlives `run`.
    """

    def __init__(self, folder: Path, total: int, advance: Callable[[int], None]) -> None:
        self.folder = folder  # A temporary folder that only this transfer uses.
        self.stopped = threading.Event()
        # Each connection gets many parts, so that all connections finish at about the same time.
        self._part_bytes = min(max(total // (8 * CONNECTIONS), _SMALLEST_PART), _LARGEST_PART)
        self._unqueued, self._queueing = total, threading.Lock()
        self.advance = advance
        self._failures: list[BaseException] = []
        self._connections = ThreadPoolExecutor(CONNECTIONS, "download")

    def __call__(self, count: int) -> None:
        """Report `count` more bytes as downloaded. Raises if the transfer has been stopped."""
        if self.stopped.is_set():
            raise CancelledError
        self.advance(count)

    def run(self, download: Callable[[str], object], names: Iterable[str]) -> None:
        """Call `download` for each name, several at once, and raise the first failure."""
        with self._connections, ThreadPoolExecutor(_FILES_AT_ONCE, "download") as pool:
            try:
                wait(self._start_each(pool, download, names))
                self._raise_first_failure()
            finally:
                self.stopped.set()

    def open(self, name: str, size: int, version: str, expected: checksums.Expected) -> PartialFile:
        """Return the `PartialFile` for a download, with what an earlier attempt left in it."""
        resumable = size > UNSPLIT_BYTES
        folder = partial_file.folder_name(name, size) if resumable else uuid.uuid4().hex
        file = PartialFile(self.folder / folder, size, version, expected)
        if file.arrived:
            logger.info("Resuming %s at %d%%.", name, 100 * file.arrived // size)
            self.advance(file.arrived)
            self._unqueued -= file.arrived
        return file

    def fetch(
        self,
        reader: Reader,
        size: int,
        what: str,
        retries: Retries,
        *,
        in_parts: bool = True,
        into: PartialFile | None = None,
    ) -> Path:
        """Download one file into `folder` and return its path, for the caller to rename."""
        file = into or PartialFile(self.folder / uuid.uuid4().hex, size)
        next_size = self._next_part_size if in_parts and size > UNSPLIT_BYTES else None

        def fetch_part(part: Range) -> None:
            with contextlib.closing(retries.read(reader, part.start, part.end, what)) as blocks:
                file.write(part, blocks, self)

        def flush(writers: list[Future[None]]) -> None:
            wait(writers)
            flush_to_disk(
                file.path
            )  # Else a crash could leave a file of the right size with holes.

        def fetch_missing() -> Path:
            with file.writing(), ThreadPoolExecutor(1, "download") as pool:
                with self._queueing:
                    writers = self._start_each(self._connections, fetch_part, file.split(next_size))
                flushed = pool.submit(flush, writers)  # Meanwhile, the last parts are hashed.
                file.follow(writers, self.stopped)
            self._raise_first_failure()
            flushed.result()
            try:
                return file.finish()
            except checksums.Mismatch:
                self._unqueued += size
                raise

        return checksums.until_intact(what, fetch_missing)

    def _next_part_size(self, most: int) -> int:
        """Return the size of the next part to queue. Parts shrink towards the transfer's end.

        A file is hashed in order, so the parts that arrive last are hashed after the last byte.
        """
        size = min(max(self._unqueued // (2 * CONNECTIONS), _SMALLEST_PART), self._part_bytes, most)
        self._unqueued -= size
        return size

    def _start_each(
        self, pool: ThreadPoolExecutor, action: Callable[[T], object], items: Iterable[T]
    ) -> list[Future[None]]:
        def attempt(item: T) -> None:
            try:
                self(0)
                action(item)
            except BaseException as error:
                self._failures.append(error)
                self.stopped.set()

        return [pool.submit(attempt, item) for item in items]

    def _raise_first_failure(self) -> None:
        if self._failures:
            raise self._failures[0]


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
