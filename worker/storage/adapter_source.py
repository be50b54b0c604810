"""Find adapters by name under LORA_SOURCE, and copy them into a folder.

Nothing here uses the worker's caches. An adapter's copy belongs to the caller, who deletes it.
"""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from worker.errors import HostError, ModelError, SettingsError
from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import files, hub_client, hub_hashes, s3_client, staging
from worker.storage.source import download_all
from worker.storage.transfer import Retries, Transfer

CONFIG = "adapter_config.json"
_VARIABLE = "LORA_SOURCE"
# A name or a version. It has no slash and cannot begin with a dot, so it stays inside the source.
_PART = r"\w[\w.+-]{0,95}"
_NAME = re.compile(rf"(?P<name>{_PART})(@(?P<pin>{_PART}))?")
_OWNER = re.compile(r"(hf://|(?i:(https?://)?(huggingface|hf)\.co/))?(?P<owner>\w[\w.-]*)/?")
_RETRY_SECONDS = 2  # A caller is waiting, so a failed lookup is not retried for long.


class NoSuchAdapter(ModelError):
    """The source has no adapter of this name, or not this version of it."""


class File(NamedTuple):
    size: int
    stamp: str  # Changes whenever the file's content does.
    written_at: float = 0  # A Unix time, or 0 on the Hub, where a commit's files appear at once.


@dataclass(frozen=True)
class Version:
    """An adapter's files as they were when the source was asked."""

    name: str
    id: str  # A commit, the name of a subfolder, or else a hash of the files' stamps.
    files: Mapping[str, File]
    download: Callable[[Path], None]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: file.size for name, file in self.files.items()}

    @functools.cached_property
    def digest(self) -> str:
        return staging.digest({name: file.stamp for name, file in self.files.items()})[:12]

    @functools.cached_property
    def key(self) -> str:
        """Identifies this version among all adapters. It changes when a file's content does."""
        return f"{self.name}@{self.id}:{self.digest}"

    @property
    def age(self) -> float:
        """The seconds since the newest file was written."""
        return abs(time.time() - max(file.written_at for file in self.files.values()))


class AdapterSource(Protocol):
    description: str

    def find(self, asked: str, loaded: Version | None = None) -> Version:
        """Return the version that `NAME` or `NAME@VERSION` stands for, or raise `NoSuchAdapter`.

        `loaded` is returned if the caller pins that version and the source has replaced it.
        """

    def check(self) -> None:
        """Raise if the source is misconfigured."""


def of(settings: Settings) -> AdapterSource:
    given = settings.lora_source or ""
    if given.startswith("s3://"):
        return _Bucket(settings, given)
    if (path := Path(given).expanduser()).is_dir():
        return _Folder(path)
    if found := _OWNER.fullmatch(given):
        return _HubOwner(settings, found["owner"])
    raise SettingsError(
        f"{given} ({_VARIABLE}) is not a folder in this container.",
        "Give a mounted folder, an s3:// prefix, or an owner on the Hub, such as hf://my-org.",
    )


def _parse(asked: str) -> tuple[str, str | None]:
    # A file name has at most 255 bytes.
    if (found := _NAME.fullmatch(asked)) and len(asked.encode()) < 255:
        return found["name"], found["pin"]
    raise NoSuchAdapter("A name has only letters, digits and . _ + -, and then perhaps @VERSION.")


def _needed(listing: Mapping[str, File]) -> dict[str, File]:
    """Keep the adapter's weights, configs and tokenizer files, and no checkpoints or optimizer."""
    sizes = {name: file.size for name, file in listing.items() if "/" not in name}
    return {name: listing[name] for name in (*files.small(sizes), *files.adapter_weights(sizes))}


class _Tree:
    """A source whose adapters are folders. A pinned version may be a subfolder."""

    def find(self, asked: str, loaded: Version | None = None) -> Version:
        name, pin = _parse(asked)
        if pin and (kept := self._version(name, f"{name}/{pin}")):
            return replace(kept, id=pin)
        if not (current := self._version(name, name)):
            raise NoSuchAdapter("")
        if pin in (None, current.id):
            return current
        if loaded and loaded.digest == pin:
            return loaded
        raise NoSuchAdapter(f"The version of {name} is now {current.id}.")

    def _version(self, name: str, place: str) -> Version | None:
        if not (listing := _needed(self._list(place))):
            return None
        version = Version(name, "", listing, functools.partial(self._copy, place, listing))
        return replace(version, id=version.digest)

    def _list(self, place: str) -> dict[str, File]:
        raise NotImplementedError

    def _copy(self, place: str, listing: Mapping[str, File], folder: Path) -> None:
        raise NotImplementedError


class _Folder(_Tree):
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self.description = f"the folder {self._root}"

    def check(self) -> None:
        if (self._root / CONFIG).is_file():
            raise _is_an_adapter(str(self._root))

    def _list(self, place: str) -> dict[str, File]:
        if not self._root.is_dir():
            raise HostError(f"The folder of {_VARIABLE} is gone.", "Mount it again.")
        found, root = {}, os.path.realpath(self._root)
        with disks.disk_errors(self._root), contextlib.suppress(FileNotFoundError):
            for path in (self._root / place).iterdir() if (self._root / place).is_dir() else ():
                # A link that leads out of the source counts as missing.
                if path.is_file() and Path(os.path.realpath(path)).is_relative_to(root):
                    stat = path.stat()
                    # A copy can keep the modification time of its original, but not the ctime.
                    stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
                    found[path.name] = File(stat.st_size, stamp, stat.st_ctime)
        return found

    def _copy(self, place: str, listing: Mapping[str, File], folder: Path) -> None:
        with disks.disk_errors(folder):
            folder.mkdir(parents=True)
            disks.require_space(folder, sum(file.size for file in listing.values()), place)
            for name in listing:
                shutil.copyfile(self._root / place / name, folder / name)


class _Bucket(_Tree):
    def __init__(self, settings: Settings, address: str) -> None:
        bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self._settings, self._prefix = settings, prefix and prefix.rstrip("/") + "/"
        self._client = s3_client.Client(bucket, f"{address} ({_VARIABLE})")
        self._client.connect()
        self.description = address

    def check(self) -> None:
        try:
            listing = Retries(_RETRY_SECONDS).call(lambda: self._client.list_folder(self._prefix))
        except HostError as error:
            logger.warning("%s", error.cause)
        else:
            if CONFIG in listing:
                raise _is_an_adapter(self.description)

    def _list(self, place: str) -> dict[str, File]:
        ask = functools.partial(self._client.about(place).list_folder, f"{self._prefix}{place}/")
        listing = Retries(_RETRY_SECONDS, patience=0).call(ask)
        return {name: File(*facts) for name, facts in listing.items() if name not in (".", "..")}

    def _copy(self, place: str, listing: Mapping[str, File], folder: Path) -> None:
        client = self._client.about(place)

        def download(name: str, transfer: Transfer) -> None:
            (size, etag, _), key = listing[name], f"{self._prefix}{place}/{name}"
            retries = Retries(self._settings.download_retry_window, transfer.stopped, patience=0)
            ask = functools.partial(client.checksums, key, etag, size)
            expected = () if self._settings.hash_checks == "off" else retries.call(ask)
            file = transfer.open(name, size, etag, expected)
            reader = functools.partial(client.read, key, etag)
            transfer.fetch(reader, size, f"{name} of {place}", retries, into=file).replace(
                folder / name
            )

        download_all(place, folder, {name: file.size for name, file in listing.items()}, download)


class _HubOwner:
    def __init__(self, settings: Settings, owner: str) -> None:
        self._settings, self._owner = settings, owner
        self.description = f"the repositories of {owner} on the Hub"

    def check(self) -> None:
        """The Hub is not asked. An owner may have no adapter yet."""

    def find(self, asked: str, loaded: Version | None = None) -> Version:
        name, pin = _parse(asked.removeprefix(f"{self._owner}/"))
        client = hub_client.Client(self._settings, f"{self._owner}/{name}", _VARIABLE)
        ask = functools.partial(client.describe, pin or "main", hub_client.TIMEOUT_SECONDS)
        try:
            info, sizes = Retries(_RETRY_SECONDS, patience=0).call(ask)
        except (hub_client.NoSuchRepository, hub_client.NoSuchRevision):
            raise NoSuchAdapter("") from None
        # The Hub redirects the name of a repository that was given to another owner.
        is_the_owners = str(info.id).lower().startswith(f"{self._owner.lower()}/")
        listing = _needed({file: File(size, info.sha) for file, size in sizes.items()})
        if not (is_the_owners and CONFIG in listing):
            raise NoSuchAdapter("")
        record = {"hashes": hub_hashes.listed(info)}
        copy = functools.partial(self._copy, client, info.sha, record, listing)
        return Version(name, info.sha, listing, copy)

    def _copy(
        self,
        client: hub_client.Client,
        commit: str,
        record: dict[str, Any],
        listing: Mapping[str, File],
        folder: Path,
    ) -> None:
        def download(name: str, transfer: Transfer) -> None:
            retries = Retries(self._settings.download_retry_window, transfer.stopped, patience=0)
            metadata, size = retries.call(lambda: client.metadata(commit, name)), listing[name].size
            expected = hub_hashes.expected(self._settings, record, name, metadata.etag, size)
            path = client.download(commit, name, metadata, size, transfer, retries, expected)
            path.replace(folder / name)

        sizes = {name: file.size for name, file in listing.items()}
        download_all(client.name, folder, sizes, download)


def _is_an_adapter(where: str) -> SettingsError:
    return SettingsError(
        f"{where} ({_VARIABLE}) is itself an adapter.",
        "Give the folder above it, which holds one folder for each adapter.",
    )
