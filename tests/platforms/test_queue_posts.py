"""A queue that fails posts, with the real SDK around a scripted engine."""

import sys
from pathlib import Path

import pytest

from tests.harness.processes import ROOT, Process, eventually
from tests.harness.queue import BEFORE_STORING, LOST_REPLY, Queue, events, streamed_text
from tests.harness.tiny_worker import tiny_worker

STREAM = {"prompt": "Count", "echo": True, "max_tokens": 5, "stream": True}
TEXT = "Count 1 2 3 4 5"


@pytest.fixture(scope="module", params=["1.12", "1.10"])
def queue(request):
    sdk = {"PYTHONPATH": Path(sys.prefix, "runpod-1.10")} if request.param == "1.10" else {}
    with Queue() as queue, tiny_worker(sdk | queue.env) as queue.worker:
        yield queue


@pytest.mark.parametrize("fault", BEFORE_STORING)
@pytest.mark.parametrize("post", ["job-stream", "job-done"])
def test_a_post_that_was_not_stored_is_sent_again(queue, post, fault):
    queue.script[post] += [fault] * 4
    job = queue.submit(STREAM)
    assert job.result(30) == {"output": job.chunks}
    assert streamed_text(job.chunks) == TEXT
    assert (len(job.results), len(job.faults)) == (1, 4)


def test_a_refused_heartbeat_is_logged(queue):
    queue.ping_status = 414
    queue.worker.wait_for_log("RunPod refused a heartbeat with HTTP 414.*MAX_CONCURRENCY", 60)
    queue.ping_status = 200


def test_a_chunk_whose_reply_was_lost_is_whole_in_the_result_and_marked_in_the_stream(queue):
    queue.script["job-stream"] += [LOST_REPLY]
    job = queue.submit(STREAM | {"max_tokens": 50})
    first, notice, *_ = output = job.output()
    assert streamed_text(output).startswith(TEXT)
    assert job.chunks == [first, *output]
    assert notice.startswith(": ") and "twice" in notice


def test_a_gap_fails_a_stream_but_not_a_job_that_is_read_from_its_result(queue):
    queue.script["job-stream"] += [400]
    job = queue.submit(STREAM)
    assert "did not take a chunk of this stream (HTTP 400)" in job.error()["message"]
    assert events(job.chunks) == [{"error": job.error()}]

    queue.script["job-stream"] += [400]
    assert queue.submit(STREAM | {"stream": False}).output()[0]["choices"][0]["text"] == TEXT


def test_a_result_that_is_refused_becomes_a_failure(queue):
    queue.script["job-done"] += [413]
    assert "refused this job's result (HTTP 413)" in queue.submit(STREAM).error()["message"]


def test_a_result_whose_reply_was_lost_is_never_followed_by_another(queue):
    queue.script["job-done"] += [LOST_REPLY, 400]
    job = queue.submit(STREAM)
    assert eventually(lambda: len(job.faults) == 2, 30)
    queue.submit(STREAM).output()
    assert job.results == [{"output": job.chunks}]


IMPATIENT_WORKER = """
import runpy
from worker.platforms import queue_posts
queue_posts.CHUNK_SECONDS = 0
runpy.run_module("tests.harness.tiny_worker", run_name="__main__")
"""


def test_a_queue_that_stays_busy_fails_the_job():
    env = {"MODEL_NAME": "tiny", "MAX_CONCURRENCY": 2, "PYTHONPATH": ROOT}
    with Queue() as queue, Process([sys.executable, "-c", IMPATIENT_WORKER], env | queue.env):
        queue.script["job-stream"] += [429, 429]  # The chunk with the error is lost too.
        assert "(HTTP 429)" in queue.submit(STREAM).error()["message"]


def test_exact_streams_fail_rather_than_repeat():
    with Queue() as queue, tiny_worker({"EXACT_STREAMS": 1} | queue.env):
        queue.script["job-stream"] += [429, None, LOST_REPLY]
        job = queue.submit(STREAM | {"max_tokens": 500})
        assert "EXACT_STREAMS" in job.error()["message"]
        assert len(job.faults) == 2
        assert events(job.chunks)[-1] == {"error": job.error()}
