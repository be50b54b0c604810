"""Find and build entries in the worker's cache. An entry is either complete or absent."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from worker.host import disks
from worker.settings import Settings
from worker.storage import files, staging
from worker.storage.staging import digest as digest

FORMAT = "v1"
_MANIFEST = ".complete.json"


def lasting_roots(settings: Settings) -> list[Path]:
    """Return the cache folders that should outlive the container.

    These are CACHE_DIR, if it is set, and a folder on the network volume, if one is mounted.
    """
    roots = [settings.cache_dir] if settings.cache_dir else []
    return roots + ([settings.base_path / "llm-worker"] if settings.base_path.is_dir() else [])


def _roots(settings: Settings) -> list[Path]:
    return [*lasting_roots(settings), *disks.default_caches(settings, "llm-worker")]


def places(settings: Settings, entry: str) -> list[Path]:
    """Return every path at which a cache entry may be, starting with the Docker image's copy."""
    return [root / FORMAT / entry for root in (settings.baked_dir, *_roots(settings))]


def writable_place(settings: Settings, entry: str) -> Path:
    """Return the path at which a new cache entry is to be written."""
    return disks.first_writable(_roots(settings), "cache") / FORMAT / entry


def find(settings: Settings, entry: str, stamp: str = "") -> Path | None:
    """Return the folder of a complete entry, or None. `build_once` explains `stamp`."""
    return next((place for place in places(settings, entry) if _is_complete(place, stamp)), None)


def build_once(
    settings: Settings, entry: str, build: Callable[[Path], None], *, stamp: str = ""
) -> Path:
    """Return the entry's folder. If the entry does not exist yet, `build` fills it first.

    The entry is built under a temporary name and then renamed, and its manifest is checked on every
    use. That is safe even on volumes without locks. `stamp` identifies the input where the entry's
    name does not: an entry that was built with another stamp is built again.
    """
    if found := find(settings, entry, stamp):
        staging.sweep(found.parent)
        return found
    target = writable_place(settings, entry)
    with disks.disk_errors(target), staging.build_lock(target, lambda: _is_complete(target, stamp)):
        if _is_complete(target, stamp):
            return target
        with staging.private_folder(target) as partial:
            sweep(settings)
            build(partial)
            _write_manifest(partial, stamp)
            staging.require_not_removed(partial)
            try:
                if target.exists() and not _is_complete(target, stamp):
                    with contextlib.suppress(FileNotFoundError):
                        staging.remove(target)
                partial.rename(target)
            except OSError:
                # The error is harmless if another worker finished the entry first.
                if not _is_complete(target, stamp):
                    raise
    return target


def identity(folder: Path) -> str:
    """Return a key that changes whenever the content of the entry in `folder` does."""
    stamp = _manifest(folder).get("stamp")
    return digest(folder.name, stamp) if stamp else folder.name


def sweep(settings: Settings) -> None:
    """Remove the temporary files that killed workers left in any cache, for any model."""
    folders = [(root / FORMAT, kind) for root in _roots(settings) for kind in ("*/", "s3/*/")]
    folders += [(root, "*/llm-worker") for root in disks.hub_caches(settings)]
    for root, pattern in folders:
        with contextlib.suppress(OSError):
            for folder in root.glob(pattern):
                staging.sweep(folder)


def overlay(settings: Settings, contents: dict[str, bytes]) -> Path:
    """Return a cache folder that holds exactly the files in `contents`, which maps names to bytes.

    The folder is used for a changed copy of a tokenizer.
    """
    entry = f"tokenizers/{content_key(contents)}"
    return build_once(settings, entry, lambda folder: write_files(folder, contents))


def content_key(contents: Mapping[str, bytes]) -> str:
    """Return a cache key for these file names and contents."""
    return digest({name: hashlib.sha256(data).hexdigest() for name, data in contents.items()})


def write_files(folder: Path, contents: Mapping[str, bytes | Path]) -> None:
    """Write files into `folder`. `contents` maps a relative name to bytes, or to a file to copy."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, folder / name)
        else:
            (folder / name).write_bytes(content)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that readers see either the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = staging.private_name(path)
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_manifest(folder: Path, stamp: str) -> None:
    """Flush the files in `folder` to disk, then record their sizes, which marks it complete."""
    sizes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[str(path.relative_to(folder))] = path.stat().st_size
    # An archive that was packed from a cache entry brings an old manifest, which must not be
    # listed.
    sizes.pop(_MANIFEST, None)
    manifest = {"files": sizes} | ({"stamp": stamp} if stamp else {})
    (folder / _MANIFEST).write_text(json.dumps(manifest))


def _manifest(folder: Path) -> Any:
    return json.loads((folder / _MANIFEST).read_bytes())


def _is_complete(folder: Path, stamp: str) -> bool:
    try:
        manifest = _manifest(folder)
        sizes = manifest["files"].items()
        is_current = not stamp or manifest.get("stamp", stamp) == stamp
        return is_current and all(files.size_of(folder / name) == size for name, size in sizes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
