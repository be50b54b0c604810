"""Admission, limits and TGI's parameters, on a scripted app."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.properties import json_values, seeded
from tests.harness.queue import events
from tests.harness.tiny_app import TinyApp, client, event, gateway
from worker.api import routes
from worker.api.dialects import tgi_request
from worker.errors import RequestError
from worker.host import media
from worker.settings import Settings

pytestmark = pytest.mark.anyio

BODY = {"prompt": "x"}


async def test_the_key_guards_every_route_but_health():
    app = TinyApp()
    http = client(app, API_KEY='["first-key", "second-key"]')
    paths = ["/invocations", "/", "/generate", "/generate_stream", "/adapters", *routes.ALLOWED]
    for path in set(paths) - {"/health"}:
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert (await http.post(path, json=BODY, headers=headers)).status_code == 401
    assert (await http.get("/metrics")).status_code == 401
    assert app.requests == []
    assert (await http.get("/ping")).status_code == 200
    for headers in ({"authorization": "bearer first-key"}, {"x-api-key": "second-key"}):
        assert (await http.post("/invocations", json=BODY, headers=headers)).status_code == 200


@pytest.mark.parametrize(
    ("body", "task", "path"),
    [
        ({"messages": []}, "generate", routes.CHAT),
        ({"input": "x"}, "generate", "/v1/responses"),
        ({"input": "x"}, "embed", "/v1/embeddings"),
        ({"messages": []}, "embed", "/v1/embeddings"),
        ({"input": "x"}, "classify", "/classify"),
        ({"query": "x", "documents": []}, "classify", "/v1/rerank"),
    ],
)
async def test_the_body_picks_the_route(body, task, path):
    app = TinyApp()
    await client(app, (task,)).post("/invocations", json=body)
    assert app.requests == [(path, body | {"model": "tiny"})]


async def test_past_the_request_limit_is_429_and_ping_still_answers():
    release = asyncio.Event()
    app = TinyApp([release])
    http = client(app, MAX_CONCURRENT_REQUESTS=1)
    held = asyncio.ensure_future(http.post("/invocations", json=BODY))
    await app.called.wait()
    assert (await http.post("/invocations", json=BODY)).status_code == 429
    assert (await http.post("/generate", json={})).json()["error_type"] == "overloaded"
    assert (await http.get("/ping")).status_code == 200
    release.set()
    assert (await held).status_code == 200
    assert (await http.post("/invocations", json=BODY)).status_code == 200


async def test_an_endless_body_is_refused_after_the_limit():
    sent = 0

    async def endless():
        nonlocal sent
        while True:
            sent += 1000
            yield b" " * 1000

    answer = await client(TinyApp(), MAX_BODY_BYTES="10k").post("/invocations", content=endless())
    assert (answer.status_code, sent) == (413, 11_000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 100_000, "MAX_JSON_DEPTH"),
        (b"\xff\xfe{", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"{}", "needs messages, prompt"),
        (b'{"prompt": "x", "n": 1e9}', "MAX_N"),
        (b'{"prompt": "x", "model": ["a"]}', "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_body_gets_its_cause_first(content, message):
    answer = await client(TinyApp()).post("/invocations", content=content)
    assert answer.is_client_error
    assert message in answer.text[:150]


async def test_adapter_routes_are_off_by_default():
    answer = await client(TinyApp()).post("/adapters", json={"name": "a", "src": "/"})
    assert "ALLOW_ADAPTER_ROUTES" in answer.text


@pytest.mark.parametrize("path", [routes.COMPLETIONS, "/v1/messages"])
async def test_an_error_in_mid_stream_is_the_last_event(path):
    answer = await client(TinyApp([event("a"), RuntimeError("boom")])).post(path, json=BODY)
    assert "boom" in events([answer.text])[-1]["error"]["message"]
    assert ("event: error\n" in answer.text) == (path == "/v1/messages")


@seeded
@given(
    st.dictionaries(
        st.sampled_from(list(tgi_request.Parameters.model_fields)), json_values, max_size=3
    )
)
def test_any_tgi_parameters_are_translated_or_refused_by_name(parameters):
    try:
        body = {"inputs": "x", "parameters": parameters}
        parsed = tgi_request.validated(tgi_request.Request, body).parameters
        tgi_request.require_supported(parsed, False, _DEFAULTS, 100)
    except RequestError as error:
        assert any(name in error.message for name in parameters)
    else:
        request = parsed.for_vllm(parsed.seed)
        assert 0 < request["top_p"] <= 1
        assert (request["temperature"] > 0) == parsed.samples


_DEFAULTS = Settings(environ={})


@pytest.mark.parametrize(
    ("body", "samples"),
    [
        ({}, True),
        ({"parameters": {"top_k": None}}, False),
        ({"parameters": {"do_sample": False, "temperature": 0.5}}, True),
    ],
)
def test_when_tgi_samples(body, samples):
    request = tgi_request.validated(tgi_request.Request, body | {"inputs": "x"})
    assert request.parameters.samples == samples


def test_which_addresses_media_may_come_from():
    # Only classified; nothing connects.
    private = """127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1
        ::1 :: fe80::1%lo fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::""".split()
    assert [address for address in private if media.is_allowed(address, ())] == []
    assert media.is_allowed("93.184.216.34", ())
    assert media.is_allowed("10.1.2.3", ["10.0.0.0/8"])


async def test_the_gateway_carries_a_body_that_is_not_json():
    received = []

    async def app(scope, receive, send):
        received.append((dict(scope["headers"])[b"content-type"], (await receive())["body"]))
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"heard"})

    sound = {"body": b"RIFF\xff", "headers": {"content-type": "audio/wav"}}
    async with gateway(app).own_call("POST", "/listen", **sound) as call:
        assert await call.read_all() == b"heard"
    assert received == [(b"audio/wav", b"RIFF\xff")]
