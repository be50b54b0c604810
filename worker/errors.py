"""The error types. Each says what happened and, where there is one, what to change.

StartupError      the worker cannot serve
  SettingsError     permanent: a variable or argument is wrong
  ModelError        permanent: this model cannot be served with these settings
  HostError         transient: another host, or a later start, may succeed
RequestError      one request failed
"""

import difflib
import errno
import traceback
from collections.abc import Iterable

_TRANSIENT_ERRNOS = """EIO ESTALE ENOSPC EDQUOT ENOMEM EMFILE ENFILE EAGAIN EBUSY ENETDOWN
    ENETUNREACH EHOSTDOWN EHOSTUNREACH ENOTCONN""".split()


class StartupError(Exception):
    permanent = True

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class SettingsError(StartupError):
    pass


class ModelError(StartupError):
    pass


class MissingPackageError(ModelError):
    """A package that the model needs is not installed here."""


class HostError(StartupError):
    permanent = False


class RequestError(Exception):
    """A failed request, with the fields of vLLM's error object."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        kind: str = "BadRequestError",
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.kind = kind
        self.param = param

    def as_dict(self) -> dict[str, object]:
        # The message comes first, because SageMaker truncates errors at 2,048 characters.
        return {
            "message": self.message,
            "type": self.kind,
            "param": self.param,
            "code": self.status,
        }

    def without_frames(self) -> "RequestError":
        """Drop the traceback and the causes of this error, once it has been caught for good.

        Their frames hold the request's body and often the error itself. Such a reference cycle
        would keep the body until the next garbage collection, which is rare in a busy worker.
        """
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


def is_transient(error: BaseException | None) -> bool:
    """Whether another host or a later try may succeed, going by the error's type and its cause."""
    if error is None:
        return False
    if isinstance(error, StartupError):
        return not error.permanent
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _TRANSIENT_ERRNOS:
        return True
    by_type = isinstance(error, ConnectionError | TimeoutError | MemoryError)
    return by_type or is_transient(error.__cause__)


def reraise_if_ours(error: Exception) -> None:
    """Raise the error again if the worker's own code raised it, and not a library that we called.

    Call this first in an `except Exception`. Libraries report bad input with any type of exception,
    so only the place where an error was raised tells bad input from a bug of ours.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").startswith("worker."):
        raise error


def closest(name: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    """Return the name in `known` that `name` is probably a misspelling of, or None."""
    return next(iter(difflib.get_close_matches(name[:100], list(known), 1, cutoff)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    match = closest(name, known)
    return f" Did you mean {match}?" if match else ""


def excerpt(value: object, limit: int = 120) -> str:
    """Quote a value for a message, on one line and at a bounded length."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
