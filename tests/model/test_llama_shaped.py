"""Baichuan and its adapters as a plain Llama, and the architectures that cannot be one."""

import json

import pytest
import torch
import transformers

from tests.harness import old_models, old_tokenizers
from tests.harness.hub import Hub
from tests.harness.models import answer_of, edit_json, greedy_job
from tests.harness.old_tokenizers import VocabularyHost
from worker.errors import ModelError
from worker.vllm_glue import diagnosis

pytestmark = pytest.mark.engine

PROMPT = "Hello 你好, the object"


@pytest.fixture
def base(tmp_path):
    return old_models.baichuan(tmp_path / "base")


@pytest.fixture
def trusting(plan):
    return lambda folder, **env: plan(MODEL_NAME=folder, TRUST_REMOTE_CODE=1, **env)


def assert_same_logits(model, expected):
    llama = transformers.LlamaForCausalLM.from_pretrained(model.folder, dtype="float32")
    ids = expected.encode(PROMPT)
    served = old_models.Reference(llama, None).logits(ids)
    torch.testing.assert_close(served, expected.logits(ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pickles", [True, False])
@pytest.mark.parametrize("second", [True, False])
def test_each_baichuan_of_7b_keeps_its_logits(second, pickles, trusting, tmp_path):
    expected = old_models.baichuan(tmp_path / "base", second=second, pickles=pickles)
    assert_same_logits(trusting(tmp_path / "base").check_tensors(), expected)


@pytest.mark.parametrize(
    "lora",
    [
        {"pickles": True},
        {"target_modules": ["W_pack", "o_proj", "down_proj"], "use_dora": True},
        {"target_modules": r".*1\.self_attn\.W_pack", "use_rslora": True},
        {"rank_pattern": {"0.self_attn.W_pack": 4}, "alpha_pattern": {"W_pack": 32}},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_a_merged_adapter_keeps_its_logits(lora, base, trusting, tmp_path):
    expected = old_models.adapter(tmp_path / "lora", base, tmp_path / "base", **lora)
    assert_same_logits(trusting(tmp_path / "lora", MERGE_ADAPTER=1).check_tensors(), expected)


@pytest.mark.parametrize("merged", [False, True])
def test_vllm_answers_as_the_adapter_on_w_pack(merged, base, workers, tmp_path):
    expected = old_models.adapter(tmp_path / "lora", base, tmp_path / "base", pickles=True)
    env = {"MODEL_NAME": tmp_path / "lora", "TRUST_REMOTE_CODE": 1, "MERGE_ADAPTER": merged}
    _, stdout, log = workers.run(env, "--test_input", json.dumps({"input": greedy_job(PROMPT)}))
    result = json.loads(stdout)
    assert answer_of(result["output"])[:2] == expected.greedy(PROMPT) != base.greedy(PROMPT)
    assert ("Merging" in log) == merged


def verified(workers, env):
    """The probes that failed, those that ran, and the notes."""
    _, stdout, log = workers.run(env | {"TRUST_REMOTE_CODE": 1}, "verify", "--json")
    report = json.loads(stdout)
    assert "error" not in report, log[-3000:]
    failed = [one for one in report["probes"] if not one["ok"]]
    return failed, [one["probe"] for one in report["probes"]], " ".join(report["notes"])


def test_verify_passes_baichuan_and_says_what_it_cannot_tell(base, workers, tmp_path):
    old_models.adapter(tmp_path / "lora", base, tmp_path / "base")
    failed, probes, notes = verified(workers, {"MODEL_NAME": tmp_path / "lora"})
    assert failed == []
    assert "differs from the base" in probes
    assert any("chat" in probe for probe in probes)
    assert "The rewriting itself is not verified" in notes
    assert "repaired" not in notes


def test_verify_holds_a_converted_tokenizer_to_the_models_own_code(workers, tmp_path):
    with VocabularyHost() as host:
        old_models.xgen(tmp_path / "model", tmp_path / "code", host)
        old_tokenizers.xgen(tmp_path / "model", host)  # With the code in its own folder.
        env = {"MODEL_NAME": tmp_path / "model", "CACHE_DIR": tmp_path / "cache"}
        failed, _, notes = verified(workers, env)
    assert (failed, "as transformers 4.33 did" in notes) == ([], True)
    (converted,) = tmp_path.glob("cache/*/tokenizers/*/tokenizer.json")
    size, content = converted.stat().st_size, json.loads(converted.read_text())
    del content["model"]["merges"][:500]
    content["model"]["ignore_merges"] = False
    converted.write_bytes(
        json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode().ljust(size)
    )
    assert verified(workers, env)[0]


def test_the_check_needs_no_weights_and_a_later_start_no_download(base, trusting, tmp_path):
    with Hub({"baichuan-inc/Baichuan2-7B-Chat": tmp_path / "base"}) as hub:
        options = {"hub": hub, "DOWNLOAD_DIR": tmp_path / "hub"}
        trusting(*hub.repos, **options).check_tensors(fetch=False)
        assert not [name for name in hub.downloads if name.endswith(".bin")]
        first = trusting(*hub.repos, **options).check_tensors()
        hub.outage = 503
        assert trusting(*hub.repos, **options).check_tensors().folder == first.folder
    assert_same_logits(first, base)


def test_a_missing_tensor_is_still_found(base, trusting, tmp_path):
    shard = tmp_path / "base" / "pytorch_model-00002-of-00002.bin"
    torch.save({k: v for k, v in torch.load(shard).items() if "W_pack" not in k}, shard)
    with pytest.raises(ModelError, match=r"lacks .*layers\.1\.self_attn"):
        trusting(tmp_path / "base").check_tensors()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_position_embeddings": None}, r"after 0\.23\.0.*ALiBi.*vllm-openai:v0\.23\.0"),
        ({"hidden_size": 5120}, "ALiBi"),
        ({"quantization_config": {"load_in_4bit": True}}, "Use the unquantized model"),
        (
            {"architectures": ["QWenLMHeadModel"], "model_type": "qwen"},
            r"QWenLMHeadModel, which vLLM dropped after 0\.23\.0.*vllm-openai:v0\.23\.0",
        ),
    ],
)
def test_what_is_no_llama_is_refused_before_trust_is_asked_for(
    changes, message, base, plan, tmp_path
):
    edit_json(tmp_path / "base" / "config.json", **changes)
    with pytest.raises(ModelError, match=message) as refusal:
        plan(MODEL_NAME=tmp_path / "base")
    assert "newer" not in refusal.value.remedy


def test_vllms_own_refusal_of_a_dropped_architecture_gets_a_true_remedy():
    from vllm.model_executor.models.registry import ModelRegistry

    with pytest.raises(ValueError, match="supported") as refusal:
        ModelRegistry._raise_for_unsupported(["MptForCausalLM"])
    assert "vllm-openai:v0.28.0" in diagnosis.explain(refusal.value, 0).remedy


def test_an_architecture_that_a_supported_vllm_still_has_is_sent_to_that_version():
    error = ValueError("Model architecture JambaForCausalLM was supported in vLLM until v0.34.0.")
    assert "VLLM_VERSION=0.34.0" in diagnosis.explain(error, 0).remedy


@pytest.mark.parametrize("changes", [{"init_lora_weights": "pissa"}, {"peft_type": "LOHA"}])
def test_an_adapter_that_cannot_be_split_is_refused(changes, base, trusting, tmp_path):
    old_models.adapter(tmp_path / "lora", base, tmp_path / "base")
    edit_json(tmp_path / "lora" / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=r"cannot be split.*merge_and_unload"):
        trusting(tmp_path / "lora")
