"""No request body causes a 500 in our own code, in any dialect.

tests/engine sends the same bodies to real vLLM.
"""

import asyncio
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import bodies
from tests.harness.properties import seeded
from tests.harness.tiny_app import Letters, TinyApp, event, gateway
from worker.api.dialects import job
from worker.api.http_app import HttpApp
from worker.api.pooling_requests import Pooling

_ITEM = {"index": 0, "embedding": [1.0], "score": 1.0, "probs": [1.0], "document": {"text": "a"}}


async def answers_anything(scope, receive, send):
    data = (await receive())["body"]
    body = json.loads(data) if data.startswith(b"{") else {}
    token = event("a", token_ids=[97], finish_reason="length", delta={})
    app = TinyApp([token] if body.get("stream") is True else None)
    ranks = [] if body.get("documents") == [] else [_ITEM]
    app.whole |= {"data": [_ITEM], "results": ranks, "text": "a"}
    await app._answer(send)


def behind(task="generate", **env):
    result = gateway(answers_anything, ALLOW_ADAPTER_ROUTES=1, **env)
    result.served.tasks, result.served.tokenizer = (task,), Letters()
    if task == "transcription":
        result.served.fetch_audio = lambda url: asyncio.sleep(0, b"RIFF")
    elif task != "generate":
        result.served.pooling = Pooling(labels=["score"])
    return result


def answer(path, content, content_type="application/json", **options):
    transport = httpx.ASGITransport(HttpApp(behind(**options)))
    http = httpx.AsyncClient(transport=transport, base_url="http://w")
    result = asyncio.run(http.post(path, content=content, headers={"content-type": content_type}))
    assert not bodies.is_servers_fault(result), result.text


@pytest.mark.parametrize(
    ("valid", "options"),
    [
        (bodies.OPENAI, {}),
        (bodies.INPUTS, {"INPUTS_DIALECT": "tgi"}),
        (bodies.INPUTS, {"INPUTS_DIALECT": "lmi"}),
        (bodies.INPUTS, {"content_type": "application/jsonlines"}),
        (bodies.POOLING, {"task": "embed"}),
        (bodies.POOLING, {"task": "classify"}),
        (bodies.SPEECH, {"task": "transcription"}),
    ],
    ids=["openai", "tgi", "lmi", "batch", "embed", "rerank", "speech"],
)
@seeded
@given(st.data())
def test_no_damaged_body_gives_a_500(valid, options, data):
    path, body = data.draw(bodies.requests(valid))
    answer(path, json.dumps(body), **options)


@seeded
@given(st.sampled_from(bodies.OPENAI + bodies.INPUTS), st.binary(max_size=6), st.data())
def test_no_damaged_bytes_give_a_500(request_, junk, data):
    path, body = request_
    text = json.dumps(body).encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.sampled_from([start, start + 1, len(text)]))
    answer(path, text[:start] + junk + text[end:], MAX_JSON_VALUES=100)


@pytest.mark.parametrize(
    ("valid", "options"),
    [
        (bodies.JOBS, {}),
        (bodies.JOBS, {"STREAM_FORMAT": "tokens", "RAW_OPENAI_OUTPUT": 0}),
        (bodies.POOLING_JOBS, {"task": "embed"}),
    ],
    ids=["sse", "old formats", "pooling"],
)
@seeded
@given(st.data())
def test_no_damaged_job_gives_a_500(valid, options, data):
    async def run(job_input):
        return [output async for output in job.run(behind(**options), job_input)]

    assert "InternalServerError" not in json.dumps(asyncio.run(run(data.draw(bodies.jobs(valid)))))
