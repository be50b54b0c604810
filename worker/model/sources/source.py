"""A model's files from any origin: the small ones are local, the weights fetched on request."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.errors import gib
from worker.host import disks
from worker.log import logger
from worker.model import files

_PROGRESS_SECONDS = 5


@dataclass
class Source:
    name: str
    variable: str  # The setting that named it, for messages.
    folder: Path
    listing: files.Listing  # All that the origin has, whether it is in `folder` yet or not.
    revision: str | None = None  # Identifies the content; a local folder has none.
    pipeline_tag: str | None = None
    download: Callable[[Sequence[str]], Path] | None = None
    read_range: Callable[[str, int, int], bytes] | None = None  # By name, start and length.
    repair_key: str | None = None  # Identifies the content once a repair has changed it.
    read_headers: Callable[[Sequence[str]], Mapping[str, Any]] | None = None  # After a repair.

    def json(self, name: str) -> dict[str, Any]:
        return files.read_json(self.folder / name)

    def fetch(self, names: Sequence[str]) -> None:
        """Make these files local. The folder moves if the present one is read-only."""
        if self.download and not all((self.folder / name).is_file() for name in names):
            self.folder = self.download([*files.small(self.listing), *names])


def download_all(
    what: str,
    folder: Path,
    sizes: files.Listing,
    download: Callable[[str, Callable[[int], None]], object],
) -> None:
    """Download the files that `folder` lacks, several at once, with progress in the log."""
    missing = {name: size for name, size in sizes.items() if not (folder / name).is_file()}
    if not missing:
        return
    total = sum(missing.values())
    folder.mkdir(parents=True, exist_ok=True)
    disks.require_space(folder, total, what)
    logger.info("Downloading %d files of %s (%s).", len(missing), what, gib(total))
    lock = threading.Lock()
    started = reported = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, reported
        with lock:
            done += count
            if time.monotonic() - reported >= _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("Downloading %s: %s of %s.", what, gib(done), gib(total))

    pool = ThreadPoolExecutor(8)
    try:
        with disks.disk_errors(folder):
            list(pool.map(lambda name: download(name, advance), missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    logger.info("Downloaded %s in %.1f s.", what, time.monotonic() - started)
