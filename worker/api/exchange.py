"""One HTTP request and its response, as the HTTP dialects see them."""

import json
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request

from worker import ignored
from worker.api import asgi, sse
from worker.api.tools import WARNING_HEADER
from worker.errors import RequestError

Body = dict[str, Any]  # The parsed JSON of a request.
JSON = "application/json"
JSON_LINES = "application/jsonlines"
_LONGEST_WARNING = 1000  # SageMaker allows 1,024 characters of custom attributes.


def json_line(content: object) -> str:
    return json.dumps(content, separators=(",", ":")) + "\n"


class Exchange:
    """Holds the request's path, headers and body, and sends the response."""

    def __init__(self, scope: asgi.Message, send: asgi.Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        request = Request(scope)
        self.query = dict(request.query_params)
        self.headers = dict(request.headers.items())
        self.body = b""
        self.extra_headers: dict[str, str] = {}  # Headers to add to the response.
        self.begun = False  # Whether the status and the headers have been sent.
        self.status = 0
        self.ended = False  # Whether the whole response has been sent.
        self.error: RequestError | None = None
        # A strong reference from the functions below would form a cycle, which keeps the body.
        this = weakref.proxy(self)
        # A dialect replaces these two functions, so that errors have the format that its clients
        # read. The first gives a status and a body, the second the last event of a stream.
        self.error_response: Callable[[RequestError], tuple[int, object]] = lambda error: (
            error.status,
            sse.error_body(this.path, error),
        )
        self.error_event: Callable[[RequestError], str] = lambda e: sse.error_event(this.path, e)
        self._send = send
        self._ignored = ignored.current()
        self._via_sagemaker = self.path == "/invocations"

    async def reply(self, content: object, status: int = 200) -> None:
        """Send `content` as the complete JSON response."""
        await self.reply_bytes(json.dumps(content, separators=(",", ":")).encode(), JSON, status)

    async def reply_bytes(self, data: bytes, media_type: str = "", status: int = 200) -> None:
        headers = {} if status == 204 else {"content-length": str(len(data))}
        await self._start(status, headers | ({"content-type": media_type} if media_type else {}))
        self.ended = True
        await self._send({"type": "http.response.body", "body": data})

    async def begin(self, media_type: str) -> None:
        """Start a streamed response. Continue it with `write` and finish it with `end`."""
        headers = {"content-type": media_type, "cache-control": "no-cache"}
        await self._start(200, headers | {"x-accel-buffering": "no"})

    async def write(self, text: str) -> None:
        if text:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": True}
            await self._send(message)

    async def end(self) -> None:
        self.ended = True
        await self._send({"type": "http.response.body", "body": b""})

    async def relay(self, message: asgi.Message) -> None:
        """Send one ASGI message of a response that another process makes."""
        if message["type"] == "http.response.start":
            self.begun, self.status = True, message["status"]
        else:
            self.ended = not message.get("more_body")
        await self._send(message)

    async def fail(self, error: RequestError) -> None:
        """Send the error as the response, or as the last event if a stream has begun."""
        self.error = error
        if self.begun:
            self.status = error.status
            await self.write(self.error_event(error))
            await self.end()
        else:
            status, content = self.error_response(error)
            await self.reply(content, status)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        if status < 400 and self._ignored.fields:
            self._ignored.refuse_if_strict()
            headers = {**headers, **self._warning_headers()}
        self.begun, self.status = True, status
        pairs = {**headers, **self.extra_headers}.items()
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in pairs]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    def _warning_headers(self) -> dict[str, str]:
        warning = re.sub(r"[^ -~]", "?", self._ignored.warning)[:_LONGEST_WARNING].strip()
        headers = {WARNING_HEADER: warning, "x-ignored-parameters": ",".join(self._ignored.fields)}
        if self._via_sagemaker:  # SageMaker passes on no other header.
            headers["x-amzn-sagemaker-custom-attributes"] = f"warning={warning}"
        return headers
