"""Faults injected into real processes: the caller learns the cause, and no job is lost."""

import json
import signal

import pytest

from tests.harness import models
from tests.harness.processes import (
    ROOT,
    eventually,
    http_worker,
    run_job,
    worker,
)
from tests.harness.queue import Queue, events

pytestmark = pytest.mark.engine

ENDLESS = {"prompt": "1 2 3", "max_tokens": 8000, "ignore_eos": True}
SHORT = {"prompt": "1 2 3", "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def model():
    return {"MODEL_NAME": models.snapshot(), "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


def test_the_root_cause_in_the_engines_child_reaches_the_job(model, workers):
    result, log = workers.job(
        model | {"KV_CACHE_MEMORY_BYTES": "20M", "MAX_MODEL_LEN": 8192}, SHORT
    )
    message = json.loads(result["error"])["message"]
    assert "KV cache is needed" in message
    assert "lower MAX_MODEL_LEN" in message
    assert "initialization failed" not in message
    assert "KV cache is needed" in log.splitlines()[-1]


def test_a_load_that_hangs_ends_at_the_startup_timeout(model):
    env = {"SCHEDULER_CLS": "tests.harness.faults.FaultyScheduler", "PYTHONPATH": ROOT}
    result, log = run_job(model | env | {"HANG_AT_START": 1, "STARTUP_TIMEOUT": 3}, SHORT)
    assert "after 3 s. Raise STARTUP_TIMEOUT" in json.loads(result["error"])["message"]
    assert "vLLM was still loading" in log.splitlines()[-1]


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


def test_spawn_after_a_poisoned_fork_and_then_a_crash_over_http(model):
    env = {
        "SCHEDULER_CLS": "tests.harness.faults.FaultyScheduler",
        "ASYNC_SCHEDULING": "false",
        "FAIL_IF_FORKED": 1,
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # The retry must not go back to this.
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/harness/spy",
    }
    with http_worker(model | env) as server:
        at_fork = json.loads(server.wait_for_log("At the fork: (.*)")[1])
        # The main thread waits for the fork, and the thread that renews leases for its next turn.
        assert at_fork == {"watching": True, "cuda_calls": [], "other_threads": ["select", "wait"]}
        assert "Starting once more, with spawn" in server.log
        assert "took no effect" not in server.log  # Every patch of a start.

        fatal = ENDLESS | {"max_tokens": 666, "stream": True}
        *tokens, last = events([server.http.post("/invocations", json=fatal).text])
        assert tokens
        assert "illegal memory access" in last["error"]["message"]
        assert server.http.get("/ping").status_code == 503
        assert server.wait(10) == 1
        assert "illegal memory access" in server.lines[-1]
        assert eventually(lambda: server.family() == [], 5)
