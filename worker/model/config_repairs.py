"""Repair a config.json that has numbers of the wrong type, or that states its RoPE twice."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_WHOLE = re.compile(
    r"(original_)?max_position_embeddings|num_\w+s|\w+_size|head_dim|sliding_window"
)
_REAL = re.compile(r"rope_theta|factor|\w+_factor|\w+_eps(ilon)?")


def repaired(config: Config) -> tuple[Config, list[str]]:
    """Return a corrected copy of `config`, and a description of each repair."""
    config = copy.deepcopy(config)
    repairs = list(_correct_types(config))
    saved_by_4 = str(config.get("transformers_version")).startswith("4.")
    return config, repairs + list(_unite_rope(config.get("text_config") or config, saved_by_4))


def rope_of(config: Mapping[str, Any]) -> Config:
    """Return the RoPE parameters in one form, whichever release of transformers wrote them."""
    new = config.get("rope_parameters") or {}
    # Gemma 3 has parameters for each kind of layer, and the old keys are those of full attention.
    rope = {"rope_theta": config.get("rope_theta")} | (new.get("full_attention") or new)
    rope |= config.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return {key: value for key, value in rope.items() if value is not None}


def _correct_types(config: Config) -> Iterator[str]:
    """Turn "2.0" into 2.0, and 2048.0 into 2048, where transformers and vLLM need that type."""
    for key, value in config.items():
        if isinstance(value, dict) and (key in ROPE_KEYS or key.endswith("_config")):
            yield from _correct_types(value) if key != "quantization_config" else ()
        elif isinstance(value, str | float):
            with contextlib.suppress(ValueError):
                if _WHOLE.fullmatch(key) and float(value).is_integer():
                    config[key] = int(float(value))
                elif _REAL.fullmatch(key):
                    config[key] = float(value)
            if type(config[key]) is not type(value):
                yield f"writing {key} as {config[key]} and not as {value!r}"


def _unite_rope(config: Config, saved_by_4: bool) -> Iterator[str]:
    """Leave one statement of the RoPE parameters, if the config has two that differ.

    transformers 4 reads `rope_theta` and `rope_scaling`, and saves `rope_parameters` unread.
    transformers 5 reads `rope_parameters`, unless there is a `rope_scaling`, which replaces all of
    it, the base frequency included.
    """
    new = config.get("rope_parameters")
    old = {key: config[key] for key in ROPE_KEYS[:2] if config.get(key)}
    if not (isinstance(new, dict) and old):
        return
    by_5, by_4 = rope_of({"rope_parameters": new}), rope_of(old)
    both = f"where it states both {old} and rope_parameters={new}"
    other_theta = by_4.get("rope_theta") != by_5.get("rope_theta")
    # transformers 4 always saves both of its keys. A config that lacks one was written by hand.
    if saved_by_4 and "rope_theta" in old and ("rope_scaling" in config or other_theta):
        if by_4 != by_5:
            del config["rope_parameters"]
            yield f"using the first, which transformers 4 trained with, {both}"
    elif "rope_theta" in new:
        united = new | (
            rope_of({"rope_scaling": old["rope_scaling"]}) if "rope_scaling" in old else {}
        )
        if united != new or other_theta:
            for key in old:
                del config[key]
            config["rope_parameters"] = united
            yield f"using {united}, {both}"
