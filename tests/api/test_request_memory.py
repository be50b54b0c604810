"""A request's memory is freed as it ends. A busy worker seldom looks for reference cycles."""

import asyncio
import gc
import json
import tracemalloc

import pytest

from tests.harness.tiny_app import TinyApp, client, event, gateway
from worker.api import routes
from worker.api.dialects import job

pytestmark = pytest.mark.anyio

SIZE = 2**20
ENDS = {"answered": {}, "refused": {"n": 10**6}, "timed out": {"stream": True}}


@pytest.fixture
def traced_without_collections():
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


@pytest.mark.usefixtures("traced_without_collections")
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("is_job", [True, False])
async def test_a_request_leaves_no_copy_of_its_body(is_job, end):
    app = TinyApp([event("a"), asyncio.Event()] if end == "timed out" else None)
    env = {"REQUEST_TIMEOUT": 0.05} if end == "timed out" else {}
    on_queue, http = gateway(app, **env), client(app, **env)
    body = json.dumps({"prompt": "x" * SIZE} | ENDS[end]).encode()
    used = []
    for _ in range(8):
        if is_job:
            answer = str([output async for output in job.run(on_queue, json.loads(body))])
        else:
            answer = (await http.post(routes.COMPLETIONS, content=body)).text
        assert ("error" in answer) == (end != "answered")
        app.requests.clear()
        used.append(tracemalloc.get_traced_memory()[0])
    assert used[-1] - used[1] < 3 * SIZE
