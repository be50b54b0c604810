"""RunPod jobs and the in-process ASGI call beneath them, on a scripted app."""

import asyncio
import contextlib
import gc
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.properties import json_values, seeded
from tests.harness.queue import events, streamed_text
from tests.harness.tiny_app import TinyApp, event, gateway
from worker.api import routes, sse
from worker.api.dialects import job, job_input
from worker.errors import RequestError
from worker.host import memory

pytestmark = pytest.mark.anyio

STREAM = {"prompt": "x", "stream": True}
OPENAI_STREAM = {"openai_route": "/v1/completions", "openai_input": STREAM}
DONE = b"data: [DONE]\n\n"
FAILURE = b'data: {"error": {"message": "boom", "type": "InternalServerError", "code": 500}}\n\n'


async def run(app, given, **env):
    return [output async for output in job.run(gateway(app, **env), given)]


def error_of(outputs):
    return json.loads(outputs[-1]["error"])


@pytest.mark.parametrize(
    ("given", "path", "body"),
    [
        ({"openai_route": "/version"}, "/version", None),
        ({"openai_input": {"messages": []}}, routes.CHAT, {"messages": [], "model": "tiny"}),
        (
            {"route": "/tokenize", "body": {"prompt": "x", "model": "pirate"}},
            "/tokenize",
            {"prompt": "x", "model": "pirate"},
        ),
        (
            {"prompt": "x", "temperature": 0, "sampling_params": {"best_of": 1}, "trace": "mine"},
            routes.COMPLETIONS,
            {"prompt": "x", "temperature": 0, "stream": False, "model": "tiny", "max_tokens": 1024},
        ),
    ],
)
async def test_what_reaches_the_app(given, path, body):
    app = TinyApp()
    await run(app, given)
    assert app.requests == [(path, body)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("hello", "input must be an object"),
        ({}, "needs prompt, messages"),
        ({"prompt": 5}, "prompt must be a string"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"prompt": "x", "stream": "yes"}, "stream must be true or false"),
        ({"prompt": "x", "sampling_params": []}, "sampling_params must be an object"),
        ({"prompt": "x", "sampling_params": {"temprature": 1}}, "Did you mean temperature?"),
        ({"prompt": "x", "max_new_tokens": 5}, "Did you mean max_tokens?"),
        ({"prompt": "x", "sampling_param": {}}, "Did you mean sampling_params?"),
        ({"prompt": "x", "tools": []}, "It needs messages"),
        ({"prompt": "x", "n": 1, "sampling_params": {"n": 2}}, "n is given twice"),
        ({"openai_input": {"messages": []}, "max_tokens": 5}, "put it inside"),
        ({"openai_input": "x"}, "openai_input must be an object"),
        ({"openai_input": {"messages": [], "guided_json": {}}}, "structured_outputs"),
        ({"route": "/v1/load_lora_adapter", "body": {"a": 1}}, "is not served"),
        ({"route": "/load"}, "is not served"),
        ({"route": "/v1/completions"}, "takes POST"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "x", "n": "129"}, "MAX_N"),
        ({"prompt": ["x"] * 1025, "n": 2}, "MAX_BATCH_INPUTS"),
        ({"prompt": "x" * 5000}, "MAX_BODY_BYTES"),
        ({"prompt": json.loads("[" * 70 + "]" * 70)}, "MAX_JSON_DEPTH"),
    ],
)
async def test_bad_input_is_refused_by_name_before_the_app(given, message):
    app = TinyApp()
    assert message in error_of(await run(app, given, MAX_BODY_BYTES=4500))["message"]
    assert app.requests == []


_KEYS = """prompt messages sampling_params stream apply_chat_template openai_route openai_input
    route body method n best_of max_batch_size logprobs""".split()
_TOKENS = gateway(None, STREAM_FORMAT="tokens")


@seeded
@given(st.dictionaries(st.sampled_from(_KEYS), json_values, max_size=4) | json_values)
def test_any_input_is_a_job_or_a_refusal(value):
    try:
        assert isinstance(job_input.parse(value, _TOKENS.settings, _TOKENS.served).path, str)
    except RequestError as error:
        assert error.status == 400


@seeded
@given(st.lists(st.text(max_size=20), max_size=6), st.sampled_from(["\n", "\r\n"]), st.data())
def test_events_survive_any_split_of_the_bytes(texts, newline, data):
    sent = [f"data: {json.dumps(text, ensure_ascii=False)}{newline * 2}" for text in texts]
    stream = "".join(sent).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    splitter = sse.Splitter()
    parts = [stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)])]
    received = [whole for part in parts for whole in splitter.feed(part)]
    assert received == sent
    assert [sse.payload(whole) for whole in received] == texts


async def test_the_first_event_goes_at_once_and_later_ones_together():
    later = asyncio.Event()
    outputs = job.run(gateway(TinyApp([event("a"), later, event("b"), event("c"), DONE])), STREAM)
    assert streamed_text([await anext(outputs)]) == "a"
    later.set()
    assert [streamed_text([chunk]) async for chunk in outputs] == ["bc"]


async def test_token_batches_grow_as_worker_vllms_did():
    app = TinyApp([event("x", count) for count in range(1, 151)])
    batches = await run(app, STREAM, STREAM_FORMAT="tokens")
    assert [len(batch["choices"][0]["tokens"]) for batch in batches] == [1, 3, 9, 27, 50, 50, 10]
    assert batches[-1]["usage"] == {"input": 3, "output": 150}
    even = STREAM | {"batch_size_growth_factor": 1, "max_batch_size": 75}
    assert len(await run(app, even, STREAM_FORMAT="tokens")) == 2


@pytest.mark.parametrize("fault", [FAILURE, RuntimeError("boom")])
async def test_an_error_in_mid_stream_reaches_the_reader_and_fails_the_job(fault):
    outputs = await run(TinyApp([event("a"), fault, DONE]), STREAM)
    first, reported = events(outputs[:-1])
    assert first["choices"][0]["text"] == "a"
    assert reported["error"] == error_of(outputs)
    assert "boom" in error_of(outputs)["message"]
    assert error_of(outputs)["code"] == 500


async def test_the_other_stream_formats_show_the_error_too():
    app = TinyApp([event("a"), FAILURE])
    assert (await run(app, STREAM, STREAM_FORMAT="tokens"))[-2]["failure"]["message"] == "boom"
    assert (await run(app, OPENAI_STREAM, RAW_OPENAI_OUTPUT=0))[-2][0]["error"]["message"] == "boom"


async def test_large_chunks_are_split_and_nothing_is_lost():
    parts = [*[event("é" * 300)] * 10, event("\x01" * 4000), DONE]
    chunks = await run(TinyApp(parts), STREAM, MAX_CHUNK_BYTES=2000)
    assert "".join(chunks).encode() == b"".join(parts)
    assert max(len(json.dumps({"output": c}, ensure_ascii=False).encode()) for c in chunks) <= 2000


async def test_a_result_too_large_for_runpod_fails_visibly():
    whole = TinyApp(whole={"data": "x" * 3000})
    for app, sent in ((whole, {"route": "/version"}), (TinyApp([event("x" * 500)] * 9), STREAM)):
        outputs = await run(app, sent, MAX_RESULT_BYTES=2000)
        assert "MAX_RESULT_BYTES" in error_of(outputs)["message"]


async def test_a_slow_reader_holds_the_app_back():
    app = TinyApp(itertools.repeat(event("x" * 1000)))
    outputs = job.run(gateway(app), STREAM)
    await anext(outputs)
    for _ in range(1000):
        await asyncio.sleep(0)
    assert app.sent_bytes < 2**20
    await outputs.aclose()
    await asyncio.wait_for(app.disconnected.wait(), 5)


async def test_a_timeout_fails_the_job_and_hangs_up():
    app = TinyApp([asyncio.Event()])
    assert error_of(await run(app, STREAM, REQUEST_TIMEOUT=0.01))["code"] == 504
    await asyncio.wait_for(app.disconnected.wait(), 5)


async def test_a_fast_stream_gathers_events_but_its_first_token_and_end_do_not_wait(monkeypatch):
    monkeypatch.setattr(job, "_FAST_STREAM_SECONDS", 3600)
    second, third, end = (asyncio.Event() for _ in range(3))
    parts = [event("a"), second, event("b") * 8, third, event("c"), end, event("d"), DONE]
    app = TinyApp(parts)
    outputs = job.run(gateway(app), OPENAI_STREAM)
    async with asyncio.timeout(30):
        assert streamed_text([await anext(outputs)]) == "a"
        second.set()
        assert streamed_text([await anext(outputs)]) == "b" * 8
        gathering = asyncio.ensure_future(anext(outputs))
        third.set()
        for _ in range(50):
            await asyncio.sleep(0)
        assert not gathering.done()
        end.set()
        assert streamed_text([await gathering]) == "cd"
        assert [output async for output in outputs] == []


@pytest.mark.parametrize("n", [0, -1, "0", 0.5, "", []])
async def test_an_n_below_one_is_refused_by_name(n):
    error = error_of(await run(TinyApp(), {"prompt": "x", "sampling_params": {"n": n}}))
    assert (error["code"], error["param"]) == (400, "n")


def last_chunks_error(chunk, shape):
    if shape == "tokens":
        return chunk["failure"]
    if shape == "list":
        return chunk[0]["error"]
    assert chunk.startswith("event: error\n") == (shape == "named events")
    return events([chunk])[0]["error"]


@pytest.mark.parametrize("path", ["malformed", "refused by the app", "not run"])
@pytest.mark.parametrize(
    ("given", "env", "shape"),
    [
        (STREAM, {"RAW_OPENAI_OUTPUT": 0}, "events"),
        ({"prompt": "x", "sampling_params": {"stream": True}}, {}, "events"),
        (STREAM, {"STREAM_FORMAT": "tokens"}, "tokens"),
        (OPENAI_STREAM, {"STREAM_FORMAT": "tokens"}, "events"),
        (OPENAI_STREAM, {"RAW_OPENAI_OUTPUT": 0}, "list"),
        ({"openai_input": {"messages": [], "stream": 1}}, {"RAW_OPENAI_OUTPUT": 0}, "list"),
        ({"route": "/v1/messages", "body": {"stream": "yes"}}, {}, "named events"),
    ],
)
async def test_a_failed_stream_ends_with_the_error_in_its_own_shape(given, env, shape, path):
    behind = gateway(TinyApp(whole={"error": {"message": "no"}}, status=400), **env)
    if path == "not run":
        outputs = list(job.refusal(given, RequestError("no"), behind.settings))
    else:
        malformed = {"temprature": 1, "max_tokens": 1} if path == "malformed" else {}
        outputs = [output async for output in job.run(behind, given | malformed)]
    assert len(outputs) == 2
    assert last_chunks_error(outputs[0], shape) == error_of(outputs)


async def test_the_result_limit_never_cuts_an_event_in_two():
    app = TinyApp([event("a"), event("x" * 9000)])
    outputs = await run(app, STREAM, MAX_CHUNK_BYTES=2000, MAX_RESULT_BYTES=5000)
    assert events(outputs[:-1])[1:] == [{"error": error_of(outputs)}]


async def test_a_parser_that_panics_on_the_request_gives_a_400():
    async def app(scope, receive, send):
        raise type("PanicException", (BaseException,), {})("not a char boundary")

    error = error_of(await run(app, STREAM))
    assert (error["code"], "not a char boundary" in error["message"]) == (400, True)


async def test_garbage_is_collected_less_often_only_while_many_requests_run(request):
    usual, app = gc.get_threshold(), TinyApp([event("a"), asyncio.Event()])
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    (busy := gateway(app)).on_load = memory.scale_garbage_collection
    async with contextlib.AsyncExitStack() as calls:
        await calls.enter_async_context(busy.call("POST", "/v1/completions", {"prompt": "x"}))
        assert gc.get_threshold() == usual
        for _ in range(99):
            await calls.enter_async_context(busy.call("POST", "/v1/completions", {"prompt": "x"}))
        assert gc.get_threshold()[0] >= 10 * usual[0]
    assert gc.get_threshold() == usual
