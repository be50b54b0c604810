"""Collect the fields of the current request that have no effect, so that its caller can be told.

A platform calls `begin` for each request. From then on, any code that drops a field calls `report`.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar

from worker.errors import RequestError
from worker.log import logger

_MOST_FIELDS = 20  # Per request, so that the warning fits in a header.
_MOST_LOGGED = 1000
_logged: set[str] = set()


class Ignored:
    """One request's ignored fields. With `strict`, they are a reason to refuse the request."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.fields: dict[str, str] = {}  # The sentence for the caller, by the field's name.

    @property
    def warning(self) -> str:
        return " ".join(self.fields.values())

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Collect here within a block that may run in another task, as a job's later steps do."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def refuse_if_strict(self) -> None:
        if self.strict and self.fields:
            message = f"{self.warning} The request is refused because STRICT_REQUESTS is set."
            raise RequestError(message, param=next(iter(self.fields)))


_current = ContextVar[Ignored | None]("ignored", default=None)


def begin(strict: bool) -> Ignored:
    """Start the collection for a new request, in this task and in the tasks that it creates."""
    _current.set(collected := Ignored(strict))
    return collected


def current() -> Ignored:
    """Return the current request's collection, or an empty one outside of a request."""
    return _current.get() or Ignored()


def report(field: str, reason: str = "is unknown here and has no effect.") -> None:
    """Tell the caller, and once the log, about a field. `reason` continues the field's name."""
    name = re.sub(r"[^\w.\[\]$-]", "?", field[:80], flags=re.ASCII)
    fields = current().fields
    if len(fields) >= _MOST_FIELDS:
        return
    fields.setdefault(name, f"`{name}` {reason}")
    if name not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(name)
        logger.warning("In a request, `%s` %s", name, reason)
