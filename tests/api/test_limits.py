"""The request limits refuse costly bodies, but accept what agents and batch users really send."""

import asyncio
import json
from typing import Literal

import fastapi
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.properties import json_values, seeded
from tests.harness.tiny_app import Letters, TinyApp, client, gateway
from worker.api import routes
from worker.api.dialects import job, lmi, tei, tgi_request
from worker.api.json_count import require_few_values
from worker.errors import RequestError

pytestmark = pytest.mark.anyio

TURN = {"role": "user", "content": "Hi"}


async def refusal(path, body, **options):
    app = TinyApp()
    content = body if isinstance(body, bytes) else json.dumps(body)
    answer = await client(app, **options).post(path, content=content)
    assert answer.is_client_error
    assert app.requests == []
    return answer.text


@pytest.mark.parametrize("key", ["data_2", "inputs", "images", "messages", "a_future_key"])
@pytest.mark.parametrize("path", ["/score", "/v2/embed", "/v1/embeddings"])
async def test_any_list_on_a_pooling_route_is_a_batch(path, key):
    assert f"{key} has 2049 items" in await refusal(path, {key: ["a"] * 2049})


@pytest.mark.parametrize("path", ["/invocations", "/generate", routes.CHAT, "/tokenize"])
@pytest.mark.parametrize("item", ["[]", "{}", '""', '"\\\\"', "1,1,1,1,1,1,1,1,1,1", "0.5,1e-9"])
async def test_many_values_are_refused_under_any_key(path, item):
    body = f'{{"inputs": "x", "other": [{",".join([item] * 1001)}]}}'
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert "MAX_JSON_VALUES" in await refusal(path, body.encode(encoding), MAX_JSON_VALUES=1000)


async def test_a_job_is_held_to_the_same_limit():
    given = {"route": "/score", "body": {"other": [[[]] * 1000]}}
    outputs = [output async for output in job.run(gateway(TinyApp(), MAX_JSON_VALUES=1000), given)]
    assert "MAX_JSON_VALUES" in outputs[-1]["error"]


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else int(isinstance(value, str))


@seeded
@given(st.lists(json_values | st.text('"\\[{,x', max_size=30), min_size=1, max_size=8))
def test_values_are_counted_exactly_whatever_the_strings_hold(values):
    values = [values, [""] * 100]
    data = json.dumps(values).encode()
    require_few_values(data, count(values))
    with pytest.raises(RequestError, match="MAX_JSON_VALUES"):
        require_few_values(data, count(values) - 1)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (routes.CHAT, {"messages": [{}] * 100_000}, "MAX_LIST_OBJECTS"),
        (routes.CHAT, {"messages": [{"content": [1] * 17_000}]}, "MAX_LIST_OBJECTS"),
        (routes.CHAT, {"messages": [{"a": {"b": [[1] * 170_000]}}]}, "MAX_LIST_OBJECTS"),
        ("/v1/responses", {"input": [TURN] * 4097}, "MAX_LIST_OBJECTS"),
        (routes.CHAT, {"messages": [], "seed": [10**4000] * 60}, "digits"),
        (routes.CHAT, dict.fromkeys(map(str, range(1001))), "1001 fields"),
        (routes.COMPLETIONS, {"prompt": ["a"] * 1000, "stop": "x" * 40_000}, "stop is too large"),
        (routes.COMPLETIONS, {"prompt": "a", "n": 128, "any": [1] * 40_000}, "any is too large"),
        (routes.COMPLETIONS, {"prompt": ["a"] * 1000, "bad_words": ["a"] * 100}, "too large"),
        ("/tokenize", {"prompt": "1" * 2**20, "return_token_strs": True}, "return_token_strs"),
        ("/rerank", {"query": "a " * 50_000, "documents": ["a"] * 2000}, "query is too large"),
        (routes.COMPLETIONS, {"prompt": "a " * 2**20, "truncate_prompt_tokens": 5}, "MAX_PROMPT_"),
        ("/v1/responses", {"input": [{"a": "a " * 999}] * 1100, "truncation": "auto"}, "MAX_PROMP"),
        ("/v1/embeddings", {"input": ["a", "a " * 2**20]}, "MAX_PROMPT_CHARS"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_would_cost_far_more_than_its_size(path, body, cause):
    assert cause in await refusal(path, body)


class CountingLetters(Letters):
    max_chars_per_token = 1000
    characters = 0

    async def encode(self, text):
        self.characters += len(text)
        return await super().encode(text)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (routes.COMPLETIONS, {"prompt": "a" * 1_500_000}, "maximum context length is 2048"),
        (routes.CHAT, {"messages": [{"content": "a" * 500}] * 3000}, "maximum context length"),
        (routes.CHAT, {"messages": [], "documents": [{"text": "a" * 1_500_000}]}, "context length"),
        ("/generate", {"inputs": "a" * 1_500_000}, "at most 2047 tokens"),
    ],
    ids=["prompt", "chat", "documents", "TGI"],
)
async def test_only_the_beginning_of_an_overlong_prompt_is_tokenized(path, body, cause):
    tokenizer = CountingLetters()
    assert cause in await refusal(path, body, tokenizer=tokenizer)
    assert tokenizer.characters < 50_000


@pytest.mark.parametrize(
    "field",
    [
        {"metadata": {"note": "a " * 125_000}},
        {"response_format": {"json_schema": {"schema": {"description": "a " * 125_000}}}},
        {"structured_outputs": {"json": {"description": "a " * 125_000}}},
        {"user": "a " * 125_000},
    ],
    ids=lambda field: next(iter(field)),
)
async def test_long_text_that_is_no_part_of_the_prompt_does_not_count_against_the_context(field):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | field
    answer = await client(TinyApp(), tokenizer=CountingLetters()).post(routes.CHAT, json=body)
    assert answer.status_code == 200


def agent_turns(number):
    call = {"id": f"{number}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {
        "role": "tool",
        "tool_call_id": f"{number}",
        "content": [{"type": "text", "text": "1"}],
    }
    return [{"role": "assistant", "tool_calls": [call]}, result]


SCHEMA = {"properties": {f"p{n}": {"type": "string", "enum": list("abcde")} for n in range(20)}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10_000_000}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            routes.CHAT,
            {
                "messages": [turn for number in range(1500) for turn in agent_turns(number)],
                "tools": [{"function": {"name": "f", "parameters": SCHEMA}}] * 500,
            },
        ),
        (routes.CHAT, {"messages": [{"role": "user", "content": [IMAGE, IMAGE]}], "n": 8}),
        (routes.COMPLETIONS, {"prompt": list(range(1_000_000))}),
        (routes.COMPLETIONS, {"prompt": "a", "n": 128, "bad_words": ["a"] * 100}),
        ("/v1/embeddings", {"input": [list(range(512))] * 2048}),
        ("/v1/embeddings", {"input": ["a, [b], " * 1500] * 2048}),
        ("/score", {"queries": ["a " * 500] * 2048, "documents": ["b " * 500] * 2048}),
    ],
    ids=["agent", "images", "ids", "n", "batch of ids", "batch of texts", "pairs"],
)
async def test_large_real_requests_pass(path, body):
    app = TinyApp()
    assert (await client(app).post(path, json=body)).status_code == 200
    assert app.requests[0][1].items() >= body.items()


class Turn(pydantic.BaseModel):
    role: Literal["user"]
    content: str | list[int]


class Chat(pydantic.BaseModel):
    messages: list[Turn]
    weights: dict[str, float] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def trusts_a_type(cls, body):
        body.get("options", {}).get("any")
        return body


@pytest.fixture
def web_app():
    app = fastapi.FastAPI()

    @app.post(routes.CHAT)
    def chat(request: Chat):
        return len(request.messages)

    @app.exception_handler(ValueError)  # As vLLM's does.
    @app.exception_handler(fastapi.exceptions.RequestValidationError)
    def refuse(request, error):
        message = str(error) if isinstance(error, ValueError) else f"{len(error.errors())} errors"
        return fastapi.responses.JSONResponse({"message": message}, 400)

    return gateway(app)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [TURN, *[{}] * 5000]}, "^2 errors"),
        ({"messages": [TURN | {"content": [1, *["x"] * 5000]}]}, "^2 errors"),
        ({"messages": [], "weights": dict.fromkeys(map(str, range(5000)))}, "^1 errors"),
        ({"messages": [], "options": 5}, "wrong type"),
        ({"messages": [], "structured_outputs": 5}, "structured_outputs must be an object"),
    ],
    ids=["list", "nested", "object", "a check that fails", "structured_outputs"],
)
async def test_the_app_stops_at_the_first_bad_item_and_blames_the_body(web_app, body, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        await web_app.json("POST", routes.CHAT, body)
    assert caught.value.status == 400
    assert await web_app.json("POST", routes.CHAT, {"messages": [TURN] * 5000}) == 5000


@pytest.mark.parametrize(
    ("shape", "key"),
    [(tgi_request.Parameters, "stop"), (lmi.Parameters, "stop_sequences"), (tei.Embed, "inputs")],
)
def test_our_own_models_stop_at_the_first_bad_item_too(shape, key):
    with pytest.raises(RequestError) as caught:
        tgi_request.validated(shape, {key: [0.5] * 1000})
    assert caught.value.__context__.error_count() < 10


@pytest.mark.parametrize("first", [b" ", b" " * 99_000], ids=["one byte", "nearly all"])
@pytest.mark.parametrize("trickles", [False, True])
async def test_stalled_uploads_give_up_their_places(first, trickles):
    async def stalled():
        yield first
        while True:
            await asyncio.sleep(0.01 if trickles else 3600)
            yield b" "

    env = {"MAX_CONCURRENT_REQUESTS": 8, "MAX_BODY_BYTES": 100_000, "UPLOAD_TIMEOUT": 0.1}
    http = client(TinyApp(), **env)
    async with asyncio.timeout(5):
        answers = await asyncio.gather(*(http.post("/", content=stalled()) for _ in range(8)))
    assert {(answer.status_code, "UPLOAD_TIMEOUT" in answer.text) for answer in answers} == {
        (408, True)
    }
    assert (await http.post("/", json={"prompt": "x" * 90_000})).status_code == 200


async def test_a_slow_upload_that_keeps_coming_is_served():
    async def slow():
        for _ in range(15):
            await asyncio.sleep(0.1)
            yield b" " * 10_000
        yield b'{"prompt": "x"}'

    assert (await client(TinyApp(), UPLOAD_TIMEOUT=1).post("/", content=slow())).status_code == 200
