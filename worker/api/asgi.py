"""Call an ASGI app without a socket, with streaming, back-pressure and disconnects."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from typing import Any

from worker.api import failures
from worker.errors import RequestError, excerpt
from worker.log import logger

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

# The app is paused while more than this many bytes of its response are unread.
_BUFFER_BYTES = 256 * 1024
_HANG_UP_SECONDS = 5  # How long the app gets to finish after a disconnect.
# Keeps running tasks alive: the event loop holds only weak references to them.
_tasks: set[asyncio.Task[None]] = set()


async def together(work: Iterable[Awaitable[None]]) -> None:
    """Run the awaitables concurrently. The first error cancels the rest and is raised as is."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Call:
    """One request to an app. The constructor starts it, and the caller must always call `close`."""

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
            # With a spec_version of 2.4 or later, Starlette's StreamingResponse does not listen for
            # a disconnect.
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
        """Wait for more of the response and return all unread bytes. Returns b"" at the end."""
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

    def put_back(self, data: bytes) -> None:
        """Make `data` the next bytes that are read."""
        self._buffer[:0] = data

    async def let_gather(self, seconds: float) -> None:
        """Let more output collect in the buffer: wait for `seconds`, or until the app finishes."""
        if seconds > 0 and not self._complete:
            await asyncio.wait([self._task], timeout=seconds)

    def abort(self, error: RequestError) -> None:
        """Disconnect. The reader gets the bytes that have already arrived, and then this error."""
        self._error = self._error or error
        self._readable.set()
        self.close()

    def close(self) -> None:
        # vLLM aborts a request when its client disconnects. Cancelling the task at once would leave
        # vLLM's handler running, so the task is cancelled only if it ignores the disconnect.
        if not self._closed.is_set():
            self._closed.set()
            self._writable.set()
            if not self._task.done():
                cancel_timer = self._task.get_loop().call_later(_HANG_UP_SECONDS, self._task.cancel)
                self._task.add_done_callback(lambda _: cancel_timer.cancel())

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._readable.clear()
        await self._readable.wait()

    async def _run(self, app: App, scope: Message) -> None:
        problem = "the response ended early"
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:  # Starlette sends its 500 response and then re-raises.
            logger.exception("The app failed on %s.", scope["path"])
            problem = f"{type(error).__name__}: {error}"
        except BaseException as error:
            # Parsers written in Rust, such as the grammar parser, panic on some bad input. The
            # resulting PanicException is not an Exception.
            if type(error).__name__ != "PanicException":
                raise
            logger.warning("A parser panicked on a request to %s.", scope["path"])
            message = f"A schema, grammar or text cannot be read: {excerpt(str(error), 500)}"
            self.abort(RequestError(message))
        finally:
            if not self._complete:
                self._error = self._error or failures.internal(f"Internal error: {problem}")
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
