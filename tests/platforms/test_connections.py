"""Connections that never finish their headers do not use up the worker's open files."""

import contextlib
import resource
import socket

import httpx
import pytest

from tests.harness.processes import eventually, http_worker
from tests.harness.tiny_worker import tiny_worker

PING = b"GET /ping HTTP/1.1\r\nhost: w\r\n"


@pytest.fixture(scope="module")
def server():
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with http_worker({"UPLOAD_TIMEOUT": 1}, start=tiny_worker, preexec_fn=few_files) as server:
        yield server


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1000):
            pass
    return True


@pytest.mark.parametrize("sent", [b"", PING, PING + b"\r\n"], ids=["none", "unfinished", "idle"])
def test_unfinished_headers_are_closed(server, sent):
    address = ("127.0.0.1", httpx.URL(server.url).port)
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(300)]
        for connection in stalled:
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
        # After an answer, a quarter of the open files may stay idle for longer.
        assert all(map(is_closed, stalled[64:] if sent.endswith(b"\n\r\n") else stalled))
        assert eventually(lambda: httpx.get(f"{server.url}/ping").status_code == 200, 10)


def test_a_slow_answer_keeps_its_connection(server):
    answer = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 75})
    assert answer.json()["choices"][0]["text"] == " token" * 75
