"""Send requests to the Hugging Face Hub, and turn its failures into the worker's errors."""

import contextlib
import functools
import importlib.util
import io
import re
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from worker import backoff, errors, log
from worker.errors import HostError, ModelError, SettingsError, StartupError, excerpt
from worker.host import disks
from worker.settings import Settings
from worker.storage.checksums import Expected, Mismatch
from worker.storage.partial_file import PartialFile
from worker.storage.transfer import (
    UNSPLIT_BYTES,
    Blocks,
    Outage,
    Retries,
    Transfer,
    flush_to_disk,
    is_transient_status,
)

TIMEOUT_SECONDS = 10
_KEEP_A_COPY = (
    "Try again, or put the model on the volume or in the image with `llm-worker prepare`."
)
# The Hub sends no error code for a bad token, only this message.
_BAD_TOKEN = "Invalid credentials in Authorization header"


class NoSuchRepository(ModelError):
    """The repository does not exist, or the token may not see it."""


class NoSuchRevision(ModelError):
    """The repository has no such branch, tag or commit."""


class Client:
    def __init__(self, settings: Settings, name: str, variable: str) -> None:
        self.settings = settings
        self.name = name
        self.what = f"{name} ({variable})"
        self._redirects: dict[str, str] = {}  # Where the Hub last sent us for each file's URL.

    def describe(self, revision: str, timeout: float) -> tuple[Any, dict[str, int]]:
        """Return the Hub's `ModelInfo` for a revision, and the size of each file."""
        from huggingface_hub import HfApi
        from huggingface_hub.errors import HfHubHTTPError
        from huggingface_hub.hf_api import RepoFile

        api = HfApi(token=self.settings.token)

        def sizes_at(revision: str | None) -> dict[str, Any]:
            tree = api.list_repo_tree(self.name, revision=revision, recursive=True)
            return {file.path: file.size for file in tree if isinstance(file, RepoFile)}

        with self._translating_errors(revision):
            info = api.model_info(
                self.name, revision=revision, timeout=timeout, files_metadata=True
            )
            sizes: dict[str, Any] = {file.rfilename: file.size for file in info.siblings or ()}
            if None in sizes.values():  # Mirrors may leave the sizes out.
                try:
                    sizes = sizes_at(info.sha)
                except HfHubHTTPError:  # A mirror may list the files only by branch.
                    sizes = sizes_at(revision)
        if not re.fullmatch(r"[0-9a-f]{7,64}", str(info.sha)):
            raise self._translate(ValueError("no commit"), revision)
        return info, sizes

    def metadata(self, commit: str, name: str) -> Any:
        """Return a file's `HfFileMetadata`: its ETag, size and download address."""
        from huggingface_hub import constants, get_hf_file_metadata

        timeout, token = constants.HF_HUB_ETAG_TIMEOUT, self.settings.token
        # By default, huggingface_hub 2.8 asks for an answer that has no address for a Xet file.
        url, headers = self._url(commit, name), {"Accept": "*/*"}
        with self._translating_errors(commit):
            found = get_hf_file_metadata(url, token=token, timeout=timeout, headers=headers)
        if not re.fullmatch(r"\w[\w.-]*", found.etag or ""):  # The ETag becomes a file name.
            raise self._translate(ValueError("no ETag"), commit)
        return found

    def download(
        self,
        commit: str,
        name: str,
        metadata: Any,
        size: int,
        transfer: Transfer,
        retries: Retries,
        expected: Expected = (),
    ) -> Path:
        """Download a file into the transfer's temporary folder, and return its path."""
        file = transfer.open(name, size, metadata.etag, expected)
        # Xet cannot resume, so a download that has begun goes on over HTTP.
        by_xet = metadata.xet_file_data and not file.arrived
        if by_xet and (path := self._through_xet(commit, name, transfer, file)):
            return path
        supports_ranges = functools.partial(self._supports_ranges, commit, name, metadata.location)
        in_parts = size > UNSPLIT_BYTES and retries.call(supports_ranges)
        reader = functools.partial(self.read, commit, name, size, location=metadata.location)
        what = f"{name} of {self.what}"
        return transfer.fetch(reader, size, what, retries, in_parts=in_parts, into=file)

    def read(
        self, commit: str, name: str, size: int, start: int, end: int, location: str = ""
    ) -> Blocks:
        """Yield the bytes from `start` up to `end` of a file that is `size` bytes long."""
        part = (start, end) if end - start < size else None
        with self._get(commit, name, part, location) as response:
            if not part or response.status_code == 206:
                yield from response.iter_bytes()
                return
            position = 0  # A mirror ignored the range and is sending the entire file.
            for block in response.iter_bytes():
                yield block[max(start - position, 0) : end - position]
                if (position := position + len(block)) >= end:
                    return

    def _supports_ranges(self, commit: str, name: str, location: str) -> bool:
        with self._get(commit, name, (0, 1), location) as response:
            return bool(response.status_code == 206)

    @contextlib.contextmanager
    def _get(
        self, commit: str, name: str, part: tuple[int, int] | None, location: str
    ) -> Iterator[Any]:
        """Yield the streamed response for a file, or for the byte range `part` of it.

        `location` is the address to which the Hub redirected us for this file. It is tried first
        because requests to it do not count against the Hub's rate limit.
        """
        from huggingface_hub import constants, get_session, hf_raise_for_status, utils

        url = self._url(commit, name)
        with self._translating_errors(commit):
            for address in dict.fromkeys([self._redirects.get(url) or location or url, url]):
                headers = utils.build_hf_headers(token=self.settings.token)  # type: ignore[attr-defined]
                if urlsplit(address).netloc not in (urlsplit(url).netloc, "huggingface.co"):
                    headers.pop("authorization", None)
                if part:
                    headers["range"] = f"bytes={part[0]}-{part[1] - 1}"
                    headers["accept-encoding"] = "identity"
                options: dict[str, Any] = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
                with get_session().stream("GET", address, headers=headers, **options) as response:
                    expired = address != url and response.status_code in (400, 403, 410)
                    # If `location` has expired, the next pass uses the Hub's URL, which redirects
                    # to a new address.
                    if not expired:
                        hf_raise_for_status(response)
                        self._redirects[url] = str(response.url)
                        yield response
                        return

    def _through_xet(
        self, commit: str, name: str, transfer: Transfer, file: PartialFile
    ) -> Path | None:
        """Download a file with Xet, the Hub's client for large files. Return None if that fails.

        Xet works in a temporary folder, so that no other worker meets its lock or partial file.
        """
        from huggingface_hub import constants, hf_hub_download
        from tqdm import tqdm

        if constants.HF_HUB_DISABLE_XET or not importlib.util.find_spec("hf_xet"):
            return None

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(file=io.StringIO(), disable=True)

            def update(self, n: float | None = 1) -> None:
                transfer.advance(int(n or 0))

            # huggingface_hub adds a second bar for the same bytes unless these methods exist.
            def update_transfer(self, *args: Any, **kwargs: Any) -> None:
                pass

            set_transfer_postfix_str = update_transfer

        folder = file.folder / "xet"
        options: dict[str, Any] = {"local_dir": folder, "cache_dir": folder, "tqdm_class": Bar}
        options |= {"revision": commit, "token": self.settings.token}
        with file.writing(), ThreadPoolExecutor(1, "download") as pool:
            download = pool.submit(lambda: hf_hub_download(self.name, name, **options))
            file.follow_other_writer(download, "*.incomplete")
        try:
            with disks.disk_errors(transfer.folder):
                download.result()
        except Exception as error:  # Xet uses other hosts, and its errors carry no HTTP status.
            errors.reraise_if_ours(error)  # The worker's error for a full disk is raised again too.
            log.logger.warning("Xet did not deliver %s: %s. Using HTTP.", name, excerpt(str(error)))
            return None
        flush_to_disk(folder / name)
        file.take(folder / name)
        try:
            return file.finish()
        except Mismatch:
            log.logger.warning("%s arrived damaged through Xet. Using HTTP.", name)
            return None

    def _url(self, commit: str, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, name, revision=commit)

    @contextlib.contextmanager
    def _translating_errors(self, revision: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.reraise_if_ours(error)
            raise self._translate(error, revision) from None

    def _translate(self, error: Exception, revision: str) -> StartupError:
        # Types are compared by name, because huggingface_hub has changed its HTTP package and adds
        # exception types over time.
        types = {kind.__name__ for cause in log.causes(error) for kind in type(cause).__mro__}
        responses = (getattr(cause, "response", None) for cause in log.causes(error))
        response = next((response for response in responses if response is not None), None)
        if "OfflineModeIsEnabled" in types:
            return ModelError(
                f"{self.what} is not in the cache, and HF_HUB_OFFLINE is set.",
                "Run `llm-worker prepare` first, or unset HF_HUB_OFFLINE.",
            )
        if "RevisionNotFoundError" in types:
            return NoSuchRevision(
                f"{self.what} has no revision {revision!r}.",
                "Set its revision (MODEL_REVISION for the model) to a branch, tag or commit.",
            )
        if response is not None:
            return self._error_for_status(response.status_code, response.headers, revision)
        if "HFValidationError" in types:
            return self._error_for_status(404, {}, revision)
        if types & {"UnsupportedProtocol", "InvalidURL"}:
            return SettingsError("HF_ENDPOINT is not a web address.", "Begin it with https://.")
        if types & {"UnicodeEncodeError", "LocalProtocolError"}:
            return SettingsError("HF_TOKEN has characters that no token has.", "Copy it again.")
        if ssl.SSLCertVerificationError.__name__ in types:
            return SettingsError(
                f"The certificate of the server that offers {self.what} is not trusted.",
                "Behind a proxy, set SSL_CERT_FILE to its certificate; else check HF_ENDPOINT.",
            )
        # A JSONDecodeError means that a proxy answered with its own page.
        if types & {"HTTPError", "OSError", "JSONDecodeError"}:
            reason = type(error).__name__
            return Outage(f"The Hub did not deliver {self.what}: {reason}.", _KEEP_A_COPY)
        return HostError(
            f"The Hub's answer about {self.what} makes no sense: {excerpt(error)}.",
            "Check HF_ENDPOINT and any proxy.",
        )

    def _error_for_status(self, status: int, headers: Any, revision: str) -> StartupError:
        what, code, message = self.what, headers.get("x-error-code"), headers.get("x-error-message")
        token = "HF_TOKEN has no access" if self.settings.token else "HF_TOKEN is not set"
        detail = f"HTTP {status}" + (f", {excerpt(message, 300)}" if message else "")
        refused = f"The Hub refused {what}: {detail}."
        if code == "GatedRepo":
            return ModelError(
                f"{what} is gated, and {token}.",
                f"Accept its terms at https://huggingface.co/{self.name} and set HF_TOKEN to a "
                "token of that account.",
            )
        if code == "EgressLimitReached":
            return ModelError(refused, "Raise the account's download allowance.")
        if is_transient_status(status):
            cause = f"The Hub did not deliver {what}: {detail}."
            if status == 429 and self.settings.token:
                cause += " The account of HF_TOKEN has reached its rate limit."
            elif status == 429:
                cause += " Set HF_TOKEN: without it, all who share this IP address share one limit."
            return Outage(cause, _KEEP_A_COPY, backoff.retry_after(headers))
        if status == 401 and (message == _BAD_TOKEN or "expired" in str(message)):
            return ModelError(
                f"The Hub refused {what}: HF_TOKEN is invalid or expired.",
                "Replace the token, or unset it if the model is public.",
            )
        if status in (401, 404):
            # A mirror answers in the same way for a missing repository and a missing revision.
            also = "" if revision == "main" else f" and the revision {revision!r}"
            return NoSuchRepository(
                f"{what} was not found on the Hub, or it is private and {token}.",
                f"Check the spelling (owner/name){also}, or set HF_TOKEN.",
            )
        if status == 403:
            remedy = "Set HF_TOKEN to a token whose permissions include reading this repository."
            return ModelError(refused, remedy)
        return ModelError(refused, "Check the model's page, and HF_ENDPOINT if it is set.")
