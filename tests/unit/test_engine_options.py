"""Defaults that depend on the machine. GPUs are a stand-in for NVML's answers."""

import dataclasses
import json
from pathlib import Path

import pytest

from worker.config import table
from worker.errors import HostError, ModelError, SettingsError
from worker.host import hardware
from worker.model import engine_options
from worker.model.adapter import Adapter
from worker.model.resolve import Model
from worker.settings import Settings
from worker.startup import diagnosis

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 500000.0}
MODEL = Model("a/b", Path("/m"), Path("/t"), LLAMA, {"model.safetensors": 16 * 2**30}, None, None)


@pytest.fixture
def machine(monkeypatch):
    def make(gpus, driver=13, **env):
        found = [hardware.Gpu("L4", f"GPU-{index}abc", 24 * 2**30) for index in range(gpus)]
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


def test_a_missing_gpu_or_an_old_driver_is_the_hosts_fault(machine):
    with pytest.raises(HostError, match="none is visible"):
        hardware.require_device(machine(0))
    with pytest.raises(HostError, match=r"supports CUDA 12.*InferenceAmiVersion"):
        hardware.require_device(machine(1, driver=12))
    hardware.require_device(machine(1, driver=12, LD_LIBRARY_PATH="/usr/local/cuda/compat"))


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
