"""`make client-test`: the manual's snippets, run by the real clients against the real engine."""

import json
import re
from pathlib import Path

import pytest

from tests.harness import models, references
from tests.harness.processes import AWS_CREDENTIALS, ROOT, Process, http_worker
from tests.harness.sagemaker_runtime import SageMakerRuntime
from tests.harness.server import free_port

pytestmark = pytest.mark.engine

PAGE = (ROOT / "docs/clients.md").read_text()
SNIPPETS = dict(re.findall(r"^## ([^\n]+)\n\n```python\n(.*?)```", PAGE, re.M | re.S))
EMBEDDERS = {name: code for name, code in SNIPPETS.items() if "Embedding" in name}
GENERATORS = {name: code for name, code in SNIPPETS.items() if name not in EMBEDDERS}
PYTHON = ROOT / ".venv-clients/bin/python"
QUESTION, PROMPT = "Name a river.", "The longest river is"
TEXTS, QUERY = ["Cats purr.", "Paris is the capital of France."], "capital of France"
LONG = "word " * 2000
TOKENS = 12
# TGI's rules make these sample, whatever the model's own defaults are.
SAMPLING = {"LangChain: HuggingFaceEndpoint"}


def run_in_clients(env, snippets, folder):
    """What each snippet gave against a worker with these variables."""
    # tiktoken would download its vocabulary, of which LlamaIndex has a copy.
    (vocabularies,) = PYTHON.parents[1].glob("lib/*/*/llama_index/core/_static/tiktoken_cache")
    with http_worker(env) as server, SageMakerRuntime(server.url) as runtime:
        clients_env = AWS_CREDENTIALS | {
            "AWS_ENDPOINT_URL": runtime.url,
            "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
            "TIKTOKEN_CACHE_DIR": vocabularies,
        }
        local = [code.replace("http://localhost:8080", server.url) for code in snippets.values()]
        (file := folder / "snippets.json").write_text(json.dumps(local))
        runner = Path(__file__).with_name("run_snippets.py")
        with Process([PYTHON, runner, file], clients_env) as process:
            assert process.wait() == 0
            return dict(zip(snippets, json.loads(process.stdout), strict=True))


def with_long_texts(snippets):
    short = f"{QUESTION}|{PROMPT}|{TEXTS[0]}"
    return snippets | {
        f"{name}, long": re.sub(short, LONG, code) for name, code in snippets.items()
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    env = {
        "MODEL_NAME": models.snapshot(),
        "MAX_MODEL_LEN": 1024,
        # So that default arguments give a short answer that can be known beforehand.
        "OVERRIDE_GENERATION_CONFIG": json.dumps({"top_k": 1, "max_new_tokens": TOKENS}),
    }
    return run_in_clients(env, with_long_texts(GENERATORS), tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    snippets, code = with_long_texts(EMBEDDERS), EMBEDDERS["LangChain: OpenAIEmbeddings"]
    snippets["ids"] = code.replace("check_embedding_ctx_length=False", "")
    snippets["ids, named"] = code.replace("check_embedding_ctx_length=False", "model='tgi'")
    env = {"MODEL_NAME": models.EMBEDDING_MODEL}
    return run_in_clients(env, snippets, tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def vectors_of():
    folder = str(models.snapshot(models.EMBEDDING_MODEL))
    model = references.sentence_transformers().SentenceTransformer(folder, device="cpu")
    return lambda texts: pytest.approx(model.encode(texts), abs=1e-3)


@pytest.fixture(scope="module")
def continuations(reference):
    chat = [{"role": "user", "content": QUESTION}]
    return {QUESTION: reference(chat, TOKENS)[2], PROMPT: reference(PROMPT, TOKENS)[2]}


def test_the_table_links_to_every_snippet():
    anchors = {re.sub(r"[^\w -]", "", name).lower().replace(" ", "-") for name in SNIPPETS}
    assert anchors == set(re.findall(r"\]\(#([\w-]+)\)", PAGE))
    assert len(SNIPPETS) == PAGE.count("```python")


@pytest.mark.parametrize("name", GENERATORS)
def test_a_snippet_answers_whole_and_streamed_and_shows_an_errors_cause(
    outcomes, continuations, name
):
    answers, errors = outcomes[name], outcomes[f"{name}, long"]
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


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_snippet_embeds_as_sentence_transformers(embedded, vectors_of, name):
    documents, query = embedded[name]
    assert "printed" in documents, documents["raised"]
    assert json.loads(documents["printed"]) == vectors_of(TEXTS)
    assert json.loads(query["printed"]) == vectors_of(QUERY)
    long, _ = embedded[f"{name}, long"]
    if "OpenAI" in name:
        assert "AUTO_TRUNCATE" in long["raised"]
    else:
        assert json.loads(long["printed"]) == vectors_of([LONG, TEXTS[1]])


def test_langchain_is_told_not_to_send_openais_token_ids(embedded):
    for outcome in (*embedded["ids"], *embedded["ids, named"]):
        assert "OpenAIEmbeddings(check_embedding_ctx_length=False)" in outcome["raised"]
