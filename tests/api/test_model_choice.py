"""Which of several models gets a request, and the link to the process that serves it."""

import asyncio
import contextlib
import socket

import pytest

from worker.api import model_choice
from worker.api.link import Link
from worker.errors import RequestError

ABILITIES = {
    "chat": ["generate"],
    "embedder": ["embed"],
    "sentiment": ["classify"],
    "reranker": ["rerank"],
    "whisper": ["transcription"],
    "guard": ["generate"],
}


def answering(job, names=ABILITIES, on_demand=()):
    offers = [model_choice.Offer([n], [f"{n}-lora"], ABILITIES[n], n in on_demand) for n in names]
    return offers[model_choice.choose(offers, *model_choice.of_job(job))].names[0]


@pytest.mark.parametrize(
    ("job", "model"),
    [
        ({"prompt": "a", "query": "the caller's metadata"}, "chat"),
        ({"prompt": "a", "sampling_params": {"model": "guard"}}, "guard"),
        ({"openai_input": {"model": "guard-lora"}}, "guard"),
        ({"input": "a"}, "embedder"),
        ({"input": "a", "model": "sentiment"}, "sentiment"),
        ({"query": "a", "docs": ["b"]}, "reranker"),
        ({"audio": "AAAA", "prompt": "a"}, "whisper"),
        ({"route": "/classify", "body": {}}, "sentiment"),
        ({"openai_route": "/v1/responses", "openai_input": {"input": "a"}}, "chat"),
        ({"route": ["nonsense"]}, "chat"),
        ("nonsense", "chat"),
    ],
)
def test_a_job_goes_by_its_name_and_else_by_what_it_needs(job, model):
    assert answering(job) == model


def test_an_embedder_reranks_only_if_there_is_no_reranker():
    assert answering({"route": "/v1/rerank"}, ["chat", "sentiment", "embedder"]) == "embedder"


def test_an_unknown_name_is_refused_unless_a_model_loads_adapters_on_demand():
    with pytest.raises(RequestError, match=r"The models are chat, embedder\.$"):
        answering({"input": "a", "model": "embeder"}, ["chat", "embedder"], ["chat"])
    assert answering({"prompt": "a", "model": "acme"}, on_demand=["guard"]) == "guard"


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}  # As in the worker.


@pytest.fixture
async def link():
    """A link whose other end counts up to the number that it is sent."""

    async def count(limit, send):
        try:
            for link.sent in range(1, limit + 1):
                await send(link.sent)
        finally:
            link.ended.set()

    link = Link()
    link.ended = asyncio.Event()
    await link.serve(count)
    return link


@pytest.mark.anyio
async def test_a_reader_sets_the_pace_and_cancels_by_leaving(link):
    async with contextlib.aclosing(link.ask(10**9)) as parts:
        assert [await anext(parts), await anext(parts)] == [1, 2]
    await link.ended.wait()
    assert link.sent == 2
    assert [part async for part in link.ask(3)] == [1, 2, 3]


@pytest.mark.anyio
async def test_a_failure_reaches_running_and_later_requests(link):
    running = link.ask(10**9)
    await anext(running)
    link.fail(RequestError("The engine died."))
    for parts in (running, link.ask(1)):
        with pytest.raises(RequestError, match="died"):
            await anext(parts)


@pytest.mark.anyio
async def test_a_connection_without_the_key_is_closed(link):
    (stranger := socket.socket(socket.AF_UNIX)).connect(link._listener.getsockname())
    reader, writer = await asyncio.open_unix_connection(sock=stranger)
    writer.write(bytes(32))
    assert await reader.read() == b""
    writer.close()
