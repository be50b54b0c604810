"""`invoke --batch`: formats, retries and resuming."""

import json
import signal

import pytest

from tests.deploy.endpoints import ChatServer, endpoint
from tests.harness.commands import BASE_INSTALL, run
from tests.harness.processes import Process, eventually
from tests.harness.pseudo_terminal import on_terminal
from tests.harness.server import free_port


def line(text, **more):
    body = {"messages": [{"role": "user", "content": text}], **more}
    request = {"custom_id": text, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr("worker.deploy.batch._FIRST_PAUSE_SECONDS", 0.001)
    with ChatServer() as server:
        server.input, server.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        server.command = ["invoke", "--url", server.url, "--batch", server.input]
        server.command += ["--output", server.output]
        server.run = lambda *more: run(*server.command, *more)
        server.answers = lambda: list(map(json.loads, server.output.read_text().splitlines()))
        yield server


def texts(answers):
    return [one["response"]["body"]["choices"][0]["message"]["content"] for one in answers]


def test_each_kind_of_line_is_answered_in_order_and_in_openais_format(batch):
    plain = json.dumps({"messages": [{"content": "b"}], "stream": True})
    saved = line("a\u2028é", model="gpt-4o") + f'\n{plain}\n  \n"c"'
    batch.input.write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert batch.run("--model=mine").error is None
    answers = batch.answers()
    assert texts(answers) == ["A\u2028É", "B", "C"]
    assert [one["custom_id"] for one in answers] == ["a\u2028é", "line-3", "line-5"]
    assert answers[0].keys() == {"id", "custom_id", "response", "error"}
    assert answers[0]["response"].keys() == {"status_code", "request_id", "body"}
    assert {body["model"] for body in batch.bodies} == {"mine"}
    assert sorted(path.name for path in batch.input.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_passing_faults_are_retried_and_a_resume_sends_only_what_failed(batch):
    batch.input.write_text("".join(map(line, "abcd")))
    batch.faults |= {"a": [429, "reset", 503], "b": [400], "c": [500] * 4}
    result = batch.run("--retries=3")
    assert "2 failed" in result.error
    assert sorted(batch.asked()) == list("aaaabccccd")
    assert [one["response"]["status_code"] for one in batch.answers()] == [200, 400, 500, 200]
    assert batch.answers()[1]["error"]["message"] == "Fault 400."
    batch.bodies.clear()
    batch.input.write_text("".join(map(line, "abcde")))
    assert batch.run().error is None
    assert (sorted(batch.asked()), texts(batch.answers())) == (list("bce"), list("ABCDE"))
    assert batch.run().error is None and len(batch.bodies) == 3


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_was_cut_off_resumes(batch, stop):
    batch.input.write_text("".join(map(line, "abcdef")))
    batch.faults["c"] = ["hang"]
    with Process([*BASE_INSTALL, *batch.command], {}) as process:
        assert eventually(lambda: batch.output.exists() and len(batch.answers()) == 5, 60)
        assert "Another run is writing" in batch.run().error
        process.popen.send_signal(stop)
        assert process.wait(30) != 0
    with batch.output.open("a") as file:
        file.write('{"id": "batch_req_v1_12", "custom_')
    assert batch.run().error is None
    assert (sorted(batch.asked()), texts(batch.answers())) == (list("abccdef"), list("ABCDEF"))


def test_an_output_of_other_requests_is_left_as_it_is(batch):
    batch.input.write_text(line("a"))
    batch.run()
    saved = batch.output.read_text()
    assert "for another request or model" in batch.run("--model=other").error
    batch.input.write_text(line("a", temperature=0))
    assert "for another request or model" in batch.run().error
    assert batch.output.read_text() == saved
    batch.output.write_text("My notes")
    assert "is not an answer" in batch.run().error
    assert batch.output.read_text() == "My notes"
    assert "another one than the requests'" in batch.run("--output", batch.input).error
    assert len(batch.bodies) == 1


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (line("a") + "{oops}\n", "line 2, column 2"),
        (line("a") * 2, "lines 1 and 2 have the same custom_id"),
        (f"[{line('a').strip()}]", "without a list"),
        (line("a").replace("/v1/chat", "@elsewhere/chat"), "url a route"),
        ("\n", "has no request"),
        (line("é").encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(batch, saved, message):
    batch.input.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    assert message in batch.run().error
    assert batch.bodies == [] and not batch.output.exists()


def test_an_endpoint_that_is_down_stops_the_run(batch):
    batch.input.write_text("".join(line(str(number)) for number in range(500)))
    result = batch.run("--url", f"127.0.0.1:{free_port()}", "--retries=1", "--concurrency=2")
    assert "failures in a row" in result.error and "goes on from there" in result.stderr
    assert batch.run().error is None
    assert len(batch.answers()) == len(batch.bodies) == 500


def test_a_terminal_shows_a_progress_bar(batch):
    batch.input.write_text("".join(map(line, "abc")))
    status, drawn = on_terminal([*BASE_INSTALL, *map(str, batch.command)])
    assert status == 0 and "Answered" in drawn and "3/3" in drawn


def test_an_interrupt_cancels_the_queued_jobs(request, runpod, tmp_path):
    lines = [json.dumps({"prompt": "a", "max_tokens": count}) for count in (1, 8000, 8000, 8000)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    with endpoint(request, "queue") as named:
        command = [*BASE_INSTALL, "invoke", *named, "--batch", tmp_path / "in.jsonl"]
        with Process(command, runpod.env) as process:
            polled = lambda: {path for _, path, _ in runpod.requests if "/status/" in path}  # noqa: E731
            assert eventually(lambda: len(polled()) == 4, 60)
            process.popen.send_signal(signal.SIGINT)
            assert process.wait(30) == 1
    assert {*runpod.cancelled} == {"job-1", "job-2", "job-3"}
