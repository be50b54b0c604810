"""The Hub's cache layout, which RunPod's cached models and worker-vllm's volumes share with us.

Beside a snapshot we keep a record of the repository's files and sizes. It tells a later start that
nothing is missing or cut, without asking the Hub.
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

_MATTERS = re.compile("config|params|model|modules|token|vocab|merges|template")
_READ_WHOLE_BYTES = 2**20  # Reading more to check a file would slow each start.


def folder_name(name: str) -> str:
    return "models--" + name.replace("/", "--")


def repositories(settings: Settings, name: str) -> Iterator[Path]:
    """This repository's folder in each cache, in any letter case; the image's own first."""
    roots = [settings.baked_dir / "hub", *disks.hub_caches(settings)]
    # worker-vllm points HF_HOME at the cache itself, and older TGI images keep theirs in /data.
    roots += [*(root / "hub" for root in roots), *filter(None, [settings.hf_home])]
    for root in dict.fromkeys(roots + ([Path("/data")] if settings.tgi_launch else [])):
        with contextlib.suppress(OSError):
            found = sorted(root.iterdir())
            yield from (repo for repo in found if repo.name.lower() == folder_name(name).lower())


def snapshot_of(repo: Path, revision: str) -> Path | None:
    ref = repo / "refs" / revision
    commit = _text(ref) if ref.is_file() else revision
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        return None
    return next((repo / "snapshots").glob(f"{commit}*"), None)


def unnamed_snapshots(repo: Path) -> list[Path]:
    """Those that may be the main branch's: RunPod's cached models can come without `refs`."""
    named = {_text(ref) for ref in (repo / "refs").rglob("*") if ref.is_file()}
    return [
        snapshot
        for snapshot in (repo / "snapshots").glob("*/")
        if snapshot.name not in named
        and (not (record := read_record(snapshot)) or record.get("revision") == "main")
    ]


def _text(ref: Path) -> str:
    return ref.read_text(errors="replace").strip()


def record_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "llm-worker" / f"{snapshot.name}.json"


def read_record(snapshot: Path) -> dict[str, Any] | None:
    """None also for a damaged one."""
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
    """Make a blob appear in the snapshot."""
    path, partial = snapshot / name, staging.private_name(record_path(snapshot))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.symlink_to(os.path.relpath(blob(snapshot, etag), path.parent))
    except OSError:  # A volume without links.
        partial = blob(snapshot, etag)
    partial.replace(path)


def sweep(repo: Path) -> None:
    """Remove what killed downloads left, ours and huggingface_hub's own."""
    staging.sweep(repo / "llm-worker")
    staging.sweep(repo / "refs")
    staging.remove_stale_files((repo / "blobs").glob("*.incomplete"))


def seems_damaged(path: Path) -> bool:
    """For a snapshot without a record: whether a file shows by itself that it has been cut."""
    try:
        size = path.stat().st_size
        if path.suffix == ".safetensors":
            files.safetensors_header(path)
        if not _MATTERS.search(path.name):
            return False
        if size > _READ_WHOLE_BYTES:
            return path.suffix == ".json" and not _tail(path).endswith((b"}", b"]"))
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.is_symlink() and re.fullmatch("[0-9a-f]{40}", name := path.readlink().name):
            # The Hub names a small file's blob as git does.
            return name != hashlib.sha1(b"blob %d\0%b" % (size, path.read_bytes())).hexdigest()
    except (OSError, ValueError, ModelError):
        return True
    return not size


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-64, os.SEEK_END)
        return file.read().rstrip()
