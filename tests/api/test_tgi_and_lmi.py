"""TGI's and LMI's request and response formats, on a scripted app."""

import json

import pytest

from tests.harness.queue import events
from tests.harness.tiny_app import Letters, TinyApp, client, event

pytestmark = pytest.mark.anyio


async def post(path="/generate", env=(), stream=False, **parameters):
    parts = [
        event(letter, token_ids=[ord(letter)], finish_reason="length" if letter == "c" else None)
        for letter in "abc"
    ]
    http = client(TinyApp(parts), tokenizer=Letters(), **dict(env))
    return await http.post(path, json={"inputs": "Hi", "parameters": parameters, "stream": stream})


@pytest.mark.parametrize(
    "parameters", [{"temperature": 0}, {"top_p": 1.0}, {"watermark": True}, {"adapter_id": "x"}]
)
async def test_tgis_refusals(parameters):
    answer = await post(**parameters)
    assert (answer.status_code, answer.json()["error_type"]) == (422, "validation")
    assert answer.json()["error"].startswith("Input validation error: ")


async def test_a_tgi_stream_has_its_refusal_as_an_event():
    stream = await post("/generate_stream", temperature=0)
    assert stream.status_code == 200
    assert "temperature" in events([stream.text])[0]["error"]


async def test_what_tgi_ignores_is_named():
    assert (await post(num_beams=4)).headers["x-ignored-parameters"] == "num_beams"


async def test_lmi_gives_an_object_or_lines_unless_it_imitates_tgi():
    lmi = {"INPUTS_DIALECT": "lmi"}
    assert (await post("/invocations", lmi)).json() == {"generated_text": "abc"}
    lines = (await post("/invocations", lmi, stream=True)).text.splitlines()
    assert [json.loads(line)["token"]["text"] for line in lines] == list("abc")
    compat = lmi | {"OPTION_TGI_COMPAT": "true"}
    assert (await post("/invocations", compat)).json() == [{"generated_text": "abc"}]
    assert events([(await post("/", compat, stream=True)).text])[-1]["generated_text"] == "abc"
