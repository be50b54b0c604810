"""What config.json says about the weights, once HF_OVERRIDES has been applied to it."""

from collections.abc import Mapping
from typing import Any


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM applies HF_OVERRIDES: the language model's config is updated, not replaced."""
    inner = {
        key: config[key] | overrides[key]
        for key in ("text_config", "llm_config")
        if isinstance(config.get(key), dict) and isinstance(overrides.get(key), dict)
    }
    return {**config, **overrides, **inner}


def quantization_of(config: dict[str, Any]) -> str | None:
    quantization = config.get("quantization_config") or {}
    bnb = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    unnamed = "bitsandbytes" if bnb else quantization.get("quant_algo")
    return quantization.get("quant_method") or unnamed or None


_WIDTHS = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}


def weight_bytes(files: Mapping[str, int], config: Mapping[str, Any], dtype: str | None) -> int:
    """The size of these files' tensors in `dtype`; in any other than a float type, as stored."""
    stored = _WIDTHS.get(config.get("dtype") or config.get("torch_dtype") or "")
    if not stored or dtype not in _WIDTHS or config.get("quantization_config"):
        return sum(files.values())
    return sum(files.values()) * _WIDTHS[dtype] // stored
