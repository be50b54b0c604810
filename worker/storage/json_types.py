"""Check the types of values in a model's JSON files, so that an error can name a wrong one."""

from pathlib import Path
from types import NoneType
from typing import Any

from worker.errors import ModelError, excerpt

_NUMBER = (int, float)
_WORDS = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "an object"}

# `key.*` stands for each item of a list, or each value of an object.
_TYPES: dict[str, dict[str, tuple[type, ...]]] = {
    "adapter_config.json": {
        "r": (int,),
        "lora_alpha": _NUMBER,
        "rank_pattern": (dict, NoneType),
        "rank_pattern.*": (int,),
        "alpha_pattern": (dict, NoneType),
        "alpha_pattern.*": _NUMBER,
        "base_model_name_or_path": (str, NoneType),
        "revision": (str, NoneType),
        "peft_type": (str, NoneType),
        "task_type": (str, NoneType),
        "target_modules": (list, str, NoneType),
        "modules_to_save": (list, NoneType),
        "modules_to_save.*": (str,),
    },
    "config.json": {
        "architectures": (list, NoneType),
        "architectures.*": (str,),
        "model_type": (str, NoneType),
        "auto_map": (dict, NoneType),
        "quantization_config": (dict, NoneType),
        "text_config": (dict, NoneType),
        "speculators_config": (dict, NoneType),
    },
    "tokenizer_config.json": {
        "added_tokens_decoder": (dict,),
        "added_tokens_decoder.*": (dict,),
        "auto_map": (dict, list, NoneType),
        "tokenizer_class": (str, NoneType),
        "chat_template": (str, list, dict, NoneType),
    },
    "generation_config.json": {"eos_token_id": (int, list, NoneType), "eos_token_id.*": (int,)},
    ".index.json": {"weight_map": (dict,), "weight_map.*": (str,)},
}


def check(path: Path, content: dict[str, Any]) -> None:
    """Raise `ModelError` if a known key in the JSON file at `path` has the wrong type."""
    kind = ".index.json" if path.name.endswith(".index.json") else path.name
    for pattern, types in _TYPES.get(kind, {}).items():
        key, _, inner = pattern.partition(".")
        if key not in content:
            continue
        for value in _items(content[key]) if inner else [content[key]]:
            if not isinstance(value, types):
                shown = "null" if value is None else excerpt(value)
                wanted = " or ".join(_WORDS[one] for one in types if one in _WORDS)
                raise ModelError(
                    f'"{key}" in {path} {"holds" if inner else "is"} {shown}, not {wanted}.',
                    "Correct it, or save the model again.",
                )


def _items(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
