"""A start that fails before the engine: the caller learns the cause, and no job is lost."""

import json

import httpx
import pytest

from tests.harness.hub import Hub
from tests.harness.processes import (
    eventually,
    run_command,
    worker,
)
from tests.harness.queue import Queue, events
from tests.harness.server import free_port

SHORT = {"prompt": "1 2 3", "max_tokens": 20}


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
        env = {"MODEL_NAME": "org/model", "HF_ENDPOINT": hub.url, "DOWNLOAD_RETRY_WINDOW": 1}
        with worker(env | queue.env) as process:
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


@pytest.mark.parametrize("variable", ["SAGEMAKER_BIND_TO_PORT", "PORT_HEALTH"])
def test_a_busy_port_is_blamed_on_the_variable_that_named_it(variable):
    with Hub({}) as busy:
        status, _, log = run_command({"PORT": free_port(), variable: busy.port}, "serve")
    assert (status, log.endswith(f"Set HOST or {variable}.\n")) == (1, True)
