"""Server-sent events: split a byte stream into events, and read and write error events."""

import json
import re
from typing import Any

from worker.errors import RequestError

MEDIA_TYPE = "text/event-stream"
_END = re.compile(rb"\r?\n\r?\n")
_FAILURE = re.compile(r'data: ?\{\s*"error"|event: ?(error|response\.failed)\s')


class Splitter:
    """Splits a byte stream into events, wherever the reads happen to end."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[str]:
        """Return the events that these bytes complete, each with its closing blank line."""
        resume = max(len(self._pending) - 3, 0)
        self._pending += data
        events, start = [], 0
        for end in [match.end() for match in _END.finditer(self._pending, resume)]:
            events.append(self._pending[start:end].decode())
            start = end
        del self._pending[:start]
        return events


def payload(event: str) -> Any:
    """Return an event's parsed JSON, or None for a comment or the closing `[DONE]`."""
    lines = [line[5:].strip() for line in event.split("\n") if line.startswith("data:")]
    return None if lines in ([], ["[DONE]"]) else json.loads("\n".join(lines))


def failure(event: str) -> dict[str, Any] | None:
    """Return the object that holds `error` if this event reports a failure, else None."""
    if not _FAILURE.match(event):
        return None
    content: dict[str, Any] = payload(event)
    return content.get("response") or content


def encode(content: object) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def error_body(path: str, error: RequestError) -> dict[str, object]:
    """Return the error as the JSON object that the clients of this route expect."""
    body: dict[str, object] = {"error": error.as_dict()}
    return body | {"type": "error"} if _has_named_events(path) else body


def error_event(path: str, error: RequestError) -> str:
    return ("event: error\n" if _has_named_events(path) else "") + encode(error_body(path, error))


def _has_named_events(path: str) -> bool:
    return path.startswith(("/v1/messages", "/v1/responses"))
