"""The worker's parts, used from Python as the manual shows."""

import json
import pkgutil
import re
import sys

import pytest

from tests.harness import models
from tests.harness.processes import ROOT, SMALL_ENGINE, Process
from worker.config import table

pytestmark = pytest.mark.engine


def test_the_manuals_lines(reference):
    models.snapshot()
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    prompt_ids, _, text = reference("The capital of France is", 8)
    env = SMALL_ENGINE | {"PYTHONPATH": ROOT, "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with Process([sys.executable, "-c", lines], env) as script:
        assert script.wait() == 0
        assert script.stdout == f"{prompt_ids}\n{text}\n"


PROGRAM = """
import asyncio, httpx, json, sys
from worker.engine import Engine
from worker.platforms.http import endpoint_app
from worker.settings import Settings

async def main():
    async with Engine.from_settings(Settings()) as engine:
        assert engine.kv_cache_tokens >= engine.max_model_len
        transport = httpx.ASGITransport(await endpoint_app(engine))
        client = httpx.AsyncClient(transport=transport, base_url="http://app", timeout=120)
        answers = [await client.post(path, json=body) for path, body in json.loads(sys.argv[1])]
        print(json.dumps([answer.json() for answer in answers]))

asyncio.run(main())
"""


def test_a_program_ends_turns_as_an_endpoint_does(reference, tmp_path):
    """This model's config lacks the token that ends a turn, so vLLM alone would write on."""
    folder = models.copy_of(tmp_path)
    for name in ("config.json", "generation_config.json"):
        models.edit_json(folder / name, eos_token_id=0)
    models.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"model": str(folder), "messages": messages, "max_tokens": 40, "temperature": 0}
    requests = json.dumps([("/v1/chat/completions", chat), ("/v1/messages", chat)])
    env = SMALL_ENGINE | {"PYTHONPATH": ROOT, "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with Process([sys.executable, "-c", PROGRAM, requests], env | {"MODEL_NAME": folder}) as script:
        assert script.wait() == 0
        openai, anthropic = json.loads(script.stdout)
    *_, text = reference(messages, 40)
    assert openai["choices"][0]["message"]["content"] == anthropic["content"][0]["text"] == text
    assert openai["choices"][0]["finish_reason"] == "stop"


def test_the_names_in_the_manual_exist():
    names = re.findall(r"^\| `(worker\.[\w.]+)`", (ROOT / "docs/python.md").read_text(), re.M)
    assert len(names) >= 6
    assert all(map(pkgutil.resolve_name, names))


def test_the_option_table_is_written_under_its_released_name(tmp_path):
    command = [sys.executable, "-m", "worker.survey", tmp_path / "table.json"]
    with Process(command, {}, cwd=ROOT) as survey:
        assert survey.wait() == 0
    assert f'"transformers": "{table.versions()["transformers"]}"' in command[-1].read_text()
