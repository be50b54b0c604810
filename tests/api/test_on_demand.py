"""Which adapters stay loaded, and who waits for whom. The loader here is scripted."""

import asyncio
import collections
import contextlib
import random
from types import SimpleNamespace

import pytest

from worker.api import on_demand
from worker.api.on_demand import Key, OnDemand
from worker.errors import RequestError
from worker.settings import Settings

pytestmark = pytest.mark.anyio


class Loader:
    def __init__(self):
        self.versions = collections.defaultdict(lambda: "1")  # A name's id, or the error to raise.
        self.gates = {}  # The event that a name's download waits for.
        self.bad = set()
        self.lookups, self.fetches, self.loaded, self.most_loaded = [], [], set(), 0

    async def find(self, asked, previous, loaded):
        self.lookups.append(asked)
        if isinstance(id := self.versions[asked], Exception):
            raise id
        return SimpleNamespace(name=asked, id=id, key=f"{asked}@{id}")

    async def fetch(self, asked, version):
        self.fetches.append(version.key)
        await (self.gates[asked].wait() if asked in self.gates else asyncio.sleep(0))
        if version.key in self.bad:
            raise RequestError(f"{version.key} is damaged.")
        return version.key

    async def load(self, fetched):
        self.loaded.add(fetched)
        self.most_loaded = max(self.most_loaded, len(self.loaded))
        return Key(fetched)

    async def unload(self, fetched):
        self.loaded.remove(fetched)


@pytest.fixture
def loader():
    return Loader()


@pytest.fixture
def clock(monkeypatch):
    """The module's own clock, which moves only when a test moves it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(on_demand, "time", clock)
    return clock


def adapters(loader, room=2, **settings):
    return OnDemand(loader, room, Settings(environ={}, **settings))


async def key_of(table, name):
    async with table.use(name) as adapter:
        return adapter.key


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


async def test_callers_of_one_adapter_share_a_fetch_and_others_go_on(loader):
    table, loader.gates["slow"] = adapters(loader), asyncio.Event()
    waiting = [asyncio.create_task(key_of(table, "slow")) for _ in range(5)]
    await settle()
    assert await key_of(table, "quick") == "quick@1"
    waiting.pop(0).cancel()  # The caller who started the fetch leaves.
    loader.gates["slow"].set()
    assert await asyncio.gather(*waiting) == ["slow@1"] * 4
    assert loader.fetches == ["slow@1", "quick@1"]


async def test_the_least_recently_used_adapter_makes_room(loader):
    table = adapters(loader)
    for name in "abac":
        await key_of(table, name)
    assert loader.loaded == {"a@1", "c@1"}


async def test_a_running_request_keeps_its_version(loader, clock):
    table = adapters(loader, lora_refresh=60)
    async with table.use("a") as running:
        loader.versions["a"] = "2"
        clock.now = 29
        assert await key_of(table, "a") == "a@1"
        clock.now = 60
        assert await key_of(table, "a") == "a@2"
        await key_of(table, "b")
        assert running.key == "a@1"
        assert loader.loaded == {"a@1", "b@1"}


async def test_a_busy_adapter_is_renewed_without_a_request_waiting(loader, clock):
    table = adapters(loader, lora_refresh=60)
    await key_of(table, "a")
    loader.versions["a"], clock.now = "2", 31
    assert await key_of(table, "a") == "a@1"
    await settle()
    assert await key_of(table, "a") == "a@2"


async def test_an_outage_keeps_the_loaded_version_and_a_deletion_does_not(loader, clock):
    table = adapters(loader, lora_refresh=60)
    await key_of(table, "a")
    loader.versions["a"], clock.now = RequestError("No answer.", 503), 100
    assert await key_of(table, "a") == "a@1"
    loader.versions["a"], clock.now = RequestError("Gone.", 404), 200
    with pytest.raises(RequestError, match="Gone"):
        await key_of(table, "a")


async def test_a_bad_version_fails_and_is_fetched_once(loader, clock):
    table = adapters(loader, lora_refresh=60)
    await key_of(table, "a")
    loader.versions["a"], loader.bad = "2", {"a@2"}
    for clock.now in (100, 200):
        with pytest.raises(RequestError, match="a@2 is damaged"):
            await key_of(table, "a")
    loader.versions["a"], clock.now = "3", 300
    assert await key_of(table, "a") == "a@3"
    assert loader.fetches == ["a@1", "a@2", "a@3"]


async def test_misses_are_remembered_for_a_moment_and_only_so_many(loader, clock, monkeypatch):
    monkeypatch.setattr(on_demand, "_REMEMBERED", 10)
    table = adapters(loader)
    for name in [*map(str, range(30)), "29", "0"]:
        loader.versions[name] = RequestError("Missing.", 404)
        with pytest.raises(RequestError, match="Missing"):
            await key_of(table, name)
    assert (loader.lookups.count("29"), loader.lookups.count("0")) == (1, 2)
    loader.versions["29"], clock.now = "1", 3
    assert await key_of(table, "29") == "29@1"


async def test_an_adapter_that_is_never_idle_still_makes_room(loader, monkeypatch):
    monkeypatch.setattr(on_demand, "_DRAIN_AFTER_SECONDS", 0.01)
    table = adapters(loader, room=1)

    async def keep_busy():
        while True:
            async with table.use("busy"):
                await asyncio.sleep(random.random() / 100)

    callers = [asyncio.create_task(keep_busy()) for _ in range(8)]
    await settle()
    assert await asyncio.wait_for(key_of(table, "other"), 30) == "other@1"
    for caller in callers:
        caller.cancel()


async def test_a_dead_engine_fails_those_who_wait(loader):
    table, loader.gates["a"] = adapters(loader), asyncio.Event()
    waiting = asyncio.create_task(key_of(table, "a"))
    await settle()
    table.fail(RequestError("The engine died.", 503))
    with pytest.raises(RequestError, match="died"):
        await waiting


@pytest.mark.parametrize("seed", range(10))
async def test_no_request_loses_its_adapter_and_no_place_is_lost(loader, seed):
    chance, table = random.Random(seed), adapters(loader, room=3, lora_refresh=0)
    loader.bad = {"0@1", "1@2"}

    async def request(name):
        with contextlib.suppress(RequestError):
            async with table.use(name) as adapter:
                for _ in range(chance.randrange(20)):
                    await asyncio.sleep(0)
                    assert adapter.key in loader.loaded
                assert adapter.key.startswith(f"{name}@")

    tasks = []
    for _ in range(300):
        tasks.append(asyncio.create_task(request(name := str(chance.randrange(8)))))
        if chance.random() < 0.1:
            loader.versions[name] = str(chance.randrange(1, 4))
        if chance.random() < 0.3:
            chance.choice(tasks[-10:]).cancel()
        await asyncio.sleep(0)
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [end for end in ends if isinstance(end, Exception)]
    async with asyncio.timeout(30), table.use("x"), table.use("y"), table.use("z"):
        assert loader.most_loaded == 3
