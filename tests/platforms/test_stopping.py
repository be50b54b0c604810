"""Signals, with the real SDK and server around a scripted engine: no job is lost."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.processes import ROOT, Process, eventually, http_worker
from tests.harness.queue import Queue, events
from tests.harness.tiny_worker import tiny_worker

ENDLESS = {"prompt": "1 2 3", "max_tokens": 8000, "ignore_eos": True}
SHORT = {"prompt": "1 2 3", "max_tokens": 20, "ignore_eos": True}
OLD_SDK = f"{Path(sys.prefix, 'runpod-1.10')}:{ROOT}"
each_sdk = pytest.mark.parametrize("sdk", [{}, {"PYTHONPATH": OLD_SDK}], ids=["1.12", "1.10"])


# It closes once it holds a job, and is slow to see that it is idle, so the SDK has time to poll.
CLOSING_WORKER = """
import asyncio, math
from worker.platforms import runpod

async def handler(job):
    await asyncio.sleep(0.2)
    yield job["input"]

def closed(seen=[]):
    seen += [1] * runpod._jobs_held()
    return bool(seen)

runpod._IDLE_CHECK_SECONDS = 2
runpod.import_sdk()
runpod.Intake(lambda: 4, closed, lambda: math.inf, print).run(handler, ())
"""


@each_sdk
def test_a_closing_worker_does_not_poll_when_its_last_job_ends(sdk):
    with Queue() as queue:
        last = queue.submit("last")
        with Process([sys.executable, "-c", CLOSING_WORKER], sdk | queue.env) as process:
            assert last.taken.wait(60)
            later = queue.submit("later")
            assert process.wait(30) == 0
        assert last.output() == ["last"]
        assert not later.taken.is_set()


@pytest.mark.parametrize("sdk", ["1.12", "1.10"])
def test_a_killed_worker_starts_again_and_sigterm_loses_no_job(sdk, tmp_path):
    env = {"SHUTDOWN_GRACE": 3} | ({"PYTHONPATH": OLD_SDK} if sdk == "1.10" else {})
    with Queue() as queue, tiny_worker(env | queue.env, cwd=tmp_path) as process:
        assert queue.submit(ENDLESS | {"stream": True}).streaming.wait(180)
        assert f"Version {sdk}." in process.stdout
        process.popen.kill()
        assert eventually(lambda: process.family() == [], 10)

    with Queue() as queue, tiny_worker(env | queue.env, cwd=tmp_path) as process:
        short, endless = queue.submit_all([job | {"stream": True} for job in (SHORT, ENDLESS)])
        assert short.streaming.wait(180)
        process.popen.terminate()
        process.wait_for_log("Stopping on SIGTERM")
        late = queue.submit(SHORT)  # It arrives on the poll that was open.
        assert "shutting down" in late.error()["message"]
        later = queue.submit(SHORT)
        assert process.wait(30) == 0
        assert events(short.output())[-1]["choices"][0]["finish_reason"] == "length"
        assert "SHUTDOWN_GRACE" in endless.error()["message"]
        assert not later.taken.is_set()
        assert process.family() == []


def test_sigterm_over_http():
    with (
        http_worker({"SHUTDOWN_GRACE": 3}, start=tiny_worker) as server,
        ThreadPoolExecutor() as pool,
    ):
        endless = pool.submit(server.http.post, "/invocations", json=ENDLESS)
        server.wait_for_log("Generating 8000 tokens")
        with server.http.stream("POST", "/invocations", json=SHORT | {"stream": True}) as short:
            server.popen.terminate()
            stopped_at = time.monotonic()
            server.wait_for_log("Stopping on SIGTERM")
            assert server.http.get("/ping").status_code == 503
            assert "shutting down" in server.http.post("/invocations", json=SHORT).text
            assert short.read().endswith(b"data: [DONE]\n\n")
        assert "SHUTDOWN_GRACE" in endless.result().text
        assert server.wait(stopped_at + 30 - time.monotonic()) == 0
        assert server.family() == []


# The stop signal comes in the very turn of the loop in which the SDK makes the job's task.
STOPPED_AT_ONCE = """
import asyncio, math
from worker.platforms import runpod
runpod.import_sdk()
from runpod.serverless.modules.rp_scale import JobScaler

handle_job, stops = JobScaler.handle_job, []

def handle_and_stop(scaler, session, job):
    stops.append(asyncio.ensure_future(scaler.stop_job(job["id"])))
    return handle_job(scaler, session, job)

async def handler(job):
    yield await asyncio.Event().wait()

JobScaler.handle_job = handle_and_stop
runpod.Intake(lambda: 4, lambda: bool(stops), lambda: math.inf, print).run(handler, ())
"""


@each_sdk
def test_a_job_that_is_cancelled_before_it_begins_frees_its_place(sdk):
    with Queue() as queue:
        job = queue.submit("cancelled")
        with Process([sys.executable, "-c", STOPPED_AT_ONCE], sdk | queue.env) as process:
            assert job.taken.wait(60)
            assert process.wait(30) == 0  # It ends only once it holds no job.
        assert job.results == []
