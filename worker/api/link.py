"""Send a request to another process of this worker, and read the parts of its answer.

Each request has a connection of its own, so closing it cancels the request. The reader asks for
each part, so a slow caller slows the answer as it does within one process.
"""

import asyncio
import contextlib
import hmac
import os
import pickle
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from worker.errors import RequestError

Send = Callable[[Any], Awaitable[None]]
_BACKLOG = 4096
_KEY_BYTES = 32
_LENGTH_BYTES = 8
_NEXT = b"."
_CAUSE_SECONDS = 3  # After a connection breaks, how long to wait for `fail` to give the cause.


class Link:
    """Make a link before the fork. The child then calls `serve`, and the parent `ask`."""

    def __init__(self) -> None:
        # The socket has no file, so it leaves none behind. Any process could connect to it, so a
        # connection must begin with the key.
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("")
        self._listener.listen(_BACKLOG)
        self._key = os.urandom(_KEY_BYTES)
        self._open: set[asyncio.StreamWriter] = set()
        self._failure: RequestError | None = None
        self._failed = asyncio.Event()

    async def serve(self, answer: Callable[[Any, Send], Awaitable[None]]) -> None:
        """Begin to answer. `answer` gets each request, and a function that sends one part."""

        async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
                if hmac.compare_digest(await reader.readexactly(_KEY_BYTES), self._key):
                    await _answer_until_closed(answer, reader, writer)

        self._server = await asyncio.start_unix_server(
            handle, sock=self._listener, backlog=_BACKLOG
        )

    async def ask(self, request: object) -> AsyncGenerator[Any, None]:
        """Send a request and yield the parts of its answer, or raise `RequestError`."""
        with contextlib.suppress(EOFError, OSError), contextlib.ExitStack() as stack:
            # We connect the socket ourselves, because uvloop cannot reach one that has no file.
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(self._listener.getsockname())
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            stack.callback(writer.transport.abort)
            self._open.add(writer)
            stack.callback(self._open.discard, writer)
            if self._failure:
                raise self._failure
            writer.write(self._key)
            _write(writer, request)
            while part := await _read(reader):
                yield part[0]
                if self._failure:
                    raise self._failure
                writer.write(_NEXT)
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._failed.wait(), _CAUSE_SECONDS)
        message = "The model's process did not answer; send the request again."
        raise self._failure or RequestError(message, 503, "ServiceUnavailableError")

    def fail(self, error: RequestError) -> None:
        """Fail every running request, and every later one, with this error."""
        self._failure = error
        self._failed.set()
        for writer in self._open:
            writer.transport.abort()


async def _answer_until_closed(
    answer: Callable[[Any, Send], Awaitable[None]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    wanted = asyncio.Semaphore(0)

    async def send(part: object) -> None:
        _write(writer, [part])
        await wanted.acquire()

    async def run(request: object) -> None:
        try:
            await answer(request, send)
        except Exception:
            writer.close()
            raise
        _write(writer, [])  # The empty list ends the answer.

    answering = asyncio.create_task(run(await _read(reader)))
    try:
        while await reader.read(len(_NEXT)):
            wanted.release()
    finally:
        answering.cancel()


def _write(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def _read(reader: asyncio.StreamReader) -> Any:
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
