"""A prompt gets the ids that the release of transformers which saved the tokenizer gave."""

import asyncio
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness import architectures, damage, models, old_tokenizers, references
from worker import tokenizer
from worker.settings import Settings
from worker.verify.reference import Reference
from worker.vllm_glue import registry

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

PUBLISHED = [
    models.CHAT_MODEL,
    models.PLAIN_MODEL,
    models.EMBEDDING_MODEL,
    models.RERANK_MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "openai/whisper-tiny",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-cased",
    "google-t5/t5-small",
    "sentence-transformers/all-mpnet-base-v2",
]
# The fields in braces stand for each tokenizer's own added tokens.
PARTS = [
    *("{0}", "{1}", "{2}", "{end}", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "1", "2024"),
    *("3.14", "The", "object", " class", "didn't", "McAllister", ".", ":", "(", "你好,世界。"),
    *("Привет", "こんにちは", "مرحبا", "नमस्ते", "한국어", "é", "e\u0301", "ﬁ", "²", "🙂", "▁"),
]
STEPS = "Steps:\n\n1."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of each tokenizer, and its ids for each text under transformers 4.57."""
    root, chosen = tmp_path_factory.mktemp("saved"), random.Random(0)
    texts = ["".join(chosen.choices(PARTS, k=chosen.randint(1, 12))) for _ in range(300)]
    (root / "texts.json").write_text(json.dumps([STEPS, *texts]))
    pieces = old_tokenizers.sentencepiece_model(add_dummy_prefix=True)
    (root / "pieces.model").write_bytes(pieces)
    for name in PUBLISHED:
        source = models.download(name, ["*.json", "*.txt", "*.model"], ["*/*"])
        folder = root / name.split("/")[1]
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    references.run(4, Path(__file__).with_name("under_transformers_4.py"), root)
    return {root / name: rows for name, rows in json.loads((root / "ids.json").read_text()).items()}


def test_ids_are_those_of_transformers_4(saved, tmp_path):
    settings, wrong = Settings(environ={"CACHE_DIR": str(tmp_path)}), {}
    # As for a model that embeds, so that an end token after each text is kept.
    config = {"runner_type": "pooling", "tokenizer_mode": "auto", "trust_remote_code": False}
    config |= {"skip_tokenizer_init": False, "tokenizer_revision": None}
    for folder, rows in saved.items():
        model_config = SimpleNamespace(tokenizer=str(folder), **config)
        encode = tokenizer.load(settings, model_config, None, None)._loaded.encode
        if texts := [text for text, ids in rows if encode(text) != ids]:
            wrong[folder.name] = len(texts), min(texts, key=len)
    assert len(saved) == 41
    assert not wrong, wrong


@pytest.fixture
def load(plan, monkeypatch, tmp_path):
    """Gives the standalone tokenizer of a model."""
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    registry.inspect_models_here()

    def run(**env):
        found = plan(**env)
        return tokenizer.Tokenizer.from_settings(found.settings, found.model)

    return run


def ids_of(saved, name):
    return next(rows for folder, rows in saved.items() if folder.name == name)


def with_tokenizer(folder, saved, name):
    """A tiny Llama with one of the saved tokenizers."""
    architectures.build(folder)
    source = next(one for one in saved if one.name == name)
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.*"))
    return folder


def test_the_standalone_tokenizer_and_the_reference_give_them(saved, load, plan, tmp_path):
    folder = with_tokenizer(tmp_path / "model", saved, "llama-legacy-flag-edited")
    loaded, reference = load(MODEL_NAME=folder), Reference(plan(MODEL_NAME=folder).settings, "auto")
    for text, ids in ids_of(saved, "llama-legacy-flag-edited"):
        assert asyncio.run(loaded.encode(text)) == reference.prompt_ids(text) == ids


@pytest.mark.contract
def test_the_engine_gives_them(workers, tmp_path):
    from tokenizers import Tokenizer

    folder = architectures.build(tmp_path / "model")
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    fields = {"max_tokens": 1, "return_token_ids": True}
    with workers.http({"MODEL_NAME": folder}) as server:
        text = server.http.post("/v1/completions", json=fields | {"prompt": STEPS}).json()
        fields["messages"] = [{"role": "user", "content": STEPS}]
        chat = server.http.post("/v1/chat/completions", json=fields).json()
    assert text["choices"][0]["prompt_token_ids"] == file.encode(STEPS).ids
    rendered = file.decode(chat["prompt_token_ids"], skip_special_tokens=False)
    assert STEPS in rendered
    assert chat["prompt_token_ids"] == file.encode(rendered).ids


def test_an_adapter_without_a_tokenizer_is_warned_of_and_the_remedy_works(saved, load, tmp_path):
    base = architectures.build(tmp_path / "base")
    _, in_training = models.adapter(tmp_path / "adapter", base=base)
    (_, under_4), *_ = ids_of(saved, "SmolLM2-135M-Instruct")
    assert in_training.encode(STEPS) != under_4

    unsure = load(MODEL_NAME=tmp_path / "adapter")
    assert asyncio.run(unsure.encode(STEPS)) == under_4
    assert "set TOKENIZE_AS to 5" in unsure.report.doubts[0]

    # vLLM keeps one tokenizer for each folder, so the second load needs another folder.
    copy = shutil.copytree(base, tmp_path / "copy")
    told = load(MODEL_NAME=tmp_path / "adapter", BASE_MODEL=copy, TOKENIZE_AS=5)
    assert asyncio.run(told.encode(STEPS)) == in_training.encode(STEPS)
    assert told.report.doubts == []


def test_a_repaired_copy_in_the_cache_gives_them_too(saved, load, tmp_path):
    """Earlier releases made the same copy, and ran it as transformers 5 does."""
    folder = damage.closing_prompts(architectures.build(tmp_path / "model"))
    loaded = load(MODEL_NAME=folder, CACHE_DIR=tmp_path)
    (_, ids), *_ = ids_of(saved, "SmolLM2-135M-Instruct")
    assert len(list(tmp_path.glob("v1/tokenizers/*/"))) == 1
    assert asyncio.run(loaded.encode(STEPS)) == [1, *ids]
