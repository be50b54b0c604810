"""Admit images, audio and video by the memory that they take once they are decoded.

A file of a few kilobytes can decode to hundreds of megabytes. So a request waits with its files
still encoded until there is room for them.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

_SMALL_SHARE = 1 / 64  # Large files leave a quarter of the budget to files below this share of it.


class Budget:
    """An ASGI middleware that gives each request a `Lease` on `limit` bytes, which all share."""

    def __init__(self, app: Callable[..., Awaitable[None]], limit: int) -> None:
        self.limit = limit
        self.held: dict[Lease, int] = {}  # The bytes of each request with media, oldest first.
        self.changed = asyncio.Event()
        self._app = app

    async def __call__(self, *call: Any) -> None:
        current.set(lease := Lease(self))
        try:
            await self._app(*call)
        finally:
            lease.ended = True
            if self.held.pop(lease, None) is not None:
                self.notify()

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Lease:
    """One request's part of the budget. It ends with the request."""

    def __init__(self, budget: Budget) -> None:
        self.ended = False
        self._budget = budget
        self._total = 0

    def count(self, size: int) -> None:
        """Add to the request's total, and raise if that is more than the whole budget."""
        self._total += size
        if self._total > self._budget.limit:
            limit = f"{self._budget.limit} bytes (MAX_MEDIA_BYTES)"
            raise ValueError(f"The request's images, audio and video decode to over {limit}.")

    async def reserve(self, size: int) -> None:
        """Wait until there is room for `size` more bytes.

        The oldest request never waits, because requests that each hold a part of their files could
        otherwise wait for each other. So the memory in use can reach twice the budget.
        """
        self.count(size)
        budget, held = self._budget, self._budget.held
        room = budget.limit * (1 if size < budget.limit * _SMALL_SHARE else 3 / 4)
        while not self.ended:
            held.setdefault(self, 0)
            if next(iter(held)) is self or sum(held.values()) + size <= room:
                held[self] += size
                return
            await budget.changed.wait()
        raise asyncio.CancelledError  # Another of the request's files has failed.

    def release_with(self, media: object, size: int) -> None:
        """Give back `size` reserved bytes once vLLM has let go of the decoded `media`."""
        loop = asyncio.get_running_loop()

        def release() -> None:
            if not self.ended:
                self._budget.held[self] -= size
                self._budget.notify()

        with contextlib.suppress(TypeError):  # Not every type has weak references.
            weakref.finalize(media, loop.call_soon_threadsafe, release).atexit = False


current = ContextVar[Lease | None]("lease", default=None)
