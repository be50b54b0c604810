"""Derive the vLLM options that change a model's size: the LoRA limits and RoPE scaling.

`llm-worker plan` and a start both use these functions, so that they size the same model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from worker.config import table
from worker.settings import Settings
from worker.sizing import shape

_RUNTIME_ADAPTER_RANK = 64
_ON_DEMAND_ADAPTERS = 16


def lora_limits(
    settings: Settings, ranks: Sequence[int], chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options that turn on LoRA with limits high enough for adapters of these `ranks`.

    `chosen` holds the engine options so far. A limit in it that is too low is increased, since it
    may only be a default of RunPod's console.
    """
    rank = max([*ranks, chosen.get("max_lora_rank", 1)])
    if settings.takes_adapters_later and "max_lora_rank" not in chosen:
        rank = max(rank, _RUNTIME_ADAPTER_RANK)
    allowed = map(int, table.load().options["max_lora_rank"].choices)
    # Each adapter slot costs GPU memory. Adapters without a slot wait in CPU memory.
    slots = chosen.get("max_loras", 4 if settings.takes_adapters_later else 1)
    slots = max(slots, min(len(ranks), 8))
    in_memory = chosen.get("max_cpu_loras", 0)
    if settings.lora_source:
        in_memory = max(in_memory or len(ranks) + _ON_DEMAND_ADAPTERS, len(ranks) + 1)
    return {
        "enable_lora": True,
        "max_lora_rank": min(choice for choice in allowed if choice >= max(rank, 8)),
        "max_loras": slots,
        "max_cpu_loras": max(in_memory, slots, len(ranks)),
    }


def rope(settings: Settings, model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the HF_OVERRIDES that express ROPE_SCALING and ROPE_FACTOR, or {} if neither is set.

    vLLM replaces a top-level `rope_parameters` completely, so the result repeats the model's base
    frequency (`rope_theta`) and the RoPE parameters in the user's own HF_OVERRIDES.
    """
    if not (settings.rope_scaling or settings.rope_factor):
        return {}
    config = shape.text_config(model_config)
    given = settings.rope_scaling or "linear"
    rope: dict[str, Any] = dict(given) if isinstance(given, dict) else {"rope_type": given.lower()}
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    if settings.rope_factor:
        rope.setdefault("factor", settings.rope_factor)
    overrides = shape.text_config(settings.engine.get("hf_overrides", {}))
    overridden = overrides.get("rope_parameters") or overrides.get("rope_scaling") or {}
    rope = {"factor": 1.0} | overridden | rope
    for place in (overrides, config.get("rope_parameters") or {}, config):
        if theta := place.get("rope_theta"):
            rope.setdefault("rope_theta", theta)
    override = {"rope_parameters": rope}
    return {"text_config": override} if "text_config" in model_config else override
