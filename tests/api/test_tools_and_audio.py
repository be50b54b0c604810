"""What the caller is told about tools that cannot work, and how audio reaches the app."""

import base64
import json
from types import SimpleNamespace

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.harness.tiny_app import TinyApp, gateway
from worker.api import audio, routes
from worker.api.dialects import job
from worker.api.http_app import HttpApp
from worker.api.tools import Tools
from worker.errors import StartupError
from worker.vllm_glue import tasks

pytestmark = pytest.mark.anyio

ASKED = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function"}]}
SOUND = b"RIFF\x00\xff\r\n--"
AS_BASE64 = base64.b64encode(SOUND).decode()


def client(behind):
    return httpx.AsyncClient(transport=httpx.ASGITransport(HttpApp(behind)), base_url="http://w")


def with_tools(tools, **env):
    behind = gateway(TinyApp(), **env)
    behind.served.tools = tools
    return behind


@pytest.mark.parametrize("path", [routes.CHAT, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("tools", "env", "words"),
    [
        (Tools(None, shown=True), {}, "Set TOOL_CALL_PARSER"),
        (Tools(None, shown=False), {}, "Set CHAT_TEMPLATE"),
        (Tools("deepseek_v3", shown=False), {}, "TOOL_CALL_PARSER to deepseek_v3"),
        (Tools(None, shown=True), {"ENABLE_AUTO_TOOL_CHOICE": "false"}, "ENABLE_AUTO_TOOL_CHOICE"),
    ],
)
async def test_tools_that_cannot_work_are_refused(path, tools, env, words):
    http = client(with_tools(tools, **env))
    answer = await http.post(path, json=ASKED)
    assert (answer.status_code, words in answer.text) == (400, True)
    for change in ({"tools": []}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}):
        assert (await http.post(path, json=ASKED | change)).status_code == 200


async def test_a_named_parser_is_served_with_a_warning_if_the_template_drops_the_tools():
    behind = with_tools(Tools("hermes", shown=False), TOOL_CALL_PARSER="hermes")
    answer = await client(behind).post(routes.CHAT, json=ASKED)
    assert "CHAT_TEMPLATE" in answer.headers["x-warning"]
    assert ["CHAT_TEMPLATE" in one["warning"] async for one in job.run(behind, ASKED)] == [True]
    behind.served.tools = Tools("hermes", shown=True)
    assert "x-warning" not in (await client(behind).post(routes.CHAT, json=ASKED)).headers


async def echo_form(scope, receive, send):
    async with Request(scope, receive).form() as form:
        fields = {key: value for key, value in form.items() if key not in ("file", "model")}
        same = await form["file"].read() == SOUND
    await JSONResponse({"path": scope["path"], "same": same, **fields})(scope, receive, send)


def listening():
    async def fetch(url):
        return SOUND if url == "https://example.org/a.wav" else b""

    behind = gateway(echo_form)
    behind.served.tasks, behind.served.fetch_audio = ("transcription",), fetch
    return behind


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        (audio.TRANSLATIONS, {"files": {"file": SOUND}, "data": {"language": "de"}}),
        (
            "/invocations",
            {"files": {"file": SOUND}, "data": {"language": "de", "task": "translate"}},
        ),
        ("/?language=de&translate=true", {"content": SOUND}),
        (
            "/invocations",
            {
                "content": SOUND,
                "headers": {
                    "x-amzn-sagemaker-custom-attributes": f"route={audio.TRANSLATIONS},language=de"
                },
            },
        ),
        (
            audio.TRANSLATIONS,
            {"json": {"file": f"data:audio/wav;base64,{AS_BASE64}", "language": "de"}},
        ),
        ("/", {"json": {"audio_base64": f"{AS_BASE64}\n", "language": "de", "translate": True}}),
        (
            "/invocations",
            {
                "json": {
                    "inputs": "https://example.org/a.wav",
                    "parameters": {"generate_kwargs": {"language": "de", "task": "translate"}},
                }
            },
        ),
    ],
)
async def test_each_way_to_send_audio_makes_the_same_form(path, sent):
    answer = await client(listening()).post(path, **sent)
    assert answer.json() == {"path": audio.TRANSLATIONS, "same": True, "language": "de"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"prompt": "Hello"}, "Give one `audio`"),
        ({"audio": "/etc/hostname.wav"}, "base64 or an http(s) URL"),
        ({"audio": 5}, "no audio"),
        ({"audio": AS_BASE64, "timestamp_granularities": ["word"]}, "no times for words"),
        ({"audio": AS_BASE64, "n": 1000}, "MAX_N"),
    ],
)
async def test_a_bad_speech_job_is_told_why(given, words):
    (output,) = [one async for one in job.run(listening(), given)]
    assert words in json.loads(output["error"])["message"]


@pytest.mark.parametrize("path", ["/", "/invocations"])
@pytest.mark.parametrize(
    "label", ["multipart/form-data", "multipart/form-data; boundary=x", "audio/wav"]
)
async def test_json_is_read_as_json_whatever_its_media_type(path, label):
    headers = {"content-type": label}
    body = json.dumps({"prompt": "Hi", "max_tokens": 1})
    answer = await client(gateway(TinyApp())).post(path, content=body, headers=headers)
    assert answer.json()["choices"]
    body = json.dumps({"audio": AS_BASE64})
    answer = await client(listening()).post(path, content=body, headers=headers)
    assert answer.status_code == 200


async def test_audio_is_refused_by_a_model_that_cannot_hear_and_in_a_broken_form():
    upload = {"content": SOUND, "headers": {"content-type": "audio/wav"}}
    assert "has no /v1/audio" in (await client(gateway(None)).post("/invocations", **upload)).text
    upload["headers"] = {"content-type": "multipart/form-data; boundary=x"}
    assert (await client(listening()).post(audio.TRANSCRIPTIONS, **upload)).status_code == 400


@pytest.mark.parametrize(
    ("can", "pooled", "words"),
    [
        ((), None, "RUNNER"),
        (("realtime",), None, "realtime"),
        (("plugin",), "plugin", "IO_PROCESSOR_PLUGIN"),
        (("embed", "embed&token_classify"), "embed&token_classify", '{"task": "embed"}'),
    ],
)
def test_a_model_without_a_route_is_refused(can, pooled, words):
    config = SimpleNamespace(hf_config=None, get_pooling_task=lambda _: pooled)
    with pytest.raises(StartupError, match=words):
        tasks.require_route(can, config)
