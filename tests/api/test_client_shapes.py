"""The fields and headers that real clients and platforms send by default, on a scripted app."""

import json

import pytest

from tests.harness.queue import events
from tests.harness.tiny_app import Letters, TinyApp, client, event
from worker.api import routes

pytestmark = pytest.mark.anyio

MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object"}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def letters(text="abc"):
    ends = [None] * (len(text) - 1) + ["length"]
    pairs = zip(text, ends, strict=True)
    return TinyApp([event(c, token_ids=[ord(c)], finish_reason=end) for c, end in pairs])


async def forwarded(body, path=routes.CHAT, **options):
    app = TinyApp()
    answer = await client(app, **options).post(path, json={"messages": MESSAGES} | body)
    return app.requests[0][1] if app.requests else answer.status_code


@pytest.mark.parametrize("model", ["dummy", "gpt-3.5-turbo", "http://localhost:8080"])
async def test_a_placeholder_reaches_the_model(model):
    assert (await forwarded({"model": model}))["model"] == "tiny"


async def test_an_endpoints_name_reaches_the_model_only_if_no_adapter_could_be_meant():
    named = {"model": "my-endpoint"}
    assert (await forwarded(named, "/invocations", adapters=()))["model"] == "tiny"
    assert await forwarded(named, "/invocations") == 404
    assert await forwarded(named, "/invocations", adapters=(), ALLOW_ADAPTER_ROUTES=1) == 404
    assert await forwarded(named, adapters=()) == 404
    assert await forwarded({"adapters": "pirat"}, "/invocations", adapters=()) == 404


async def test_nulls_in_a_message_are_left_out():
    messages = [MESSAGES[0] | {"name": None, "tool_calls": None}, {"role": "x", "content": None}]
    assert (await forwarded({"messages": messages}))["messages"] == [*MESSAGES, messages[1]]


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        ({"tool_choice": "weather"}, {"type": "function", "function": {"name": "weather"}}),
        ({"tool_choice": "required"}, "required"),
        ({"tool_choice": None}, "auto"),
    ],
)
async def test_tgis_tool_shapes(sent, received):
    tool = {"type": "function", "function": {"name": "weather", "arguments": SCHEMA}}
    body = await forwarded({"tools": [tool]} | sent)
    assert body["tools"][0]["function"]["parameters"] == SCHEMA
    assert "arguments" not in body["tools"][0]["function"]
    assert body.get("tool_choice", "auto") == received


async def test_a_choice_among_no_tools_and_tgis_tool_prompt():
    assert "tool_choice" not in await forwarded({"tools": [], "tool_choice": "auto"})
    body = {"messages": MESSAGES, "tools": [TOOL], "tool_prompt": "Use these:"}
    answer = await client(TinyApp()).post(routes.CHAT, json=body)
    assert answer.headers["x-ignored-parameters"] == "tool_prompt"


async def test_tgis_own_client_gets_every_field_in_every_chunk_and_an_error_as_an_event():
    nulls = dict.fromkeys(
        "repetition_penalty logit_bias top_logprobs seed tools tool_choice".split()
    )
    messages = [MESSAGES[0] | {"name": None, "tool_calls": None}]
    body = nulls | {"model": "tgi", "messages": messages, "stream": True}
    called = {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}
    app = TinyApp([event("", delta={"content": "a"}), event("", delta=called), b"data: [DONE]\n\n"])
    stream = (await client(app).post(routes.CHAT, json=body)).text
    text, call = (chunk["choices"][0]["delta"] for chunk in events([stream]))
    assert text == {"role": "assistant", "content": "a", "tool_calls": None}
    assert call["tool_calls"]["function"] == {"name": None, "arguments": "{"}
    assert (stream.count("system_fingerprint"), "[DONE]" in stream) == (2, False)
    refused = await client(app).post(routes.CHAT, json=body | {"n": 0})
    assert events([refused.text])[0]["error"]["param"] == "n"


async def test_langchains_typical_p_samples_and_is_named_but_a_stronger_one_is_refused():
    app = letters()
    http = client(app, tokenizer=Letters())
    answer = await http.post("/generate", json={"inputs": "x", "parameters": {"typical_p": 0.95}})
    assert answer.headers["x-ignored-parameters"] == "typical_p"
    assert app.requests[0][1]["temperature"] == 1
    answer = await http.post("/generate", json={"inputs": "x", "parameters": {"typical_p": 0.5}})
    assert (answer.status_code, "typical_p" in answer.text) == (422, True)


class StartedLetters(Letters):
    start_ids = [0]

    async def encode(self, text):
        return [0, *await super().encode(text)]


@pytest.mark.parametrize("dialect", ["tgi", "lmi"])
@pytest.mark.parametrize(("kept", "prompt"), [(3, "\0de"), (6, "\0abcde"), (1, "e")])
async def test_truncate_keeps_the_start_token_and_counts_it(dialect, kept, prompt):
    app = letters()
    http = client(app, tokenizer=StartedLetters(), INPUTS_DIALECT=dialect)
    await http.post("/", json={"inputs": "abcde", "parameters": {"truncate": kept}})
    assert app.requests[0][1]["prompt"] == list(map(ord, prompt))


async def test_each_lmi_event_has_the_fields_of_both_handlers():
    http = client(letters(), tokenizer=Letters(), INPUTS_DIALECT="lmi")
    body = {"inputs": "Hi", "parameters": {"details": True}, "stream": True}
    *earlier, last = map(json.loads, (await http.post("/", json=body)).text.splitlines())
    assert [(e["index"], e["generated_text"], e["details"]) for e in earlier] == [
        (0, None, None)
    ] * 2
    assert (last["index"], last["generated_text"], last["details"]["input_length"]) == (0, "abc", 2)


async def test_a_long_texts_tokens_have_their_byte_offsets():
    text = "aé🦜" * 4000
    answer = await client(None, tokenizer=Letters()).post("/tokenize", json={"inputs": text})
    data = text.encode()
    assert [data[token["start"] : token["stop"]].decode() for token in answer.json()] == list(text)


@pytest.mark.parametrize(
    ("task", "asked"), [("generate", [100, "SINGLE_RECORD", 1]), ("embed", [8, "MULTI_RECORD", 6])]
)
async def test_batch_transform_asks_for_what_can_end_in_time(task, asked):
    assert list((await client(None, (task,)).get("/execution-parameters")).json().values()) == asked


async def test_a_key_that_sagemaker_cannot_send_is_named(caplog):
    http = client(None, SM_VLLM_API_KEY="a-secret")
    assert "remove SM_VLLM_API_KEY" in (await http.post("/invocations", json={})).text
    assert "remove SM_VLLM_API_KEY" in caplog.text
    assert "SageMaker" not in (await http.post(routes.CHAT, json={})).text


@pytest.mark.parametrize("prefix", ["", "/models/org/tiny"])
async def test_adapters_are_listed_described_and_updated(prefix):
    app = TinyApp(whole={"data": [{"id": "pirate", "root": "/pirate"}]})
    http = client(app, ALLOW_ADAPTER_ROUTES=1)
    url = f"{prefix}/adapters"
    assert (await http.post(url, params={"name": "a", "src": "/a"})).is_success
    described = {"name": "a", "src": "/a", "pin": False}
    first = (await http.get(url, params={"limit": 1})).json()
    assert first["adapters"] == [{"name": "pirate", "src": "/pirate", "pin": False}]
    rest = await http.get(url, params={"next_page_token": first["nextPageToken"]})
    assert rest.json() == {"adapters": [described]}
    assert (await http.get(f"{url}/a")).json() == described
    updated = await http.post(f"{url}/a/update", params={"pin": "true"})
    assert updated.json() == {"status": "Adapter a updated"}
    assert updated.headers["x-ignored-parameters"] == "pin"
    assert (await http.post(f"{url}/a/update", params={"src": "/b"})).status_code == 400
    assert (await http.delete(f"{url}/a")).is_success
    for answer in (await http.get(f"{url}/a"), await http.post(f"{url}/a/update")):
        assert (answer.status_code, "No adapter is named" in answer.text) == (404, True)
    assert "ALLOW_ADAPTER_ROUTES" in (await client(app).get(url)).text
