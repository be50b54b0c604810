"""Baichuan and its adapters as a plain Llama, and the architectures that cannot be one."""

import pytest
import torch
import transformers

from tests.harness import old_models
from tests.harness.hub import Hub
from tests.harness.models import edit_json
from worker.errors import ModelError
from worker.startup import diagnosis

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
    assert_same_logits(trusting(tmp_path / "base").review(), expected)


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
    assert_same_logits(trusting(tmp_path / "lora", MERGE_ADAPTER=1).review(), expected)


def test_the_check_needs_no_weights_and_a_later_start_no_download(base, trusting, tmp_path):
    with Hub({"baichuan-inc/Baichuan2-7B-Chat": tmp_path / "base"}) as hub:
        options = {"hub": hub, "DOWNLOAD_DIR": tmp_path / "hub"}
        trusting(*hub.repos, **options).review(fetch=False)
        assert not [name for name in hub.downloads if name.endswith(".bin")]
        first = trusting(*hub.repos, **options).review()
        hub.outage = 503
        assert trusting(*hub.repos, **options).review().folder == first.folder
    assert_same_logits(first, base)


def test_a_missing_tensor_is_still_found(base, trusting, tmp_path):
    shard = tmp_path / "base" / "pytorch_model-00002-of-00002.bin"
    torch.save({k: v for k, v in torch.load(shard).items() if "W_pack" not in k}, shard)
    with pytest.raises(ModelError, match=r"lacks .*layers\.1\.self_attn"):
        trusting(tmp_path / "base").review()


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


@pytest.mark.parametrize("changes", [{"init_lora_weights": "pissa"}, {"peft_type": "LOHA"}])
def test_an_adapter_that_cannot_be_split_is_refused(changes, base, trusting, tmp_path):
    old_models.adapter(tmp_path / "lora", base, tmp_path / "base")
    edit_json(tmp_path / "lora" / "adapter_config.json", **changes)
    with pytest.raises(ModelError, match=r"cannot be split.*merge_and_unload"):
        trusting(tmp_path / "lora")
