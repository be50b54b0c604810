"""Parse the name of a Hub repository: an id, an `hf://` URI or an address from the browser."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from worker.errors import SettingsError

REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HOST = r"(?i:(https?://)?(www\.)?(huggingface|hf)\.co)/(models/)?"
_ID = re.compile(rf"({_HOST})?(?P<repo>{REPO_ID.pattern})(@(?P<revision>\w[\w./%+-]*?))?/*")
_WEB = re.compile(
    rf"""(?x) {_HOST} (?P<repo>([\w.-]+/)??[\w.-]+?) (\.git)?
    (/(?P<view>tree|commit|blob|resolve)/(?P<revision>refs/(pr|convert)/[^/?\#]+|[^/?\#]+)
        (?P<path>/[^?\#]+)?)?
    /* ([?\#].*)?"""
)
_URI = re.compile(
    r"""(?x) hf://(models/)? (?P<repo>([\w.-]+/)?[\w.-]+)
    (@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))? (?P<path>/.+)? /*"""
)


class Address(NamedTuple):
    repo: str
    revision: str | None = None
    folder: str = ""  # The folder of the repository that holds the model, if not its root.

    @property
    def name(self) -> str:
        """The shortest name for the repository or its folder, without the revision."""
        return self._replace(revision=None).uri() if self.folder else self.repo

    def uri(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self.repo}{revision}/{quote(self.folder)}".rstrip("/")


def read(name: str, revision: str | None, variable: str) -> Address | None:
    """Return what `name` refers to on the Hub, or None if it is neither an id nor an address.

    `revision` is the one that a setting gives.
    """
    if not (match := _WEB.fullmatch(name) or _URI.fullmatch(name) or _ID.fullmatch(name)):
        return None
    found = match.groupdict()
    path = unquote(found.get("path") or "").strip("/")
    if path and found.get("view") in ("blob", "resolve"):
        raise SettingsError(
            f"{name} ({variable}) names the file {path} inside a repository.",
            f"Give the whole repository, {found['repo']}, or one of its folders.",
        )
    named = found["revision"] and unquote(found["revision"])
    if named and revision and named != revision:
        raise SettingsError(
            f"{name} ({variable}) names the revision {named}, and its revision is set to "
            f"{revision}.",
            "Remove one of them (for the model, that is MODEL_REVISION).",
        )
    return Address(found["repo"], named or revision, path)


def parse(name: str, revision: str | None, variable: str) -> tuple[str, str | None] | None:
    """Return only the repository's id and revision, for callers that take no folder of it."""
    if (found := read(name, revision, variable)) and found.folder:
        raise SettingsError(
            f"{name} ({variable}) names {found.folder} inside a repository.",
            f"Only a whole repository can be used here: give {found.repo}, or download that part.",
        )
    return found[:2] if found else None
