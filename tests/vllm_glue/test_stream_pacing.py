"""A busy worker joins tokens into fewer events, and no dialect's content changes by it."""

import asyncio
import contextvars
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.harness import models
from tests.harness.processes import SMALL_ENGINE, Process, http_worker
from tests.harness.queue import events
from worker.api import pacing
from worker.vllm_glue import stream_pacing

TOKENS = 40
# Sends after five tokens and not after a time, so that the engine's speed does not matter.
ALWAYS_BUSY = """import asyncio
from worker.vllm_glue import stream_pacing
def count(pacer, stream, tokens):
    pacer.is_busy = True
    if len(stream._held) >= 5:
        asyncio.get_running_loop().call_soon(stream.send_held)
stream_pacing.Pacer.count = count
from worker.cli import main
main()"""


class State:
    """vLLM's state of a sequence, and what its output processor does with it in each step."""

    def __init__(self, pacer):
        self.sent, self.queue, self.flushed = [], self, asyncio.Event()
        self.make_request_output = stream_pacing._Stream(pacer, self)

    def make_request_output(self, ids, *_):
        return SimpleNamespace(ids=ids, outputs=[SimpleNamespace(text="x" * any(ids))])

    def put(self, output):
        self.sent.append(output.ids)
        self.flushed.set()

    def step(self, *tokens, finish_reason=None):
        for token in tokens:
            if output := self.make_request_output([token], None, finish_reason, None):
                self.sent.append(output.ids)


@pytest.mark.anyio
async def test_only_the_middle_of_a_stream_waits_and_only_while_others_run(monkeypatch):
    monkeypatch.setattr(stream_pacing, "BUSY_TOKENS_PER_SECOND", 0)
    pacer = stream_pacing.Pacer()
    first, second = State(pacer), State(pacer)
    first.step(1)
    pacer._end_period(0)
    first.step(2, 3)
    assert first.sent == [[1], [2], [3]]

    State(pacer).step(1)
    pacer._end_period(0)
    second.step(0, 1, 2, 3)  # The token 0 has no text.
    assert second.sent == [[0], [1]]
    await second.flushed.wait()  # No further token is needed for that.
    second.step(4, finish_reason="stop")
    assert second.sent == [[0], [1], [2, 3], [4]]


@pytest.mark.parametrize(
    ("path", "body", "parses", "joins"),
    [
        ("/v1/chat/completions", {}, False, True),
        ("/v1/completions", {}, True, True),
        ("/v1/chat/completions", {}, True, False),
        ("/v1/messages", {"tools": [{}]}, False, False),
        ("/v1/completions", {"return_token_ids": True}, False, False),
        ("/v1/completions", {"stream_options": {"continuous_usage_stats": True}}, False, False),
        ("/v1/audio/transcriptions", {}, False, False),
    ],
)
def test_streams_that_are_parsed_or_counted_keep_their_events(path, body, parses, joins):
    (context := contextvars.Context()).run(pacing.decide, path, body, parses_every_chat=parses)
    assert context[pacing.may_join_tokens] is joins


def _request(dialect, prompt, stop):
    """Gives the route, the body, and a function that finds the text in an event."""
    chat, common = [{"role": "user", "content": prompt}], {"temperature": 0, "stream": True}
    sized = common | {"max_tokens": TOKENS}

    def choice(event):
        return event["choices"][0]

    return {
        "text": ("/v1/completions", sized | {"prompt": prompt}, lambda e: choice(e)["text"]),
        "stop": (
            "/v1/completions",
            sized | {"prompt": prompt, "stop": stop},
            lambda e: choice(e)["text"],
        ),
        "logprobs": (
            "/v1/completions",
            sized | {"prompt": prompt, "logprobs": 0},
            lambda e: choice(e)["text"],
        ),
        "chat": (
            "/v1/chat/completions",
            sized | {"messages": chat},
            lambda e: choice(e)["delta"].get("content"),
        ),
        "anthropic": (
            "/v1/messages",
            sized | {"messages": chat},
            lambda e: e.get("delta", {}).get("text"),
        ),
        "responses": (
            "/v1/responses",
            common | {"input": chat, "max_output_tokens": TOKENS},
            lambda e: e.get("delta"),
        ),
        "tgi": (
            "/generate_stream",
            {"inputs": prompt, "parameters": {"max_new_tokens": TOKENS}},
            lambda e: "" if e["token"]["special"] else e["token"]["text"],
        ),
    }[dialect]


@pytest.mark.engine
@pytest.mark.contract
def test_every_dialect_gives_the_models_text_under_load(tmp_path):
    import torch

    loaded = models.load(models.tiny_llama(tmp_path, initializer_range=0.2))
    chance, cases = random.Random(0), []
    for dialect in ["text", "stop", "logprobs", "chat", "anthropic", "responses", "tgi"] * 3:
        prompt = f"Number {chance.randrange(10**6)} is"
        is_chat = dialect in ("chat", "anthropic", "responses")
        asked = [{"role": "user", "content": prompt}] if is_chat else prompt
        prompt_ids, ids, text = models.greedy(*loaded, asked, TOKENS)
        stop = text[(start := chance.randrange(len(text) // 2, len(text) - 9)) : start + 9]
        expected = text.partition(stop)[0] if dialect == "stop" else text
        cases.append((dialect, _request(dialect, prompt, stop), prompt_ids, ids, expected))

    def start(env, *arguments):
        return Process([sys.executable, "-c", ALWAYS_BUSY, *arguments], SMALL_ENGINE | env)

    with (
        http_worker({"MODEL_NAME": tmp_path}, start=start) as server,
        ThreadPoolExecutor(21) as pool,
    ):

        def stream(case):
            route, body, _ = case[1]
            return events([server.http.post(route, json=body).raise_for_status().text])

        streams = list(pool.map(stream, cases))
    pieces = {dialect: [] for dialect, *_ in cases}
    for (dialect, (*_, text_in), prompt_ids, ids, text), sent in zip(cases, streams, strict=True):
        pieces[dialect].append(len(parts := list(filter(None, map(text_in, sent)))))
        assert "".join(parts) == text, dialect
        if dialect == "tgi":
            assert [event["token"]["id"] for event in sent] == ids
        if dialect == "logprobs":
            logits = loaded[0](torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
            given = [v for event in sent for v in event["choices"][0]["logprobs"]["token_logprobs"]]
            expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
            assert given == pytest.approx(expected, abs=2e-2)
    assert max(pieces["text"] + pieces["chat"]) < min(pieces["tgi"])
