"""`bench` against a server whose pace is known. Load can only lengthen its times."""

import json

import pytest

from tests.deploy.endpoints import ChatServer, endpoint
from tests.harness.commands import run
from worker.deploy import bench


def test_the_load_is_bounded_and_its_figures_follow_from_the_servers_pace():
    with ChatServer(first_seconds=0.2, token_seconds=0.02) as server:
        load = "--concurrency=3 --requests=7 --input-tokens=50 --max-tokens=6 --usd-per-hour=3.6"
        result = run("bench", "--url", server.url, *load.split(), "--json")
    report = json.loads(result.stdout)
    assert (server.most_running, len(server.bodies)) == (3, 1 + 7)
    assert len({*server.asked()}) == 8  # No prompt comes from the prefix cache.
    assert (report["input_tokens"], report["output_tokens"]) == (7 * 50, 7 * 6)
    assert report["seconds"] >= 3 * 0.3
    assert report["tokens_per_second"] == pytest.approx(42 / report["seconds"], rel=0.01)
    assert report["usd_per_million_tokens"] == pytest.approx(report["seconds"] / 42e-3, rel=0.01)
    assert 200 <= report["time_to_first_token_ms"]["p50"] <= report["latency_ms"]["p50"]
    assert report["latency_ms"]["p50"] >= 300
    assert "may cost up to $0.30" in result.stderr


def test_percentiles_and_cold_starts():
    samples = [bench._Sample(n, n / 2, output_tokens=11) for n in (1, 2, 3, 4, 5)]
    samples += [bench._Sample(90, 89, output_tokens=11, cold=True), bench._Sample(error="No.")]
    report = bench._report(samples, seconds=33)
    assert report["latency_ms"] == {"p50": 3000, "p90": 4600, "p99": 4960}
    assert report["time_per_output_token_ms"]["p50"] == 150
    assert report["cold_start_seconds"] == [90]
    assert (report["tokens_per_second"], report["failed"]) == (2, 1)


def test_own_prompts_are_repeated_and_failures_are_counted(tmp_path):
    (path := tmp_path / "prompts").write_text("first\r\n\r\nsecond\r\n", encoding="utf-8-sig")
    with ChatServer() as server:
        server.faults["second"] = [429]
        result = run("bench", "--url", server.url, "--prompts", path, "--requests=4")
    assert sorted(server.asked()[1:]) == ["first", "first", "second", "second"]
    assert not any("ignore_eos" in body for body in server.bodies)
    assert "3 of 4 in" in result.stdout and "p99" in result.stdout
    assert result.error == "Error: 1 of 4 failed. The first: Fault 429."


def test_no_request_begins_after_the_time_limit():
    with ChatServer(first_seconds=0.6) as server:
        result = run("bench", "--url", server.url, "--concurrency=1", "--max-seconds=1", "--json")
    assert json.loads(result.stdout)["requests"] <= 2
    assert "of 8 requests (--max-seconds)" in result.stderr


@pytest.mark.parametrize("kind", ["queue", "load-balancer"])
def test_the_wait_for_the_first_worker_is_a_cold_start(request, kind, monkeypatch):
    monkeypatch.setattr("worker.deploy.client.COLD_SECONDS", 0.1)
    with endpoint(request, kind) as named:
        result = run("bench", *named, "--requests=2", "--max-tokens=2", "--json")
    report = json.loads(result.stdout)
    assert report["cold_start_seconds"] == [report["first_answer_seconds"]]
    assert "$2.07 an hour" in result.stderr  # Three workers at $0.69.
