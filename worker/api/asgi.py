"""Call an ASGI app without a socket: streamed, with back-pressure, and able to hang up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from typing import Any

from worker.errors import RequestError, excerpt
from worker.log import logger

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_BUFFER_BYTES = 256 * 1024  # Past this the app waits for the reader.
_HANG_UP_SECONDS = 5
_tasks: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.


async def together(work: Iterable[Awaitable[None]]) -> None:
    """Run all at once. The first error ends the rest and is raised as it is."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Call:
    """One request to an app. Always `close` it."""

    def __init__(
        self, app: App, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> None:
        self.path = path
        self.status = 0
        self.headers: dict[str, str] = {}
        self._request: bytes | None = body
        self._buffer = bytearray()
        self._complete = False
        self._error: RequestError | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._closed = asyncio.Event()
        sent = {"host": "worker", "content-length": str(len(body)), **headers}
        scope = {
            "type": "http",
            # From 2.4 on, Starlette no longer listens for a disconnect while it streams.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": method,
            "scheme": "http",
            "path": path,
            "raw_path": path.encode(),
            "root_path": "",
            "query_string": b"",
            "headers": [(name.encode(), value.encode("latin-1")) for name, value in sent.items()],
            "client": None,
            "server": ("worker", 80),
        }
        self._task = asyncio.create_task(self._run(app, scope))
        _tasks.add(self._task)
        self._task.add_done_callback(_tasks.discard)

    async def begin(self) -> None:
        """Wait for the status and the headers."""
        while not self.status:
            await self._wait()

    async def read(self) -> bytes:
        """All that the app has sent since the last read; nothing once the response is over."""
        while not self._buffer and not self._complete:
            await self._wait()
        data = bytes(self._buffer)
        self._buffer.clear()
        self._writable.set()
        return data

    async def read_all(self) -> bytes:
        parts = []
        while part := await self.read():
            parts.append(part)
        return b"".join(parts)

    async def let_gather(self, seconds: float) -> None:
        """Wait for this long, or until the app has finished."""
        if seconds > 0 and not self._complete:
            await asyncio.wait([self._task], timeout=seconds)

    def abort(self, error: RequestError) -> None:
        """Hang up, and have the reader get this error after what has already arrived."""
        self._error = self._error or error
        self._readable.set()
        self.close()

    def close(self) -> None:
        # vLLM frees a request on a disconnect. Cancelling the task would leave its handler running.
        if not self._closed.is_set():
            self._closed.set()
            self._writable.set()
            if not self._task.done():
                last_resort = self._task.get_loop().call_later(_HANG_UP_SECONDS, self._task.cancel)
                self._task.add_done_callback(lambda _: last_resort.cancel())

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._readable.clear()
        await self._readable.wait()

    async def _run(self, app: App, scope: Message) -> None:
        problem = "the response ended early"
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:  # Starlette raises again after it has sent its 500.
            logger.exception("The app failed on %s.", scope["path"])
            problem = f"{type(error).__name__}: {error}"
        except BaseException as error:
            # A parser written in Rust, such as that of grammars, panics on some bad input.
            if type(error).__name__ != "PanicException":
                raise
            logger.warning("A parser panicked on a request to %s.", scope["path"])
            message = f"A schema, grammar or text cannot be read: {excerpt(str(error), 500)}"
            self.abort(RequestError(message))
        finally:
            if not self._complete:
                failure = RequestError(f"Internal error: {problem}", 500, "InternalServerError")
                self._error = self._error or failure
                self._readable.set()

    async def _receive(self) -> Message:
        if self._request is not None:
            body, self._request = self._request, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self._closed.is_set():
            await asyncio.sleep(0)  # Lets the app's listener see the disconnect.
            return
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = {k.decode(): v.decode("latin-1") for k, v in message.get("headers", ())}
        else:
            self._buffer += message.get("body", b"")
            self._complete = not message.get("more_body", False)
        self._readable.set()
        if len(self._buffer) > _BUFFER_BYTES and not self._complete:
            self._writable.clear()
            await self._writable.wait()
