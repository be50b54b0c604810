"""Read `modules.json`, the list of steps by which sentence-transformers embeds a text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker.errors import ModelError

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
