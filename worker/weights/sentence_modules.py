"""Read `modules.json`, the list of steps by which sentence-transformers embeds a text."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker.errors import ModelError
from worker.storage import files

# For this architecture vLLM returns logits for each token, and never one vector for a text.
MASKED_BERT = "BertForMaskedLM"


def listed(folder: Path) -> list[tuple[str, Path]]:
    """Return the class name and folder of each sentence-transformers module in `modules.json`."""
    if not (file := folder / "modules.json").is_file():
        return []
    try:
        return [
            (module["type"].rpartition(".")[2], folder / module["path"])
            for module in json.loads(file.read_text(encoding="utf-8"))
            if module["type"].startswith("sentence_transformers.")
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{file} is not a list of modules: {error}.",
            "Save it as plain UTF-8, or fetch it again.",
        ) from None


def wants_vectors(folder: Path, options: Mapping[str, Any]) -> bool:
    """Whether the model's files or vLLM's `options` ask for one dense vector for each text."""
    asked = options.get("pooler_config") or {}
    if "task" in asked:
        return bool(asked["task"] == "embed")
    if {"pooling_type", "seq_pooling_type"} & set(asked):
        return True
    modules = dict(listed(folder))
    return "Pooling" in modules if modules else options.get("convert") == "embed"


def weight_files(listing: Mapping[str, int]) -> list[str]:
    """Return the weight files of the modules in subfolders, such as 2_Dense/model.safetensors."""
    is_module = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)").fullmatch
    return sorted(filter(is_module, listing))


def differ(adapter: Path, base: Path) -> bool:
    """Whether an adapter lists modules of its own that give other vectors than its base's."""

    def steps(folder: Path) -> list[object]:
        modules = listed(folder)
        limit = files.read_json(folder / "sentence_bert_config.json").get("max_seq_length")
        modes = [pooling_modes(path) for kind, path in modules if kind == "Pooling"]
        return [[kind for kind, _ in modules], modes, limit]

    if not (own := dict(listed(adapter))):
        return False
    return "Dense" in own or steps(adapter) != steps(base)  # Training changes a Dense module too.


def pooling_modes(folder: Path) -> list[str]:
    """Return the modes that the Pooling module in `folder` names, such as "mean" or "cls"."""
    config = files.read_json(folder / "config.json")
    flags = [key for key in config if key.startswith("pooling_mode_") and config[key] is True]
    named = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
    modes = [named] if isinstance(named, str) else named
    return [re.sub(r"_tokens?$", "", mode) for mode in modes]
