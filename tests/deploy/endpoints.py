"""A running endpoint of each kind, around the scripted engine, and a server that fails on cue."""

import asyncio
import collections
import contextlib
import json

from aiohttp import web

from tests.harness.commands import IMAGE_AND_ROLE, run
from tests.harness.server import LoopbackServer, free_port
from tests.harness.tiny_worker import tiny_worker

KINDS = ("url", "queue", "load-balancer", "sagemaker", "async")


@contextlib.contextmanager
def endpoint(request, kind, **env):
    """Yields the arguments that name the endpoint. `request` is pytest's."""
    if kind == "url":
        port = free_port()
        with tiny_worker({"PORT": port, "HOST": "127.0.0.1", **env}, "serve") as process:
            process.wait_for_log("Listening on")
            yield ["--url", f"http://127.0.0.1:{port}/v1"]
        return
    given = [f"--env={name}={value}" for name, value in ({"MODEL_NAME": "org/3b"} | env).items()]
    request.getfixturevalue("hub")
    if kind in ("queue", "load-balancer"):
        request.getfixturevalue("runpod")
        named = ["runpod", "chat"]
        given += ["--image=i:1", "--gpu=L4", *(["--load-balancer"] if kind != "queue" else [])]
    else:
        import boto3

        request.getfixturevalue("sagemaker").start_worker = tiny_worker
        named = ["sagemaker", "chat"]
        given += [*IMAGE_AND_ROLE, "--instance-type=ml.g6.xlarge"]
        if kind == "async":
            boto3.client("s3").create_bucket(Bucket="answers")
            given.append("--async=s3://answers/chat/")
    deployed = run("deploy", *named, *given, "--skip-request")
    assert deployed.error is None, deployed.all
    yield named


class ChatServer(LoopbackServer):
    """An OpenAI server that repeats a chat's last message, in capitals.

    `faults` holds, by message, what its next requests meet: a status, "reset" or "hang". A stream
    takes `first_seconds` to its first token, and `token_seconds` for each further one.
    """

    def __init__(self, first_seconds=0, token_seconds=0):
        self.first_seconds, self.token_seconds = first_seconds, token_seconds
        self.bodies, self.faults = [], collections.defaultdict(list)
        self.running = self.most_running = 0
        super().__init__()

    def asked(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    async def handle(self, request):
        if request.method == "GET":
            return web.json_response({"data": []})
        self.bodies.append(body := await request.json())
        text = body["messages"][-1]["content"]
        fault = self.faults[text].pop(0) if self.faults[text] else None
        if fault == "hang":
            await asyncio.Event().wait()
        elif fault == "reset":
            request.transport.abort()
            return web.Response()
        elif fault:
            return web.json_response({"error": {"message": f"Fault {fault}."}}, status=fault)
        if not body.get("stream"):
            answer = {"choices": [{"message": {"content": text.upper()}}]}
            return web.json_response(text=json.dumps(answer, ensure_ascii=False))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        count = body["max_tokens"] if "stream_options" in body else 1
        for number in range(count):
            await asyncio.sleep(self.token_seconds if number else self.first_seconds)
            event = {"choices": [{"delta": {"content": text.upper()}}]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        self.running -= 1
        usage = {"prompt_tokens": len(text.split()), "completion_tokens": count}
        await response.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode())
        return response
