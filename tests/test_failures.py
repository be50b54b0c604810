"""Faults injected into real processes: the caller learns the cause, and no job is lost."""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.harness import models
from tests.harness.hub import Hub
from tests.harness.processes import (
    ROOT,
    Process,
    eventually,
    http_worker,
    run_command,
    run_job,
    worker,
)
from tests.harness.queue import Queue, events
from tests.harness.server import free_port

ENDLESS = {"prompt": "1 2 3", "max_tokens": 8000, "ignore_eos": True}
SHORT = {"prompt": "1 2 3", "max_tokens": 20, "ignore_eos": True}
OLD_SDK = Path(sys.prefix, "runpod-1.10")


@pytest.fixture
def model():
    return {"MODEL_NAME": models.snapshot(), "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"MODEL_NAME": "org/model", "DTYPE": "fp64"}, "DTYPE='fp64'"),
        ({"MODEL_NAME": "org/typo"}, "org/typo (MODEL_NAME) was not found"),
    ],
)
def test_a_permanent_fault_fails_waiting_jobs_before_torch_loads(env, cause):
    with Hub({}) as hub, Queue() as queue:
        jobs = queue.submit_all([SHORT, SHORT | {"stream": True}])
        env = env | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_must_not_show", "FAILURE_WINDOW": 1}
        with worker(env | queue.env | {"PYTHONPROFILEIMPORTTIME": 1}) as process:
            assert all(cause in job.error()["message"] for job in jobs)
            assert cause in events(jobs[1].chunks)[0]["error"]["message"]
            assert process.wait(30) == 1
            assert cause in process.lines[-1]
            assert " torch\n" not in process.log
            assert "hf_must_not_show" not in process.log + process.stdout
            assert process.family() == []


def test_a_fault_of_the_moment_takes_no_job():
    with Hub({}) as hub, Queue() as queue:
        hub.outage = 504
        job = queue.submit(SHORT)
        with worker({"MODEL_NAME": "org/model", "HF_ENDPOINT": hub.url} | queue.env) as process:
            assert process.wait(60) == 1
            assert "HTTP 504" in process.lines[-1]
        assert not queue.polling.is_set()
        assert not job.taken.is_set()


@pytest.mark.parametrize(("platform", "status"), [({}, 503), ({"RUNPOD_POD_ID": "pod"}, 204)])
def test_ping_while_loading(platform, status):
    ports = {"PORT": free_port(), "PORT_HEALTH": free_port()}
    with Hub({}) as hub:
        hub.outage = "hang"
        env = {"MODEL_NAME": "org/model", "HF_ENDPOINT": hub.url} | ports | platform
        with worker(env, "serve") as process:
            assert eventually(lambda: hub.requests, 30)
            url, health_url = (f"http://127.0.0.1:{port}" for port in ports.values())
            assert httpx.get(f"{health_url}/ping").status_code == status
            assert "still loading" in httpx.post(f"{url}/invocations", json=SHORT).text
            process.popen.kill()
            assert eventually(lambda: process.family() == [], 10)


def test_a_failed_http_start_ends_with_its_cause():
    status, _, log = run_command({"PORT": free_port()}, "serve")
    assert status == 1
    assert "No model is set. Set MODEL_NAME" in log.splitlines()[-1]


def test_local_jobs_that_cannot_be_read(tmp_path):
    assert "not valid JSON" in json.loads(run_command({}, "--test_input", "{")[1])["error"]
    assert "no job to run" in json.loads(run_command({})[1])["error"]
    (tmp_path / "test_input.json").write_bytes(b'\xef\xbb\xbf{"input": {"prompt": "x"}}')
    with worker({}, cwd=tmp_path) as process:
        assert process.wait() == 1
        assert "No model is set" in json.loads(process.stdout)["error"]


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


@pytest.mark.parametrize("sdk", [{}, {"PYTHONPATH": OLD_SDK}], ids=["1.12", "1.10"])
def test_a_closing_worker_does_not_poll_when_its_last_job_ends(sdk):
    with Queue() as queue:
        last = queue.submit("last")
        with Process([sys.executable, "-c", CLOSING_WORKER], sdk | queue.env) as process:
            assert last.taken.wait(60)
            later = queue.submit("later")
            assert process.wait(30) == 0
        assert last.output() == ["last"]
        assert not later.taken.is_set()


@pytest.mark.engine
def test_the_root_cause_in_the_engines_child_reaches_the_job(model):
    result, log = run_job(model | {"KV_CACHE_MEMORY_BYTES": "20M", "MAX_MODEL_LEN": 8192}, SHORT)
    message = json.loads(result["error"])["message"]
    assert "KV cache is needed" in message
    assert "lower MAX_MODEL_LEN" in message
    assert "initialization failed" not in message
    assert "KV cache is needed" in log.splitlines()[-1]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "no progress")]
)
def test_a_dead_or_hung_engine_fails_its_jobs_and_takes_no_more(model, fault, cause):
    env = model | {"MAX_CONCURRENCY": 2, "STALL_TIMEOUT": 4}
    with Queue() as queue, worker(env | queue.env) as process:
        streamed, whole, *waiting = queue.submit_all([ENDLESS | {"stream": True}, *[ENDLESS] * 9])
        assert streamed.streaming.wait(180)
        process.engine().send_signal(fault)
        assert process.wait(10 if fault == signal.SIGKILL else 20) == 1
        assert cause in streamed.error()["message"]
        assert cause in whole.error()["message"]
        assert cause in events(streamed.chunks)[-1]["error"]["message"]
        assert not any(job.taken.is_set() for job in waiting)
        assert cause in process.lines[-1]
        assert process.family() == []


@pytest.mark.engine
def test_spawn_after_a_poisoned_fork_and_then_a_crash_over_http(model):
    env = {
        "SCHEDULER_CLS": "tests.harness.faults.FaultyScheduler",
        "ASYNC_SCHEDULING": "false",
        "FAIL_IF_FORKED": 1,
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/harness/spy",
    }
    with http_worker(model | env) as server:
        at_fork = json.loads(server.wait_for_log("At the fork: (.*)")[1])
        assert at_fork == {"watching": True, "cuda_calls": [], "other_threads": ["wait"]}
        assert "Starting once more, with spawn" in server.log

        fatal = ENDLESS | {"max_tokens": 666, "stream": True}
        *tokens, last = events([server.http.post("/invocations", json=fatal).text])
        assert tokens
        assert "illegal memory access" in last["error"]["message"]
        assert server.http.get("/ping").status_code == 503
        assert server.wait(10) == 1
        assert "illegal memory access" in server.lines[-1]
        assert eventually(lambda: server.family() == [], 5)


@pytest.mark.engine
@pytest.mark.parametrize("sdk", ["1.12", "1.10"])
def test_a_killed_worker_starts_again_and_sigterm_loses_no_job(model, sdk, tmp_path):
    env = model | {"SHUTDOWN_GRACE": 6} | ({"PYTHONPATH": OLD_SDK} if sdk == "1.10" else {})
    with Queue() as queue, worker(env | queue.env, cwd=tmp_path) as process:
        assert queue.submit(ENDLESS | {"stream": True}).streaming.wait(180)
        assert f"Version {sdk}." in process.stdout
        process.popen.kill()
        assert eventually(lambda: process.family() == [], 10)

    with Queue() as queue, worker(env | queue.env, cwd=tmp_path) as process:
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


@pytest.mark.engine
def test_a_hung_engine_over_http(model):
    with http_worker(model | {"STALL_TIMEOUT": 4}) as server:
        server.engine().suspend()
        answer = server.http.post("/invocations", json=SHORT)
        assert answer.status_code == 503
        assert "STALL_TIMEOUT" in answer.json()["error"]["message"]
        assert server.http.get("/ping").status_code == 503
        assert server.wait(20) == 1
        assert server.family() == []


@pytest.mark.engine
def test_sigterm_over_http(model):
    with http_worker(model | {"SHUTDOWN_GRACE": 6}) as server, ThreadPoolExecutor() as pool:
        endless = pool.submit(server.http.post, "/invocations", json=ENDLESS)
        assert eventually(lambda: "} 1.0" in running_line(server), 30)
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


def running_line(server):
    lines = server.http.get("/metrics").text.splitlines()
    return next(line for line in lines if line.startswith("vllm:num_requests_running"))
