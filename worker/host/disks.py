"""Which folders can be written to, and whether they have room."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from worker.config import inferred
from worker.errors import HostError, ModelError, StartupError, gib
from worker.log import causes, logger
from worker.settings import Settings

_MORE_DISK = "Give the container or the volume more disk, or set CACHE_DIR and DOWNLOAD_DIR."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
_BAD_PATH = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class NoRoom(HostError):
    """A disk has too little room."""


class DiskFull(NoRoom):
    """Writing in `folder` has failed because its disk is full, or its quota is used up."""

    folder: Path


class UnusablePath(ModelError):
    """This user may not read or write a path, or something else is in its place."""


def default_caches(settings: Settings, name: str) -> list[Path]:
    """Return the folders to try, best first, for a cache whose folder the user has not set.

    SageMaker mounts an instance's large volume at /tmp, and the home folder is on a small one.
    """
    home, environ = Path.home() / ".cache" / name, settings.environ
    on_volume = inferred.looks_like_sagemaker(environ) or (
        inferred.may_be_sagemaker(environ) and _temporary_disk_is_larger()
    )
    return [_temporary() / name, home] if on_volume else [home]


def _temporary() -> Path:
    user = "" if sys.platform == "win32" else os.getuid()  # Windows has a folder for each user.
    return Path(tempfile.gettempdir(), f"llm-worker-{user}")


def _temporary_disk_is_larger() -> bool:
    folder = Path(tempfile.gettempdir())
    homes = (Path.home() / ".cache/huggingface", Path.home() / ".cache", Path.home(), Path("/"))
    home = next(filter(Path.is_dir, homes))
    in_memory = any(
        mount.fstype == "tmpfs" and mount.mountpoint == str(folder)
        for mount in psutil.disk_partitions(all=True)
    )
    return not in_memory and shutil.disk_usage(folder).total > shutil.disk_usage(home).total


def hub_caches(settings: Settings) -> list[Path]:
    """Return the folders to try, best first, for downloads from the Hugging Face Hub."""
    volume = settings.base_path / "huggingface-cache" / "hub"
    roots = [
        settings.download_dir,
        settings.hf_hub_cache,
        settings.hf_home and settings.hf_home / "hub",
        volume if settings.base_path.is_dir() else None,
        Path("/data/hub") if settings.tgi_launch and Path("/data").is_dir() else None,
        *default_caches(settings, "huggingface/hub"),
    ]
    return [root for root in roots if root]


def is_writable(folder: Path) -> bool:
    return _try_to_write(folder) is None


def is_full(folder: Path) -> bool:
    """Whether not even an empty file can be created in `folder`, for lack of room."""
    error = _try_to_write(folder)
    return error is not None and error.errno in _NO_ROOM


def _try_to_write(folder: Path) -> OSError | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error
    return None


def first_writable(candidates: Sequence[Path], purpose: str) -> Path:
    """Return the first writable folder of `candidates`, or else one in the temporary directory."""
    for folder in (*candidates, _temporary() / purpose):
        if is_writable(folder):
            if folder != candidates[0]:
                logger.warning("%s is not writable; using %s instead.", candidates[0], folder)
            return folder
    raise HostError(f"Neither {candidates[0]} nor the temporary directory is writable.", _MORE_DISK)


def require_space(folder: Path, needed: int, what: str) -> None:
    disk = shutil.disk_usage(folder)
    if needed > disk.free:
        # A disk that is too small is too small on every host, so that error is permanent. A disk
        # that is only full may have room on another host.
        error = ModelError if needed > disk.total else NoRoom
        raise error(
            f"Too little disk: {what} needs {gib(needed)}, and {folder} has {gib(disk.free)} free.",
            _MORE_DISK,
        )


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Give a cause and a remedy to errors from a full disk, or from a path that cannot be used."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        cause = f"The disk filled up while writing {folder}."
        if any(_has_errno(one, _NO_ROOM) for one in causes(error)):
            (full := DiskFull(cause, _MORE_DISK)).folder = folder
            raise full from None
        if any(_has_errno(one, [errno.EFBIG]) for one in causes(error)):
            raise HostError(cause, _MORE_DISK) from None
        if isinstance(error, OSError) and error.errno in (*_NOT_ALLOWED, *_BAD_PATH):
            path, mend = Path(str(error.filename2 or error.filename or folder)), "Rename or remove"
            # If the file could not be created, the message names the nearest folder that exists.
            if error.errno in _NOT_ALLOWED:
                path = next(filter(os.path.lexists, (path, *path.parents)), path)
                mend = "Give this user access to"
            raise UnusablePath(
                f"Cannot use {path}: {error.strerror}.",
                f"{mend} it. If it lies in a cache, you can instead set CACHE_DIR and DOWNLOAD_DIR "
                "to folders that are writable.",
            ) from None
        raise


def _has_errno(error: BaseException, numbers: Sequence[int]) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in numbers
    # Libraries written in Rust or C++ give no error number, only the system's text for it.
    return any(os.strerror(number) in str(error) for number in numbers)
