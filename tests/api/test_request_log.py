"""Each request's JSON line, the worker's version and its metrics, on a scripted app."""

import asyncio
import json
import tomllib

import pytest

from tests.harness.processes import ROOT
from tests.harness.tiny_app import TinyApp, client, event, gateway
from worker.api.dialects import job

pytestmark = pytest.mark.anyio
SECRET = "my-private-prompt"


@pytest.fixture
def lines(capsys):
    def read():
        text = capsys.readouterr().err
        assert SECRET not in text and "[llm-worker]" not in text
        return [json.loads(line) for line in text.splitlines()]

    return read


def summary(line):
    return line["route"], line["model"], line["status"], line["error"]


async def test_each_request_leaves_one_line_but_health_checks_and_scrapes_none(lines):
    http = client(TinyApp(), API_KEY="the-servers-key")
    await http.post("/v1/completions", json={"prompt": SECRET})
    http.headers["authorization"] = "Bearer the-servers-key"
    await http.post("/invocations", json={"prompt": SECRET, "model": "pirate"})
    await http.post("/v1/completions", json={"prompt": "a", "model": SECRET})
    await http.post("/v1/completions", content=SECRET)
    await http.get("/nowhere?" + SECRET)
    await http.get("/ping")
    await http.get("/metrics")
    found = lines()
    assert list(map(summary, found)) == [
        ("/v1/completions", None, 401, "AuthenticationError"),
        ("/v1/completions", "pirate", 200, None),
        ("/v1/completions", None, 404, "NotFoundError"),
        ("/v1/completions", None, 400, "BadRequestError"),
        ("/nowhere", None, 404, "NotFoundError"),
    ]
    assert len({line["id"] for line in found}) == 5


@pytest.mark.parametrize("header", ["x-request-id", "x-amzn-sagemaker-inference-id"])
@pytest.mark.parametrize("id", ["plain", '"} [llm-worker] Cannot start: x', "x" * 5000])
async def test_the_callers_id_stays_text(lines, header, id):
    answer = await client(TinyApp()).post(
        "/invocations", json={"prompt": "a"}, headers={header: id}
    )
    assert lines()[0]["id"] == answer.headers["x-request-id"] == id[:200]


async def test_a_stream_that_fails_has_its_errors_status(lines):
    error = {"error": {"message": SECRET, "type": "InternalServerError", "code": 500}}
    app = TinyApp([event("a"), f"data: {json.dumps(error)}\n\n".encode()])
    answer = await client(app).post("/v1/completions", json={"prompt": "a", "stream": True})
    assert (answer.status_code, lines()[0]["status"]) == (200, 500)


async def test_a_job_leaves_one_line_however_it_ends(lines):
    async for _ in job.run(gateway(TinyApp()), {"prompt": SECRET}, "done"):
        pass
    async for _ in job.run(gateway(TinyApp()), [SECRET], "bad"):
        pass
    stalls = TinyApp([event("a"), asyncio.Event()])
    outputs = job.run(gateway(stalls), {"prompt": SECRET, "stream": True}, "cancelled")
    await anext(outputs)
    await outputs.aclose()
    assert {line["id"]: summary(line) for line in lines()} == {
        "done": ("/v1/completions", "tiny", 200, None),
        "bad": (None, None, 400, "BadRequestError"),
        "cancelled": ("/v1/completions", "tiny", 499, None),
    }


async def test_the_log_can_be_turned_off(lines):
    await client(TinyApp(), REQUEST_LOG=0).post("/invocations", json={"prompt": "a"})
    async for _ in job.run(gateway(TinyApp(), REQUEST_LOG=0), {"prompt": "a"}):
        pass
    assert lines() == []


async def test_the_version_is_vllms_and_ours():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    expected, app = {"version": "0.32.0", "llm_worker": ours}, TinyApp(whole={"version": "0.32.0"})
    assert (await client(app).get("/version")).json() == expected
    assert [output async for output in job.run(gateway(app), {"route": "/version"})] == [expected]


async def test_a_caller_learns_no_other_adapters_name():
    app = TinyApp(whole={"data": [{"id": name} for name in ("tiny", "acme", "globex")]})
    http = client(app, adapters=("acme", "globex"))
    for path, body in {
        "/v1/completions": {"prompt": "a", "model": "globe"},
        "/invocations": {"inputs": "a", "adapters": "globe"},
        "/generate": {"inputs": "a", "parameters": {"adapter_id": "globe"}},
    }.items():
        answer = await http.post(path, json=body)
        assert answer.is_client_error and "'globe'" in answer.text
        assert "acme" not in answer.text and "globex" not in answer.text

    async def on_sagemaker(route, adapter=None):
        headers = {"x-amzn-sagemaker-custom-attributes": f"route={route}"}
        headers |= {"x-amzn-sagemaker-adapter-identifier": adapter} if adapter else {}
        return await http.post("/invocations", json={}, headers=headers)

    assert (await on_sagemaker("/v1/models", "acme")).json() == {"data": [{"id": "acme"}]}
    assert (await on_sagemaker("/metrics", "acme")).status_code == 403
    assert (await on_sagemaker("/metrics")).status_code == 200
    assert app.requests[-1] == ("/metrics", None)
