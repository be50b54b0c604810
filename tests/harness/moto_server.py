"""moto's stand-in for AWS, on a loopback port."""

import contextlib


@contextlib.contextmanager
def moto_server():
    """Gives its URL. Every such server in a process has the same contents."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()
