"""Close the HTTP connections that hold a file descriptor without sending a request."""

import asyncio
import resource
from typing import Any


def protocol(seconds: float) -> type[asyncio.Protocol]:
    """Return uvicorn's protocol, with `seconds` as the time in which headers must be complete.

    uvicorn itself limits only the idle time after a response.
    """
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

    crowd = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
    base: Any = AutoHTTPProtocol

    class Impatient(base):  # type: ignore[misc]
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > crowd > 0:
                self.timeout_keep_alive = seconds
            self._expect_headers()

        def data_received(self, data: bytes) -> None:
            earlier = self.cycle  # uvicorn makes a new cycle when a request's headers end.
            super().data_received(data)
            if self.cycle is not earlier:
                self._stop_waiting()
            elif earlier is None or earlier.response_complete:
                self._expect_headers()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_waiting()
            super().connection_lost(error)

        def _expect_headers(self) -> None:
            self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.close)

        def _stop_waiting(self) -> None:
            if self._deadline:
                self._deadline.cancel()
                self._deadline = None

    return Impatient
