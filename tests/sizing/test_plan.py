"""`llm-worker plan`, on sparse copies of well-known models."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.harness import checkpoints
from tests.harness.hub import Hub
from tests.harness.processes import ROOT, Process, environment
from tests.harness.pseudo_terminal import on_terminal
from worker.errors import ModelError, SettingsError
from worker.settings import Settings
from worker.sizing import cards, checkpoint, rentals

GIB = 2**30
BASE_INSTALL = """import sys
sys.modules.update(dict.fromkeys("torch vllm transformers peft numpy".split()))
from worker.cli import main
main()"""


@pytest.fixture
def llama(tmp_path):
    return checkpoints.write(tmp_path / "llama", "llama-3.1-8b")


def options(folder, gpu=None, count=None, context=None, **env):
    settings = Settings(environ={"MODEL_NAME": str(folder)} | {k: str(v) for k, v in env.items()})
    return rentals.options(settings, gpu=gpu, count=count, context=context)


def weights(folder, **env):
    return options(folder, "H100", 1, **env)[0].weight_bytes / GIB


def command(env, *arguments):
    program = [sys.executable, "-c", BASE_INSTALL, "plan", *arguments]
    with Process(program, {"PYTHONPATH": ROOT} | env) as process:
        return process.wait(), process.stdout, process.log


def test_the_command_lists_both_platforms_without_torch(llama):
    status, text, log = command({"MODEL_NAME": llama}, "--context", "32K")
    assert (status, log) == (0, "")
    runpod, sagemaker = text.split("SageMaker")
    assert re.search(r"^\* AMPERE_24 +1 x RTX A5000 +0\.69 ", runpod, re.M)
    assert "+ ADA_24" in runpod and "at the prices of 2026-06" in runpod
    assert "MAX_MODEL_LEN=32768" in runpod
    assert "The next smaller, 1 x " in runpod
    assert "ml.g6e.xlarge" in sagemaker


def test_the_best_few_fit_a_terminal_of_80_columns(tmp_path):
    program = [sys.executable, "-c", BASE_INSTALL, "plan"]
    large = checkpoints.write(tmp_path / "a", "llama-3.3-70b")
    status, drawn = on_terminal([*program, large, "--context=32K"], {"COLUMNS": 80})
    _, *lines = drawn.splitlines()  # The first line has the folder's name.
    assert status == 0 and max(map(len, lines)) <= 80
    assert "TENSOR_PARALLEL_SIZE=2" in drawn and "MAX_MODEL_LEN=32768" in drawn
    _, text, _ = command({}, checkpoints.write(tmp_path / "b", "small"))
    assert text.count(" x ") <= 12 and len(re.findall(r"^\* \S+ +1 x", text, re.M)) == 2


def test_a_closed_pipe_is_no_error(llama):
    program = [sys.executable, "-c", BASE_INSTALL, "plan", llama]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(program, env=environment({}), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_the_bare_command_and_the_help_say_what_to_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, drawn = on_terminal([sys.executable, "-c", BASE_INSTALL])
    assert status == 0 and "usage: llm-worker" in drawn
    _, text, _ = command({}, "--help")
    assert "plan [MODEL]" in text and "MODEL_NAME" in text


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("llama-3.1-8b", None),
        ("llama-3.1-8b", "gptq"),
        ("llama-3.1-8b", "fp8"),
        ("qwen3-1.7b", None),
        ("gemma-2-27b", "bitsandbytes"),
        ("mixtral-8x7b", None),
        ("deepseek-v2-lite", None),
        ("gpt-oss-20b", "mxfp4"),
    ],
)
def test_a_config_alone_gives_an_estimate(tmp_path, name, quantization):
    exact = weights(checkpoints.write(tmp_path, name, quantization))
    (tmp_path / "model.safetensors").unlink()
    assert weights(tmp_path) == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("factor", ["2.0", 2])
def test_a_rope_factor_may_be_text(tmp_path, factor):
    rope = {"rope_type": "linear", "factor": factor}
    folder = checkpoints.write(tmp_path, "codellama-7b", rope_scaling=rope)
    assert options(folder, "H200", 1)[0].longest_context == 2 * 16384


def test_only_configs_and_headers_come_from_the_hub(llama, tmp_path):
    (llama / "tokenizer.json").write_text("{}")
    with Hub({"org/llama": llama}) as hub:
        env = {"MODEL_NAME": "org/llama", "HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub"}
        status, text, _ = command(env, "--json", "--gpu", "l4", "--gpu-count", "1")
    assert (status, hub.downloads) == (0, ["config.json"])
    runpod, sagemaker = json.loads(text)["options"]
    assert (runpod["pool"], sagemaker["instance_type"]) == ("AMPERE_24", "ml.g6.xlarge")
    assert (runpod["gpu"], runpod["count"], runpod["fits"]) == ("L4", 1, True)
    assert 30_000 < runpod["max_model_len"] <= runpod["kv_cache_tokens"] < 40_000


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["--gpu", "H1000"], "Did you mean H100?"),
        (["--gpu-count", "0"], "--gpu-count"),
        (["--context", "many"], "--context"),
        (["--concurrency", "0"], "--concurrency"),
        (["--concurency", "8"], "the command line"),
        (["--context", "200000"], "at most 131072"),
        (["--gpu", "ml.g5.xlarge", "--gpu-count", "2"], "does not offer 2 x ml.g5.xlarge"),
    ],
)
def test_bad_arguments_are_named(llama, arguments, part):
    status, _, log = command({"MODEL_NAME": llama}, *arguments)
    assert status != 0
    assert part in log
    assert "Traceback" not in log


def test_options_grow_and_say_why_the_smaller_one_fails(llama):
    found = options(llama)
    sizes = [option.gpu_memory_bytes * option.count for option in found]
    assert sizes == sorted(sizes)
    first = rentals.smallest([option for option in found if option.platform == "sagemaker"])
    assert first.instance_type == "ml.g6.xlarge"
    assert "ml.g4dn.xlarge): the weights take 14.99 GiB" in first.smaller
    with pytest.raises(ModelError, match="even on 1 x T4"):
        rentals.smallest(options(llama, "T4", 1))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("h100 80GB", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100 NVL", "H100 NVL"),
        ("A100-SXM4-40GB", "A100 40GB"),
        ("A100 80 GB", "A100"),
        ("Tesla T4", "T4"),
        ("a10g", "A10G"),
        ("l40s", "L40S"),
        ("a6000", "RTX A6000"),
        ("ada_24", "RTX 4090"),
    ],
)
def test_a_gpu_by_any_of_its_names(name, meant):
    assert [card.name for card in cards.named(name)] == [meant]


def test_every_runpod_id_names_its_card():
    for card in cards.CARDS:
        assert [cards.named(name) for name in card.gpu_ids] == [[card]] * len(card.gpu_ids)


def test_weights_follow_the_dtype_and_the_quantization(llama, tmp_path):
    """vLLM logged 14.99, 29.98, 8.49 and 5.38 GiB for this model."""
    assert weights(llama) == pytest.approx(14.99, abs=0.05)
    assert weights(llama, DTYPE="float32") == pytest.approx(29.98, abs=0.05)
    assert weights(llama, QUANTIZATION="fp8") == pytest.approx(8.49, abs=0.05)
    assert weights(llama, CPU_OFFLOAD_GB=4) == pytest.approx(10.99, abs=0.05)
    gptq = checkpoints.write(tmp_path / "gptq", "llama-3.1-8b", "gptq")
    assert weights(gptq) == weights(gptq, QUANTIZATION="gptq") == pytest.approx(5.38, abs=0.05)
    unsaid = checkpoints.write(tmp_path / "f32", "llama-3.1-8b", dtype="F32", torch_dtype=None)
    assert weights(unsaid) == weights(llama)


@pytest.mark.parametrize(
    "name",
    ["talker.model.x.weight", "model.layers.28.eh_proj.weight", "mtp.fc.weight", "lm_head.weight"],
)
def test_tensors_that_vllm_skips_are_not_counted(name, tmp_path):
    plain = checkpoints.write(tmp_path / "a", "qwen3-1.7b")
    padded = checkpoints.write(tmp_path / "b", "qwen3-1.7b", extra={name: ("BF16", [GIB])})
    assert weights(padded) == weights(plain)


def test_a_nested_config_and_pickled_weights(llama, tmp_path):
    nested = {"thinker_config": {"text_config": checkpoints.CONFIGS["llama-3.1-8b"]}}
    (tmp_path / "config.json").write_text(json.dumps(nested))
    with (tmp_path / "pytorch_model.bin").open("wb") as file:
        file.truncate((llama / "model.safetensors").stat().st_size)
    tokens = [options(folder, "H100", 1)[0].kv_cache_tokens for folder in (llama, tmp_path)]
    assert tokens[1] == pytest.approx(tokens[0], rel=0.001)


def test_an_adapter_is_sized_by_its_base_and_its_slot(llama, tmp_path):
    config = {"peft_type": "LORA", "r": 256, "base_model_name_or_path": str(llama)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    assert 1 < weights(tmp_path) - weights(llama) < 2  # Such an adapter has 1.25 GiB.


@pytest.fixture
def lora(llama, tmp_path):
    """An adapter of rank 256 on `llama`."""
    (folder := tmp_path / "lora").mkdir()
    config = {"peft_type": "LORA", "r": 256, "base_model_name_or_path": str(llama)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.bin").touch()
    return folder


def test_an_adapter_with_a_copy_of_its_bases_config_is_still_an_adapter(llama, lora):
    expected = weights(lora)
    shutil.copy(llama / "config.json", lora)
    assert weights(lora) == expected > weights(llama)
    assert command({"MODEL_NAME": lora})[0] == 0


def test_a_model_beside_an_adapter_is_sized_as_the_worker_serves_it(llama, lora, tmp_path):
    small = weights(checkpoints.write(tmp_path / "small", "qwen3-1.7b"))
    shutil.copytree(lora, tmp_path / "small", dirs_exist_ok=True)
    assert weights(tmp_path / "small") == small
    assert weights(tmp_path / "small", MERGE_ADAPTER=1) == weights(llama)


def test_a_missing_model_gets_the_same_error_as_in_a_start(plan):
    with pytest.raises(SettingsError) as in_a_start:
        plan()
    with pytest.raises(SettingsError) as in_plan:
        rentals.options(Settings(environ={}))
    assert str(in_plan.value) == str(in_a_start.value)


def test_rope_scaling_is_applied_after_hf_overrides_as_in_a_start(llama):
    overrides = json.dumps({"rope_parameters": {"rope_type": "linear", "factor": 2.0}})
    env = {"HF_OVERRIDES": overrides, "ROPE_SCALING": "linear", "ROPE_FACTOR": 4}
    assert options(llama, "B300", 1, **env)[0].longest_context == 4 * 131072


def test_an_override_replaces_the_quantization_config(tmp_path):
    folder = checkpoints.write(tmp_path, "llama-3.3-70b", "bitsandbytes")
    overrides = json.dumps({"quantization_config": {"bits": 4}})
    settings = Settings(environ={"MODEL_NAME": str(folder), "HF_OVERRIDES": overrides})
    assert checkpoint.read(settings).shape.quantization == {"bits": 4}


def test_a_draft_model_counts(llama, tmp_path):
    draft = checkpoints.write(tmp_path / "draft", "llama-3.2-3b")
    speculation = json.dumps({"model": str(draft), "num_speculative_tokens": 3})
    both = weights(llama, SPECULATIVE_CONFIG=speculation)
    assert both == pytest.approx(weights(llama) + weights(draft), abs=0.05)


def test_code_and_plugins_need_not_be_installed(tmp_path):
    code = {"model_type": "custom", "auto_map": {"AutoConfig": "absent.Config"}}
    folder = checkpoints.write(tmp_path, "llama-3.3-70b", "bitsandbytes", **code)
    option = options(folder, "RTX 4090", 2)[0]
    assert option.fits
    assert option.variables == {"TENSOR_PARALLEL_SIZE": "1", "PIPELINE_PARALLEL_SIZE": "2"}


def test_the_cache_follows_the_settings(llama):
    def tokens(**env):
        return options(llama, "H100", 1, **env)[0].kv_cache_tokens

    assert tokens(KV_CACHE_DTYPE="fp8") == pytest.approx(2 * tokens(), abs=32)
    assert tokens(KV_CACHE_MEMORY_BYTES=20 * GIB) == 20 * GIB // 131072
    fewer = 0.42 * cards.named("H100")[0].memory / 131072
    assert tokens() - tokens(GPU_MEMORY_UTILIZATION=0.5) == pytest.approx(fewer, abs=32)
    assert not options(llama, "L4", 1, MAX_MODEL_LEN=100_000)[0].fits
    assert "need 4 GPUs" in options(llama, "L4", 2, TENSOR_PARALLEL_SIZE=4)[0].reason
    with pytest.raises(SettingsError, match="32 attention heads"):
        options(llama, TENSOR_PARALLEL_SIZE=3)


def test_what_an_old_gpu_cannot_do(llama, tmp_path):
    assert "bfloat16" in options(llama, "T4", 4, DTYPE="bfloat16")[0].reason
    assert "FP8" in options(llama, "A40", 1, KV_CACHE_DTYPE="fp8")[0].reason
    gemma = checkpoints.write(tmp_path / "gemma", "gemma-2-2b")  # It has no float16 either.
    assert options(gemma, "T4", 1)[0].weight_bytes / GIB == pytest.approx(2 * weights(gemma))


def test_an_encoder_needs_no_cache(tmp_path):
    option = options(checkpoints.write(tmp_path, "qwen3-1.7b", model_type="bert"), "T4", 1)[0]
    assert (option.fits, option.kv_cache_tokens, option.max_model_len) == (True, 0, 40960)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": "32"}, {"num_hidden_layers": 10**9}, {"hidden_size": None}]
)
def test_a_config_without_sizes_is_refused(tmp_path, changes):
    with pytest.raises(ModelError, match="does not give its layers"):
        options(checkpoints.write(tmp_path, "qwen3-32b", **changes))


def test_extra_models_take_their_memory_from_the_kv_cache(llama, tmp_path):
    small = checkpoints.write(tmp_path / "small", "qwen3-1.7b")

    def beside(gpu, **variables):
        listing = json.dumps({"MODEL_NAME": str(small)} | variables)
        return options(llama, gpu, 1, EXTRA_MODELS=listing)[0]

    alone, short, long = (
        options(llama, "H100", 1)[0],
        beside("H100", MAX_MODEL_LEN=8192),
        beside("H100"),
    )
    # Qwen3-1.7B has 3.2 GiB of weights, and keeps 112 KiB for each of its 40,960 tokens.
    assert 3.2 + 8192 * 112 / 2**20 < short.extra_models_bytes / GIB < 7
    more = long.extra_models_bytes - short.extra_models_bytes
    assert more == pytest.approx(1.1 * (40960 - 8192) * 112 * 1024, rel=0.01)
    lost = (alone.kv_cache_tokens - long.kv_cache_tokens) * 128 * 1024  # Llama keeps 128 KiB.
    assert lost == pytest.approx(0.92 * long.extra_models_bytes, rel=0.01)
    assert long.disk_bytes > alone.disk_bytes + 3 * GIB
    assert options(llama, "L4", 1)[0].fits
    assert (beside("L4").verdict, "EXTRA_MODELS take" in beside("L4").reason) == ("no", True)
