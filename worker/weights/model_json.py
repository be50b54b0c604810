"""Read a model's config.json, apply HF_OVERRIDES to it, and say how the weights are stored."""

import re
from collections.abc import Mapping
from typing import Any

from worker.storage.source import Source

# transformers turns these keys into config objects, even when they were saved without `model_type`.
_SUB_CONFIG = re.compile(r"(text|llm|language|vision|audio|thinker|talker|encoder|decoder)_config")
_WIDTHS = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}  # Bytes per value.


def read(source: Source, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's config with HF_OVERRIDES applied, or {} if the model has no config.

    A model in Mistral's format has params.json in place of config.json. `options` are vLLM's engine
    options.
    """
    config = source.json("config.json") or source.json("params.json")
    return config and with_overrides(config, options)


def with_overrides(config: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the `hf_overrides` of vLLM's `options` applied, if there are any."""
    overrides = options.get("hf_overrides")
    return overridden(config, overrides if isinstance(overrides, dict) else {})


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with `overrides` applied as `ModelConfig._apply_dict_overrides` does in vLLM.

    A sub-config such as `text_config` is updated recursively, including the dicts inside it. Any
    other value is replaced, even a dict such as `quantization_config` or `rope_parameters`.
    """
    sub_configs = {
        key: value
        for key, value in config.items()
        if isinstance(value, dict) and (_SUB_CONFIG.fullmatch(key) or "model_type" in value)
    }
    return {**config, **_updated(sub_configs, overrides)}


def _updated(old: Any, new: Any) -> Any:
    """Merge `new` into `old` recursively if both are dicts. Otherwise return `new`."""
    if not (isinstance(old, dict) and isinstance(new, Mapping)):
        return new
    return old | {key: _updated(old.get(key), value) for key, value in new.items()}


def quantization_of(config: dict[str, Any]) -> str | None:
    """Return the name of the checkpoint's quantization method, or None if it is not quantized."""
    quantization = config.get("quantization_config") or {}
    bnb = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    unnamed = "bitsandbytes" if bnb else quantization.get("quant_algo")
    return quantization.get("quant_method") or unnamed or None


def weight_bytes(files: Mapping[str, int], config: Mapping[str, Any], dtype: str | None) -> int:
    """Return the bytes that the tensors in `files` (names and sizes) take when loaded as `dtype`.

    The files' own size is returned if the model is quantized, or if `dtype` or the config's dtype
    is not a known float type.
    """
    stored = _WIDTHS.get(config.get("dtype") or config.get("torch_dtype") or "")
    if not stored or dtype not in _WIDTHS or config.get("quantization_config"):
        return sum(files.values())
    return sum(files.values()) * _WIDTHS[dtype] // stored
