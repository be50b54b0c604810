"""The worker's cache folders. An entry is either complete or absent."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import filelock
import psutil

from worker.errors import ModelError
from worker.host.disks import disk_errors, first_writable
from worker.model import files
from worker.settings import Settings

FORMAT = "v1"
_MANIFEST = ".complete.json"
_ABANDONED_SECONDS = 3600


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def lasting_roots(settings: Settings) -> list[Path]:
    """Our cache folders that outlive the container, as far as we can tell."""
    roots = [settings.cache_dir] if settings.cache_dir else []
    return roots + ([settings.base_path / "llm-worker"] if settings.base_path.is_dir() else [])


def _roots(settings: Settings) -> list[Path]:
    return [*lasting_roots(settings), Path.home() / ".cache" / "llm-worker"]


def places(settings: Settings, entry: str) -> list[Path]:
    """Everywhere that an entry of our cache may be, the image's own copy first."""
    return [root / FORMAT / entry for root in (settings.baked_dir, *_roots(settings))]


def writable_place(settings: Settings, entry: str) -> Path:
    return first_writable(_roots(settings), "cache") / FORMAT / entry


def find(settings: Settings, entry: str) -> Path | None:
    return next(filter(_is_whole, places(settings, entry)), None)


def build_once(settings: Settings, entry: str, build: Callable[[Path], None]) -> Path:
    """Return the entry's folder, having `build` fill it first if nobody has yet.

    The lock only saves work. Safety comes from building under a private name and renaming, with a
    manifest that is checked on every use, so it also holds on volumes without locks.
    """
    if found := find(settings, entry):
        return found
    target = writable_place(settings, entry)
    target.parent.mkdir(parents=True, exist_ok=True)
    with disk_errors(target), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(f"{target}.lock"))
        if _is_whole(target):
            return target
        _sweep(target.parent)
        partial = _private_name(target)
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        partial.mkdir()
        build(partial)
        _seal(partial)
        if target.exists() and not _is_whole(target):
            damaged = target.rename(_private_name(target))
            shutil.rmtree(damaged, ignore_errors=True)
        try:
            partial.rename(target)
        except OSError:
            if not _is_whole(target):  # Otherwise another worker got there first.
                raise
    return target


def overlay(settings: Settings, contents: dict[str, bytes]) -> Path:
    """A folder with exactly these small files."""

    def write(folder: Path) -> None:
        for name, data in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    key = digest({name: hashlib.sha256(data).hexdigest() for name, data in contents.items()})
    return build_once(settings, f"tokenizers/{key}", write)


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _private_name(path)
    partial.write_text(text)
    partial.replace(path)


def _private_name(target: Path) -> Path:
    owner = f"{digest(socket.gethostname())}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    return target.with_name(f".partial-{owner}")


def _sweep(parent: Path) -> None:
    """Remove what killed builders left behind."""
    for partial in parent.glob(".partial-*"):
        _, host, pid, _ = partial.name.split("-")
        with contextlib.suppress(OSError):
            touched = max(path.stat().st_mtime for path in (partial, *partial.rglob("*")))
            dead = host == digest(socket.gethostname()) and not psutil.pid_exists(int(pid))
            if dead or time.time() - touched > _ABANDONED_SECONDS:
                shutil.rmtree(partial)


def _seal(folder: Path) -> None:
    sizes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[str(path.relative_to(folder))] = path.stat().st_size
    (folder / _MANIFEST).write_text(json.dumps({"files": sizes}))


def _is_whole(folder: Path) -> bool:
    try:
        sizes = files.read_json(folder / _MANIFEST)["files"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, KeyError, ModelError):
        return False
