"""Our queue path at GPU speed: the real SDK and our handler, on an app that only emits tokens."""

import asyncio
import json
import math
import statistics
import sys
import threading
import time
from types import SimpleNamespace

from benchmarks.contenders import ROUND_TRIP
from tests.harness.processes import ROOT, Process
from tests.harness.queue import Queue, events

TOKENS_PER_SECOND = 300
STREAMS = 64


def measure():
    with Queue(ROUND_TRIP) as queue, _worker(queue, 2 * STREAMS + 1):
        bursts = [_burst(queue, "together", 0) | _burst(queue, "10 ms apart", 3) for _ in range(5)]
        pickups = []
        for number in range(20):
            time.sleep(0.15 + number * 0.005)  # To meet any periodic sleep at each of its phases.
            job = queue.submit(_job(1))
            pickups.append(events(job.output())[0]["sent"] - job.submitted_at - ROUND_TRIP / 2)
    results = {name: statistics.median(burst[name] for burst in bursts) for name in bursts[0]}
    results["delay before a job starts, ms"] = 1000 * statistics.median(pickups)
    for concurrency in (30, 160):
        with Queue(ROUND_TRIP) as queue, _worker(queue, concurrency):
            jobs = queue.submit_all([_job(TOKENS_PER_SECOND // 5)] * 150)
            assert all(job.output() for job in jobs)
            seconds = max(job.ended_at for job in jobs) - jobs[0].submitted_at
            results[f"150 jobs of 0.2 s at concurrency {concurrency}, s"] = seconds
    return results


def _burst(queue, ending, more_tokens_each):
    lengths = [3 * TOKENS_PER_SECOND + more_tokens_each * n for n in range(STREAMS)]
    jobs = queue.submit_all(list(map(_job, lengths)))
    outputs = [job.output() for job in jobs]
    sent = [[event["sent"] for event in events(output)] for output in outputs]
    pairs = list(zip(jobs, sent, strict=True))
    first = max(job.chunk_times[0] - times[0] for job, times in pairs)
    ends = [(job.ended_at - times[-1]) / ROUND_TRIP for job, times in pairs]
    return {
        "first token of the worst stream, round trips": first / ROUND_TRIP,
        f"ending {ending}: worst stream after its last token, round trips": max(ends),
        f"ending {ending}: median stream, round trips": statistics.median(ends),
        "tokens/s per stream": statistics.median(len(s) / (s[-1] - s[0]) for s in sent),
    }


def _job(tokens):
    return {"prompt": "x", "stream": True, "max_tokens": tokens}


def _worker(queue, concurrency):
    command = [sys.executable, "-m", "benchmarks.fast_stream", concurrency]
    process = Process(command, queue.env | {"PYTHONPATH": ROOT})
    assert queue.polling.wait(60), process.log
    return process


async def _app(scope, receive, send):
    count = json.loads((await receive())["body"])["max_tokens"]
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    began = time.monotonic()
    for index in range(count):
        await asyncio.sleep(began + index / TOKENS_PER_SECOND - time.monotonic())
        event = f'data: {{"choices":[{{"text":" token"}}],"sent":{time.monotonic()}}}\n\n'
        await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
    await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _serve(concurrency):
    import uvloop

    from tests.harness.tiny_app import gateway
    from worker.platforms import runpod

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    service = SimpleNamespace(
        gateway=gateway(_app),
        loop=loop,
        refusal=lambda: None,
        submit=lambda work: asyncio.run_coroutine_threadsafe(work, loop),
    )
    runpod.import_sdk()
    intake = runpod.Intake(lambda: concurrency, lambda: False, lambda: math.inf, sys.exit, loop)
    intake.run(runpod.handler_for(service), ())


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
