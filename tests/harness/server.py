"""An aiohttp app on a loopback port, on a thread of its own."""

import asyncio
import socket
import threading

from aiohttp import web


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LoopbackServer:
    """Subclasses define `async def handle(self, request)`."""

    def __init__(self, host="127.0.0.1"):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        listener = socket.create_server((host, 0), backlog=1024)
        self.port = listener.getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self.handle)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        self.call(self._runner.setup())
        self.call(web.SockSite(self._runner, listener, backlog=1024).start())

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call(self._runner.cleanup())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
