"""Each dialect and job shape names a field that has no effect, or refuses it if told to."""

import json

import fastapi
import httpx
import pydantic
import pytest

from tests.harness.queue import events
from tests.harness.tiny_app import Letters, TinyApp, client, event, gateway
from worker import ignored
from worker.api import routes
from worker.api.dialects import job
from worker.api.http_app import HttpApp
from worker.api.pooling_requests import Pooling

pytestmark = pytest.mark.anyio

HI = [{"role": "user", "content": "Hi"}]


def one_token():
    return TinyApp([event("a", token_ids=[97], finish_reason="length")])


class Completion(pydantic.BaseModel):
    model: str
    prompt: str
    max_tokens: int = pydantic.Field(le=2000)


def declaring(**env):
    """A gateway to an app that declares its fields, as vLLM's does, and answers with them."""
    app = fastapi.FastAPI()

    @app.post(routes.COMPLETIONS)
    def complete(request: Completion):
        return request

    @app.exception_handler(fastapi.exceptions.RequestValidationError)
    def refuse(request, error):
        return fastapi.responses.JSONResponse({"message": "Too many tokens"}, 400)

    transport = httpx.ASGITransport(HttpApp(gateway(app, **env)))
    return httpx.AsyncClient(transport=transport, base_url="http://w")


async def test_an_unknown_field_is_named_in_the_answer_and_once_in_the_log(caplog, monkeypatch):
    monkeypatch.setattr(ignored, "_logged", set())
    for _ in range(2):
        body = {"prompt": "a", "mirostat": 0, "unset": None, "a\r\nb: é": 1}
        answer = await declaring().post("/invocations", json=body)
        assert answer.headers["x-ignored-parameters"] == "mirostat,a??b???"
        assert "`mirostat`" in answer.json()["warning"]
        assert "`mirostat`" in answer.headers["x-amzn-sagemaker-custom-attributes"]
    assert caplog.text.count("mirostat") == 1
    assert "warning" not in (await declaring().post("/invocations", json={"prompt": "a"})).json()


async def test_a_translated_field_that_is_refused_becomes_a_warning():
    async def ask(count, **env):
        body = {"prompt": "a", "extra_body": {"max_new_tokens": count}}
        return (await declaring(**env).post(routes.COMPLETIONS, json=body)).json()

    assert await ask(7) == {"model": "tiny", "prompt": "a", "max_tokens": 7}
    assert "Too many tokens" in (await ask(5000))["warning"]
    assert "Too many tokens" in (await ask(5000, STRICT_REQUESTS=1))["error"]["message"]


async def test_each_record_of_a_batch_has_its_own_warning():
    lines = '{"prompt": "a", "x": 1}\n{"prompt": "b"}\n'
    headers = {"content-type": "application/jsonlines"}
    answer = await declaring().post("/invocations", content=lines, headers=headers)
    assert ["warning" in json.loads(line) for line in answer.text.splitlines()] == [True, False]
    assert "x-warning" not in answer.headers


@pytest.mark.parametrize(
    ("dialect", "path", "body", "name"),
    [
        ("tgi", "/generate", {"stream": True}, "stream"),
        ("tgi", "/generate", {"model": "pirate"}, "model"),
        ("tgi", "/generate_stream", {"parameters": {"min_p": 0.1}}, "min_p"),
        ("tgi", "/tokenize", {"add_special_tokens": False}, "add_special_tokens"),
        ("lmi", "/", {"temperature": 0.5}, "temperature"),
        ("lmi", "/", {"parameters": {"do_sample": False, "temperature": 0.5}}, "temperature"),
        ("lmi", "/", {"parameters": {"max_new_tokens": 5, "max_tokens": 1}}, "max_new_tokens"),
    ],
)
async def test_inputs_requests(dialect, path, body, name):
    async def post(**env):
        http = client(one_token(), tokenizer=Letters(), INPUTS_DIALECT=dialect, **env)
        return await http.post(path, json={"inputs": "Hi"} | body)

    assert (await post()).headers["x-ignored-parameters"] == name
    refused = await post(STRICT_REQUESTS=1)
    assert (refused.is_client_error, f"`{name}`" in refused.text) == (True, True)


@pytest.mark.parametrize(
    ("task", "path", "body", "name"),
    [
        ("embed", "/embed", {"inputs": "a", "pooling": "cls"}, "pooling"),
        ("embed", "/embed", {"inputs": "a", "parameters": {"normalize": False}}, "parameters"),
        ("classify", "/rerank", {"query": "a", "texts": ["b"], "top_n": 1}, "top_n"),
        ("classify", "/predict", {"inputs": "a", "prompt_name": "query"}, "prompt_name"),
    ],
)
async def test_teis_requests(task, path, body, name):
    behind = gateway(TinyApp(whole={"data": [{"embedding": [1.0], "score": 1, "probs": [1]}]}))
    behind.served.tasks, behind.served.pooling = (task,), Pooling(labels=["score"])
    http = httpx.AsyncClient(transport=httpx.ASGITransport(HttpApp(behind)), base_url="http://w")
    assert (await http.post(path, json=body)).headers["x-ignored-parameters"] == name


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"prompt": "a", "customer": 7}, "customer"),
        ({"prompt": "a", "messages": HI}, "prompt"),
        ({"prompt": "a", "max_batch_size": 5}, "max_batch_size"),
        ({"openai_input": {"messages": HI}, "customer": 7}, "customer"),
    ],
)
async def test_jobs(given, name):
    (output,) = [one async for one in job.run(gateway(TinyApp()), given)]
    assert output["warning"].startswith(f"`{name}`")
    app = TinyApp()
    (output,) = [one async for one in job.run(gateway(app, STRICT_REQUESTS=1), given)]
    assert (json.loads(output["error"])["param"], app.requests) == (name, [])


@pytest.mark.parametrize("env", [{}, {"STREAM_FORMAT": "tokens"}])
async def test_a_streamed_job_has_the_warning_in_its_first_chunk(env):
    app = TinyApp([event("a"), event("b", 2, finish_reason="length")])
    given = {"prompt": "a", "stream": True, "customer": 7}
    outputs = [one async for one in job.run(gateway(app, **env), given)]
    assert ["warning" in chunk for chunk in (outputs if env else events(outputs))] == [True, False]


async def test_a_plain_job_takes_extra_body():
    app = TinyApp()
    [_ async for _ in job.run(gateway(app), {"prompt": "a", "extra_body": {"temperature": 0.5}})]
    assert app.requests[0][1]["temperature"] == 0.5
