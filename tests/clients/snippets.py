"""`make client-test`: the manual's snippets, run by the real clients against one real engine."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import models
from tests.harness.processes import AWS_CREDENTIALS, ROOT, Process, http_worker
from tests.harness.sagemaker_runtime import SageMakerRuntime
from tests.harness.server import free_port

pytestmark = pytest.mark.engine

PAGE = (ROOT / "docs/clients.md").read_text()
SNIPPETS = dict(re.findall(r"^## ([^\n]+)\n\n```python\n(.*?)```", PAGE, re.M | re.S))
PYTHON = ROOT / ".venv-clients/bin/python"
QUESTION, PROMPT = "Name a river.", "The longest river is"
TOKENS = 12
# TGI's rules make these sample, whatever the model's own defaults are.
SAMPLING = {"LangChain: HuggingFaceEndpoint"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By snippet: what it gave as it stands, and with a prompt that is too long."""
    env = {
        "MODEL_NAME": models.snapshot(),
        "MAX_MODEL_LEN": 1024,
        # So that default arguments give a short answer that can be known beforehand.
        "OVERRIDE_GENERATION_CONFIG": json.dumps({"top_k": 1, "max_new_tokens": TOKENS}),
    }
    with http_worker(env) as server, SageMakerRuntime(server.url) as runtime:
        clients_env = AWS_CREDENTIALS | {
            "AWS_ENDPOINT_URL": runtime.url,
            "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        }
        local = [code.replace("http://localhost:8080", server.url) for code in SNIPPETS.values()]
        too_long = [re.sub(f"{QUESTION}|{PROMPT}", "word " * 2000, code) for code in local]
        file = tmp_path_factory.mktemp("clients") / "snippets.json"
        file.write_text(json.dumps(local + too_long))
        runner = Path(__file__).with_name("run_snippets.py")
        with Process([PYTHON, runner, file], clients_env) as process:
            assert process.wait() == 0
            results = json.loads(process.stdout)
    return {name: results[index :: len(local)] for index, name in enumerate(SNIPPETS)}


@pytest.fixture(scope="module")
def continuations(reference):
    chat = [{"role": "user", "content": QUESTION}]
    return {QUESTION: reference(chat, TOKENS)[2], PROMPT: reference(PROMPT, TOKENS)[2]}


def test_the_table_links_to_every_snippet():
    anchors = {re.sub(r"[^\w -]", "", name).lower().replace(" ", "-") for name in SNIPPETS}
    assert anchors == set(re.findall(r"\]\(#([\w-]+)\)", PAGE))
    assert len(SNIPPETS) == PAGE.count("```python")


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_answers_whole_and_streamed_and_shows_an_errors_cause(
    outcomes, continuations, name
):
    answers, errors = outcomes[name]
    expected = continuations[QUESTION if QUESTION in SNIPPETS[name] else PROMPT]
    for answer in answers:
        assert "printed" in answer, answer["raised"]
        if name in SAMPLING:
            assert answer["printed"].strip()
        else:  # As in TGI, `/` puts the prompt first unless the client says otherwise.
            assert answer["printed"].removeprefix(PROMPT) == expected
    for streamed, error in enumerate(errors):
        assert "raised" in error, error
        if not (streamed and name == "text-generation: chat"):
            assert re.search("maximum context length|at most 1023 tokens", error["raised"])
