"""What the request log adds to one request: the same requests with REQUEST_LOG on and off.

Requests go through the worker's HTTP app to a scripted app, which adds one sequence to the entry
through the same functions as the engine. The lines go to a pipe, as in a container. The run fails
if the line costs more than 0.1 ms.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

from tests.harness.tiny_app import TinyApp, gateway
from worker.api.http_app import HttpApp
from worker.vllm_glue import request_usage

ROUNDS, REQUESTS, LIMIT_MS = 41, 200, 0.1
SCOPE = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}


class OneSequence(TinyApp):
    def __init__(self, reports):
        super().__init__()
        self.reports = reports
        times = ("arrival_time", "queued_ts", "scheduled_ts", "first_token_ts")
        self.state = SimpleNamespace(
            stats=SimpleNamespace(first_token_latency=0.1, **dict.fromkeys(times, time.time())),
            detokenizer=SimpleNamespace(num_output_tokens=lambda: 20),
            request_id="cmpl-0",
            external_req_id="cmpl-0",
            request_index=0,
            parent_req=None,
            prompt_len=10,
            num_cached_tokens=0,
        )
        self.processor = SimpleNamespace(request_states={"cmpl-0": self.state})

    async def _answer(self, send):
        self.requests.clear()
        if self.reports:
            request_usage._add(lambda _: None, self.processor, self.state)
            request_usage._finish(lambda *_: None, self.processor, self.state, "stop")
        await super()._answer(send)


async def one_request(app):
    messages = [{"type": "http.request", "body": b'{"prompt": "Hello"}'}]

    async def receive():
        return messages.pop() if messages else await asyncio.Event().wait()

    async def send(message):
        assert message.get("status", 200) == 200

    await app(SCOPE | {"headers": []}, receive, send)


async def milliseconds(app):
    began = time.process_time()
    for _ in range(REQUESTS):
        await one_request(app)
    return (time.process_time() - began) / REQUESTS * 1000


async def main():
    on, off = (HttpApp(gateway(OneSequence(log), REQUEST_LOG=log)) for log in (True, False))
    counter = subprocess.Popen(["wc", "-l"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    terminal = os.dup(2)
    os.dup2(counter.stdin.fileno(), 2)
    try:
        pairs = [(await milliseconds(on), await milliseconds(off)) for _ in range(ROUNDS)]
    finally:
        os.dup2(terminal, 2)
    assert int(counter.communicate()[0]) == ROUNDS * REQUESTS
    added = statistics.median(a - b for a, b in pairs)
    without = statistics.median(b for _, b in pairs)
    print(f"CPU time of a request: {without:.3f} ms without the line, which adds {added:.3f} ms.")
    sys.exit(added > LIMIT_MS)


if __name__ == "__main__":
    asyncio.run(main())
