"""`verify` passes correct models and fails wrong ones, and `check` predicts whether they start."""

import json

import pytest

from tests.harness import architectures, damage, models

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

ESCAPED = damage.ESCAPED_TEMPLATE.replace('\\"', "'")  # So that it is still valid Jinja.
AS_IT_IS = {"REPAIR_MODEL": 0, "TENSOR_CHECKS": "warn", "TOKENIZER_CHECKS": "warn"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return architectures.build(tmp_path_factory.mktemp("base"), attention_bias=True)


def failures(workers, env, *arguments):
    """Run verify and return what differed, by probe."""
    status, stdout, log = workers.run(env, "verify", "--json", *arguments)
    assert stdout, log[-3000:]
    report = json.loads(stdout)
    assert report.get("error") is None
    assert status == (0 if report["ok"] else 1)
    assert len(report["probes"]) > 1
    wrong = [one for one in report["probes"] if not one["ok"]]
    return {one["probe"]: f"{one['first_difference']}: {one['cause']}" for one in wrong}


def bare_adapter(folder, base):
    models.adapter(folder, base=base)
    return damage.rename(folder, lambda name: name.replace("model.model.", "model."))


def test_a_fine_tune_with_every_repairable_fault_passes(workers, base, tmp_path):
    folder = damage.closing_prompts(damage.with_wrong_end(damage.copy(base, tmp_path / "model")))
    adapter = bare_adapter(tmp_path / "adapter", base)
    (adapter / "generation_config.json").write_text('{"temperature": 0.3, "eos_token_id": 9}')
    damage.rename(folder, lambda name: f"_orig_mod.{name}")
    damage.configure(folder, vocab_size=49000, attention_bias=False)
    env = {"MODEL_NAME": adapter, "BASE_MODEL": folder, "CHAT_TEMPLATE": ESCAPED}
    status, stdout, log = workers.run(env, "check")
    assert (status, log) == (0, "")
    assert stdout.count("Warning    Repaired") == 2
    assert failures(workers, env) == {}


def test_deepseek_answers_as_in_transformers(workers, tmp_path):
    """The rotary kernel of vLLM's CPU build misreads this model's input, so it must be off."""
    folder = architectures.build(tmp_path / "model", "DeepseekV3ForCausalLM")
    assert failures(workers, {"MODEL_NAME": folder}) == {}


def test_prompts_and_ends_without_their_repairs(workers, base, tmp_path):
    folder = damage.with_wrong_end(damage.copy(base, tmp_path / "model"))
    env = {"MODEL_NAME": damage.closing_prompts(folder), "CHAT_TEMPLATE": ESCAPED}
    found = failures(workers, env | AS_IT_IS)
    assert "closes the prompt with an end token" in found["plain"]
    assert "start token spelled out" in found
    assert "CHAT_TEMPLATE" in found["chat"]
    assert "goes on after '<|im_end|>'" in found["end of the answer"]


def test_an_adapter_without_its_repairs(workers, tmp_path):
    # Not a Llama: from vLLM 0.35 on, that finds the adapter's tensors under their bare names too.
    base = architectures.build(tmp_path / "base", "Qwen3ForCausalLM")
    bare = bare_adapter(tmp_path / "bare", base)
    (bare / "generation_config.json").write_text('{"temperature": 0.3}')
    found = failures(workers, {"MODEL_NAME": base, "LORA_MODULES": f"a={bare}"} | AS_IT_IS)
    assert "the adapter is not applied" in found["differs from the base"]
    assert "generation_config.json" in found["sampling defaults"]
    assert "`stop` is not heeded" in found["end of the answer"]


def test_an_override_that_changes_the_numbers(workers, base, tmp_path):
    (tmp_path / "prompts.txt").write_text("Once upon a time\n")
    env = {"MODEL_NAME": base, "HF_OVERRIDES": '{"rms_norm_eps": 1.0}'}
    status, stdout, _ = workers.run(env, "verify", "--prompts", tmp_path / "prompts.txt")
    rows = stdout.splitlines()
    assert status == 1
    assert rows[1].split()[:3] == ["prompt", "1", "DIFFERS"]
    assert "token 1 " in rows[1]
    assert "HF_OVERRIDES" in rows[1]
    assert "does NOT answer" in rows[-1]


@pytest.mark.parametrize("name", [models.EMBEDDING_MODEL, models.RERANK_MODEL])
def test_vectors_and_scores(workers, name):
    assert failures(workers, {"MODEL_NAME": models.snapshot(name)}) == {}


def test_vectors_with_the_wrong_pooling(workers):
    env = {"MODEL_NAME": models.snapshot(models.EMBEDDING_MODEL)}
    found = failures(workers, env | {"POOLER_CONFIG": '{"pooling_type": "CLS"}'})
    assert "POOLER_CONFIG" in found["plain"]


def _with_own_code(folder):
    """Remove a tensor from a model with custom code, so that only vLLM can notice."""
    code = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    return damage.remove(damage.configure(folder, auto_map=code), "1.self_attn.k_proj")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: damage.add(folder, "reward.weight", 4, 4), "no place for reward.weight"),
        (lambda f: damage.rename(f, lambda name: name.replace("1.mlp.down", "1.mlp.d")), "d_proj"),
        (_with_own_code, "do not fill model.layers.1.self_attn.qkv_proj"),
    ],
)
def test_what_only_vllm_can_tell_is_refused_by_check_and_by_a_start(
    workers, base, tmp_path, spoil, said
):
    env = {"MODEL_NAME": spoil(damage.copy(base, tmp_path / "model"))}
    for arguments in (["check"], ["--test_input", '{"input": {"prompt": "Hi"}}']):
        status, stdout, _ = workers.run(env, *arguments)
        assert status == 1
        assert said in stdout


def report_of(workers, env, *arguments):
    _, stdout, log = workers.run(env, "verify", "--json", *arguments)
    report = json.loads(stdout or pytest.fail(log[-3000:]))
    assert report.get("error") is None
    return report, {one["probe"]: one for one in report["probes"]}


def test_a_halved_rope_theta_fails_in_bfloat16(workers, base):
    halved = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 5000}})
    env = {"MODEL_NAME": base, "DTYPE": "bfloat16", "HF_OVERRIDES": halved}
    assert "HF_OVERRIDES" in failures(workers, env)["long"]


def test_a_deliberate_setting_can_be_accepted(workers, base):
    env = {"MODEL_NAME": base, "CHAT_TEMPLATE": "{{ messages[-1].content }}"}
    env["OVERRIDE_GENERATION_CONFIG"] = '{"temperature": 0.2}'
    report, rows = report_of(workers, env, "--accept", "chat_template")
    assert report["ok"]
    assert rows["chat"]["cause"] == "CHAT_TEMPLATE is set"
    assert "OVERRIDE_GENERATION_CONFIG" in report["notes"][0]
    _, stdout, _ = workers.run(env, "verify", "--accept", "CHAT_TEMPLAT")
    assert "Did you mean CHAT_TEMPLATE?" in stdout


def test_a_light_adapter_is_told_from_its_base_and_examples_are_scored(workers, base, tmp_path):
    import torch

    models.adapter(folder := tmp_path / "adapter", base=base)
    damage.edit_tensors(folder, lambda old: {k: v / 8 if "_B" in k else v for k, v in old.items()})
    (file := tmp_path / "examples.jsonl").write_text('{"prompt": "Say", "completion": " it again"}')
    env = {"MODEL_NAME": folder, "DTYPE": "bfloat16", "TOKENIZE_AS": 4}
    report, rows = report_of(workers, env, "--prompts", file)
    effect = rows["differs from the base"]
    assert (report["ok"], effect["first_difference"]) == (True, "")
    assert effect["difference"] < 0.15  # As small as rounding.

    model, tokenizer = models.load(base)
    ids = torch.tensor([tokenizer.encode("Say it again")])
    (example,) = report["examples"]
    loss = model(ids, labels=ids).loss.item()
    assert (example["base_loss"], example["expected"]) == (
        pytest.approx(loss, abs=0.1),
        " it again",
    )
    assert example["answer"]
    assert "near that of a random guess" in report["notes"][-1]


@pytest.mark.parametrize("name", [None, models.EMBEDDING_MODEL, models.RERANK_MODEL])
def test_a_saved_record_is_replayed(workers, base, tmp_path, name):
    folder = models.copy_of(tmp_path / "m", name) if name else damage.copy(base, tmp_path / "m")
    if name == models.EMBEDDING_MODEL:
        damage.copy(models.snapshot(name) / "1_Pooling", folder / "1_Pooling")
    env = {"MODEL_NAME": folder}
    assert workers.run(env, "verify", "--save", folder / "training_record.json")[0] == 0
    report, rows = report_of(workers, env)
    assert report["ok"]
    assert rows["record: prose"]["difference"] < 1e-3
