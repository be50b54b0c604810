"""Read what a tokenizer's JSON files declare, without loading the tokenizer."""

from pathlib import Path

from worker.config import table
from worker.storage import files


def class_references(folder: Path) -> list[str]:
    """Return each `module.Class` that `auto_map` names for the tokenizer, the slow class first."""
    code = files.read_json(folder / "tokenizer_config.json").get("auto_map") or {}
    named = code.get("AutoTokenizer") if isinstance(code, dict) else code
    return list(filter(None, [named] if isinstance(named, str) else named or []))


def custom_tokenizer(folder: Path) -> str | None:
    """Return the `module.Class` of a tokenizer that only the model's own code provides, or None.

    If the model has a slow and a fast class, this is the fast one.
    """
    if not (references := class_references(folder)):
        return None
    declared = files.read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    name = (declared or references[-1].rpartition(".")[2]).removesuffix("Fast")
    return None if name in table.load().tokenizer_classes else str(references[-1])


def declared_tokens(folder: Path) -> dict[str, int]:
    """Return the added tokens that a tokenizer's config files list, with their ids."""
    decoder = files.read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    listed = {token["content"]: int(number) for number, token in decoder.items()}
    return listed or files.read_json(folder / "added_tokens.json")
