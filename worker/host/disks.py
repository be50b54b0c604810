"""Which folders can be written to, and whether they have room."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from worker.errors import HostError, ModelError, gib
from worker.log import logger
from worker.settings import Settings

_MORE_DISK = "Give the container or the volume more disk, or set CACHE_DIR and DOWNLOAD_DIR."


def hub_caches(settings: Settings) -> list[Path]:
    """The Hub caches that may be written to, in order of preference."""
    volume = settings.base_path / "huggingface-cache" / "hub"
    roots = [
        settings.download_dir,
        settings.hf_hub_cache,
        settings.hf_home and settings.hf_home / "hub",
        volume if settings.base_path.is_dir() else None,
        Path("/data/hub") if settings.tgi_launch and Path("/data").is_dir() else None,
        Path.home() / ".cache" / "huggingface" / "hub",
    ]
    return [root for root in roots if root]


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def first_writable(candidates: Sequence[Path], purpose: str) -> Path:
    """The first folder that can be written to, the temporary directory as a last resort."""
    for folder in (*candidates, Path(tempfile.gettempdir(), f"llm-worker-{os.getuid()}", purpose)):
        if is_writable(folder):
            if folder != candidates[0]:
                logger.warning("%s is not writable; using %s instead.", candidates[0], folder)
            return folder
    raise HostError(f"Neither {candidates[0]} nor the temporary directory is writable.", _MORE_DISK)


def require_space(folder: Path, needed: int, what: str) -> None:
    disk = shutil.disk_usage(folder)
    if needed > disk.free:
        # A disk that could never hold it is the endpoint's fault; a full one is this host's.
        error = ModelError if needed > disk.total else HostError
        raise error(
            f"Too little disk: {what} needs {gib(needed)}, and {folder} has {gib(disk.free)} free.",
            _MORE_DISK,
        )


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries written in Rust pass on the message but not the number.
        full = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if any(message in str(error) for message in full):
            raise HostError(f"The disk filled up while writing {folder}.", _MORE_DISK) from None
        raise
