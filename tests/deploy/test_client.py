"""The client reaches the worker's routes on every kind of endpoint."""

import argparse
import json

import pytest

import worker
from tests.deploy.endpoints import KINDS, endpoint
from tests.harness.commands import run
from tests.harness.server import free_port
from worker.deploy import client
from worker.deploy.answers import Refused
from worker.deploy.command import DeployError


def connect(*arguments):
    parser = argparse.ArgumentParser()
    client.add_arguments(parser, arguments)
    return client.connect(parser.parse_args(arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_and_command_reaches_the_worker(request, kind, tmp_path):
    with endpoint(request, kind, ALLOW_ADAPTER_ROUTES=1) as arguments:
        called = connect(*arguments)
        assert called.json("/v1/models") == {"path": "/v1/models", "body": None}
        for route, body in {
            "/v1/completions": {"prompt": "Hi"},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
        }.items():
            assert called.json(route, body | {"max_tokens": 1})["choices"] == [{"text": " token"}]
        for route, body in {
            "/tokenize": {"prompt": "Hi"},
            "/v1/embeddings": {"input": "Hi"},
            "/classify": {"input": "Hi"},
            "/pooling": {"input": "Hi"},
            "/score": {"text_1": "Hi", "text_2": "Ho"},
        }.items():
            answer = called.json(route, body)
            assert answer["path"] == route
            assert body.items() <= answer["body"].items()
        with pytest.raises(Refused, match="'/sleep' is not served") as refusal:
            called.json("/sleep", {"level": 1})
        assert refusal.value.status == 404

        version = json.loads(run("invoke", *arguments, "--route", "/version").stdout)
        assert version["llm_worker"] == worker.__version__
        assert '"path": "/metrics"' in run("invoke", *arguments, "--route=/metrics").stdout
        assert "'nobody' does not exist" in run("invoke", *arguments, "--model=nobody", "Hi").error

        (requests := tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 2}\n' * 3)
        assert run("invoke", *arguments, "--batch", requests).error is None
        lines = map(json.loads, (tmp_path / "in.answers.jsonl").read_text().splitlines())
        texts = [line["response"]["body"]["choices"][0]["text"] for line in lines]
        assert texts == [" token token"] * 3

        bench = run("bench", *arguments, "--requests=4", "--max-tokens=3", "--json")
        assert bench.error is None
        report = json.loads(bench.stdout)
        assert (report["requests"], report["input_tokens"]) == (4, 4 * 3)
        assert bool(report["time_to_first_token_ms"]) == (kind != "async")
        dollars = {"url": None, "queue": 0.69, "load-balancer": 0.69}.get(kind, 1.127)
        assert report["usd_per_hour"] == dollars
        assert ("may cost up to $" in bench.stderr) == (kind != "url")


def test_a_servers_key_comes_from_a_variable(request, monkeypatch):
    with endpoint(request, "url", API_KEY="the-servers-key") as arguments:
        with pytest.raises(DeployError, match=r"answers 401\. Check API_KEY\."):
            connect(*arguments).json("/v1/models")
        monkeypatch.setenv("MINE", "the-servers-key\r\n")
        url = arguments[1].removeprefix("http://") + "/chat/completions/"
        assert connect("--url", url, "--key-variable=MINE").json("/v1/models")["path"]


def test_a_wrong_address_is_named():
    with pytest.raises(DeployError, match="give an address such as"):
        connect("--url", "chat")
    with pytest.raises(DeployError, match="Name the endpoint"):
        connect()
    with pytest.raises(client.NoAnswer, match=r"/v1/models: .*refused"):
        connect("--url", f"127.0.0.1:{free_port()}").json("/v1/models")
