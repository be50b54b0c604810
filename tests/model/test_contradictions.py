"""A model that contradicts itself is repaired, refused or warned of."""

import json
import re
import shutil

import pytest

from tests.harness import architectures, damage, models
from tests.harness.models import edit_json
from worker.errors import ModelError
from worker.verify.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
MILLION = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.fixture(scope="module")
def _base(tmp_path_factory):
    return architectures.build(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def _adapter(_base, tmp_path_factory):
    models.adapter(folder := tmp_path_factory.mktemp("adapter"), base=_base)
    return folder


@pytest.fixture
def base(_base, tmp_path):
    return damage.copy(_base, tmp_path / "base")


@pytest.fixture
def adapter(_adapter, tmp_path):
    return damage.copy(_adapter, tmp_path / "adapter")


def as_loaded(model):
    """The served config, as the library that vLLM reads it with understands it."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model.folder)


def test_a_clean_model_and_adapter_draw_no_warning(plan, base, adapter, caplog):
    shutil.copyfile(base / "config.json", adapter / "config.json")
    # The same values, in the form of transformers 4.
    edit_json(adapter / "config.json", rope_parameters=None, rope_theta=10000)
    model = plan(MODEL_NAME=adapter, BASE_MODEL=base).check_tensors()
    assert (model.folder, caplog.messages) == (base, [])


@pytest.mark.parametrize(
    ("changes", "rope", "said"),
    [
        # transformers 4 ignored the key that 5 wrote, and trained with its own default.
        ({"transformers_version": "4.57.6", "rope_theta": 1e4}, {"rope_theta": 1e4}, "1000000"),
        ({"rope_theta": 5e5}, {"rope_theta": 1e6}, "500000"),
        # A model card's advice for a longer context, added to a config that 5 saved.
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 1e6}, "yarn"),
        ({"rope_scaling": YARN | {"factor": "2.0"}}, YARN | {"rope_theta": 1e6}, "'2.0'"),
    ],
)
def test_rope_parameters_that_are_stated_twice(plan, base, caplog, changes, rope, said):
    model = plan(MODEL_NAME=damage.configure(base, **MILLION | changes)).check_tensors()
    assert as_loaded(model).rope_parameters.items() >= rope.items()
    assert said in caplog.text


def test_numbers_of_the_wrong_type(plan, base):
    damage.configure(base, max_position_embeddings=2048.0, rms_norm_eps="1e-05", vocab_size="49216")
    config = as_loaded(plan(MODEL_NAME=base).check_tensors())
    assert repr((config.max_position_embeddings, config.rms_norm_eps)) == "(2048, 1e-05)"
    with pytest.raises(ModelError, match=r"max_position_embeddings.*2048\.0.*Unset REPAIR_MODEL"):
        plan(MODEL_NAME=base, REPAIR_MODEL=0)


def test_a_dtype_or_a_quantization_that_the_tensors_do_not_have(plan, base, caplog):
    damage.edit_tensors(base, lambda old: {name: old[name].bfloat16() for name in old})
    damage.configure(base, dtype="float16", quantization_config={"quant_method": "awq", "bits": 4})
    model = plan(MODEL_NAME=base).check_tensors()
    assert (model.stored_dtype, model.config.get("quantization_config")) == ("bfloat16", None)
    assert "float16" in caplog.text
    assert "awq" in caplog.text


def test_4_bit_weights_in_float32_are_refused(plan, base):
    damage.configure(
        base, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}
    )
    with pytest.raises(ModelError, match=r"cannot load in float32.*DTYPE=bfloat16"):
        plan(MODEL_NAME=base, DTYPE="float32")


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", {"model_type": "mistral"}, "LlamaForCausalLM.*mistral"),
        (
            "config.json",
            {"id2label": {0: "no", 1: "yes"}, "label2id": {"no": 1, "yes": 0}},
            "label2id",
        ),
        ("generation_config.json", {"do_sample": False, "temperature": 0.6}, "do_sample"),
        ("generation_config.json", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("special_tokens_map.json", {"eos_token": "<|endoftext|>"}, "im_end.*endoftext"),
        ("chat_template.jinja", "{{ messages[0].content }}", "two chat templates"),
    ],
)
def test_what_has_no_plain_repair_is_warned_of(plan, base, caplog, file, content, said):
    if isinstance(content, str):
        (base / file).write_text(content)
    else:
        old = json.loads((base / file).read_text()) if (base / file).exists() else {}
        (base / file).write_text(json.dumps(old | content))
    plan(MODEL_NAME=base)
    assert re.search(said, caplog.text)


@pytest.mark.parametrize("as_pickle", [False, True])
@pytest.mark.parametrize("variable", ["MODEL_NAME", "LORA_MODULES"])
def test_an_adapter_with_one_nan_is_refused(plan, base, adapter, variable, as_pickle):
    def spoil(tensors):
        tensors[max(tensors)][-1, -1] = float("nan")
        return tensors

    (damage.as_pickle if as_pickle else damage.edit_tensors)(adapter, spoil)
    env = {"MODEL_NAME": base} | {variable: f"a={adapter}" if "LORA" in variable else adapter}
    with pytest.raises(ModelError, match=r"NaN or infinity in .*v_proj.lora_B.*diverged"):
        plan(**env).check_tensors()
    assert plan(**env, TENSOR_CHECKS="warn").check_tensors().adapters


def test_a_model_full_of_nan_is_refused(plan, base):
    damage.edit_tensors(base, lambda old: {name: old[name] * float("nan") for name in old})
    with pytest.raises(ModelError, match=r"NaN.*diverged"):
        plan(MODEL_NAME=base).check_tensors()


def test_an_adapters_config_counts(plan, base, adapter, caplog):
    shutil.copyfile(base / "config.json", adapter / "config.json")
    edit_json(adapter / "config.json", **MILLION, max_position_embeddings=4096)
    config = as_loaded(plan(MODEL_NAME=adapter, BASE_MODEL=base).check_tensors())
    assert (config.rope_parameters["rope_theta"], config.max_position_embeddings) == (1e6, 4096)
    caplog.clear()
    assert plan(MODEL_NAME=base, LORA_MODULES=f"a={adapter}").check_tensors().folder == base
    assert "rope_parameters" in caplog.text


def test_an_adapters_processor_counts(plan, base, adapter, caplog):
    (base / "preprocessor_config.json").write_text('{"max_pixels": 1000}')
    (adapter / "preprocessor_config.json").write_text('{"max_pixels": 50}')
    model = plan(MODEL_NAME=adapter, BASE_MODEL=base).check_tensors()
    assert json.loads((model.folder / "preprocessor_config.json").read_text())["max_pixels"] == 50
    caplog.clear()
    plan(MODEL_NAME=base, LORA_MODULES=f"a={adapter}")
    assert "preprocessor_config.json" in caplog.text


def test_an_adapters_files_that_cannot_count_are_named(plan, base, adapter, caplog):
    (adapter / "non_lora_trainables.bin").write_bytes(b"weights")
    text = (base / "tokenizer.json").read_text()
    (adapter / "tokenizer.json").write_text(text.replace("<repo_name>", "<answer>"))
    plan(MODEL_NAME=base, LORA_MODULES=f"a={adapter}")
    assert "non_lora_trainables.bin" in caplog.text
    assert "<answer>" in caplog.text


@pytest.mark.parametrize("named_base", ["itself", "a copy", "lost"])
@pytest.mark.parametrize("merged", [False, True])
def test_weights_and_an_adapter_in_one_folder(plan, base, tmp_path, merged, named_base):
    import torch

    folder = damage.copy(base, tmp_path / "both")
    trained, _ = models.adapter(folder, base=base)
    ids = torch.tensor([[5, 600, 7000, 80]])
    with torch.no_grad():
        wanted = trained(ids).logits
    if merged:
        trained.merge_and_unload().save_pretrained(folder)
    named = {"itself": folder, "a copy": base, "lost": tmp_path / "lost"}[named_base]
    damage.configure(folder, base_model_name_or_path=str(named))

    assert plan(MODEL_NAME=folder).check_tensors().served_by_lora == (not merged)

    with torch.no_grad():
        found = Reference(plan(MODEL_NAME=folder).settings, "float32").load()(ids).logits
        assert torch.allclose(found, wanted, atol=1e-4)
        if not merged:
            served = plan(MODEL_NAME=folder, MERGE_ADAPTER=1).check_tensors()
            assert torch.allclose(models.load(served.folder)[0](ids).logits, wanted, atol=1e-4)


@pytest.mark.engine
def test_check_knows_a_draft_model_with_another_vocabulary(workers, base, tmp_path):
    draft = architectures.build(tmp_path / "draft", vocab_size=50000)
    speculation = {"model": str(draft), "num_speculative_tokens": 2, "method": "draft_model"}
    env = {"MODEL_NAME": base, "SPECULATIVE_CONFIG": json.dumps(speculation)}
    status, stdout, _ = workers.run(env, "check")
    assert status == 1
    assert "Use a draft model with the same tokenizer." in stdout


@pytest.mark.engine
def test_the_remedy_for_sampling_works_and_an_unread_end_token_is_named(workers, base):
    edit_json(base / "generation_config.json", do_sample=False, temperature=5.0)
    damage.configure(base, eos_token_id=7)
    report = json.loads(workers.run({"MODEL_NAME": base}, "check", "--json")[1])
    sampling, ends = (one for one in report["warnings"] if "generation_config.json" in one)
    assert "[7] in config.json and [2]" in ends
    variable, value = re.search(r"set (\w+)='(.*)'", sampling).groups()
    job = {"prompt": "Hello", "sampling_params": {"max_tokens": 12, "return_token_ids": True}}
    result, _ = workers.job({"MODEL_NAME": base, variable: value}, job)
    assert models.answer_of(result["output"])[1] == models.greedy(*models.load(base), "Hello")[1]


@pytest.mark.parametrize("stale", [False, True])
def test_rope_parameters_for_each_kind_of_layer(plan, tmp_path, stale):
    """Gemma 3's are nested under transformers 5. 4 reads only the flat keys, which it saves."""
    base = architectures.build(tmp_path / "base", "Gemma3ForCausalLM")
    flat = {"transformers_version": "4.57.6", "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    scaled = flat | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    if stale:
        served = damage.configure(base, **scaled)
    else:
        models.adapter(served := tmp_path / "adapter", base=base)
        damage.configure(base, rope_parameters=None, **flat)
        edit_json(shutil.copyfile(base / "config.json", served / "config.json"), **scaled)
    rope = as_loaded(plan(MODEL_NAME=served).check_tensors()).rope_parameters
    assert (rope["full_attention"]["factor"], rope["sliding_attention"]["rope_theta"]) == (4, 1e4)


def test_a_pissa_adapter_beside_its_base_is_not_taken_for_merged(plan, base, tmp_path):
    folder = damage.copy(base, tmp_path / "both")
    models.adapter(folder, base=base, init_lora_weights="pissa")
    assert plan(MODEL_NAME=folder).model.base_name


def test_a_processor_in_a_newer_form_changes_nothing(plan, base, adapter):
    (base / "preprocessor_config.json").write_text(
        '{"max_pixels": 50, "image_processor_type": "A"}'
    )
    newer = {"image_processor": {"max_pixels": 50, "image_processor_type": "AFast", "device": None}}
    (adapter / "processor_config.json").write_text(json.dumps(newer))
    assert plan(MODEL_NAME=adapter, BASE_MODEL=base).model.folder == base
