"""Hugging Face Hub repositories, cache first.

Downloads use the Hub's own cache layout, so they are shared with RunPod's cached models and with
worker-vllm's volumes. Beside a snapshot we keep the repository's file list, which tells a later
start that nothing is missing without asking the Hub.
"""

import contextlib
import io
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from worker.errors import HostError, ModelError, StartupError
from worker.host import disks
from worker.log import logger
from worker.model import cache, files
from worker.model.sources.source import Source, download_all
from worker.settings import Settings

REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CONFIG = re.compile(r"(adapter_)?config\.json|params\.json|[^/]*\.index\.json")
_ABANDONED_SECONDS = 300
_TIMEOUT_SECONDS = 10
_SHORT_TIMEOUT_SECONDS = 2  # When the cache can do without an answer.


def _search_roots(settings: Settings) -> list[Path]:
    roots = [settings.baked_dir / "hub", *disks.hub_caches(settings)]
    # worker-vllm points HF_HOME at the cache itself, and older TGI images keep theirs in /data.
    roots += [*(root / "hub" for root in roots), *filter(None, [settings.hf_home])]
    return roots + ([Path("/data")] if settings.tgi_launch else [])


class Repository:
    def __init__(self, settings: Settings, name: str, revision: str | None, variable: str) -> None:
        self.settings = settings
        self.name = name
        self.revision = revision or "main"
        self.variable = variable

    def open(
        self, *, refresh: bool = False, tokenizer_only: bool = False, config_only: bool = False
    ) -> Source:
        """`refresh` asks the Hub which commit the revision means now, if it can be reached.

        `config_only` spares the download of the tokenizer and of the other small files.
        """
        usable = None
        for source, recorded in sorted(self._cached(), key=self._preference):
            if recorded or self._looks_whole(source, tokenizer_only):
                if (recorded or tokenizer_only or _lacks_nothing(source)) and not refresh:
                    logger.info("Using %s from %s.", self.name, source.folder)
                    return source
                usable = usable or source
        try:
            return self._from_hub(
                _SHORT_TIMEOUT_SECONDS if usable else _TIMEOUT_SECONDS, config_only
            )
        except StartupError as error:
            if not usable:
                raise
            logger.warning("%s Using the copy in %s.", error.cause, usable.folder)
            return usable

    def _cached(self) -> Iterator[tuple[Source, bool]]:
        """Each snapshot of this revision, and whether its file list was recorded."""
        wanted = _folder_name(self.name).lower()
        for root in dict.fromkeys(_search_roots(self.settings)):
            with contextlib.suppress(OSError):
                for repo in sorted(root.iterdir()):
                    if repo.name.lower() == wanted and (snapshot := self._snapshot(repo)):
                        yield self._source(snapshot)

    def _snapshot(self, repo: Path) -> Path | None:
        ref = repo / "refs" / self.revision
        commit = ref.read_text().strip() if ref.is_file() else self.revision
        if not re.fullmatch(r"[0-9a-f]{7,40}", commit):
            return None
        return next((repo / "snapshots").glob(f"{commit}*"), None)

    def _source(self, snapshot: Path) -> tuple[Source, bool]:
        present = files.listing(snapshot)
        try:
            record = files.read_json(_record_path(snapshot))
        except ModelError:
            record = {}
        if not record or not all((snapshot / n).is_file() for n in files.small(record["files"])):
            return Source(self.name, self.variable, snapshot, present, snapshot.name), False
        return self._recorded(snapshot, record), True

    def _recorded(self, snapshot: Path, record: dict[str, Any]) -> Source:
        return Source(
            self.name,
            self.variable,
            snapshot,
            record["files"],
            snapshot.name,
            record.get("pipeline_tag"),
            lambda names: self._download(snapshot.name, record, names),
            lambda *part: self._read_range(snapshot.name, *part),
        )

    def _read_range(self, commit: str, name: str, start: int, length: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status, utils

        url = hf_hub_url(self.name, name, revision=commit)
        headers = utils.build_hf_headers(token=self.settings.token)  # type: ignore[attr-defined]
        headers["range"] = f"bytes={start}-{start + length - 1}"
        options: dict[str, Any] = {"timeout": _TIMEOUT_SECONDS, "follow_redirects": True}
        session = get_session()
        with self._explained(), session.stream("GET", url, headers=headers, **options) as answer:
            hf_raise_for_status(answer)
            if answer.status_code != 206 and start:
                raise HostError(f"The Hub does not deliver parts of {name}.")
            return bytes(next(answer.iter_bytes(length), b""))

    def _preference(self, candidate: tuple[Source, bool]) -> tuple[bool, bool]:
        source, _ = candidate
        baked = source.folder.is_relative_to(self.settings.baked_dir)
        return not baked, not self._looks_whole(source, tokenizer_only=False)

    def _looks_whole(self, source: Source, tokenizer_only: bool) -> bool:
        present = files.listing(source.folder)
        if tokenizer_only:
            return files.has_tokenizer(present)
        if "adapter_config.json" in present:
            return bool(files.adapter_weights(present))
        load_format = self.settings.engine.get("load_format", "auto")
        weights = files.weights(source.folder, present, load_format)
        return (
            ("config.json" in present or "params.json" in present)
            and bool(weights)
            and all(name in present for name in weights)
            and (files.has_tokenizer(present) or bool(self.settings.tokenizer))
        )

    def _from_hub(self, timeout: float, config_only: bool) -> Source:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        api = HfApi(token=self.settings.token)
        with self._explained():
            info = api.model_info(
                self.name, revision=self.revision, timeout=timeout, files_metadata=True
            )
            commit = str(info.sha)
            sizes = {file.rfilename: file.size for file in info.siblings or ()}
            if None in sizes.values():  # Mirrors may leave the sizes out.
                tree = api.list_repo_tree(self.name, revision=commit, recursive=True)
                sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        record: dict[str, Any] = {"format": 1, "files": sizes, "pipeline_tag": info.pipeline_tag}
        names = files.small(record["files"])
        names = list(filter(_CONFIG.fullmatch, names)) if config_only else names
        snapshot = self._download(commit, record, names)
        return self._recorded(snapshot, record)

    def _download(self, commit: str, record: dict[str, Any], names: Sequence[str]) -> Path:
        # Not `snapshot_download`: it asks for the file list again, and when the Hub refuses that,
        # it returns whatever is cached, so a gated or missing file would lose its cause.
        from huggingface_hub import hf_hub_download
        from tqdm import tqdm

        root = disks.first_writable(disks.hub_caches(self.settings), "hub")
        repo = root / _folder_name(self.name)
        snapshot = repo / "snapshots" / commit

        def download(name: str, advance: Callable[[int], None]) -> None:
            class Bar(tqdm):  # type: ignore[misc]
                def __init__(self, *args: Any, **kwargs: Any) -> None:
                    super().__init__(file=io.StringIO(), disable=True)

                def update(self, n: float | None = 1) -> None:
                    advance(int(n or 0))

                # With these, a Xet download does not make a second bar that counts the same bytes.
                def update_transfer(self, *args: Any, **kwargs: Any) -> None:
                    pass

                set_transfer_postfix_str = update_transfer

            hf_hub_download(
                self.name,
                name,
                revision=commit,
                cache_dir=root,
                token=self.settings.token,
                tqdm_class=Bar,
            )

        with self._explained(), disks.disk_errors(snapshot):
            sizes = {name: record["files"][name] for name in names}
            _remove_abandoned_parts(repo)
            download_all(self.name, snapshot, sizes, download)
            _remove_abandoned_parts(repo)  # Those that were too recent, as no download may follow.
            cache.write_atomically(_record_path(snapshot), json.dumps(record))
            if not commit.startswith(self.revision):
                cache.write_atomically(repo / "refs" / self.revision, commit)
        return snapshot

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        what = f"{self.name} ({self.variable})"
        token = "HF_TOKEN has no access" if self.settings.token else "HF_TOKEN is not set"
        try:
            yield
        except StartupError:
            raise
        except errors.GatedRepoError:
            raise ModelError(
                f"{what} is gated, and {token}.",
                f"Accept its terms at https://huggingface.co/{self.name} and set HF_TOKEN to a "
                "token of that account.",
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(
                f"{what} has no revision {self.revision!r}.",
                "Set its revision (MODEL_REVISION for the model) to a branch, tag or commit.",
            ) from None
        except errors.OfflineModeIsEnabled:
            raise ModelError(
                f"{what} is not in the cache, and HF_HUB_OFFLINE is set.",
                "Run `llm-worker prepare` first, or unset HF_HUB_OFFLINE.",
            ) from None
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise ModelError(
                    f"{what} was not found on the Hub, or it is private and {token}.",
                    "Check the spelling (owner/name), or set HF_TOKEN.",
                ) from None
            reason = f"HTTP {status}" if status else type(error).__name__
            raise HostError(
                f"The Hub did not deliver {what}: {reason}.",
                "Try again, or put the model on the volume or in the image with "
                "`llm-worker prepare`.",
            ) from error


def _remove_abandoned_parts(repo: Path) -> None:
    """A download that is killed leaves its partial files, and the Hub's client never resumes them.

    A recent one may be another worker's.
    """
    for part in repo.glob("blobs/*.incomplete"):
        with contextlib.suppress(OSError):
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()


def _lacks_nothing(source: Source) -> bool:
    """Whether a servable snapshot that another tool downloaded has every file that matters.

    peft leaves out an adapter's tokenizer, and transformers a model's pooling or processor config.
    """
    marks = {
        "README.md",
        ".gitattributes",
        "modules.json",
        "preprocessor_config.json",
        "params.json",
    }
    if marks & source.listing.keys():
        return True
    if "adapter_config.json" in source.listing:
        return files.has_tokenizer(source.listing)
    architectures = source.json("config.json").get("architectures") or ()
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)


def _folder_name(name: str) -> str:
    return "models--" + name.replace("/", "--")


def _record_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "llm-worker" / f"{snapshot.name}.json"
