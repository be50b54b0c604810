"""Answer HTTP requests with "still loading" until the model has loaded.

A child process answers, so that health checks are quick while the worker is busy with imports, and
so that the worker has no server thread when it forks the engine.
"""

import contextlib
import functools
import json
import socket
import threading
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import Connection, wait

from worker.api.http_app import is_health_check
from worker.errors import RequestError
from worker.host import child
from worker.settings import Settings


def fork(settings: Settings, listeners: Sequence[socket.socket]) -> child.Child:
    return child.fork("Answering during the load", functools.partial(_answer, settings, listeners))


def dismiss(server: child.Child) -> None:
    """Stop the loading server from accepting. New connections then wait in the sockets' backlog."""
    with contextlib.suppress(OSError, EOFError):
        server.pipe.send("stop")
        server.receive()


def _answer(settings: Settings, listeners: Sequence[socket.socket], pipe: Connection) -> None:
    loading = RequestError("The model is still loading.", 503, "ServiceUnavailableError")
    body = json.dumps({"error": loading.as_dict()}).encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def answer(self) -> None:
            length = self.headers.get("content-length", "")
            self.rfile.read(min(int(length), settings.max_body_bytes) if length.isdecimal() else 0)
            health = is_health_check(settings, self.command, self.path.partition("?")[0])
            # 204 means "initializing" to RunPod's load balancer. SageMaker might take it for ready.
            if health and settings.on_runpod:
                self.send_response(204)
                self.end_headers()
                return
            self.send_response(503)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_HEAD = do_DELETE = answer

        def log_message(self, format: str, *args: object) -> None:
            pass

    def serve(connection: socket.socket, address: tuple[str, int]) -> None:
        def hang_up() -> None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        # A client that sends one byte at a time would never reach the handler's own timeout.
        (deadline := threading.Timer(2 * settings.upload_timeout, hang_up)).start()
        with connection, contextlib.suppress(OSError):
            Handler(connection, address, None)  # type: ignore[arg-type]
        deadline.cancel()

    while pipe not in (ready := wait([*listeners, pipe])):
        for listener in filter(ready.__contains__, listeners):
            with contextlib.suppress(OSError):
                threading.Thread(target=serve, args=listener.accept()).start()
