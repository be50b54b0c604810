"""Open a repository of the Hugging Face Hub, from the cache if possible."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worker.errors import HostError, ModelError, StartupError
from worker.host import disks
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, checksums, files, hub_cache, hub_hashes, room, usage
from worker.storage.hub_address import REPO_ID as REPO_ID
from worker.storage.hub_address import Address
from worker.storage.hub_client import TIMEOUT_SECONDS, Client, NoSuchRevision
from worker.storage.source import Source, download_all, lacking, require_inside
from worker.storage.transfer import Retries, Transfer

# The timeout for asking the Hub about a revision when there is a cached copy to fall back on.
_SHORT_TIMEOUT_SECONDS = 2
_CONFIGS = re.compile(r"((adapter_)?config|params|[^/]*\.index)\.json")
# peft and transformers do not download these files when they load a model. A snapshot that has one
# of them is therefore taken for a download of the entire repository.
_SIGNS_OF_A_FULL_DOWNLOAD = """README.md .gitattributes modules.json preprocessor_config.json
    params.json""".split()


class _CommitIsGone(HostError):
    """The Hub no longer has the commit that a cached branch or tag points to."""


class Repository:
    """A repository at one revision. With `folder`, only that folder of it is opened."""

    def __init__(
        self, settings: Settings, name: str, revision: str | None, variable: str, folder: str = ""
    ) -> None:
        self.settings = settings
        self.name = name
        self.revision = revision or "main"
        self.variable = variable
        self._address = Address(name, revision, folder)
        self._client = Client(settings, name, variable)
        self._tokenizer_only = self._config_only = False
        self._newest: str | None = None  # The commit that the Hub has named.

    def open(
        self, *, refresh: bool = False, tokenizer_only: bool = False, config_only: bool = False
    ) -> Source:
        """Return the repository as a `Source` whose configs, tokenizer files and code are on disk.

        `refresh` asks the Hub which commit the revision points to now, if the Hub can be reached.
        With `tokenizer_only`, a cached snapshot needs no weights. With `config_only`, only the
        model's configs and indexes are downloaded.
        """
        self._tokenizer_only, self._config_only = tokenizer_only, config_only
        fallback = None
        for source in self._cached():
            if not refresh:
                source = self._held_and_checked(source)
            # The worker downloaded this snapshot itself, and so has a record of its files.
            if source.download and not refresh:
                with contextlib.suppress(_CommitIsGone):
                    source.folder = source.download(self._files_to_open(source.listing))
                    return self._log_use(source)
            elif source.download:
                intact = not lacking(source.folder, source.listing, files.small(source.listing))
                fallback = fallback or (source if intact else None)
            elif self._is_complete(source):
                if (tokenizer_only or _has_optional_files(source)) and not refresh:
                    return self._log_use(source)
                fallback = fallback or source
        try:
            return self._from_hub(retry=not fallback)
        except StartupError as error:
            # The Hub has a newer commit that was asked for, and no retry would store it.
            is_stuck = refresh and isinstance(error, disks.UnusablePath)
            if not fallback or (is_stuck and fallback.revision != self._newest):
                raise
            checked = self._held_and_checked(fallback)
            # The copy may have been damaged, or have been removed to make room.
            if checked.healed != fallback.healed or not checked.folder.is_dir():
                raise
            logger.warning("%s Using the copy in %s.", error, checked.folder)
            return checked

    def _held_and_checked(self, source: Source) -> Source:
        """Keep a cached snapshot from being removed, and check its hashes if that is asked for."""
        usage.hold(source.folder)
        if self.settings.hash_checks != "all":
            return source
        snapshot = (source.folder / "_").parents[len(Path(source.subfolder).parts)]
        record = hub_cache.read_record(snapshot) or {}
        hub_hashes.remove_damaged_files(self.settings, self.name, snapshot, record)
        return self._source(snapshot)

    def _log_use(self, source: Source) -> Source:
        logger.info("Using %s from %s.", self.name, source.folder)
        return source

    def _files_to_open(self, listing: files.Listing) -> list[str]:
        small = files.small(listing)
        return list(filter(_CONFIGS.fullmatch, small)) if self._config_only else small

    def _cached(self) -> list[Source]:
        """Return the cached snapshots of this revision, best first.

        A snapshot in the Docker image comes before the others. Apart from that, complete snapshots
        come before incomplete ones.
        """
        found = []
        for repo in hub_cache.repositories(self.settings, self.name):
            with contextlib.suppress(OSError):
                hub_cache.sweep(repo)
                if snapshot := hub_cache.snapshot_of(repo, self.revision):
                    found.append(self._source(snapshot))
                elif self.revision == "main" and not (repo / "refs" / "main").exists():
                    unnamed = map(self._source, hub_cache.unnamed_snapshots(repo))
                    complete = list(filter(self._is_complete, unnamed))
                    found += complete if len(complete) == 1 else []
        found = [source for source in found if source.listing]

        def preference(source: Source) -> tuple[bool, bool]:
            baked = source.folder.is_relative_to(self.settings.baked_dir)
            return not baked, not self._is_complete(source)

        return sorted(found, key=preference) if len(found) > 1 else found

    def _source(self, snapshot: Path, record: dict[str, Any] | None = None) -> Source:
        record = record or hub_cache.read_record(snapshot)
        folder, healed = self._address.folder, cache.healed(self.settings, self.name.lower())
        listing = record["files"] if record else files.listing(snapshot / folder)
        listing = files.below(listing, folder) if record and folder else listing
        source = Source(self.name, self.variable, snapshot / folder, listing, snapshot.name)
        source.name, source.subfolder = self._address.name, folder
        source.address, source.healed = self._address.uri(), healed
        if record:
            source.pipeline_tag = record.get("pipeline_tag")
            source.made_from = record.get("base_model")
            source.download = functools.partial(self._ensure_files, snapshot, record)
            source.read_range = functools.partial(self._read_range, snapshot.name, listing)
        return source

    def _full_name(self, name: str) -> str:
        """Return the path in the repository of a file in the folder that is opened."""
        return posixpath.join(self._address.folder, name)

    def _is_complete(self, source: Source) -> bool:
        """Whether this snapshot could be served without the Hub.

        A snapshot that another tool downloaded has no record of sizes, so its files are inspected.
        """
        listing, load_format = source.listing, self.settings.engine.get("load_format", "auto")
        if not listing:
            return False
        if source.download:
            return source.is_complete(None if self._tokenizer_only else load_format)

        def is_intact(names: list[str]) -> bool:
            return not any(hub_cache.seems_damaged(source.folder / name) for name in names)

        has_dead_link = any(p.is_symlink() and not p.exists() for p in source.folder.iterdir())
        if has_dead_link or not is_intact(files.small(listing)):
            return False
        if self._tokenizer_only:
            return files.has_tokenizer(listing)
        has_config = "config.json" in listing or "params.json" in listing
        has_tokenizer = files.has_tokenizer(listing) or bool(self.settings.tokenizer)
        if not ("adapter_config.json" in listing or (has_config and has_tokenizer)):
            return False  # Only an adapter can take the config and tokenizer from its base.
        weights = source.served_weights(load_format)
        # With BASE_MODEL, an adapter is served even if a full model is in the same folder.
        return bool(weights) and is_intact(weights + files.adapter_weights(listing))

    def _from_hub(self, *, retry: bool) -> Source:
        """Look up the revision on the Hub, and download the files that `open` promises."""
        timeout = TIMEOUT_SECONDS if retry else _SHORT_TIMEOUT_SECONDS
        retries = Retries(self.settings.download_retry_window if retry else 0)
        info, sizes = retries.call(lambda: self._client.describe(self.revision, timeout))
        require_inside(self.name, sizes)
        self._newest = info.sha
        record = {"format": 1, "files": sizes, "pipeline_tag": info.pipeline_tag}
        record |= {"revision": self.revision, "base_model": _base_model(info)}
        record["hashes"] = hub_hashes.listed(info)
        if (folder := self._address.folder) and not files.below(sizes, folder):
            raise ModelError(
                f"{self.name} ({self.variable}) has no folder {folder} at {self.revision}.",
                f"Check the name at https://huggingface.co/{self.name}/tree/{self.revision}.",
            )
        snapshot = self._writable_snapshot(info.sha)
        usage.hold(snapshot)
        room.retry_if_full(
            self.settings, snapshot, lambda: self._link_known_blobs(snapshot, record)
        )
        if self.settings.hash_checks == "all":
            self._check_copies(info.sha, record)
        names = self._files_to_open(self._source(snapshot, record).listing)
        self._download(snapshot, record, list(map(self._full_name, names)))
        return self._source(snapshot, record)

    def _link_known_blobs(self, snapshot: Path, record: dict[str, Any]) -> None:
        """Link the files that are already in the cache from an earlier commit."""
        hub_cache.write_record(snapshot, record)
        for name, etag in record["hashes"].items():
            size = files.size_of(hub_cache.blob(snapshot, etag))
            if size == record["files"].get(name, -1) and not (snapshot / name).exists():
                self._link(snapshot, name, etag)

    def _link(self, snapshot: Path, name: str, etag: str) -> None:
        cache.claim(self.settings, snapshot.parents[1], snapshot, [name])
        hub_cache.link(snapshot, name, etag)

    def _check_copies(self, commit: str, record: dict[str, Any]) -> None:
        """Check the hashes of this commit in every cache, since a start may use any of them."""

        def etag(name: str) -> str:
            retries = Retries(self.settings.download_retry_window)
            return str(retries.call(lambda: self._client.metadata(commit, name)).etag)

        for repo in hub_cache.repositories(self.settings, self.name):
            if (copy := repo / "snapshots" / commit).is_dir():
                hub_hashes.remove_damaged_files(self.settings, self.name, copy, record, etag)

    def _writable_snapshot(self, commit: str) -> Path:
        root = room.first_writable(self.settings, disks.hub_caches(self.settings), "hub")
        repos = [root / hub_cache.folder_name(self.name)]
        repos += [r for r in hub_cache.repositories(self.settings, self.name) if r.parent == root]
        snapshots = [repo / "snapshots" / commit for repo in repos]
        return next(filter(Path.is_dir, snapshots), snapshots[0])

    def _ensure_files(self, snapshot: Path, record: dict[str, Any], names: Sequence[str]) -> Path:
        """Return a folder of this commit that has the files `names` and no truncated file."""
        names = list(map(self._full_name, names))
        if not lacking(snapshot, record["files"], names):
            return snapshot / self._address.folder
        snapshot = self._writable_snapshot(snapshot.name)
        usage.hold(snapshot)
        try:
            self._download(snapshot, record, names)
        except NoSuchRevision:
            if snapshot.name.startswith(self.revision):
                raise
            (snapshot.parents[1] / "refs" / self.revision).unlink(missing_ok=True)
            raise _CommitIsGone(
                f"The Hub no longer has the commit {snapshot.name} of {self.name}.",
                f"The next start takes what {self.revision} is now.",
            ) from None
        return snapshot / self._address.folder

    def _download(self, snapshot: Path, record: dict[str, Any], names: Sequence[str]) -> None:
        commit, sizes = snapshot.name, record["files"]

        def download(name: str, transfer: Transfer) -> None:
            retries = Retries(self.settings.download_retry_window, transfer.stopped)
            metadata = retries.call(lambda: self._client.metadata(commit, name))
            if metadata.size not in (None, sizes[name]):  # A mirror's listing can be wrong.
                sizes[name] = metadata.size
                record.get("hashes", {}).pop(name, None)
            blob, size = hub_cache.blob(snapshot, metadata.etag), sizes[name]
            expected = hub_hashes.expected(self.settings, record, name, metadata.etag, size)
            is_there = files.size_of(blob) == size
            if is_there and self.settings.hash_checks == "all":
                is_there = checksums.of_file(blob, expected).matches()
            if not is_there:
                blob.parent.mkdir(exist_ok=True)
                self._client.download(
                    commit, name, metadata, size, transfer, retries, expected
                ).replace(blob)
            self._link(snapshot, name, metadata.etag)

        def reserve(needed: int) -> None:
            cache.claim(self.settings, snapshot.parents[1], snapshot, [])
            room.require(self.settings, snapshot, needed, self.name)

        def download_missing() -> None:
            # The record is written first. Without it, an interrupted download could be mistaken for
            # a complete snapshot that another tool made.
            hub_cache.write_record(snapshot, record)
            cache.sweep(self.settings)
            beside = hub_cache.record_path(snapshot).with_suffix("")
            download_all(
                self.name, snapshot, sizes, download, names=names, beside=beside, reserve=reserve
            )
            hub_cache.write_record(snapshot, record)
            self._update_ref(snapshot)

        room.retry_if_full(self.settings, snapshot, download_missing)

    def _update_ref(self, snapshot: Path) -> None:
        """Make the cached branch or tag point to `snapshot`.

        The ref is left alone if its old snapshot is complete and `snapshot` is not complete yet.
        """
        repo = snapshot.parents[1]
        if (old := hub_cache.snapshot_of(repo, self.revision)) == snapshot:
            return
        old_can_serve = old and self._is_complete(self._source(old))
        if not old_can_serve or self._is_complete(self._source(snapshot)):
            cache.write_atomically(repo / "refs" / self.revision, snapshot.name)

    def _read_range(
        self, commit: str, sizes: files.Listing, name: str, start: int, length: int
    ) -> bytes:
        reader = functools.partial(self._client.read, commit, self._full_name(name), sizes[name])
        retries = Retries(self.settings.download_retry_window)
        end = min(start + length, sizes[name])
        return b"".join(retries.read(reader, start, end, f"{name} of {self.name}"))


def _base_model(info: Any) -> str | None:
    """Return the model that a repository's card names as its base, if it names exactly one."""
    named = info.card_data and info.card_data.get("base_model")
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    return named if isinstance(named, str) and REPO_ID.fullmatch(named) else None


def _has_optional_files(source: Source) -> bool:
    """Whether a snapshot that another tool downloaded also has the files that are easily missed.

    peft does not download an adapter's tokenizer, and transformers does not download a model's
    pooling or processor config. A text generation model needs neither of those configs.
    """
    if source.listing.keys() & _SIGNS_OF_A_FULL_DOWNLOAD:
        return True
    if "adapter_config.json" in source.listing:
        return files.has_tokenizer(source.listing)
    architectures = source.json("config.json").get("architectures") or ()
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
