"""What a tokenizer's JSON files declare, read without loading the tokenizer."""

from pathlib import Path

from worker.config import table
from worker.storage import files


def custom_tokenizer(folder: Path) -> str | None:
    """The `module.Class` of a tokenizer that only the model's own code provides."""
    config = files.read_json(folder / "tokenizer_config.json")
    code = config.get("auto_map") or {}
    references = code.get("AutoTokenizer") if isinstance(code, dict) else code
    references = [references] if isinstance(references, str) else references or []
    reference = next(filter(None, reversed(references)), None)  # The fast one, if there are two.
    if not reference:
        return None
    declared = config.get("tokenizer_class") or reference.rpartition(".")[2]
    built_in = declared.removesuffix("Fast") in table.load().tokenizer_classes
    return None if built_in else str(reference)


def declared_tokens(folder: Path) -> dict[str, int]:
    """The added tokens that a tokenizer's config files list, with their ids."""
    decoder = files.read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    listed = {token["content"]: int(number) for number, token in decoder.items()}
    return listed or files.read_json(folder / "added_tokens.json")
