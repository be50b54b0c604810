"""Find out which release of transformers tokenized a model's training data."""

import contextlib
from typing import NamedTuple

from worker.errors import StartupError
from worker.model import records
from worker.model.resolve import Model
from worker.settings import Settings
from worker.tokenization import saved_ids


class Release(NamedTuple):
    # Whether to keep the tokenizer as transformers 5 loads it, whatever its files say.
    rebuilds: bool = False
    # What suggests that transformers 5 trained the model, if that is possible but not certain.
    sign_of_5: str = ""


def find(settings: Settings, model: Model) -> Release:
    """Go by TOKENIZE_AS, else by the model's training record, else by the tokenizer's files."""
    if settings.tokenize_as != "auto":
        return Release(rebuilds=settings.tokenize_as == "5")
    if saved_ids.saved_by(model.tokenizer) == 5:
        return Release()
    if path := model.record_path:
        with contextlib.suppress(StartupError):  # Replaying the record reports the error.
            if version := records.read(path).libraries.get("transformers"):
                return Release(rebuilds=not version.startswith("4."))
    # peft writes its version from 0.18 on, and no earlier peft works with transformers 5.
    if model.base_name:
        is_unsure = "peft_version" in model.adapter_config and not model.has_own_tokenizer
        return Release(sign_of_5="the adapter has no tokenizer of its own" if is_unsure else "")
    version = str(model.config.get("transformers_version") or "4.")
    is_old = version[0] in "234"
    return Release(sign_of_5="" if is_old else f"transformers {version} saved the model")
