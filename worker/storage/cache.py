"""The worker's cache folders. An entry is either complete or absent."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from worker.host import disks
from worker.host.disks import disk_errors, first_writable
from worker.settings import Settings
from worker.storage import files, staging
from worker.storage.staging import digest as digest

FORMAT = "v1"
_MANIFEST = ".complete.json"


def lasting_roots(settings: Settings) -> list[Path]:
    """Our cache folders that outlive the container, as far as we can tell."""
    roots = [settings.cache_dir] if settings.cache_dir else []
    return roots + ([settings.base_path / "llm-worker"] if settings.base_path.is_dir() else [])


def _roots(settings: Settings) -> list[Path]:
    return [*lasting_roots(settings), *disks.default_caches(settings, "llm-worker")]


def places(settings: Settings, entry: str) -> list[Path]:
    """Everywhere that an entry of our cache may be, the image's own copy first."""
    return [root / FORMAT / entry for root in (settings.baked_dir, *_roots(settings))]


def writable_place(settings: Settings, entry: str) -> Path:
    return first_writable(_roots(settings), "cache") / FORMAT / entry


def find(settings: Settings, entry: str, stamp: str = "") -> Path | None:
    return next((place for place in places(settings, entry) if _is_whole(place, stamp)), None)


def build_once(
    settings: Settings, entry: str, build: Callable[[Path], None], *, stamp: str = ""
) -> Path:
    """Return the entry's folder, having `build` fill it first if nobody has yet.

    Safety comes from building under a private name and renaming, with a manifest that is checked
    on every use, so it also holds on volumes without locks. An entry that was built with another
    `stamp` is built again.
    """
    if found := find(settings, entry, stamp):
        staging.sweep(found.parent)
        return found
    target = writable_place(settings, entry)
    with disk_errors(target), staging.build_lock(target, lambda: _is_whole(target, stamp)):
        if _is_whole(target, stamp):
            return target
        with staging.private_folder(target) as partial:
            sweep(settings)
            build(partial)
            _seal(partial, stamp)
            staging.require_not_removed(partial)
            try:
                if target.exists() and not _is_whole(target, stamp):
                    with contextlib.suppress(FileNotFoundError):
                        staging.remove(target)
                partial.rename(target)
            except OSError:
                if not _is_whole(target, stamp):  # Otherwise another worker got there first.
                    raise
    return target


def identity(folder: Path) -> str:
    """Changes whenever an entry's content does."""
    stamp = _manifest(folder).get("stamp")
    return digest(folder.name, stamp) if stamp else folder.name


def sweep(settings: Settings) -> None:
    """Free the room that killed workers took, whatever model they were working on."""
    folders = [(root / FORMAT, kind) for root in _roots(settings) for kind in ("*/", "s3/*/")]
    folders += [(root, "*/llm-worker") for root in disks.hub_caches(settings)]
    for root, pattern in folders:
        with contextlib.suppress(OSError):
            for folder in root.glob(pattern):
                staging.sweep(folder)


def overlay(settings: Settings, contents: dict[str, bytes]) -> Path:
    """Return a cache folder that holds exactly these small files, given by relative name."""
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
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = staging.private_name(path)
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _seal(folder: Path, stamp: str) -> None:
    sizes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[str(path.relative_to(folder))] = path.stat().st_size
    sizes.pop(_MANIFEST, None)  # An archive that was packed from a cache entry has one.
    manifest = {"files": sizes} | ({"stamp": stamp} if stamp else {})
    (folder / _MANIFEST).write_text(json.dumps(manifest))


def _manifest(folder: Path) -> Any:
    return json.loads((folder / _MANIFEST).read_bytes())


def _is_whole(folder: Path, stamp: str) -> bool:
    try:
        manifest = _manifest(folder)
        sizes = manifest["files"].items()
        is_current = not stamp or manifest.get("stamp", stamp) == stamp
        return is_current and all(files.size_of(folder / name) == size for name, size in sizes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
