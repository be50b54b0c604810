"""Find the hashes of a Hub repository's files, and check cached snapshots against them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, checksums, hub_cache, usage


def listed(info: Any) -> dict[str, str]:
    """Return the hashes in the Hub's `ModelInfo`, by file name. A mirror may give none."""
    found = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id for f in info.siblings or ()}
    return {name: value for name, value in found.items() if value and str(value).isalnum()}


def expected(
    settings: Settings, record: dict[str, Any], name: str, etag: str | None, size: int
) -> checksums.Expected:
    """Return the checksums of the file `name`, from its snapshot's record or from its ETag."""
    if settings.hash_checks == "off":
        return ()
    if not (found := checksums.from_hub(etag, record.get("hashes", {}).get(name), size)):
        logger.warning("No hash is known for %s, so only its size is checked.", name)
    return found


def remove_damaged_files(
    settings: Settings,
    repo: str,
    snapshot: Path,
    record: dict[str, Any],
    ask_for_etag: Callable[[str], str | None] = lambda name: None,
) -> None:
    """Remove each file of a snapshot that does not have its hash, so that it is downloaded again.

    `ask_for_etag` is called for a file whose hash is neither in `record` nor the name of its blob.
    """

    def checksums_of(name: str) -> checksums.Expected:
        path = snapshot / name
        etag = path.readlink().name if path.is_symlink() else None
        if not (etag or name in record.get("hashes", {})):
            etag = ask_for_etag(name)
        return expected(settings, record, name, etag, path.stat().st_size)

    with disks.disk_errors(snapshot):
        names = record.get("files") or usage.files_in(snapshot)
        if damaged := checksums.damaged(snapshot, names, checksums_of):
            cache.note_healing(settings, repo.lower())
        for path in damaged:
            hub_cache.remove_file(snapshot, path)
