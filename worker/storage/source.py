"""`Source`, which stands for a model's files wherever they come from, and downloading them.

The configs, tokenizer files and code are always on disk. Weights are fetched on request.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from worker import terminal
from worker.errors import ModelError, gib
from worker.host import disks
from worker.log import logger
from worker.storage import files, partial_file, staging
from worker.storage.transfer import Transfer


@dataclass
class Source:
    name: str
    variable: str  # The setting that gave the name, for messages.
    folder: Path
    listing: files.Listing  # Every file at the origin, whether it is in `folder` yet or not.
    revision: str | None = None  # Identifies this version of the files. None for a local folder.
    pipeline_tag: str | None = None
    # Downloads the named files, and returns the folder that holds them.
    download: Callable[[Sequence[str]], Path] | None = None
    # Returns part of a remote file, given the file's name, a start offset and a length.
    read_range: Callable[[str, int, int], bytes] | None = None
    repair_key: str | None = None  # Replaces `revision` as the files' identity after a repair.
    # Returns the tensor headers of weight files, for use before those files are local.
    read_headers: Callable[[Sequence[str]], Mapping[str, Any]] | None = None
    subfolder: str = ""  # The folder of a repository or an archive that this source stands for.
    healed: str = ""  # Changes whenever damaged files of this source are replaced.
    # Where "`name`/subfolder" would be no valid location, a form of the name for which it is.
    address: str = ""
    made_from: str | None = None  # The base model that a Hub repository's card names.

    @property
    def identity(self) -> str | None:
        """A key that changes whenever the files do. None for a local folder."""
        parts = self.subfolder, self.healed
        varied = staging.digest(self.revision, *parts) if any(parts) else None
        return self.repair_key or varied or self.revision

    def json(self, name: str) -> dict[str, Any]:
        return files.read_json(self.folder / name)

    def fetch(self, names: Sequence[str]) -> None:
        """Download the files `names`, unless they are on disk already.

        `self.folder` changes if the files cannot be written to the current folder.
        """
        if self.download and lacking(self.folder, self.listing, names):
            self.folder = self.download([*files.small(self.listing), *names])

    def is_complete(self, load_format: str | None) -> bool:
        """Whether the configs, tokenizer, code and weights are all on disk at their full size.

        `load_format` selects the weight files. If it is None, the weights are not checked.
        """
        if lacking(self.folder, self.listing, files.small(self.listing)):
            return False
        if load_format is None:
            return True
        try:
            weights = self.served_weights(load_format)
        except ModelError:  # The index of the weights is damaged.
            return False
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
    """Return the files that have to be downloaded into `folder`.

    These are the missing files among `names`, and every file whose size differs from `sizes`.
    """
    existing = files.listing(folder)
    wrong_size = [name for name, size in existing.items() if sizes.get(name, size) != size]
    # `files.listing` goes only two levels deep, so a file that it omits may still exist.
    others = [name for name in names if name not in existing]
    return wrong_size + [n for n in others if files.size_of(folder / n) != sizes.get(n, -1)]


def require_inside(what: str, names: Iterable[str]) -> None:
    """Refuse file names that would lead out of the download folder."""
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
    reserve: Callable[[int], object] | None = None,
) -> None:
    """Download the files that `folder` lacks, several at once. `names` limits which ones.

    The lock and the unfinished files are kept next to `folder`, or next to `beside` if given.
    `reserve` is told how many bytes are needed, so that it can make room.
    """
    wanted, target = dict.fromkeys(sizes if names is None else names), beside or folder

    def is_done() -> bool:
        return not lacking(folder, sizes, wanted)

    with disks.disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if is_done():
            return
        with (
            staging.build_lock(target, is_done) as is_locked,
            staging.private_folder(target) as temporary,
        ):
            for path in (folder / name for name in lacking(folder, sizes, ())):
                logger.warning("%s is not the size that is on record; fetching it again.", path)
                path.unlink(missing_ok=True)
            if not (missing := [name for name in lacking(folder, sizes, wanted) if name in wanted]):
                return
            total, started = sum(sizes[name] for name in missing), time.monotonic()
            if is_locked:
                staging.recover_unfinished(target)
            needed = total - sum(_take_unfinished(temporary, name, sizes[name]) for name in missing)
            if reserve:
                reserve(needed)
            else:
                disks.require_space(folder, needed, what)
            logger.info("Downloading %d files of %s (%s).", len(missing), what, gib(total))
            with terminal.progress(f"Downloading {what}", total) as advance:
                transfer = Transfer(temporary, total, advance)
                transfer.run(lambda name: download(name, transfer), missing)
    logger.info("Downloaded %s in %.1f s.", what, time.monotonic() - started)


def _take_unfinished(temporary: Path, name: str, size: int) -> int:
    """Move an earlier attempt's part of a file into `temporary`, and return that part's size."""
    folder = partial_file.folder_name(name, size)
    with contextlib.suppress(OSError):
        return partial_file.bytes_in((temporary.parent / folder).rename(temporary / folder))
    return 0
