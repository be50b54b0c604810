"""Turn settings and a model into the arguments of `vllm serve`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from worker.config import table
from worker.host import hardware, memory
from worker.model import gpu_fit, pooling_config
from worker.model.resolve import Model
from worker.settings import Settings
from worker.sizing.size_options import lora_limits, rope
from worker.storage import hub_address
from worker.vllm_glue.parsers import selection
from worker.weights import model_json

_CPU_KV_CACHE_BYTES = 2**30
_LLAMA = "LlamaForCausalLM"
# vLLM's own limits on a fused all-reduce, in MiB, by capability and by the number of GPUs.
FUSION_LIMITS: dict[float, dict[int, float]] = {
    9.0: {2: 64, 4: 2, 8: 0.5},
    10.0: {2: 64, 4: 32, 8: 1},
    10.3: {2: 64, 4: 64, 8: 4},
}


def options(settings: Settings, model: Model) -> dict[str, Any]:
    """Return the options for `vllm serve`, from our defaults, the settings and the model."""
    chosen = _defaults(settings, model) | pooling_config.options(model)
    chosen |= selection.options(settings)
    names = settings.served_names
    # The adapter takes the name that clients use, so its base needs another one.
    if model.served_by_lora:
        names = (f"{model.base_name}:base" if model.base_name in names else str(model.base_name),)
    if hardware.on_cpu(settings) and "block_size" in chosen:
        # Round up: vLLM's attention on a CPU needs a multiple of 32, and RunPod's console sets 16.
        # The block size changes no answer.
        chosen["block_size"] = -(-chosen["block_size"] // 32) * 32
    chosen |= {
        "model": model.folder,
        "tokenizer": model.tokenizer,
        "served_model_name": names,
        "trust_remote_code": settings.trust_remote_code,
    }
    if template := settings.chat_template or model.chat_template:
        chosen["chat_template"] = template
    if "log_level" in settings.origins:
        chosen["log_level"] = settings.log_level
    if overrides := rope(settings, model.config):
        chosen["hf_overrides"] = model_json.overridden(chosen.get("hf_overrides", {}), overrides)
    if draft := chosen.get("speculative_config"):
        chosen["speculative_config"] = _with_hub_id(draft)
    if model.adapters or settings.takes_adapters_later:
        chosen |= _lora(settings, model, chosen)
    chosen |= gpu_fit.options(settings, model, chosen)
    return _fork_safe_fusion(settings, chosen) | chosen


def _with_hub_id(draft: dict[str, Any]) -> dict[str, Any]:
    """Split a draft model's Hub address into the plain id and the revision that vLLM takes."""
    name = str(draft.get("model") or "")
    found = hub_address.parse(name, draft.get("revision"), "the draft model")
    if not found or found[0] == name or os.path.exists(name):
        return draft
    return draft | {"model": found[0], "revision": found[1]}


def arguments(chosen: dict[str, Any]) -> list[str]:
    """Write these options as a command line for vLLM's parser."""
    result = []
    for name, value in chosen.items():
        flag = "--" + name.replace("_", "-")
        kind = table.load().options[name].kind
        if kind == "boolean":
            result.append(flag if value else f"--no-{flag[2:]}")
        elif kind == "switch":
            result += [flag] if value else []
        elif kind == "repeated":
            result += [f"{flag}={item}" for item in value]
        elif kind == "items":
            result += [flag, *value] if value else []
        elif kind == "json" or isinstance(value, dict):
            result.append(f"{flag}={json.dumps(value)}")
        else:
            # Without the `=`, argparse would take a value such as `-0.5` for a flag.
            result.append(f"{flag}={value}")
    return result


def require_fit(settings: Settings, model: Model) -> None:
    """Refuse a model that cannot fit on this machine's GPUs, before its weights are downloaded."""
    gpu_fit.require_fit(settings, model, options(settings, model))


def fits_in_page_cache(model: Model) -> bool:
    return sum(model.weights.values()) < 0.8 * memory.available()


def _defaults(settings: Settings, model: Model) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "max_model_len": -1,  # The longest that fits in memory.
        "tensor_parallel_size": 1,
        "dtype": hardware.dtype(settings, model.config),
    }
    if hardware.on_network_storage(model.folder) and not model.config.get("quantization_config"):
        # By default vLLM maps the files and reads small pieces, which is slow over a network.
        strategy = "prefetch" if fits_in_page_cache(model) else "eager"
        defaults["safetensors_load_strategy"] = strategy
    if any(name.startswith("consolidated") for name in model.weights):
        # vLLM recognizes Mistral's format by the weight files, which `check` does not download.
        if (model.folder / "params.json").is_file():
            defaults["config_format"] = "mistral"
        if any(map(any, map(model.tokenizer.glob, ("tekken.json", "tokenizer.model.v*")))):
            defaults["tokenizer_mode"] = "mistral"
    is_llama = model.config.get("architectures") == [_LLAMA] and table.vllm_release() >= (0, 35)
    if is_llama and model.config.get("model_type") not in table.load().model_types:
        # From 0.35 on, vLLM has transformers build a Llama. transformers cannot do so from a config
        # class that comes with the model, but vLLM's own Llama class can.
        defaults["model_class_overrides"] = {_LLAMA: f"vllm.model_executor.models.llama:{_LLAMA}"}
    if hardware.asks_for_a_quick_start(settings):
        # Unlike optimization level 0 alone, eager mode skips the JIT warm-up too.
        defaults["enforce_eager"] = True
    if hardware.on_cpu(settings):
        # Left alone, vLLM claims 92% of the machine's memory and compiles for a minute.
        if not hardware.asks_to_compile(settings):
            defaults["enforce_eager"] = True
        if model.config.get("kv_lora_rank"):
            # Models like DeepSeek give the rotary embedding a tensor of [tokens, heads, size].
            # vLLM's CPU kernel takes the heads for tokens, so use PyTorch's implementation.
            defaults["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
        defaults["kv_cache_memory_bytes"] = min(_CPU_KV_CACHE_BYTES, memory.available() // 4)
    return defaults


def _fork_safe_fusion(settings: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return an option that sets the size limit of fused all-reduces, for vLLM before 0.35.

    Without the option, vLLM looks the limit up. That imports FlashInfer, which initializes CUDA and
    so breaks the engine's fork.
    """
    gpus = hardware.gpus(settings)
    if not gpus or table.vllm_release() >= (0, 35):
        return {}
    limit = FUSION_LIMITS.get(gpus[0].capability, {}).get(chosen["tensor_parallel_size"])
    passes = {"pass_config": {"fi_allreduce_fusion_max_size_mb": limit}}
    return {"compilation_config": passes} if limit else {}


def _lora(settings: Settings, model: Model, chosen: dict[str, Any]) -> dict[str, Any]:
    limits = lora_limits(settings, [adapter.rank for adapter in model.adapters], chosen)
    modules = [
        {"name": adapter.name, "path": str(adapter.folder)}
        | ({"is_3d_lora_weight": True} if adapter.is_3d_lora_weight else {})
        for adapter in model.adapters
    ]
    return limits | {"lora_modules": [json.dumps(module) for module in modules]}
