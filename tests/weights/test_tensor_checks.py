"""Tensors that do not match are repaired or refused, and a repair keeps the trained logits."""

import functools
import json
import shutil

import pytest

from tests.harness import architectures, damage, models
from tests.harness.hub import Hub
from worker.errors import ModelError

pytestmark = [
    pytest.mark.engine,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*rank_pattern"),
]

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a clean tiny model's folder."""
    return functools.cache(
        lambda *name, **changes: architectures.build(tmp_path_factory.mktemp("m"), *name, **changes)
    )


@pytest.fixture(scope="module")
def lora(tmp_path_factory, saved):
    folder = tmp_path_factory.mktemp("lora")
    return folder, models.adapter(folder, base=saved())[0]


def logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor([[5, 60, 700, 8000]])).logits


def assert_same(folder, trained):
    """The folder loads with nothing left over, and computes what the trained model does."""
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(logits(model), logits(trained), atol=1e-4, rtol=1e-4)


def repairs(caplog):
    return [line for line in caplog.messages if line.startswith("Repaired")]


@pytest.mark.parametrize(
    "name", [models.CHAT_MODEL, models.PLAIN_MODEL, models.EMBEDDING_MODEL, models.RERANK_MODEL]
)
def test_published_models_pass_with_their_buffers_and_bare_names(plan, name):
    model = plan(MODEL_NAME=models.snapshot(name)).check_tensors()
    assert (model.folder, model.question) == (models.snapshot(name), None)


def _prefixed(prefix):
    return lambda folder: damage.rename(folder, lambda name: prefix + name)


def _replaced(old, new):
    return lambda folder: damage.rename(folder, lambda name: name.replace(old, new, 1))


def _from_trl(folder):
    return damage.add(_prefixed("pretrained_model.")(folder), "v_head.summary.weight", 1, 128)


def _two_matrices(folder):
    return damage.as_pickle(damage.configure(folder, tie_word_embeddings=True))


TIED = {"tie_word_embeddings": True}
REPAIRABLE = {
    "torch.compile": ({}, _prefixed("_orig_mod."), "removing _orig_mod."),
    "compiled layers": ({}, _replaced(".mlp.", "._orig_mod.mlp."), "removing _orig_mod."),
    "DDP": ({}, _prefixed("module._orig_mod."), "removing module."),
    "checkpointing": ({}, _replaced(".mlp.", "._checkpoint_wrapped_module.mlp."), "removing _ch"),
    "peft's wrapper": ({}, _prefixed("base_model.model."), "removing base_model.model."),
    "Lightning": ({}, _prefixed("model."), "removing model."),
    "a value head": ({}, _from_trl, "leaving out the value head"),
    "bare names": (TIED, _replaced("model.", ""), "putting model. before"),
    "the head alone": (TIED, _replaced("model.embed_tokens", "lm_head"), "using lm_head.weight"),
    "added rows": ({}, lambda f: damage.configure(f, vocab_size=49152), "vocab_size=49216"),
    "biases": (
        {"attention_bias": True},
        lambda folder: damage.configure(folder, attention_bias=False),
        "attention_bias=true",
    ),
    "untied pickle": ({}, _two_matrices, "tie_word_embeddings=false"),
    "wrapped pickle": ({}, lambda f: damage.as_pickle(_prefixed("module.")(f)), "removing module."),
    "old pickle": (
        {},
        lambda f: damage.as_pickle(_prefixed("module.")(f), _use_new_zipfile_serialization=False),
        "removing module.",
    ),
}


@pytest.mark.parametrize("case", REPAIRABLE)
def test_an_unambiguous_mismatch_is_repaired_in_the_cache(plan, saved, tmp_path, caplog, case):
    config, spoil, said = REPAIRABLE[case]
    folder = spoil(damage.copy(saved(**config), tmp_path / "model"))
    before = damage.contents(folder)
    model = plan(MODEL_NAME=folder).check_tensors()
    assert_same(model.folder, models.load(saved(**config))[0])
    (line,) = repairs(caplog)
    assert said in line
    assert damage.contents(folder) == before
    assert model.config == json.loads((model.folder / "config.json").read_text())


def _flat(folder):
    return damage.edit_tensors(folder, lambda old: old | {DOWN: old[DOWN].flatten()})


def _with_lora(folder):
    _replaced("q_proj.weight", "q_proj.base_layer.weight")(folder)
    return damage.add(folder, "model.layers.0.self_attn.q_proj.lora_A.default.weight", 8, 128)


REFUSED = {
    "a layer": (lambda f: damage.remove(f, DOWN), f"lacks {DOWN}.*Save or copy"),
    "part of qkv": (
        lambda f: damage.as_pickle(damage.remove(f, "0.self_attn.k_")),
        "lacks.*k_proj",
    ),
    "the head": (lambda f: damage.remove(f, "lm_head"), "lacks lm_head.*tie_word_embeddings"),
    "too few layers": (lambda f: damage.configure(f, num_hidden_layers=3), "layers.2.*6 more"),
    "too many layers": (lambda f: damage.configure(f, num_hidden_layers=1), "no place.*layers.1"),
    "one bias": (lambda f: damage.add(f, DOWN.replace("weight", "bias"), 128), "down_proj.bias"),
    "a norm": (lambda f: damage.add(f, "model.layers.0.self_attn.q_norm.weight", 64), "q_norm"),
    "a width": (
        lambda f: damage.configure(f, intermediate_size=64),
        r"\[128, 128\].*another model",
    ),
    "flat shards": (_flat, "FSDP"),
    "an attached adapter": (_with_lora, "merge_and_unload"),
    "a wrapped dict": (lambda f: damage.as_pickle(f, lambda old: {"model": old}), "no tensors"),
    "objects": (lambda f: damage.as_pickle(f, lambda old: old | {"a": f}), "Python objects"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_rest_is_refused_with_names_and_a_cause(plan, saved, tmp_path, case):
    spoil, said = REFUSED[case]
    with pytest.raises(ModelError, match=said):
        plan(MODEL_NAME=spoil(damage.copy(saved(), tmp_path / "model"))).check_tensors()


@pytest.mark.parametrize("part", ["layers.1.mlp.experts.2.", "experts.3.up_proj", "experts.3."])
def test_a_missing_expert_is_refused(plan, saved, tmp_path, part):
    folder = damage.remove(damage.copy(saved("Qwen3MoeForCausalLM"), tmp_path / "model"), part)
    with pytest.raises(ModelError, match="experts"):
        plan(MODEL_NAME=folder).check_tensors()


def test_the_checks_can_be_made_a_warning_and_the_repairs_turned_off(plan, saved, tmp_path, caplog):
    folder = damage.configure(damage.copy(saved(), tmp_path / "model"), vocab_size=49152)
    with pytest.raises(ModelError, match="TENSOR_CHECKS=warn"):
        plan(MODEL_NAME=folder, REPAIR_MODEL=0).check_tensors()
    assert (
        plan(MODEL_NAME=folder, REPAIR_MODEL=0, TENSOR_CHECKS="warn").check_tensors().folder
        == folder
    )
    assert "embed_tokens" in caplog.text


def _quantized(folder, method, leaves):
    import torch

    def pack(old):
        layers = [name.removesuffix("weight") for name in old if "_proj." in name]
        packed = {a + b: torch.ones(16, 128, dtype=torch.int32) for a in layers for b in leaves}
        return {name: old[name] for name in old if "_proj." not in name} | packed

    damage.configure(folder, quantization_config={"quant_method": method})
    return damage.edit_tensors(folder, pack)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize(
    ("method", "leaves"),
    [
        ("gptq", "qweight qzeros scales g_idx bias"),
        ("compressed-tensors", "weight_packed weight_scale weight_shape"),
        ("fp8", "weight weight_scale_inv input_scale"),
        ("nf4", "weight weight.absmax weight.quant_state.bitsandbytes__nf4"),
    ],
)
def test_a_quantized_model_is_checked_by_its_layers(
    plan, saved, tmp_path, architecture, method, leaves
):
    folder = _quantized(damage.copy(saved(architecture), tmp_path / "m"), method, leaves.split())
    assert plan(MODEL_NAME=folder).check_tensors().question is None
    matrix, scale = leaves.split()[0], next(x for x in leaves.split() if "scale" in x or "max" in x)
    for leaf in (matrix, scale):
        gone, spoilt = (
            f"model.layers.1.self_attn.o_proj.{leaf}",
            damage.copy(folder, tmp_path / leaf),
        )
        damage.rename(spoilt, lambda name, gone=gone: None if name == gone else name)
        with pytest.raises(ModelError, match=r"lacks.*o_proj"):
            plan(MODEL_NAME=spoilt).check_tensors()


def test_prediction_heads_and_old_buffers_are_no_fault(plan, saved, tmp_path):
    folder = damage.configure(damage.copy(saved(), tmp_path / "model"), num_nextn_predict_layers=1)
    for name in ("mtp.fc.weight", "model.layers.2.eh_proj.weight", "model.rotary_emb.inv_freq"):
        damage.add(folder, name, 4)
    assert plan(MODEL_NAME=folder).check_tensors().question is None


def test_a_speech_model_needs_no_vector_for_the_masks_of_training(plan, tmp_path):
    import transformers

    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path)
    damage.remove(tmp_path, "masked_spec_embed")
    assert plan(MODEL_NAME=tmp_path, SKIP_TOKENIZER_INIT="1").check_tensors().folder == tmp_path


def test_a_shard_of_any_name_belongs_to_the_model_if_the_index_says_so(plan, saved, tmp_path):
    folder = damage.copy(saved(shard_size="10MB"), tmp_path / "model")
    shard, index = next(folder.glob("model-00002*")), folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, "mtp.safetensors"))
    shard.rename(folder / "mtp.safetensors")
    assert plan(MODEL_NAME=folder).check_tensors().folder == folder


def test_weights_in_two_formats_get_a_warning(plan, saved, tmp_path, caplog):
    folder = damage.copy(saved(), tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    plan(MODEL_NAME=folder).check_tensors()
    assert "LOAD_FORMAT=hf" in caplog.text


def test_a_tied_pickle_stays_tied(plan, saved, tmp_path):
    def with_head(old):
        return old | {"lm_head.weight": old["model.embed_tokens.weight"]}

    folder = damage.as_pickle(damage.copy(saved(**TIED), tmp_path / "model"), with_head)
    assert plan(MODEL_NAME=folder).check_tensors().folder == folder


@pytest.mark.parametrize("kind", ["shards", "index", "backup", "adapter", "pickles"])
def test_leftovers_give_way_to_what_transformers_loads(plan, saved, tmp_path, kind):
    folder = damage.copy(saved(), tmp_path / "model")
    older = saved(shard_size="10MB", initializer_range=0.5)
    shard = next(older.glob("model-00001*"))
    if kind in ("shards", "index"):
        for path in older.glob("model*" if kind == "shards" else "*.index.json"):
            shutil.copy(path, folder)
    elif kind == "pickles":
        damage.as_pickle(folder)
        shutil.copy(shard, folder)
    else:
        shutil.copy(shard, folder / f"{kind}_model.safetensors")
    model = plan(MODEL_NAME=folder).check_tensors()
    served = "pytorch_model.bin" if kind == "pickles" else "model.safetensors"
    weights = [path.name for path in model.folder.iterdir() if "model" in path.name]
    assert weights == list(model.weights) == [served]
    assert_same(model.folder, models.load(folder)[0])


@pytest.mark.parametrize("as_pickle", [False, True])
def test_a_remote_model_is_checked_before_its_download(plan, saved, tmp_path, as_pickle):
    folder = damage.remove(damage.copy(saved(), tmp_path / "model"), DOWN)
    with Hub({"org/model": damage.as_pickle(folder) if as_pickle else folder}) as hub:
        with pytest.raises(ModelError, match=DOWN):
            plan(hub, MODEL_NAME="org/model").check_tensors(fetch=False)
        assert [name for name in hub.downloads if "model" in name] == []


def test_a_result_is_cached_until_the_model_changes(plan, saved, tmp_path, monkeypatch):
    from worker.weights import headers

    folder = _prefixed("_orig_mod.")(damage.copy(saved(), tmp_path / "model"))
    first = plan(MODEL_NAME=folder).check_tensors()
    with monkeypatch.context() as patch:
        patch.setattr(headers, "read", lambda *_: pytest.fail("The headers were read again."))
        assert plan(MODEL_NAME=folder).check_tensors().folder == first.folder
    with pytest.raises(ModelError, match=DOWN):
        plan(MODEL_NAME=damage.remove(folder, DOWN)).check_tensors()


BARE = _replaced("model.model.layers", "model.layers")
ADAPTERS = {
    "the bare model": BARE,
    "a pickle": lambda folder: damage.as_pickle(BARE(folder)),
    "a pattern": lambda f: damage.configure(BARE(f), target_modules=r"layers\.\d\..*\.[qv]_proj"),
    "no prefix": _replaced("base_model.model.", ""),
    "two prefixes": _prefixed("base_model.model."),
    "torch.compile": _replaced("model.layers", "_orig_mod.model.layers"),
    "a multimodal class": _replaced("model.layers", "model.language_model.layers"),
    "its own name": _replaced(".weight", ".default.weight"),
    "too few targets": lambda folder: damage.configure(folder, target_modules=["q_proj"]),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_with_other_names_is_repaired(plan, saved, lora, tmp_path, caplog, case):
    import peft
    import torch

    folder = ADAPTERS[case](damage.copy(lora[0], tmp_path / "adapter"))
    (served,) = plan(MODEL_NAME=folder).check_tensors().adapters
    adapted = peft.PeftModel.from_pretrained(models.load(saved())[0], served.folder)
    torch.testing.assert_close(logits(adapted), logits(lora[1]))
    assert len(repairs(caplog)) == 1


def test_the_repair_holds_for_a_merge_and_for_lora_modules(plan, saved, lora, tmp_path):
    from safetensors.torch import load_file

    folder = BARE(damage.copy(lora[0], tmp_path / "adapter"))
    base = _prefixed("_orig_mod.")(damage.copy(saved(), tmp_path / "base"))
    assert_same(
        plan(MODEL_NAME=folder, BASE_MODEL=base, MERGE_ADAPTER=1).check_tensors().folder, lora[1]
    )
    (served,) = plan(MODEL_NAME=base, LORA_MODULES=f"a={folder}").check_tensors().adapters
    names = (load_file(damage.weights_file(one)).keys() for one in (served.folder, lora[0]))
    assert next(names) == next(names)


def _emptied(folder):
    return damage.edit_tensors(folder, lambda old: {name: old[name][:0] for name in old})


def _narrower(folder):
    return damage.edit_tensors(folder, lambda old: {k: v[:64, :64] for k, v in old.items()})


BAD_ADAPTERS = {
    "no tensors": (lambda folder: damage.remove(folder, ""), "is empty.*FSDP"),
    "empty tensors": (_emptied, "no data.*ZeRO-3"),
    "half a pair": (lambda f: damage.remove(f, "1.self_attn.v_proj.lora_B"), "lacks.*lora_B"),
    "a layer": (lambda f: damage.remove(f, "layers.1."), r"layers\.1.*no tensors"),
    "a further layer": (_replaced("layers.1.", "layers.7."), r"has no.*layers\.7.*BASE_MODEL"),
    "another width": (_narrower, r"\[32, 64\] for a layer of \[128, 128\].*BASE_MODEL"),
    "another rank": (lambda folder: damage.configure(folder, r=8), "rank 32.*says 8"),
}


@pytest.mark.parametrize("variable", ["MODEL_NAME", "LORA_MODULES"])
@pytest.mark.parametrize("case", BAD_ADAPTERS)
def test_an_adapter_that_does_not_fit_is_refused(plan, saved, lora, tmp_path, case, variable):
    spoil, said = BAD_ADAPTERS[case]
    folder = spoil(damage.copy(lora[0], tmp_path / "adapter"))
    env = {"MODEL_NAME": saved(), variable: folder if variable == "MODEL_NAME" else f"a={folder}"}
    with pytest.raises(ModelError, match=said):
        plan(**env).check_tensors(fetch=False)


@pytest.mark.parametrize("merge", [0, 1])
def test_an_adapters_base_is_checked_too(plan, saved, lora, tmp_path, merge):
    base = damage.remove(damage.copy(saved(), tmp_path / "base"), DOWN)
    with pytest.raises(ModelError, match=DOWN):
        plan(MODEL_NAME=lora[0], BASE_MODEL=base, MERGE_ADAPTER=merge).check_tensors()


def test_a_base_with_own_code_and_the_usual_layers_checks_its_adapter(plan, saved, lora, tmp_path):
    base = damage.configure(damage.copy(saved(), tmp_path / "base"), auto_map={"AutoModel": "a.B"})
    folder = _narrower(damage.copy(lora[0], tmp_path / "adapter"))
    with pytest.raises(ModelError, match="for a layer of"):
        plan(MODEL_NAME=folder, BASE_MODEL=base).check_tensors()


def test_an_adapters_template_wins_over_its_bases_file(plan, saved, lora, tmp_path):
    from transformers import AutoTokenizer

    base, folder = damage.copy(saved(), tmp_path / "base"), damage.copy(lora[0], tmp_path / "lora")
    (base / "chat_template.jinja").write_text("{{ 'base' }}")
    shutil.copy(base / "tokenizer_config.json", folder)
    models.edit_json(folder / "tokenizer_config.json", chat_template="{{ 'own' }}")
    served = plan(MODEL_NAME=folder, BASE_MODEL=base).model.tokenizer
    assert AutoTokenizer.from_pretrained(served).chat_template == "{{ 'own' }}"


def test_a_merge_notices_a_gap_in_a_base_that_could_not_be_checked(plan, saved, lora, tmp_path):
    base = damage.remove(damage.copy(saved(), tmp_path / "base"), DOWN)
    damage.configure(base, auto_map={"AutoModel": "a.B"})
    with pytest.raises(ModelError, match=f"lacks {DOWN}"):
        plan(MODEL_NAME=lora[0], BASE_MODEL=base, MERGE_ADAPTER=1).check_tensors()


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("GPT2LMHeadModel", "all-linear"),
        ("Phi3ForCausalLM", "all-linear"),
        ("Qwen3MoeForCausalLM", ["q_proj", "gate_proj", "up_proj", "down_proj"]),
        ("Gemma3ForConditionalGeneration", ["q_proj", "v_proj"]),
        ("Qwen2_5_VLForConditionalGeneration", "all-linear"),
    ],
)
def test_a_clean_adapter_is_left_alone(plan, saved, tmp_path, caplog, architecture, targets):
    import peft
    import transformers

    base = getattr(transformers, architecture).from_pretrained(saved(architecture))
    config = peft.LoraConfig(
        target_modules=targets, task_type="CAUSAL_LM", rank_pattern={"q_proj": 4}
    )
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    assert plan(MODEL_NAME=tmp_path).check_tensors(fetch=False).base_name == str(
        saved(architecture)
    )
    assert [line for line in caplog.messages if "vision tower" not in line] == []
