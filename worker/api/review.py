"""What the gateway does to vLLM's response before a dialect sees it."""

import json
from collections.abc import Callable
from typing import Any

from worker import ignored
from worker.api import sse
from worker.api.schema_check import SchemaCheck

Reshape = Callable[[dict[str, Any]], dict[str, Any]]


class Review:
    """Checks one call's answers, reshapes them, and adds the request's warning as `warning`."""

    def __init__(self, check: SchemaCheck | None = None, reshape: Reshape | None = None) -> None:
        self._check, self._reshape = check, reshape
        self._ignored = ignored.current()
        self._told = 0  # How many of the ignored fields a chunk has named.

    def __bool__(self) -> bool:
        """Whether there is anything to do for the next response or event."""
        return bool(self._check or self._reshape or len(self._ignored.fields) > self._told)

    async def whole(self, data: bytes) -> bytes:
        """Return the JSON of a response that is not a stream."""
        if self._check or self._reshape:
            data = json.dumps(await self._reviewed(json.loads(data))).encode()
        return _with_warning(data, self._ignored.warning) if self._ignored.fields else data

    async def event(self, event: str) -> str:
        if not isinstance(chunk := sse.payload(event), dict):
            return event
        reviewed = await self._reviewed(chunk)
        if len(self._ignored.fields) > self._told:
            self._told = len(self._ignored.fields)
            reviewed = reviewed | {"warning": self._ignored.warning}
        return event if reviewed is chunk else event.partition("data:")[0] + sse.encode(reviewed)

    async def _reviewed(self, part: dict[str, Any]) -> dict[str, Any]:
        if self._check:
            with self._ignored.resumed():
                await self._check.feed(part)
            self._ignored.refuse_if_strict()
        return self._reshape(part) if self._reshape else part


def _with_warning(data: bytes, warning: str) -> bytes:
    """Add a key to a JSON object without parsing it, since it may hold megabytes of vectors."""
    if not data.startswith(b'{"'):
        return data
    return data.rstrip()[:-1] + b',"warning":' + json.dumps(warning).encode() + b"}"
