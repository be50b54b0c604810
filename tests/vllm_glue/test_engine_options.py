"""Defaults that depend on the machine. GPUs are a stand-in for NVML's answers."""

import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from tests.harness import checkpoints
from worker.config import table
from worker.errors import HostError, ModelError, SettingsError
from worker.host import environment, hardware, memory
from worker.model.resolve import Model, find_model
from worker.settings import Settings
from worker.vllm_glue import diagnosis, engine_options
from worker.weights.adapter import Adapter

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500000.0}
MODEL = Model("a/b", Path("/m"), Path("/t"), LLAMA, {"model.safetensors": 16 * 2**30}, None, None)


def groups(weights):
    return {"quantization_config": {"config_groups": {"group_0": {"weights": weights}}}}


@pytest.fixture
def start(tmp_path):
    """Gives the options with which a well-known model passes the checks of a start."""

    def run(settings, name, *more, **changes):
        folder = checkpoints.write(tmp_path, name, *more, **changes)
        (folder / "tokenizer.json").write_text("{}")
        settings = settings.model_copy(update={"model": str(folder)})
        model = find_model(settings).model
        engine_options.require_fit(settings, model)
        return engine_options.options(settings, model)

    return run


@pytest.fixture
def machine(monkeypatch):
    def make(gpus, driver=13, card=("L4", 24, 8.9), shared=2**31, **env):
        name, size, capability = card
        found = [
            hardware.Gpu(name, f"GPU-{index}abc", int(size * 2**30), 0, capability)
            for index in range(gpus)
        ]
        monkeypatch.setattr(memory, "free_shared", lambda: shared)
        monkeypatch.setattr(hardware, "_query_driver", lambda: (found, driver))
        monkeypatch.setattr(hardware, "_torch_cuda_major", lambda: 13)
        monkeypatch.setattr(table, "vllm_version", lambda: "0.32.0")
        return Settings(environ={"MODEL_NAME": "a/b"} | {k: str(v) for k, v in env.items()})

    table.load()
    return make


@pytest.mark.parametrize(
    ("gpus", "config", "env", "size"),
    [
        (8, LLAMA, {}, 8),
        (
            8,
            LLAMA | {"intermediate_size": 13824, "quantization_config": {"group_size": 128}},
            {},
            4,
        ),
        (8, LLAMA | {"intermediate_size": 13824} | groups({"group_size": 128}), {}, 4),
        (8, LLAMA | {"intermediate_size": 13824} | groups({"block_structure": [128, 128]}), {}, 4),
        (8, LLAMA | {"hidden_size": 2560} | groups({"group_size": 128}), {}, 4),
        (8, LLAMA | {"intermediate_size": 13824} | groups({"group_size": -1}), {}, 8),
        (2, LLAMA | {"quantization_config": {"load_in_4bit": True}}, {}, 1),
        (2, LLAMA, {"QUANTIZATION": "bitsandbytes"}, 2),
        (6, LLAMA, {}, 4),
        (8, {"num_attention_heads": 28, "num_key_value_heads": 4}, {}, 4),
        (4, {"text_config": {"num_attention_heads": 9, "num_key_value_heads": 3}}, {}, 3),
        (4, {"n_head": 12, "vocab_size": 32000}, {"CUDA_VISIBLE_DEVICES": "0,1,2"}, 2),
        (8, LLAMA, {"CUDA_VISIBLE_DEVICES": "GPU-3,GPU-5"}, 2),
        (8, LLAMA, {"PIPELINE_PARALLEL_SIZE": 2}, 4),
        (8, LLAMA, {"TENSOR_PARALLEL_SIZE": 1}, 1),
    ],
)
def test_tensor_parallel_size(machine, gpus, config, env, size):
    chosen = engine_options.options(machine(gpus, **env), dataclasses.replace(MODEL, config=config))
    assert chosen["tensor_parallel_size"] == size


def test_a_gpu_gets_vllms_defaults_but_for_the_length(machine):
    assert engine_options.arguments(
        engine_options.options(machine(1, HF_TOKEN="hf_secret"), MODEL)
    ) == [
        "--max-model-len=-1",
        "--tensor-parallel-size=1",
        "--dtype=auto",
        "--model=/m",
        "--tokenizer=/t",
        *("--served-model-name", "a/b"),
        "--no-trust-remote-code",
    ]


def test_adapters_raise_the_limits(machine):
    adapters = (Adapter("x", Path("/x"), 48), Adapter("y", Path("/y"), 8))
    settings = machine(1, ENABLE_LORA="false", MAX_LORAS=1, MAX_LORA_RANK=16, MAX_CPU_LORAS=1)
    chosen = engine_options.options(settings, dataclasses.replace(MODEL, adapters=adapters))
    limits = [
        chosen[name] for name in ("enable_lora", "max_lora_rank", "max_loras", "max_cpu_loras")
    ]
    assert limits == [True, 64, 2, 2]
    assert json.loads(chosen["lora_modules"][0]) == {"name": "x", "path": "/x"}


def test_tgis_rope_scaling_keeps_the_models_base_frequency(machine):
    chosen = engine_options.options(machine(1, ROPE_SCALING="dynamic", ROPE_FACTOR=2), MODEL)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500000.0}
    assert chosen["hf_overrides"] == {"rope_parameters": rope}


def test_network_storage_is_read_in_order(machine, monkeypatch):
    monkeypatch.setattr(hardware, "on_network_storage", lambda path: True)
    for size, strategy in ((2**20, "prefetch"), (2**50, "eager")):
        model = dataclasses.replace(MODEL, weights={"model.safetensors": size})
        assert engine_options.options(machine(1), model)["safetensors_load_strategy"] == strategy


def test_what_cannot_fit_is_refused_from_the_numbers(machine):
    large = dataclasses.replace(MODEL, weights={"model.safetensors": 40 * 2**30})
    engine_options.require_fit(machine(2), large)
    engine_options.require_fit(machine(1, QUANTIZATION="fp8"), large)
    with pytest.raises(ModelError, match=r"40.00 GiB.*24.00 GiB"):
        engine_options.require_fit(machine(1), large)
    with pytest.raises(SettingsError, match=r"need 4 GPUs.*SM_NUM_GPUS"):
        engine_options.require_fit(machine(1, SM_NUM_GPUS=4), MODEL)
    with pytest.raises(SettingsError, match="32 attention heads"):
        engine_options.require_fit(machine(4, TENSOR_PARALLEL_SIZE=3), MODEL)


@pytest.mark.parametrize(
    ("card", "env", "model", "part"),
    [
        (("H200", 140.4, 9), {}, ["llama-3.3-70b"], r"131.4\d GiB.*129.17 GiB of the 140.40"),
        (("L4", 24, 8.9), {"QUANTIZATION": "awq"}, ["llama-3.3-70b", "awq"], "weights take 36"),
        (("L4", 24, 8.9), {"QUANTIZATION": "fp8"}, ["qwen3-32b"], "weights take 31"),
        (("L4", 24, 8.9), {"CPU_OFFLOAD_GB": 1}, ["qwen3-32b"], "weights take 60"),
        (("L4", 24, 8.9), {"ENABLE_EXPERT_PARALLEL": 1}, ["mixtral-8x7b"], "weights take 86"),
        (("L4", 24, 8.9), {"DTYPE": "float32"}, ["llama-3.1-8b"], "weights take 29"),
        (("L4", 24, 8.9), {"GPU_MEMORY_UTILIZATION": 0.5}, ["llama-3.1-8b"], "may use 12.00"),
        (("L4", 24, 8.9), {"MAX_MODEL_LEN": 131072}, ["llama-3.1-8b"], "131,072 tokens"),
        (("L4", 24, 8.9), {"KV_CACHE_MEMORY_BYTES": "10G"}, ["llama-3.1-8b"], "KV_CACHE_MEMORY"),
    ],
)
def test_a_start_that_surely_cannot_fit_is_refused(machine, start, card, env, model, part):
    with pytest.raises(ModelError, match=part):
        start(machine(1, card=card, **env), *model)


def test_a_start_that_may_fit_is_not_refused(machine, start, caplog):
    start(machine(1), "llama-3.1-8b", extra={"talker.weight": ("BF16", [2**33])})
    start(machine(1), "llama-3.1-8b", dtype="F32", torch_dtype=None)
    start(machine(1, CPU_OFFLOAD_GB=50), "qwen3-32b")
    start(machine(1, card=("H100 MIG", 0, 9)), "llama-3.3-70b")
    start(machine(1, CUDA_VISIBLE_DEVICES="MIG-1"), "llama-3.1-8b")
    assert caplog.text == ""
    start(machine(1, MAX_MODEL_LEN=56000), "llama-3.1-8b")
    assert "may not fit on 1 x L4" in caplog.text


@pytest.mark.parametrize("version", ["0.32.0", "0.33.1", "0.34.0", "0.36.0rc1", "0.320.0"])
def test_a_model_that_needs_the_whole_gpu_is_refused_only_before_vllm_0_34(
    machine, start, monkeypatch, version
):
    settings = machine(1, card=("H200", 140.4, 9))
    monkeypatch.setattr(table, "vllm_version", lambda: version)
    if version in ("0.32.0", "0.33.1"):
        with pytest.raises(ModelError, match="does not fit"):
            start(settings, "llama-3.3-70b")
    else:
        assert start(settings, "llama-3.3-70b")["tensor_parallel_size"] == 1


def test_a_pipeline_is_chosen_only_where_the_model_needs_it(machine, start):
    def split(*arguments):
        chosen = start(*arguments)
        return chosen["tensor_parallel_size"], chosen.get("pipeline_parallel_size")

    assert split(machine(3), "llama-3.1-8b") == (2, None)
    assert split(machine(3, card=("L4", 26, 8.9)), "qwen3-32b") == (1, 3)
    assert split(machine(6, card=("V", 28, 8.9)), "llama-3.3-70b") == (2, 3)


def test_a_bitsandbytes_checkpoint_is_never_split_within_its_layers(machine, start, monkeypatch):
    monkeypatch.setattr("worker.model.checks._plugins", lambda: {"vllm-bnb-plugin"})
    assert "pipeline_parallel_size" not in start(machine(2), "llama-3.1-8b", "bitsandbytes")
    assert start(machine(2), "llama-3.3-70b", "bitsandbytes")["pipeline_parallel_size"] == 2
    with pytest.raises(SettingsError, match="PIPELINE_PARALLEL_SIZE=2"):
        start(machine(2, TENSOR_PARALLEL_SIZE=2), "llama-3.1-8b", "bitsandbytes")


def test_dockers_small_shared_memory_gives_one_gpu_or_its_remedy(machine, start, caplog):
    assert start(machine(2, shared=2**26), "llama-3.1-8b")["tensor_parallel_size"] == 1
    assert "only one GPU is used" in caplog.text
    for model, env in ("deepseek-v2-lite", {}), ("llama-3.1-8b", {"TENSOR_PARALLEL_SIZE": 2}):
        with pytest.raises(SettingsError, match=r"64 MiB free.*--shm-size"):
            start(machine(2, shared=2**26, **env), model)


def test_a_hybrid_model_gets_no_more_sequences_than_it_has_blocks_for(machine, start):
    def limit(size, **env):
        settings = machine(1, card=("H100", size, 9), **env)
        return start(settings, "qwen3-next-80b", "awq").get("max_num_seqs")

    assert 100 < limit(47) < 256
    assert limit(47, MAX_NUM_SEQS=300) == 300
    assert limit(47, ENFORCE_EAGER=1) is limit(140) is limit(42.5) is None


def test_the_startup_plan_is_left_off_and_a_timeout_changes_no_variable(machine):
    def exported(**env):
        with mock.patch.dict(os.environ):
            environment.export(machine(2, **env))
            return dict(os.environ)

    assert "VLLM_ENABLE_STARTUP_PLAN" not in exported()
    assert exported(STARTUP_TIMEOUT=900) == exported()  # Each is in the key of compiled code.


def test_optimization_level_0_skips_every_warm_up(machine):
    settings = machine(1, OPTIMIZATION_LEVEL=0)
    environment.export(settings)
    assert os.environ["VLLM_DEEP_GEMM_WARMUP"] == "skip"
    assert engine_options.options(settings, MODEL)["enforce_eager"]
    assert not hardware.asks_to_compile(settings)
    assert "enforce_eager" not in engine_options.options(machine(1, OPTIMIZATION_LEVEL=1), MODEL)


def test_several_h100s_get_the_fusion_limit_unless_compilation_is_configured(machine):
    def config(gpus, **env):
        settings = machine(gpus, card=("H100", 80, 9.0), **env)
        return engine_options.options(settings, MODEL).get("compilation_config")

    assert config(4) == {"pass_config": {"fi_allreduce_fusion_max_size_mb": 2}}
    assert config(4, COMPILATION_CONFIG='{"mode": 0}') == {"mode": 0}
    assert config(1) is None


@pytest.mark.parametrize(
    ("version", "given"), [("0.33.0", True), ("0.34.2", True), ("0.35.0", False)]
)
def test_the_fusion_limit_is_given_until_vllm_0_35(machine, monkeypatch, version, given):
    settings = machine(4, card=("H100", 80, 9.0))
    monkeypatch.setattr(table, "vllm_version", lambda: version)
    assert ("compilation_config" in engine_options.options(settings, MODEL)) == given


def test_weights_above_the_containers_limit_are_not_read_ahead(monkeypatch):
    monkeypatch.setattr(memory, "_left_in_cgroups", lambda: [2**20])
    assert not engine_options.fits_in_page_cache(dataclasses.replace(MODEL, weights={"a": 2**20}))


def test_a_missing_gpu_or_an_old_driver_is_the_hosts_fault(machine):
    with pytest.raises(HostError, match="none is visible"):
        hardware.require_device(machine(0))
    with pytest.raises(HostError, match=r"supports CUDA 12.*InferenceAmiVersion"):
        hardware.require_device(machine(1, driver=12))
    hardware.require_device(machine(1, driver=12, LD_LIBRARY_PATH="/usr/local/cuda/compat"))
    with pytest.raises(HostError, match="supports CUDA 12"):
        geforce = ("NVIDIA GeForce RTX 4090", 24, 8.9)
        hardware.require_device(machine(1, 12, geforce, LD_LIBRARY_PATH="/usr/local/cuda/compat"))
    with pytest.raises(HostError, match="does not run on the V100"):
        hardware.require_device(machine(1, card=("V100", 16, 7.0)))


@pytest.mark.parametrize(
    ("message", "permanent", "part"),
    [
        ("CUDA out of memory. Tried to allocate 2 GiB", True, "quantized"),
        ("CUDA error: uncorrectable ECC error encountered", False, "Another host"),
        ("Unexpected error from cudaGetDeviceCount(). Error 804", False, "Another host"),
        ("Free memory on device cuda:0 (23.4/24.0 GiB) is less", True, "GPU_MEMORY_UTILIZATION"),
        (
            "Free memory on device cuda:0 (9.0/24.0 GiB) is less than desired",
            False,
            "Other processes",
        ),
        (
            "max_model_len is over max_position_embeddings; see --hf-overrides",
            True,
            "MAX_MODEL_LEN",
        ),
    ],
)
def test_whose_fault_an_engine_error_is(message, permanent, part):
    error = diagnosis.explain(RuntimeError(message), since=0)
    assert error.permanent == permanent
    assert part in str(error)
