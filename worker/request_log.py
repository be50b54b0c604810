"""Write one JSON line for each request: who asked for what, how it ended, and how long it took.

The line never holds a prompt, an answer or an error's message, which can quote a prompt.
docs/operating.md describes its fields.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

from worker.errors import RequestError

CALLER_LEFT = 499  # nginx's status for a request that its caller gave up.
_LONGEST_TEXT = 200  # Ids and routes are the caller's text, so they are cut.
_FORMAT = 1


class Usage(NamedTuple):
    """What the engine has done for one sequence. A request can have several."""

    id: str  # vLLM's id, which starts with the `id` of the answer.
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float | None
    first_token_at: float | None  # A Unix time.


class Entry:
    """Collects the facts about one request, for `write` to put in its line."""

    def __init__(self, id: str, route: str | None, enabled: bool) -> None:
        self.id = id[:_LONGEST_TEXT]
        self.route = route
        self.model: str | None = None
        self.version: str | None = None  # Only for an adapter of LORA_SOURCE.
        self._began_at, self._began = time.time(), time.monotonic()
        self._running: dict[object, Callable[[], Usage]] = {}
        self._total: Usage | None = None
        self._finish_reasons: set[str] = set()
        self._is_due = enabled

    def follow(self, usage: Callable[[], Usage]) -> Callable[[str], None]:
        """Count a sequence that enters the engine. Returns the function to call when it ends."""
        self._running[key := object()] = usage
        return functools.partial(self._finish, key)

    def _finish(self, key: object, reason: str) -> None:
        if usage := self._running.pop(key, None):
            self._finish_reasons.add(reason)
            self._total = _sum(self._total, usage()) if self._total else usage()

    def write(self, status: int, error: RequestError | None = None) -> None:
        """Write the line to stderr, unless that has been done or the log is off."""
        if not self._is_due:
            return
        self._is_due = False
        for key in list(self._running):
            self._finish(key, "abort")
        total, began_at = self._total, self._began_at
        tokens = total[1:4] if total else ("null",) * 3
        first_token = total and total.first_token_at and total.first_token_at - began_at
        # The line is formatted here, because `json.dumps` is slower.
        sys.stderr.write(
            f'{{"event": "request", "format": {_FORMAT}, '
            f'"time": "{_second(int(began_at))}.{int(began_at % 1 * 1000):03}Z", '
            f'"id": {_text(self.id)}, "engine_id": {_text(total and total.id)}, '
            f'"route": {_text(self.route)}, "model": {_text(self.model)}, '
            f'"adapter_version": {_text(self.version)}, "status": {status}, '
            f'"error": {_text(str(error.kind) if error else None)}, '
            f'"finish_reason": {_text(",".join(sorted(self._finish_reasons)))}, '
            f'"prompt_tokens": {tokens[0]}, "cached_tokens": {tokens[1]}, '
            f'"completion_tokens": {tokens[2]}, '
            f'"queue_ms": {_milliseconds(total and total.queue_seconds)}, '
            f'"time_to_first_token_ms": {_milliseconds(first_token)}, '
            f'"duration_ms": {_milliseconds(time.monotonic() - self._began)}}}\n'
        )


# The entry of the request that is being served; None for the worker's own, or without REQUEST_LOG.
current = ContextVar[Entry | None]("request_log", default=None)


def begin(id: object, route: str | None, *, enabled: bool) -> Entry:
    """Make an entry the `current` one. It has the caller's or platform's `id`, or a random one."""
    entry = Entry(str(id or os.urandom(16).hex()), route, enabled)
    current.set(entry if enabled else None)
    return entry


@contextlib.contextmanager
def written_elsewhere() -> Iterator[None]:
    """Leave the current request's line to another process, unless the block raises its failure."""
    if not (entry := current.get()):
        yield
        return
    entry._is_due = False
    try:
        yield
    except RequestError:
        entry._is_due = True
        raise


def note_model(name: str, version: str | None = None) -> None:
    """Record the model or adapter that answers the current request."""
    if entry := current.get():
        entry.model, entry.version = name, version


def _sum(a: Usage, b: Usage) -> Usage:
    """Add the tokens of two sequences, and keep the longer queue and the earlier first token."""
    return Usage(
        a.id,
        a.prompt_tokens + b.prompt_tokens,
        a.cached_tokens + b.cached_tokens,
        a.completion_tokens + b.completion_tokens,
        max((one.queue_seconds for one in (a, b) if one.queue_seconds is not None), default=None),
        min((one.first_token_at for one in (a, b) if one.first_token_at), default=None),
    )


@functools.lru_cache(maxsize=64)
def _second(unix_time: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_time))


def _text(text: str | None) -> str:
    """Return the text as JSON. With "[" escaped, it cannot pass for a "[llm-worker]" message."""
    return encode_basestring_ascii(text[:_LONGEST_TEXT]).replace("[", "\\u005b") if text else "null"


def _milliseconds(seconds: float | None) -> str:
    return "null" if seconds is None else f"{seconds * 1000:.1f}"
