"""Give each request the adapter that it names, and decide which adapters stay loaded.

This module has the policy. A `Loader` does the work, and knows the source and the engine.
"""

import asyncio
import collections
import contextlib
import contextvars
import copy
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from worker.api import failures
from worker.errors import RequestError
from worker.log import logger
from worker.settings import Settings

_T = TypeVar("_T")
KEY_PREFIX = "on-demand:"
TRY_LATER = 503  # The status for an outage of the source, or an upload that has not ended.
FETCHES_AT_ONCE = 8
_REMEMBERED = 4096  # The most entries in each table of names, of failures and of bad versions.
_FAILURE_SECONDS = 2  # For this long, a name that has failed is not looked up again.
# When every loaded adapter has been busy for this long, one stops taking requests, to make room.
_DRAIN_AFTER_SECONDS = 2


class Key(str):
    """The name under which vLLM knows a loaded adapter. A caller's JSON cannot have this type."""


class Version(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def id(self) -> str: ...
    @property
    def key(self) -> str: ...


class Loader(Protocol):
    """A method that fails raises `RequestError`, whose message goes to the request's sender."""

    async def find(self, asked: str, previous: Any, loaded: Any) -> Version:
        """Look a name up. `previous` was its last version, and `loaded` is the one that it pins."""

    async def fetch(self, asked: str, version: Any) -> Any:
        """Download and check a version, and return the copy."""

    async def load(self, fetched: Any) -> Key:
        """Put a copy into the engine. After a failure, the copy is deleted."""

    async def unload(self, fetched: Any) -> None: ...


@dataclass(eq=False)
class Adapter:
    """One version of an adapter, from the start of its download until it is unloaded."""

    version: Version
    loading: asyncio.Task[None] = field(init=False)
    fetched: Any = None
    key: Key | None = None  # Set once it is loaded.
    users: int = 0
    is_draining: bool = False  # Whether new requests wait, so that the running ones can end.


class _Lookup(NamedTuple):
    version: Version
    renew_at: float  # From then on, a request starts a new lookup but does not wait for it.
    expires_at: float


class OnDemand:
    """Keeps at most `room` adapters loaded, and unloads the least recently used."""

    def __init__(self, loader: Loader, room: int, settings: Settings) -> None:
        self._loader, self._free, self._settings = loader, room, settings
        self._adapters = collections.OrderedDict[str, Adapter]()  # By `Version.key`, oldest first.
        self._lookups: dict[str, _Lookup] = {}
        self._failures: dict[str, tuple[RequestError, float]] = {}  # Each with its expiry.
        self._bad_versions: dict[str, RequestError] = {}
        # The names that are being looked up or loaded, each with the requests that wait for it.
        self._waiting: dict[str, list[asyncio.Future[Adapter]]] = {}
        self._fetches, self._making_room = asyncio.Semaphore(FETCHES_AT_ONCE), asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def use(self, asked: str) -> AsyncIterator[Adapter]:
        """Yield the adapter that `asked` names, which stays loaded until the block ends."""
        adapter = self._take_if_loaded(asked) or await self._wait_for(asked)
        try:
            yield adapter
        finally:
            self._release(adapter)

    def fail(self, error: RequestError) -> None:
        """Fail the requests that are waiting for an adapter."""
        for waiters in self._waiting.values():
            _fail(waiters, error)

    def _take_if_loaded(self, asked: str) -> Adapter | None:
        now, lookup = time.monotonic(), self._lookups.get(asked)
        if asked in self._failures and now < self._failures[asked][1]:
            raise _copy(self._failures[asked][0])
        if not lookup or now >= lookup.expires_at:
            return None
        adapter = self._adapters.get(lookup.version.key)
        if not (adapter and adapter.key) or adapter.is_draining:
            return None
        if now >= lookup.renew_at:
            self._start_resolving(asked)
        adapter.users += 1
        self._adapters.move_to_end(adapter.version.key)
        return adapter

    async def _wait_for(self, asked: str) -> Adapter:
        limit = self._settings.max_concurrent_requests
        if asked not in self._waiting and len(self._waiting) >= limit:
            message = f"{limit} adapters are being loaded (MAX_CONCURRENT_REQUESTS). Try again."
            raise RequestError(message, 429, "RateLimitError")
        waiter = asyncio.get_running_loop().create_future()
        self._start_resolving(asked).append(waiter)
        try:
            adapter: Adapter = await waiter
        except asyncio.CancelledError:
            if not (waiter.cancel() or waiter.cancelled() or waiter.exception()):
                self._release(waiter.result())
            raise
        return adapter

    def _start_resolving(self, asked: str) -> list[asyncio.Future[Adapter]]:
        if asked not in self._waiting:
            self._waiting[asked] = []
            self._spawn(self._resolve(asked))
        return self._waiting[asked]

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        # The empty context keeps the work out of the log line of the request that started it.
        self._tasks.add(task := asyncio.create_task(work, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _resolve(self, asked: str) -> None:
        """Find and load the adapter, and hand it, or the failure, to all requests that wait."""
        try:
            adapter = await self._newest_or_previous(asked)
        except Exception as error:
            if not isinstance(error, RequestError):
                logger.exception("Loading an adapter failed unexpectedly.")
                error = failures.internal(f"Internal error: {error!r}")
            expiry = time.monotonic() + min(_FAILURE_SECONDS, self._settings.lora_refresh)
            _remember(self._failures, asked, (_copy(error), expiry))
            if error.status != TRY_LATER:
                self._lookups.pop(asked, None)
            _fail(self._waiting.pop(asked), error)
            return
        for waiter in self._waiting.pop(asked):
            if not waiter.done():
                adapter.users += 1
                waiter.set_result(adapter)
        self._release(adapter)

    async def _newest_or_previous(self, asked: str) -> Adapter:
        """Take the newest version. If that cannot be had now, take the previous one, if loaded."""
        began, refresh = time.monotonic(), self._settings.lora_refresh
        previous = self._lookups[asked].version if asked in self._lookups else None
        versions = (one.version for one in self._adapters.values())
        pinned = next((one for one in versions if f"{one.name}@{one.id}" == asked), None)
        try:
            adapter = await self._take(asked, await self._loader.find(asked, previous, pinned))
            renew_at, expires_at = began + refresh / 2, began + refresh
        except RequestError as error:
            if error.status != TRY_LATER or not previous or previous.key not in self._adapters:
                raise
            logger.warning("%s Serving %s@%s meanwhile.", error.message, previous.name, previous.id)
            adapter, now = await self._take(asked, previous), time.monotonic()
            renew_at, expires_at = now + refresh / 4, now + refresh / 2
        _remember(self._lookups, asked, _Lookup(adapter.version, renew_at, expires_at))
        return adapter

    async def _take(self, asked: str, version: Version) -> Adapter:
        """Return the version, loaded and with one more user."""
        while (adapter := self._adapters.get(version.key)) and adapter.is_draining:
            await self._changed.wait()
        if version.key in self._bad_versions:
            raise _copy(self._bad_versions[version.key])
        if not adapter:
            adapter = self._adapters[version.key] = Adapter(version)
            adapter.loading = self._spawn(self._load(asked, adapter))
        adapter.users += 1
        adapter.version = version  # Its files may have been written again, with the same content.
        self._adapters.move_to_end(version.key)
        await adapter.loading
        return adapter

    async def _load(self, asked: str, adapter: Adapter) -> None:
        try:
            # A fetched copy keeps its place until it has room, which bounds the copies on disk.
            async with self._fetches:
                adapter.fetched = await self._loader.fetch(asked, adapter.version)
                await self._make_room()
            try:
                adapter.key = await self._loader.load(adapter.fetched)
            finally:
                self._free += not adapter.key
        except Exception as error:
            del self._adapters[adapter.version.key]
            if isinstance(error, RequestError) and error.status < 500:
                _remember(self._bad_versions, adapter.version.key, _copy(error))
            raise
        finally:
            self._announce_change()

    async def _make_room(self) -> None:
        """Take one free place, unloading an adapter if there is none. Loads take turns here."""
        async with self._making_room:
            draining, drain_at = None, time.monotonic() + _DRAIN_AFTER_SECONDS
            idle = None
            while not self._free:
                loaded = [one for one in self._adapters.values() if one.key]
                if idle := next((one for one in loaded if not one.users), None):
                    del self._adapters[idle.version.key]
                    break
                if loaded and not draining and time.monotonic() >= drain_at:
                    draining = loaded[0]
                    draining.is_draining = True
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _DRAIN_AFTER_SECONDS)
            if draining:
                draining.is_draining = False
                self._announce_change()
            if idle:
                await self._loader.unload(idle.fetched)
            else:
                self._free -= 1

    def _release(self, adapter: Adapter) -> None:
        adapter.users -= 1
        if not adapter.users and self._making_room.locked():
            self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _fail(waiters: list[asyncio.Future[Adapter]], error: RequestError) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(_copy(error))


def _copy(error: RequestError) -> RequestError:
    """Return the error without its traceback, which would grow each time that it is raised."""
    return copy.copy(error)


def _remember(table: dict[str, _T], key: str, value: _T) -> None:
    """Store an entry as the newest, and drop the oldest if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
