"""A file that is being downloaded. It is hashed while it arrives, and can be resumed after a kill.

Its folder holds the data and a journal. The journal's first line says which version of the file
this is, and each further line gives a range of bytes that has been written.
"""

import contextlib
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.storage import checksums, staging
from worker.storage.checksums import Expected, Hasher

_FORMAT = 1
_DATA, _JOURNAL = "data", "journal"
_JOURNAL_STEPS, _LEAST_JOURNAL_STEP = 4096, 2**18
_HASH_STEP_BYTES = 2**26  # Between two steps, the hashing notices that the transfer has stopped.
_POLL_SECONDS = 0.05


@dataclass
class Range:
    """Bytes that are missing. `start` moves forward as they arrive."""

    start: int
    end: int


def folder_name(name: str, size: int) -> str:
    """Return the name of the folder in which any worker downloads this file resumably."""
    return staging.UNFINISHED + staging.digest(name, size)


def bytes_in(folder: Path) -> int:
    """Return how many bytes of a file have been downloaded into `folder`."""
    return sum(end - start for start, end in _read_journal(folder)[1])


class PartialFile:
    """Continues what `folder` holds if that is the same `version` of the file, else starts anew."""

    def __init__(self, folder: Path, size: int, version: str = "", expected: Expected = ()) -> None:
        self.folder, self.path = folder, folder / _DATA
        self.size, self.expected = size, expected
        self._lock = threading.Lock()
        # After a host has crashed, the journal may list bytes that never reached the disk. Only a
        # hash would show that, so a file without one is resumed only within the same boot.
        boot = None if expected else staging.boot_id()
        self._header = json.dumps({"format": _FORMAT, "version": version, "boot": boot})
        header, written = _read_journal(folder)
        if header != self._header or not self.path.is_file():
            self.start_over()
            return
        self._hasher = Hasher(expected)
        edges = [0, *(min(edge, size) for pair in written for edge in pair), size]
        self.missing = [Range(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        # The kill may have cut the journal's last line, which new lines must not be joined to.
        self._write_journal(written)

    @property
    def arrived(self) -> int:
        return self.size - sum(one.end - one.start for one in self.missing)

    def start_over(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.path.touch()
        self._write_journal([])
        self.missing, self._hasher = [Range(0, self.size)], Hasher(self.expected)

    def split(self, next_size: Callable[[int], int] | None) -> list[Range]:
        """Cut the missing ranges into parts, or join them into one if `next_size` is None.

        `next_size` is told the most bytes that the next part can have, and returns its size.
        """
        if not next_size:
            self.missing = [Range(self._complete_up_to(), self.size)]
            return self.missing
        parts = []
        for rest in self.missing:
            while rest.start < rest.end:
                parts.append(Range(rest.start, rest.start + next_size(rest.end - rest.start)))
                rest.start = parts[-1].end
        self.missing = parts
        return parts

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the journal open for `write` and `follow_other_writer`.

        On a network volume, opening it for each line, or in append mode, would cost a round trip.
        """
        with (self.folder / _JOURNAL).open("r+b") as self._journal:
            self._journal.seek(0, os.SEEK_END)
            yield

    def write(self, part: Range, blocks: Iterable[bytes], advance: Callable[[int], None]) -> None:
        """Fill one of the missing ranges. Several threads may do so at once."""
        noted, step = part.start, max(_LEAST_JOURNAL_STEP, self.size // _JOURNAL_STEPS)
        with self.path.open("r+b") as file:
            file.seek(part.start)
            for block in blocks:
                file.write(block)
                file.flush()
                part.start += len(block)
                if part.start - noted >= step or part.start == part.end:
                    self._note(noted, part.start)
                    noted = part.start
                advance(len(block))

    def follow(self, writers: Sequence[Future[Any]], stopped: threading.Event) -> None:
        """Hash the file from its start, as far as it has no gap, until `writers` have finished."""
        with self.path.open("rb", buffering=0) as file:
            while self.expected and not stopped.is_set():
                end = min(self._complete_up_to(), self._hasher.position + _HASH_STEP_BYTES)
                before = self._hasher.position
                self._hasher.read(file, end)
                if self._hasher.position == before and not wait(writers, _POLL_SECONDS).not_done:
                    break
        wait(writers)

    def follow_other_writer(self, writer: Future[Any], pattern: str) -> None:
        """Hash and journal a file that a library writes below `folder`, until `writer` finishes.

        `pattern` matches that file. It is hard-linked as this file's data, and is taken to be
        written from start to end. If it is not, the hash fails, and nothing wrong is kept.
        """
        linked = False
        while wait([writer], _POLL_SECONDS).not_done and self.expected:
            # The library may just have renamed its file, or the volume has no hard links.
            with contextlib.suppress(OSError):
                if not linked and (other := next(self.folder.rglob(pattern), None)):
                    os.link(other, link := self.folder / uuid.uuid4().hex)
                    linked = bool(link.replace(self.path))
                end = min(self.path.stat().st_size, self.size)
                if end > self.missing[0].start:
                    self._note(0, end)
                    self.missing = [Range(end, self.size)]
                    with self.path.open("rb", buffering=0) as file:
                        self._hasher.read(file, end)

    def take(self, complete: Path) -> None:
        """Make the file that the other writer has completed this file's data."""
        complete.replace(self.path)
        self.missing = []
        self._hash_the_rest()
        if not self._hasher.matches():  # It may have been written out of order.
            self._hasher = checksums.of_file(self.path, self.expected)

    def finish(self) -> Path:
        """Move the complete file out of its folder and return its path.

        Raises `Mismatch`, and starts over, if the file does not have its hash.
        """
        self._hash_the_rest()
        try:
            self._hasher.verify()
        except checksums.Mismatch:
            self.start_over()
            raise
        path = self.path.rename(self.folder.with_name(uuid.uuid4().hex))
        shutil.rmtree(self.folder)
        return path

    def _hash_the_rest(self) -> None:
        with self.path.open("rb", buffering=0) as file:
            self._hasher.read(file, self.path.stat().st_size if self.expected else 0)

    def _complete_up_to(self) -> int:
        return next((one.start for one in self.missing if one.start < one.end), self.size)

    def _note(self, start: int, end: int) -> None:
        with self._lock:
            self._journal.write(b"%d %d\n" % (start, end))
            self._journal.flush()

    def _write_journal(self, written: list[tuple[int, int]]) -> None:
        lines = [self._header, *(f"{start} {end}" for start, end in written)]
        (self.folder / _JOURNAL).write_bytes("".join(f"{line}\n" for line in lines).encode())


def _read_journal(folder: Path) -> tuple[str, list[tuple[int, int]]]:
    """Return a journal's first line, and its ranges in order, joined where they touch."""
    try:
        header, *lines, _ = (folder / _JOURNAL).read_text().split("\n")
        ranges = sorted((int(start), int(end)) for start, end in map(str.split, lines))
    except (OSError, ValueError):
        return "", []
    joined: list[tuple[int, int]] = []
    for start, end in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return header, joined
