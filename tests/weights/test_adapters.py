"""Adapters as the model: served by vLLM's LoRA or merged, and always answering as peft does."""

import json
import shutil
import sys

import pytest

from tests.harness import models
from tests.harness.hub import Hub
from tests.harness.models import answer_of, edit_json, greedy_job
from tests.harness.processes import run_command, worker
from tests.harness.queue import Queue
from worker.errors import ModelError

pytestmark = pytest.mark.engine

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.tiny_llama(tmp_path_factory.mktemp("base"))


def test_an_adapter_alone_finds_its_base_and_answers_as_peft(adapters, reference):
    folder, expected = adapters("plain")
    with Hub({"org/adapter": folder}) as hub, Queue() as queue:
        env = {"MODEL_NAME": "org/adapter", "HF_ENDPOINT": hub.url, "MAX_LORA_RANK": 16}
        with worker(env | {"DOWNLOAD_DIR": folder.parent / "downloads"} | queue.env) as process:
            for model in (None, "org/adapter", "tgi"):
                output = queue.submit(greedy_job(PROMPT, model=model)).output()
                assert answer_of(output) == expected(PROMPT) != reference(PROMPT)
                assert output[0]["model"] == "org/adapter"
            listed = queue.submit({"openai_route": "/v1/models"}).output()[0]["data"]
            assert [model["id"] for model in listed] == ["org/adapter", models.CHAT_MODEL]
            assert "Merging" not in process.log


def _ia3():
    import peft

    return peft.IA3Config(task_type="CAUSAL_LM")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"use_dora": True}, True),
        ({"config": _ia3}, True),
        ({"init_lora_weights": "pissa"}, True),
        ({"modules_to_save": ["norm"]}, True),
        ({"trainable_token_indices": [5, 6]}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"add_tokens": True}, False),
        ({"add_tokens": True, "modules_to_save": None}, True),
        ({"add_tokens": True, "modules_to_save": None, "target_modules": ["embed_tokens"]}, False),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else None,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_model_has_pefts_logits(plan, base, tmp_path, caplog, options, stays_tied):
    import torch

    options = {key: value() if callable(value) else value for key, value in options.items()}
    adapted, tokenizer = models.adapter(tmp_path / "adapter", base=base, **options)
    before = sorted(tmp_path.glob("adapter/*")), sorted(base.iterdir())
    model = plan(MODEL_NAME=tmp_path / "adapter", DTYPE="float32").check_tensors()
    merged, _ = models.load(model.folder)
    ids = torch.tensor([[5, 6, *tokenizer.encode("Hello <kata9> there")]])
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert model.config["tie_word_embeddings"] == stays_tied
    assert "Repaired" not in caplog.text
    assert (sorted(tmp_path.glob("adapter/*")), sorted(base.iterdir())) == before


def test_a_merge_is_reused_until_the_adapter_changes(plan, base, tmp_path, caplog):
    caplog.set_level("INFO")
    folders = []
    for seed in (0, 0, 1):
        models.adapter(tmp_path / "adapter", base=base, use_dora=True, seed=seed)
        folders.append(plan(MODEL_NAME=tmp_path / "adapter").fetch().folder)
    assert folders[0] == folders[1] != folders[2]
    assert caplog.text.count("Merging") == 2


@pytest.mark.parametrize("as_zip", [True, False])
def test_pickled_adapter_weights_are_looked_into(plan, base, tmp_path, monkeypatch, as_zip):
    import safetensors.torch
    import torch

    models.adapter(tmp_path, base=base, target_modules=["embed_tokens"])
    tensors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    path = tmp_path / "adapter_model.bin"
    torch.save(tensors, path, _use_new_zipfile_serialization=as_zip)
    (tmp_path / "adapter_model.safetensors").unlink()
    monkeypatch.setitem(sys.modules, "torch", None)  # As in the base install.
    assert "embed_tokens" in plan(MODEL_NAME=tmp_path).model.merged_for[0]
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ModelError, match=r"is damaged\. Save the adapter again"):
        plan(MODEL_NAME=tmp_path)


def test_vision_layers_which_vllm_would_skip_are_merged(plan, base, tmp_path):
    import safetensors.torch
    import torch

    models.adapter(tmp_path, base=base)
    tensors = {"base_model.model.visual.blocks.0.qkv.lora_A.weight": torch.zeros(1)}
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert "visual" in plan(MODEL_NAME=tmp_path).model.merged_for[0]


def test_base_model_overrides_a_path_on_the_trainers_disk(plan, base, tmp_path):
    models.adapter(tmp_path / "adapter", base=base, use_dora=True)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/scratch/llama")
    with pytest.raises(ModelError, match=r"/scratch/llama.*BASE_MODEL"):
        plan(MODEL_NAME=tmp_path / "adapter")
    assert plan(MODEL_NAME=tmp_path / "adapter", BASE_MODEL=base).model.base_name == str(base)

    for layers in (1, 3):
        other = models.tiny_llama(tmp_path / f"other-{layers}", num_hidden_layers=layers)
        with pytest.raises(ModelError, match=r"do not match.*BASE_MODEL"):
            plan(MODEL_NAME=tmp_path / "adapter", BASE_MODEL=other).fetch()


def test_what_cannot_be_served_is_refused_with_the_way_out(plan, base, tmp_path):
    folder = tmp_path / "adapter"
    models.adapter(folder, base=base, add_tokens=True)
    with pytest.raises(ModelError, match=r"3000 added tokens.*Serve it as MODEL_NAME"):
        plan(MODEL_NAME=base, LORA_MODULES=f"kata={folder}")
    quantized = shutil.copytree(base, tmp_path / "quantized")
    edit_json(quantized / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(ModelError, match="BASE_MODEL to the unquantized"):
        plan(MODEL_NAME=folder, BASE_MODEL=quantized)
    edit_json(folder / "adapter_config.json", peft_type="PREFIX_TUNING")
    with pytest.raises(ModelError, match="PREFIX_TUNING"):
        plan(MODEL_NAME=folder)


def test_check_reports_on_an_adapter_without_downloading_weights(adapters, tmp_path):
    repos = {"org/adapter": adapters("added-tokens")[0], "org/base": models.snapshot()}
    with Hub(repos) as hub:
        env = {"MODEL_NAME": "org/adapter", "BASE_MODEL": "org/base", "HF_ENDPOINT": hub.url}
        status, stdout, _ = run_command(env | {"DOWNLOAD_DIR": tmp_path}, "check", "--json")
        assert [name for name in hub.downloads if name.endswith(".safetensors")] == []
    report = json.loads(stdout)
    assert (status, report["ok"], report["warnings"]) == (0, True, [])
    assert "3000 added tokens" in report["kind"]
    assert report["tokenizer"]["size"] == 49152 + 3000
    assert report["weight_bytes"] == (models.snapshot() / "model.safetensors").stat().st_size


def test_check_gives_a_fault_with_its_remedy(custom_model):
    status, stdout, _ = run_command({"MODEL_NAME": custom_model("llama")}, "check")
    assert status == 1
    assert stdout.splitlines()[-1].startswith("Remedy     Set TRUST_REMOTE_CODE=1")
