"""The HTTP server: SageMaker, RunPod's load balancer, and plain Docker."""

import functools
import socket
import time
from typing import Any, NoReturn

from worker.api.asgi import App
from worker.api.http_app import HttpApp
from worker.engine import Engine
from worker.errors import HostError
from worker.host import process
from worker.log import logger
from worker.platforms import connections, loading_server, served_model
from worker.platforms.service import start
from worker.settings import Settings

_BACKLOG = 2048
# How long to wait before exiting, so that health checks see the failure and answers are flushed.
_UNHEALTHY_SECONDS = 1


def run(settings: Settings) -> NoReturn:
    ports = {settings.port, settings.port_health or settings.port}
    listeners = [_listen(settings, port) for port in ports]
    while_loading = loading_server.fork(settings, listeners)
    for listener in listeners:
        process.keep_from_children(listener)
    service = start(settings)
    process.on_stop_signal(service.terminate)
    app = HttpApp(service.gateway, service.refusal, service.check_adapter)
    server = _server(_with_cors(app, settings), settings)
    loading_server.dismiss(while_loading)
    serving = service.submit(server.serve(listeners))
    logger.info("Listening on %s port %d.", settings.host, settings.port)

    # The server stays up until the end, so that late requests get an answer that says why.
    while not service.refusal() and not serving.done():
        time.sleep(0.05)
    while app.active and time.monotonic() < service.deadline:
        time.sleep(0.05)
    time.sleep(_UNHEALTHY_SECONDS)
    service.exit(1 if serving.done() else 0)


async def endpoint_app(engine: Engine) -> App:
    """Return the ASGI app of `llm-worker serve`, for a program that runs its own engine."""
    assert engine.made_from and engine.app, "Call this inside `async with` the engine."
    gateway = served_model.gateway_for(*engine.made_from, engine.tokenizer, engine)
    await served_model.check_body_validators(gateway, engine.app)
    check_adapter = functools.partial(served_model.check_adapter, *engine.made_from)
    return HttpApp(gateway, check_adapter=check_adapter)


def _listen(settings: Settings, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        variable = settings.variable("port" if port == settings.port else "port_health")
        cause = f"Cannot listen on {settings.host} port {port}: {error.strerror}."
        raise HostError(cause, f"Set HOST or {variable}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def _with_cors(app: App, settings: Settings) -> App:
    if not (origins := settings.engine.get("allowed_origins")):
        return app
    from starlette.middleware.cors import CORSMiddleware

    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_credentials=settings.engine.get("allow_credentials", False),
        allow_methods=settings.engine.get("allowed_methods", ["*"]),
        allow_headers=settings.engine.get("allowed_headers", ["*"]),
    )


def _server(app: App, settings: Settings) -> Any:
    import uvicorn

    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=connections.protocol(settings.upload_timeout),
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        # Longer than a load balancer's idle timeout, so that the load balancer closes first.
        timeout_keep_alive=75,
    )
    return uvicorn.Server(config)
