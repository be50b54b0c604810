"""The tokenizer checks, on vLLM's own loader: what they refuse, correct, and let pass."""

import json
import shutil

import pytest

from tests.harness import models
from tests.harness.models import edit_json
from worker.errors import ModelError
from worker.tokenizer import Tokenizer
from worker.vllm_glue import registry

pytestmark = pytest.mark.engine


@pytest.fixture
def folder(tmp_path):
    return models.copy_of(tmp_path / "model")


@pytest.fixture
def load(monkeypatch, request):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    registry.inspect_models_here()

    def run(folder, **env):
        planned = request.getfixturevalue("plan")(MODEL_NAME=folder, **env)
        return Tokenizer.from_settings(planned.settings, planned.model).report

    return run


def add_tokens(folder, count):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder)
    loaded.add_tokens(models.ADDED_TOKENS[:count])
    loaded.save_pretrained(folder)


def test_ids_beyond_the_matrix_are_one_refusal_or_one_warning(load, folder, caplog):
    add_tokens(folder, 300)
    with pytest.raises(ModelError, match=r"300 token ids.*49152 rows.*TOKENIZER_CHECKS=warn"):
        load(folder)
    load(folder, TOKENIZER_CHECKS="warn")
    assert len([record for record in caplog.records if record.name == "llm-worker"]) == 1


def test_a_spare_pad_token_is_only_remarked_on(load, folder):
    add_tokens(folder, 1)
    assert "1 token ids" in load(folder).doubts[0]


def test_added_tokens_that_get_other_ids_are_refused(load, folder):
    edit_json(folder / "config.json", vocab_size=50000)
    tokens = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    tokens["49500"] = {"content": "<far>", "special": False}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=tokens)
    with pytest.raises(ModelError, match=r"1 of its 18 added tokens.*<far>"):
        load(folder)


def test_a_tokenizer_that_loses_text_is_refused(load, folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    edit_json(folder / "tokenizer.json", decoder=None)
    with pytest.raises(ModelError, match="it turns 'the quick"):
        load(folder)


def test_chat_templates(load, folder):
    with pytest.raises(ModelError, match=r"chat template fails.*CHAT_TEMPLATE"):
        load(folder, CHAT_TEMPLATE="{% for m in messages %}")
    strict = load(folder, CHAT_TEMPLATE="{{ raise_exception('system first') }}")
    assert "system first" in strict.doubts[0]
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    other = shutil.copytree(folder, folder.with_name("other"), symlinks=True)
    assert load(other).template == "none"
    beside = shutil.copytree(folder, folder.with_name("beside"), symlinks=True)
    (beside / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert load(beside).template == "the tokenizer's own"


def test_auto_map_beside_a_built_in_class_and_a_padded_vocabulary_pass(load, folder):
    code = {"AutoTokenizer": ["tokenization_old.GPT2Tokenizer", None]}
    edit_json(folder / "tokenizer_config.json", auto_map=code)
    (folder / "tokenization_old.py").write_text("raise SystemExit('this must not run')")
    edit_json(folder / "config.json", vocab_size=50000, auto_map={"AutoConfig": "old.Config"})
    report = load(folder)
    assert report.faults + report.doubts == []


def test_mistrals_own_format_passes(load, tmp_path):
    import importlib.resources

    folder = tmp_path / "mistral"
    folder.mkdir()
    tekken = importlib.resources.files("mistral_common") / "data" / "tekken_240911.json"
    shutil.copyfile(tekken, folder / "tekken.json")
    (folder / "consolidated.safetensors").symlink_to(models.snapshot() / "model.safetensors")
    sizes = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 256, "vocab_size": 131072}
    shape = {"n_heads": 2, "n_kv_heads": 2, "norm_eps": 1e-5, "max_position_embeddings": 1024}
    (folder / "params.json").write_text(json.dumps(sizes | shape))
    report = load(folder)
    assert (report.name, report.faults + report.doubts) == ("MistralTokenizer", [])
