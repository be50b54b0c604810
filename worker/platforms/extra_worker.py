"""Serve one model of EXTRA_MODELS, in a fork of the worker's main process."""

import asyncio
import contextlib
import time
import urllib.parse
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from worker.api import asgi, http_app, routes
from worker.api.dialects import job
from worker.api.extras import HttpRequest, JobRequest
from worker.api.gateway import Gateway
from worker.api.link import Link, Send
from worker.settings import Settings

LOADED = "loaded"
_HEARTBEAT_SECONDS = 0.2

# Starts a model and returns its `Supervisor`. It calls its second argument after each step.
Start = Callable[[Settings, Callable[[str, object], object]], Any]


def run(settings: Settings, start: Start, link: Link, parent: Connection) -> NoReturn:
    """Load the model, and answer the requests that come over `link` until its engine dies.

    The parent is sent `LOADED` once the engine has its memory, and then the model's offer and its
    entries of /v1/models. After that it gets None as a heartbeat, and last the cause of the death.
    """

    def after_step(step: str, _: object) -> None:
        if step == "engine":
            parent.send(LOADED)

    # The main process has checked the API key.
    service = start(settings.model_copy(update={"api_key": ()}), after_step)
    gateway: Gateway = service.gateway
    app = http_app.HttpApp(gateway, service.refusal)

    async def answer(request: JobRequest | HttpRequest, send: Send) -> None:
        if isinstance(request, HttpRequest):
            await _answer_http(app, request, send)
            return
        async with contextlib.aclosing(job.run(gateway, *request)) as outputs:
            async for output in outputs:
                await send(output)

    service.submit(link.serve(answer)).result()
    listed = service.submit(gateway.json("GET", routes.MODELS)).result()["data"]
    parent.send((gateway.names.offer(), listed))
    while True:
        # Wait for the event loop first, so that the parent hears nothing if that loop hangs.
        service.submit(_nothing()).result()
        refusal = service.refusal()
        parent.send(refusal and refusal.message)
        time.sleep(_HEARTBEAT_SECONDS)


async def _nothing() -> None:
    pass


async def _answer_http(app: asgi.App, request: HttpRequest, send: Send) -> None:
    scope = {
        "type": "http",
        "method": request.method,
        "path": request.path,
        "query_string": urllib.parse.urlencode(request.query).encode(),
        "headers": [(k.encode("latin-1"), v.encode("latin-1")) for k, v in request.headers.items()],
        http_app.LOG_ID: request.log_id,
    }
    incoming = asyncio.Queue[asgi.Message]()
    incoming.put_nowait({"type": "http.request", "body": request.body})
    await app(scope, incoming.get, send)
