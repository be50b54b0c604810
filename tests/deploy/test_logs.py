"""`logs` by id and by time, and logs that are old, cut or full of control characters."""

import json
from datetime import UTC, datetime

import pytest
from aiohttp import web

from tests.deploy.endpoints import endpoint
from tests.harness.commands import run
from tests.harness.processes import Process
from tests.harness.sagemaker_api import write_log
from tests.harness.server import LoopbackServer
from tests.harness.tiny_worker import COMMAND
from worker.deploy.runpod import api, logs

GROUP = "/aws/sagemaker/Endpoints/chat"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("worker.deploy.runpod.invoke._SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr("worker.deploy.runpod.logs._QUIET_SECONDS", 0.5)


def test_a_job_is_found_by_its_id_and_by_its_time(request, runpod):
    with endpoint(request, "queue", MAX_CONCURRENCY=128) as named:
        run("invoke", *named, "Hi", "--max-tokens=2")
        (queue,), (process,) = runpod.queues.values(), runpod.workers.values()
        process.logged_request("job-0")
        between = datetime.now(UTC).isoformat()
        for job in queue.submit_all([{"prompt": "a", "max_tokens": 1}] * 110):
            job.result()
        process.logged_request("job-110")
        lines = run("logs", *named, "--id=job-1").stdout.splitlines()  # The SDK's lines too.
        (found,) = [line for line in lines if '"event": "request"' in line]
        assert json.loads(found.partition("  ")[2])["id"] == "job-1"
        later = run("logs", *named, "--since", between).stdout
        assert later.count('"event": "request"') == 110 and '"id": "job-0"' not in later
        assert "no line with the id job-999" in run("logs", *named, "--id=job-999").error


def test_cloudwatch_is_searched_beyond_the_newest_streams(aws):
    write_log(GROUP, "old", ['{"id": "a\\u005b1]"}', '{"id": "a\\u005b12]"}'], ahead=-7200)
    for number in range(6):
        write_log(GROUP, f"new-{number}", [f"line {number}", "\x07bell \x9b2J"], ahead=-60)
    assert run("logs", "sagemaker", "chat", "--id=a[1]").stdout == 'old  {"id": "a\\u005b1]"}\n'
    recent = run("logs", "sagemaker", "chat", "--since=1h30m").stdout
    assert recent.count("line") == 6 and "old" not in recent
    assert r"\x07bell \x9b2J" in recent
    assert len(run("logs", "sagemaker", "chat", "--since=3 hours", "-n1").stdout.splitlines()) == 7
    assert "give 30m" in run("logs", "sagemaker", "chat", "--since=yesterday").stderr


def test_an_old_failed_start_does_not_fail_a_new_call(request, runpod, tmp_path):
    """The worker logs a failed start, and takes jobs only once the client has read its log."""
    failed = json.dumps({"event": "start_failed", "format": 1, "transient": False, "cause": "Old."})

    def start(env, *arguments):
        script = f'echo \'{failed}\' >&2; until [ -e "$GO" ]; do sleep 0.05; done; exec "$@"'
        return Process(["sh", "-c", script, "sh", *COMMAND], env | {"GO": go, "MAX_CONCURRENCY": 8})

    go, runpod.start_worker = tmp_path / "go", start
    with endpoint(request, "queue") as named, pytest.MonkeyPatch.context() as patch:
        assert "cannot start: Old." in run("invoke", *named, "Hi").error
        last_lines = logs.last_lines
        patch.setattr(logs, "last_lines", lambda *given: (last_lines(*given), go.touch())[0])
        assert run("invoke", *named, "Hi", "--max-tokens=1").stdout == " token\n"


def test_a_log_stream_that_ends_inside_an_event_gives_the_lines_before_it(runpod, monkeypatch):
    class Cut(LoopbackServer):
        async def handle(self, request):
            return web.Response(text='data: {"ts": "1", "line": "whole"}\n\ndata: {"ts": "2", "li')

    with Cut() as server:
        monkeypatch.setenv("RUNPOD_API_BASE_URL", server.url)
        lines = logs.last_lines(api.Api(), {"id": "e"}, [{"id": "w", "status": "RUNNING"}], 10)
    assert [line.text for line in lines] == ["whole"]
