"""Find and build entries in the worker's cache. An entry is either complete or absent."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from worker.host import disks
from worker.settings import Settings
from worker.storage import checksums, files, room, staging, usage
from worker.storage.roots import FORMAT as FORMAT
from worker.storage.roots import cache_roots
from worker.storage.roots import lasting_roots as lasting_roots
from worker.storage.staging import digest as digest

_MANIFEST = ".complete.json"


def places(settings: Settings, entry: str) -> list[Path]:
    """Return every path at which a cache entry may be, starting with the Docker image's copy."""
    return [root / FORMAT / entry for root in (settings.baked_dir, *cache_roots(settings))]


def writable_place(settings: Settings, entry: str) -> Path:
    """Return the path at which a new cache entry is to be written."""
    return room.first_writable(settings, cache_roots(settings), "cache") / FORMAT / entry


def exists(settings: Settings, entry: str) -> bool:
    return any(_is_complete(place, "") for place in places(settings, entry))


def find(settings: Settings, entry: str, stamp: str = "") -> Path | None:
    """Return the folder of a complete entry, or None. `build_once` explains `stamp`.

    The entry is then not removed while this worker runs.
    """
    for place in filter(os.path.isdir, places(settings, entry)):
        usage.hold(place)
        if settings.hash_checks == "all" and _is_complete(place, stamp):
            _discard_if_damaged(settings, entry, place)
        if _is_complete(place, stamp):
            return place
    return None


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

    def build_unless_done() -> None:
        with staging.build_lock(target, lambda: _is_complete(target, stamp)):
            usage.hold(target)
            if _is_complete(target, stamp):
                return
            with staging.private_folder(target) as partial:
                sweep(settings)
                build(partial)
                _write_manifest(partial, stamp)
                staging.require_not_removed(partial)
                claim(settings, target.parents[entry.count("/")], target, usage.files_in(partial))
                _publish(partial, target, stamp)

    room.retry_if_full(settings, target, build_unless_done)
    return target


def _publish(partial: Path, target: Path, stamp: str) -> None:
    try:
        if target.exists() and not _is_complete(target, stamp):
            with contextlib.suppress(FileNotFoundError):
                staging.remove(target)
        partial.rename(target)
    except OSError:
        # The error is harmless if another worker finished the entry first.
        if not _is_complete(target, stamp):
            raise


def claim(settings: Settings, root: Path, entry: Path, names: Iterable[str]) -> None:
    """Call `usage.claim`, unless the entry is baked into the image, where it must stay."""
    if not entry.is_relative_to(settings.baked_dir):
        usage.claim(root, entry, names)


def note_healing(settings: Settings, name: str) -> None:
    """Record that files of the source `name` were damaged, which changes what `healed` returns."""
    write_atomically(writable_place(settings, f"healed/{digest(name)}"), uuid.uuid4().hex)


def healed(settings: Settings, name: str) -> str:
    """Return a text that changes each time that damaged files of the source `name` are replaced.

    It goes into cache keys, so that nothing made from the damaged files is used again.
    """
    notes = filter(os.path.isfile, places(settings, f"healed/{digest(name)}"))
    return "".join(note.read_text(errors="replace") for note in notes)


def _discard_if_damaged(settings: Settings, entry: str, folder: Path) -> None:
    recorded = _manifest(folder).get("crc32", {})
    if checksums.damaged(folder, recorded, lambda n: [checksums.Checksum("crc32", recorded[n])]):
        with disks.disk_errors(folder):
            note_healing(settings, entry)
            staging.remove(folder)


def identity(folder: Path) -> str:
    """Return a key that changes whenever the content of the entry in `folder` does."""
    stamp = _manifest(folder).get("stamp")
    return digest(folder.name, stamp) if stamp else folder.name


def sweep(settings: Settings) -> None:
    """Remove the temporary files that killed workers left in any cache, for any model."""
    folders = [(root / FORMAT, kind) for root in cache_roots(settings) for kind in ("*/", "s3/*/")]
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
    """Flush the files in `folder` to disk, then record them, which marks it complete."""
    sizes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[str(path.relative_to(folder))] = path.stat().st_size
    # An archive that was packed from a cache entry brings an old manifest, which must not be
    # listed.
    sizes.pop(_MANIFEST, None)
    # A link leads to a file of another entry, which is checked there.
    hashes = {
        name: checksums.crc32(folder / name) for name in sizes if not (folder / name).is_symlink()
    }
    manifest = {"files": sizes, "crc32": hashes} | ({"stamp": stamp} if stamp else {})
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
