"""No body makes our own code fail, on any dialect. tests/engine sends the same to vLLM."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness import bodies
from tests.harness.properties import seeded
from tests.harness.tiny_app import USAGE, Letters, TinyApp, client, event, gateway
from worker.api.dialects import job

_RESULT = {"index": 0, "embedding": [1.0], "score": 1.0, "relevance_score": 1.0, "probs": [1.0]}


class AnswersAnything(TinyApp):
    async def _answer(self, send):
        body = self.requests[-1][1] or {}
        self.whole = self.whole | {"data": [_RESULT], "results": [_RESULT], "usage": USAGE}
        streams = body.get("stream") is True
        self.parts = [
            event("a", token_ids=[97], finish_reason="length", delta={})
        ] * streams or None
        await super()._answer(send)


def answer(path, content, task="generate", content_type="application/json", **env):
    http = client(AnswersAnything(), (task,), Letters(), ALLOW_ADAPTER_ROUTES=1, **env)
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
    ],
    ids=["openai", "tgi", "lmi", "batch", "embed", "rerank"],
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


@pytest.mark.parametrize("env", [{}, {"STREAM_FORMAT": "tokens", "RAW_OPENAI_OUTPUT": 0}])
@seeded
@given(bodies.jobs)
def test_no_damaged_job_gives_a_500(env, job_input):
    async def run():
        return [output async for output in job.run(gateway(AnswersAnything(), **env), job_input)]

    assert "InternalServerError" not in json.dumps(asyncio.run(run()))
