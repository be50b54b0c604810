"""How much room a model takes, from its config and its tensor headers. Needs no torch or vLLM."""

from collections.abc import Mapping
from typing import Any

_WIDTHS = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}


def weight_bytes(files: Mapping[str, int], config: Mapping[str, Any], dtype: str | None) -> int:
    """The size of these files' tensors in `dtype`; in any other than a float type, as stored."""
    stored = _WIDTHS.get(config.get("dtype") or config.get("torch_dtype") or "")
    if not stored or dtype not in _WIDTHS or config.get("quantization_config"):
        return sum(files.values())
    return sum(files.values()) * _WIDTHS[dtype] // stored
