"""Parse the name of a Hub repository: an id, an `hf://` URI or an address from the browser."""

import re
from urllib.parse import unquote

from worker.errors import SettingsError

REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WEB = re.compile(
    r"""(?x) (?i:(https?://)?(www\.)?(huggingface|hf)\.co)/(models/)?
    (?P<repo>([\w.-]+/)??[\w.-]+?) (\.git)?
    (/(tree|commit|blob|resolve)/(?P<revision>refs/(pr|convert)/[^/?\#]+|[^/?\#]+)
        (?P<path>/[^?\#]+)?)?
    /* ([?\#].*)?"""
)
_URI = re.compile(
    r"""(?x) hf://(models/)? (?P<repo>([\w.-]+/)?[\w.-]+)
    (@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))? (?P<path>/.+)? /*"""
)


def parse(name: str, revision: str | None, variable: str) -> tuple[str, str | None] | None:
    """Return the repository's id and revision, or None if `name` is neither id nor address."""
    if not (found := _WEB.fullmatch(name) or _URI.fullmatch(name)):
        return (name.rstrip("/"), revision) if REPO_ID.fullmatch(name.rstrip("/")) else None
    if path := (found["path"] or "").strip("/"):
        raise SettingsError(
            f"{name} ({variable}) names {path} inside a repository.",
            f"Only whole repositories are served: give {found['repo']}, or download that part.",
        )
    named = found["revision"] and unquote(found["revision"])
    if named and revision and named != revision:
        raise SettingsError(
            f"{name} ({variable}) names the revision {named}, and its revision is set to "
            f"{revision}.",
            "Remove one of them (for the model, that is MODEL_REVISION).",
        )
    return found["repo"], named or revision
