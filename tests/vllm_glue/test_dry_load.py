"""vLLM's own models on the meta device: they take every clean model, and show what is wrong."""

import json
import re
from unittest import mock

import pytest

from tests.harness import architectures, damage, models, stores
from worker.errors import ModelError
from worker.host import environment
from worker.storage import cache
from worker.vllm_glue import dry_load, registry, vllm_config
from worker.weights import check_result

pytestmark = [
    pytest.mark.contract,
    pytest.mark.engine,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture
def check(plan, caplog):
    """As `llm-worker check` does it. Returns the warnings."""
    environment.use_no_gpu()
    vllm_config.import_vllm()
    registry.inspect_models_here()

    def run(**env):
        planned = plan(VLLM_TARGET_DEVICE="cpu", **env)
        model = planned.check_tensors(fetch=False)
        assert model.question.found
        dry_load.check(planned.settings, model, starts=False)
        return [record.message for record in caplog.records if record.name == "llm-worker"]

    return run


@pytest.mark.parametrize("architecture", [*architectures.TEXT, *architectures.VISION])
def test_a_clean_model_is_neither_refused_nor_doubted(check, tmp_path, architecture):
    folder = architectures.build(tmp_path / "model", architecture, shard_size="10MB")
    # Without a GPU, a CUDA build lacks the kernels that some layers look up when they are built.
    expected = re.compile("vision tower|Cannot tell whether vLLM.*'_C' object")
    assert [line for line in check(MODEL_NAME=folder) if not expected.search(line)] == []


def test_a_module_that_both_skip_is_no_fault(check, tmp_path):
    folder = architectures.build(tmp_path / "model", "XLMRobertaForSequenceClassification")
    damage.add(folder, "roberta.pooler.dense.weight", 128, 128)
    assert check(MODEL_NAME=folder) == []


def test_part_of_a_joined_layer_is_missed_where_transformers_cannot_tell(check, tmp_path):
    folder = damage.configure(
        architectures.build(tmp_path / "model"), auto_map={"AutoModel": "a.B"}
    )
    assert check(MODEL_NAME=folder) == []
    with pytest.raises(ModelError, match=r"do not fill model\.layers\.1\.self_attn\.qkv_proj"):
        check(MODEL_NAME=damage.remove(folder, "1.self_attn.k_proj"))


def test_a_head_that_vllm_would_ignore_is_refused(check, tmp_path):
    folder = architectures.build(tmp_path, "CohereForCausalLM", tie_word_embeddings=False)
    assert check(MODEL_NAME=folder, MODEL_IMPL="transformers") == []
    if _has_own_class("CohereForCausalLM"):
        with pytest.raises(ModelError, match="MODEL_IMPL=transformers"):
            check(MODEL_NAME=folder)


def _has_own_class(architecture):
    from vllm.model_executor.models.registry import ModelRegistry

    return "transformers" not in ModelRegistry.models[architecture].module_name


def test_an_architecture_that_dies_in_vllms_wrapper_of_transformers(check):
    folder = models.snapshot("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with pytest.raises(ModelError, match=r"vLLM cannot load.*Choose an architecture"):
        check(MODEL_NAME=folder)


@pytest.mark.parametrize(
    "architecture", ["LlamaForCausalLM", "Phi3ForCausalLM", "Qwen3MoeForCausalLM"]
)
def test_every_layer_of_a_clean_adapter_has_its_place(check, tmp_path, architecture):
    base = architectures.build(tmp_path / "base", architecture)
    models.adapter(tmp_path / "adapter", base=base, target_modules="all-linear")
    assert check(MODEL_NAME=base, LORA_MODULES=f"a={tmp_path / 'adapter'}") == []


def test_layers_that_vllms_lora_would_skip_are_found(check, tmp_path):
    """Where transformers cannot place an adapter's layers, nothing has renamed them."""
    base = architectures.build(tmp_path / "base")
    models.adapter(adapter := tmp_path / "adapter", base=base)
    damage.rename(adapter, lambda name: name.replace("self_attn", "attention"))
    damage.add(base, "model.layers.0.mlp.down_proj.bias", 128)  # Only vLLM passes over it.
    damage.configure(base, auto_map={"AutoModel": "a.B"})
    with pytest.raises(ModelError, match=r"cannot adapt.*attention.q_proj.*Serve it as MODEL_NAME"):
        check(MODEL_NAME=base, LORA_MODULES=f"a={adapter}")
    with pytest.raises(dry_load.NeedsMergeError):
        check(MODEL_NAME=adapter)


def test_a_bug_of_ours_is_not_taken_for_an_inconclusive_result(check, tmp_path, monkeypatch):
    monkeypatch.setattr(dry_load, "_MATRICES", None)
    with pytest.raises(ModelError, match="The dry load failed: TypeError"):
        check(MODEL_NAME=architectures.build(tmp_path / "model"))


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("vllm.distributed.init_distributed_environment", OSError("a passing fault")),
        ("worker.weights.headers.on_meta", RuntimeError("a passing fault")),
        ("worker.weights.headers.on_meta", NotImplementedError("a passing fault")),
    ],
)
@pytest.mark.usefixtures("check")
def test_a_dry_load_that_raises_is_logged_and_not_stored(plan, tmp_path, caplog, target, error):
    planned = plan(MODEL_NAME=architectures.build(tmp_path / "model"), VLLM_TARGET_DEVICE="cpu")
    model = planned.check_tensors(fetch=False)
    with mock.patch(target, side_effect=error):
        dry_load.check(planned.settings, model, starts=True)
    assert "a passing fault" in caplog.text
    assert check_result.stored(planned.settings, model.question.key) is None


def test_a_check_in_transformers_that_raises_is_not_stored(plan, tmp_path):
    folder = architectures.build(tmp_path / "model")
    with mock.patch("transformers.LlamaForCausalLM.from_pretrained", side_effect=MemoryError):
        assert plan(MODEL_NAME=folder).check_tensors().question.doubt
    assert plan(MODEL_NAME=folder).check_tensors().question is None


def test_such_a_result_from_an_earlier_release_is_ignored(plan, tmp_path):
    settings = plan(MODEL_NAME=stores.write_model(tmp_path / "model")).settings
    doubt = "vLLM's model cannot be tried without data (OSError: a passing fault)."
    cache.write_atomically(
        cache.writable_place(settings, "verdicts/a.json"), json.dumps({"doubt": doubt})
    )
    assert check_result.stored(settings, "a") is None
