"""A scripted ASGI app in vLLM's place, for the layers that only translate."""

import asyncio
import json

import httpx

from worker.api.gateway import Gateway
from worker.api.http_app import HttpApp
from worker.api.served import Served
from worker.settings import Settings

_SHARED_FIELDS = {"model", "stream", "stream_options", "max_tokens", "temperature", "n", "stop"}
_SHARED_FIELDS |= {"ignore_eos", "echo"}
FIELDS = {
    "/v1/completions": frozenset({*_SHARED_FIELDS, "prompt", "suffix", "logprobs"}),
    "/v1/chat/completions": frozenset({*_SHARED_FIELDS, "messages", "tools", "logprobs"}),
}
USAGE = {"prompt_tokens": 3, "completion_tokens": 1}


def event(text, count=1, **choice):
    usage = USAGE | {"completion_tokens": count}
    chunk = {"choices": [{"index": 0, "text": text, **choice}], "usage": usage}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


class TinyApp:
    """Streams `parts` (bytes to send, events to wait for, errors to raise), or answers `whole`."""

    def __init__(self, parts=None, whole=None, status=200):
        self.parts = parts
        self.whole = whole or {"choices": [{"text": "Hi"}], "usage": USAGE}
        self.status = status
        self.requests = []
        self.sent_bytes = 0
        self.called = asyncio.Event()
        self.disconnected = asyncio.Event()

    async def __call__(self, scope, receive, send):
        self.requests.append((scope["path"], json.loads((await receive())["body"] or "null")))
        self.called.set()
        answering = asyncio.ensure_future(self._answer(send))
        listening = asyncio.ensure_future(receive())
        await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
        if listening.done():
            self.disconnected.set()
            answering.cancel()
        else:
            listening.cancel()
            answering.result()

    async def _answer(self, send):
        kind = b"application/json" if self.parts is None else b"text/event-stream"
        start = {"status": self.status, "headers": [(b"content-type", kind)]}
        await send({"type": "http.response.start", **start})
        for part in [json.dumps(self.whole).encode()] if self.parts is None else self.parts:
            if isinstance(part, asyncio.Event):
                await part.wait()
            elif isinstance(part, Exception):
                raise part
            else:
                self.sent_bytes += len(part)
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})


def gateway(app, **env):
    served = Served(("tiny",), 2048, adapters=["pirate"], request_fields=FIELDS)
    return Gateway(app, Settings(environ={name: str(value) for name, value in env.items()}), served)


class Letters:
    """A tokenizer with one token for each character."""

    special_ids = frozenset([0])
    max_chars_per_token = 1
    start_ids = []

    async def encode(self, text):
        return list(map(ord, text))

    async def spans(self, text):
        return [(ord(letter), index, index + 1) for index, letter in enumerate(text)]

    async def fitted(self, texts, longest, side):
        ids = await self.encode("".join(texts)[:longest])
        return ids, [0] * len(ids)

    def decode(self, ids):
        return "".join(map(chr, ids))


def client(app, tasks=("generate",), tokenizer=None, adapters=("pirate",), **env):
    behind = gateway(app, **env)
    behind.served.tasks, behind.served.adapters = tasks, list(adapters)
    if tokenizer:
        behind.served.tokenizer, behind.served.training.start_ids = tokenizer, tokenizer.start_ids
    return httpx.AsyncClient(transport=httpx.ASGITransport(HttpApp(behind)), base_url="http://w")
