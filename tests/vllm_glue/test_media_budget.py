"""Requests wait for room for their decoded media, and none of them waits for ever."""

import asyncio

import pytest

from worker.vllm_glue import media_budget

pytestmark = pytest.mark.anyio


class Requests:
    """Each request reserves its sizes one by one, and then runs until it is told to end."""

    def __init__(self):
        self.budget = media_budget.Budget(self._app, 6400)
        self.running, self.tasks = {}, []

    async def _app(self, name, sizes):
        for size in sizes:
            await media_budget.current.get().reserve(size)
            await asyncio.sleep(0)
        self.running[name] = asyncio.Event()
        await self.running[name].wait()

    async def send(self, **sizes):
        self.tasks += [asyncio.create_task(self.budget(*one)) for one in sizes.items()]
        return await self._settled()

    async def end(self, name):
        self.running.pop(name).set()
        return await self._settled()

    async def _settled(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return list(self.running)


async def test_large_files_wait_and_a_small_one_passes_them():
    requests = Requests()
    assert await requests.send(a=[2400], b=[2400], c=[2400], small=[50]) == ["a", "b", "small"]
    assert await requests.end("a") == ["b", "small"]
    assert await requests.end("small") == ["b", "c"]


async def test_requests_that_each_hold_half_of_their_files_do_not_block_each_other():
    requests = Requests()
    assert await requests.send(a=[2400, 2400], b=[2400, 2400]) == ["a"]
    assert await requests.end("a") == ["b"]
    assert (await requests.end("b"), requests.budget.held) == ([], {})


async def test_one_request_over_the_whole_budget_is_refused():
    with pytest.raises(ValueError, match="MAX_MEDIA_BYTES"):
        await Requests().budget("a", [4000, 4000])
