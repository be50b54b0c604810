"""Tell an adapter whose upload has ended from one that is still being uploaded.

A folder and S3 take an adapter's files one at a time, and nothing marks the last. Between two of
them, a new config can lie beside the old weights, or the reverse. Such a pair passes every check
and gives wrong answers, so it is recognized by the times at which its files were written.
"""

import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from worker.errors import HostError, ModelError
from worker.storage import files
from worker.storage.adapter_source import CONFIG, NoSuchAdapter, Version

UPLOAD_SECONDS = 300  # How long the rest of an upload is waited for.
_ONE_UPLOAD_SECONDS = 60  # A config that is this much newer than the weights is of a later upload.
_FRESH_SECONDS = 2  # S3 gives times in whole seconds, and its clock is not ours.
_QUIET_SECONDS = 0.5  # Fresh files must stay unchanged for this long.


class Unfinished(HostError):
    def __init__(self, cause: str, remedy: str = "Try again once the upload has ended.") -> None:
        super().__init__(cause, remedy)


def require_both_files(new: Version, previous: Version | None, config_wait: float) -> None:
    """Raise `Unfinished` if the config or the weights of `new` seem still to be on their way.

    `previous` is the version that was served last. New weights wait `config_wait` seconds for a
    new config.
    """
    if new.age > UPLOAD_SECONDS or (previous and previous.key == new.key):
        return
    if not (times := _times(new)):
        lacking = files.ADAPTER_WEIGHTS[0] if CONFIG in new.files else CONFIG
        raise Unfinished(f"The adapter {new.name} has no {lacking} yet.")
    config_at, weights_at = times
    if not (before := previous and _times(previous)):
        awaits_weights = config_at - weights_at > _ONE_UPLOAD_SECONDS
    else:
        assert previous
        config_is_new, weights_are_new = (_is_new(new, previous, name) for name in _pair(new))
        if weights_are_new and not config_is_new and new.age < config_wait:
            raise Unfinished(f"The adapter {new.name} has new weights, but no new {CONFIG} yet.")
        # A config that was written closer to the weights than the one before completes them.
        completes = abs(config_at - weights_at) < abs(before[0] - weights_at)
        differs = new.files[CONFIG].stamp != previous.files[CONFIG].stamp
        awaits_weights = differs and not weights_are_new and not completes
    if awaits_weights:
        raise Unfinished(
            f"The adapter {new.name} has a new {CONFIG}, but no new weights yet.",
            f"Upload the weights too. Without them, the config counts after {UPLOAD_SECONDS} s.",
        )


def download(version: Version, folder: Path, look_again: Callable[[], Version]) -> None:
    """Copy the version into `folder`. Raises `Unfinished` if it is still changing."""
    quiet_at = time.monotonic() + (_QUIET_SECONDS if version.age < _FRESH_SECONDS else 0)
    changed = Unfinished(f"The adapter {version.name} changed while it was read.")
    try:
        version.download(folder)
        if any(file.written_at for file in version.files.values()):
            time.sleep(max(quiet_at - time.monotonic(), 0))
            if look_again().key != version.key:
                raise changed
    except (FileNotFoundError, NoSuchAdapter):
        raise changed from None


def require_whole(version: Version, folder: Path) -> None:
    """Raise if a file of the copy in `folder` is cut short: `Unfinished`, if it is recent."""
    try:
        _read_ends(folder, version)
    except ModelError as error:
        if version.age < UPLOAD_SECONDS:
            raise Unfinished(error.cause) from None
        raise ModelError(error.cause, "Upload it again.") from None


def _read_ends(folder: Path, version: Version) -> None:
    for name in version.files:
        path = folder / name
        if name.endswith(".json") and name != "tokenizer.json":  # That one is slow to parse.
            files.read_json(path)
        elif name.endswith(".safetensors"):
            files.safetensors_header(path)
        elif name in files.ADAPTER_WEIGHTS:
            with path.open("rb") as file:  # torch saves a zip file, whose index comes last.
                if file.read(2) in (b"PK", b"") and not zipfile.is_zipfile(file):
                    raise ModelError(f"{path} is cut short or damaged.")


def _pair(version: Version) -> list[str]:
    """Return the names of the config and of the weights, as far as the version has them."""
    return [*{CONFIG} & version.files.keys(), *files.adapter_weights(version.sizes)]


def _times(version: Version) -> list[float] | None:
    times = [version.files[name].written_at for name in _pair(version)]
    return times if len(times) == 2 else None


def _is_new(new: Version, previous: Version, name: str) -> bool:
    """Whether the file has been written since `previous`, even if with the same content."""
    return new.files[name] != previous.files.get(name)
