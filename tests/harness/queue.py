"""RunPod's queue as its SDK sees it: long polls, a stop channel, and the size limits."""

import asyncio
import collections
import contextlib
import json
import random
import threading
import time
from dataclasses import dataclass, field

from aiohttp import web

from tests.harness.server import LoopbackServer

CHUNK_LIMIT = 1_000_000
RESULT_LIMIT = 20_000_000
# What can befall a post. A status or "reset" comes before it is stored, and "lost reply" after.
BEFORE_STORING = ("reset", 429, 502, 503)
LOST_REPLY = "lost reply"


@dataclass
class Job:
    id: str
    input: object
    chunks: list = field(default_factory=list)
    chunk_times: list = field(default_factory=list)
    results: list = field(default_factory=list)
    faults: list = field(default_factory=list)  # Each fault that its posts met.
    submitted_at: float = field(default_factory=time.monotonic)
    ended_at: float = 0
    taken: threading.Event = field(default_factory=threading.Event)
    streaming: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    def result(self, timeout=180):
        assert self.ended.wait(timeout), f"no result for {str(self.input)[:200]}"
        return self.results[0]

    def output(self):
        assert "error" not in self.result(), self.result()
        return self.result()["output"]

    def error(self):
        return json.loads(self.result()["error"])


class Queue(LoopbackServer):
    def __init__(self, round_trip=0.0, trouble=0.0):
        """`trouble` is a share of requests three times over: posts that fail before they are
        stored, replies that are lost, and replies that are delayed.

        `script` holds, by kind of post, the faults that the next ones meet; None lets one pass.
        """
        self.script = {"job-stream": collections.deque(), "job-done": collections.deque()}
        self.round_trip = round_trip
        self.trouble = trouble
        self.jobs = {}
        self.dropped = 0
        self.polling = threading.Event()
        self.pinged = threading.Event()
        self.ping_status = 200
        self._random = random.Random(0)
        self._waiting = collections.deque()
        self._stops = collections.deque()
        self._changed = asyncio.Event()
        super().__init__()

    @property
    def env(self):
        return {
            "RUNPOD_POD_ID": "pod",
            "RUNPOD_AI_API_KEY": "loopback-queue-key",
            "RUNPOD_PING_INTERVAL": "1000",
            "RUNPOD_WEBHOOK_GET_JOB": f"{self.url}/job-take/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{self.url}/job-stream/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{self.url}/job-done/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_PING": f"{self.url}/ping/$RUNPOD_POD_ID",
        }

    def submit(self, job_input):
        return self.submit_all([job_input])[0]

    def submit_all(self, inputs):
        jobs = [Job(f"job-{len(self.jobs) + n}", given) for n, given in enumerate(inputs)]
        self.jobs.update((job.id, job) for job in jobs)
        self.loop.call_soon_threadsafe(self._add, self._waiting, jobs)
        return jobs

    def cancel(self, job):
        self.loop.call_soon_threadsafe(self._add, self._stops, [job.id])

    def requeue(self, job):
        """As RunPod does with the jobs of a worker that has gone. They start afresh."""
        job.chunks.clear()
        job.taken.clear()
        self.loop.call_soon_threadsafe(self._add, self._waiting, [job])

    def _fault(self, kind, luck):
        if self.script[kind]:
            return self.script[kind].popleft()
        if luck < self.trouble:
            return LOST_REPLY
        return self._random.choice(BEFORE_STORING) if luck < 2 * self.trouble else None

    def _add(self, line, items):
        line.extend(items)
        self._changed.set()
        self._changed = asyncio.Event()

    async def _poll(self, line, count):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(60):
                while not line:
                    await self._changed.wait()
        return [line.popleft() for _ in range(min(count, len(line)))]

    async def handle(self, request):
        kind, *_, job_id = request.path.strip("/").split("/")
        data = await request.read()
        await asyncio.sleep(self.round_trip / 2)
        luck = self._random.random()
        drop = luck < self.trouble
        response = web.json_response({})
        if fault := kind in self.script and self._fault(kind, luck):
            self.jobs[job_id].faults.append((kind, fault))
            drop = fault in ("reset", LOST_REPLY)
        if kind.startswith("job-take"):
            self.polling.set()
            jobs = await self._poll(self._waiting, int(request.query.get("batch_size", 1)))
            if drop:  # RunPod gives a job to the next poll when no heartbeat claims it.
                self._waiting.extendleft(reversed(jobs))
            else:
                for job in jobs:
                    job.taken.set()
            given = [{"id": job.id, "input": job.input} for job in jobs]
            batch = kind.endswith("batch")
            response = web.json_response(given if batch else given[0]) if jobs else None
        elif kind == "job-stop":
            response = web.json_response({"jobsToStop": await self._poll(self._stops, 1000)})
        elif kind == "ping":
            self.pinged.set()
            response.set_status(self.ping_status)
        elif fault and fault != LOST_REPLY:
            response = web.Response(status=500 if drop else fault)
        elif len(data) > (CHUNK_LIMIT if kind == "job-stream" else RESULT_LIMIT):
            response = web.Response(status=400)
        elif kind == "job-stream":
            job = self.jobs[job_id]
            job.chunks.append(json.loads(data)["output"])
            job.chunk_times.append(time.monotonic())
            job.streaming.set()
        else:
            job = self.jobs[job_id]
            job.results.append(json.loads(data))
            job.ended_at = time.monotonic()
            job.ended.set()
        delay = self._random.uniform(0.1, 2) if luck > 1 - self.trouble else 0
        await asyncio.sleep(self.round_trip / 2 + delay)
        if drop:
            self.dropped += 1
            request.transport.abort()
        return web.Response(status=204) if response is None else response


def events(chunks):
    """The JSON of each event in a stream's text, less `[DONE]`."""
    lines = [line[5:].strip() for line in "".join(chunks).split("\n") if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def streamed_text(chunks):
    choices = [choice for event in events(chunks) for choice in event.get("choices", ())]
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
