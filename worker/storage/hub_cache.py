"""Read and write huggingface_hub's cache layout, which RunPod and worker-vllm use too.

Beside each snapshot that the worker downloads, it keeps a record of the repository's files, their
sizes and their hashes. With the record, a later start can tell that no file is missing or truncated
without asking the Hub.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from worker.errors import ModelError
from worker.host import disks
from worker.settings import Settings
from worker.storage import cache, files, staging

_ESSENTIAL_NAME = re.compile("config|params|model|modules|token|vocab|merges|template")
_MAX_CHECKED_BYTES = 2**20  # Reading more to check a file would slow each start.


def folder_name(name: str) -> str:
    return "models--" + name.replace("/", "--")


def repositories(settings: Settings, name: str) -> Iterator[Path]:
    """Yield the repository's folder in each cache, starting with the cache in the Docker image.

    The letter case of the repository's name is ignored.
    """
    roots = [settings.baked_dir / "hub", *disks.hub_caches(settings)]
    # Also search where other images keep their cache. worker-vllm points HF_HOME at the cache
    # folder itself, and older TGI images use /data.
    roots += [*(root / "hub" for root in roots), *filter(None, [settings.hf_home])]
    for root in dict.fromkeys(roots + ([Path("/data")] if settings.tgi_launch else [])):
        with contextlib.suppress(OSError):
            found = sorted(root.iterdir())
            yield from (repo for repo in found if repo.name.lower() == folder_name(name).lower())


def snapshot_of(repo: Path, revision: str) -> Path | None:
    """Return the cached snapshot for a branch, a tag or the start of a commit hash, or None."""
    ref = repo / "refs" / revision
    commit = _read_ref(ref) if ref.is_file() else revision
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        return None
    return next((repo / "snapshots").glob(f"{commit}*"), None)


def unnamed_snapshots(repo: Path) -> list[Path]:
    """Return the snapshots that no ref points to and that may belong to the main branch.

    RunPod's cached models can come without a `refs` folder.
    """
    named = {_read_ref(ref) for ref in (repo / "refs").rglob("*") if ref.is_file()}
    unnamed = [path for path in (repo / "snapshots").glob("*/") if path.name not in named]
    records = {path: read_record(path) for path in unnamed}
    return [p for p, record in records.items() if not record or record.get("revision") == "main"]


def _read_ref(ref: Path) -> str:
    return ref.read_text(errors="replace").strip()


def record_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "llm-worker" / f"{snapshot.name}.json"


def read_record(snapshot: Path) -> dict[str, Any] | None:
    """Return the record of a snapshot's files, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record: dict[str, Any] = json.loads(record_path(snapshot).read_bytes())
        if record["files"] and all(isinstance(size, int) for size in record["files"].values()):
            return record
    return None


def write_record(snapshot: Path, record: dict[str, Any]) -> None:
    if read_record(snapshot) != record:
        cache.write_atomically(record_path(snapshot), json.dumps(record))


def blob(snapshot: Path, etag: str) -> Path:
    return snapshot.parents[1] / "blobs" / etag


def link(snapshot: Path, name: str, etag: str) -> None:
    """Link `name` in the snapshot to its blob. On a volume without links, move the blob there."""
    path, partial = snapshot / name, staging.private_name(record_path(snapshot))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.symlink_to(os.path.relpath(blob(snapshot, etag), path.parent))
    except OSError:
        partial = blob(snapshot, etag)
    partial.replace(path)


def remove_file(snapshot: Path, path: Path) -> None:
    """Remove a snapshot's file. If it links to a blob, remove the blob and leave the link dead."""
    target = blob(snapshot, path.readlink().name) if path.is_symlink() else path
    (target if target.resolve() == path.resolve() else path).unlink(missing_ok=True)


def sweep(repo: Path) -> None:
    """Remove the unfinished files that killed downloads left in a repository's cache folder.

    This covers both the worker's temporary files and huggingface_hub's `.incomplete` files.
    """
    staging.sweep(repo / "llm-worker")
    staging.sweep(repo / "refs")
    staging.remove_stale_files((repo / "blobs").glob("*.incomplete"))


def seems_damaged(path: Path) -> bool:
    """Whether a file is damaged, judging by its content alone.

    This is used for snapshots that another tool downloaded, which have no record of file sizes.
    """
    try:
        size = path.stat().st_size
        if path.suffix == ".safetensors":
            files.safetensors_header(path)
        if not _ESSENTIAL_NAME.search(path.name):
            return False
        if size > _MAX_CHECKED_BYTES:
            return path.suffix == ".json" and not _tail(path).endswith((b"}", b"]"))
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.is_symlink() and re.fullmatch("[0-9a-f]{40}", name := path.readlink().name):
            # The Hub names the blob of a small file after its git hash.
            return name != hashlib.sha1(b"blob %d\0%b" % (size, path.read_bytes())).hexdigest()
    except (OSError, ValueError, ModelError):
        return True
    return not size


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-64, os.SEEK_END)
        return file.read().rstrip()
