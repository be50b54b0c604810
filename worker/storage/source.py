"""A model's files from any origin: the small ones are local, the weights fetched on request."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from worker import terminal
from worker.errors import ModelError, gib
from worker.host import disks
from worker.log import logger
from worker.storage import files, staging
from worker.storage.transfer import Transfer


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
        if self.download and lacking(self.folder, self.listing, names):
            self.folder = self.download([*files.small(self.listing), *names])

    def is_complete(self, load_format: str | None) -> bool:
        """Whether the small files are here in their listed sizes, and this format's weights."""
        if lacking(self.folder, self.listing, files.small(self.listing)):
            return False
        if load_format is None:
            return True
        weights = self.served_weights(load_format)
        return all(files.size_of(self.folder / n) == self.listing.get(n, -1) for n in weights)

    def served_weights(self, load_format: str) -> list[str]:
        """Return the adapter's weight files if this source is an adapter, else the model's.

        An adapter's folder may also hold a config.json. It counts as a model only if it holds the
        model's weights too, which is the rule of `weights.adapter.locate_base`.
        """
        if "adapter_config.json" in self.listing and not (
            "config.json" in self.listing and files.weights(self.folder, self.listing)
        ):
            return files.adapter_weights(self.listing)
        return files.weights(self.folder, self.listing, load_format)


def lacking(folder: Path, sizes: files.Listing, names: Iterable[str]) -> list[str]:
    """Those of `names` that `folder` does not have, and any file there that is not its size."""
    present = files.listing(folder)
    cut = [name for name, size in present.items() if sizes.get(name, size) != size]
    others = (name for name in names if name not in present)
    return cut + [name for name in others if files.size_of(folder / name) != sizes.get(name, -1)]


def require_inside(what: str, names: Iterable[str]) -> None:
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ModelError(f"The name {name!r} in {what} lies outside its folder.", "Remove it.")


def download_all(
    what: str,
    folder: Path,
    sizes: files.Listing,
    download: Callable[[str, Transfer], object],
    *,
    names: Sequence[str] | None = None,
    beside: Path | None = None,
) -> None:
    """Download the files that `folder` lacks, or those of them in `names`, several at once.

    The lock and the unfinished files are kept next to `folder`, or next to `beside`.
    """
    wanted, target = dict.fromkeys(sizes if names is None else names), beside or folder

    def is_done() -> bool:
        return not lacking(folder, sizes, wanted)

    with disks.disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if is_done():
            return
        with staging.build_lock(target, is_done), staging.private_folder(target) as private:
            for path in (folder / name for name in lacking(folder, sizes, ())):
                logger.warning("%s is not the size that is on record; fetching it again.", path)
                path.unlink(missing_ok=True)
            if not (missing := [name for name in lacking(folder, sizes, wanted) if name in wanted]):
                return
            total, started = sum(sizes[name] for name in missing), time.monotonic()
            disks.require_space(folder, total, what)
            logger.info("Downloading %d files of %s (%s).", len(missing), what, gib(total))
            with terminal.progress(f"Downloading {what}", total) as advance:
                transfer = Transfer(private, total, advance)
                transfer.run(lambda name: download(name, transfer), missing)
    logger.info("Downloaded %s in %.1f s.", what, time.monotonic() - started)
