"""Repair a model's configs where they contradict each other, or else warn of it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from worker.config import table
from worker.errors import ModelError
from worker.log import logger
from worker.model import adapter_files, config_repairs
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.tokenization import chat_template
from worker.weights import repair, weight_files

# The keys of generation_config.json that vLLM does not read, with the values that do nothing.
_UNREAD = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "typical_p": 1}
_UNREAD |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "stop_strings", "sequence_bias"), 0)


def repair_configs(settings: Settings, base: Source, adapter: Source | None) -> None:
    """Point `base` at a copy with corrected configs, if it or the served `adapter` needs one."""
    if settings.engine.get("hf_config_path"):
        return
    config, repairs = config_repairs.repaired(base.json("config.json"))
    if not settings.repair_model:
        if mistyped := [one for one in repairs if one.startswith("writing")]:
            cause = f"The config.json of {base.name} loads only after {mistyped[0]}."
            raise ModelError(cause, "Unset REPAIR_MODEL, or correct the file.")
        for one in repairs:
            logger.warning("REPAIR_MODEL is off, so %s is not repaired by %s.", base.name, one)
        return
    contents: dict[str, bytes | None] = {}
    if adapter and config:
        text = config.get("text_config") or config
        for key, value in adapter_files.config_changes(adapter, config).items():
            old = text.pop(key, None)
            if value is not None:
                text[key] = value
                repairs.append(f"taking {key}={value} from the adapter's config.json, not {old}")
        for name in adapter_files.other_processors(adapter, base):
            contents[name] = (adapter.folder / name).read_bytes()
            repairs.append(f"taking the adapter's {name}")
    if repairs:
        logger.warning("Repaired %s in the cache by %s.", base.name, " and by ".join(repairs))
        contents["config.json"] = json.dumps(config, indent=2).encode()
        weights = weight_files.weight_names(base, settings)
        repair.apply(settings, base, weights, key="configs", contents=contents)


def warn(settings: Settings, named: Source, config: dict[str, Any], tokenizer: Path) -> None:
    """Log each contradiction that has no plain repair. `named` is the source in MODEL_NAME."""
    found = [*_in_the_config(config), *_in_the_tokenizer(settings, tokenizer, config)]
    is_overridden = {"override_generation_config", "generation_config"} & settings.engine.keys()
    if not is_overridden and not config.get("is_encoder_decoder"):
        found += _in_the_generation_config(named.json("generation_config.json"))
    for text in found:
        logger.warning("%s %s", named.name, text)


def warn_of_unread_ends(name: str, config: dict[str, Any], folder: Path, known: set[Any]) -> None:
    """Warn if config.json lists an end token at which no answer ends.

    `folder` has the served generation_config.json. `known` has the tokenizer's and the template's
    end tokens.
    """
    listed = _as_set(files.read_json(folder / "generation_config.json").get("eos_token_id"))
    if listed and (unread := _as_set(config.get("eos_token_id")) - listed - known):
        logger.warning(
            "%s gives the end tokens %s in config.json and %s in generation_config.json. Answers "
            "end only at the latter, and at the tokenizer's; correct that file if they run on.",
            name,
            sorted(unread),
            sorted(listed),
        )


def _as_set(ids: Any) -> set[int]:
    return {one for one in (ids if isinstance(ids, list) else [ids]) if isinstance(one, int)}


def _in_the_config(config: dict[str, Any]) -> Iterator[str]:
    def family(name: str) -> str:
        return re.sub(r"[_-]", "", name.lower()).removesuffix("text")

    kind, families = config.get("model_type") or "", set(map(family, table.load().model_types))
    for architecture in (config.get("architectures") or ())[:1]:
        built = family(re.split(r"For[A-Z]|LMHead|Model$", architecture)[0])
        if built != family(kind) and {built, family(kind)} <= families:
            yield (
                f"has the architecture {architecture} and the model_type {kind}. vLLM builds the "
                "first, and transformers' Auto classes the second; correct config.json if training "
                "used the second."
            )
    labels, numbers = config.get("id2label") or {}, config.get("label2id") or {}
    are_distinct = len(set(labels.values())) == len(labels)
    if are_distinct and any(str(numbers.get(label, at)) != at for at, label in labels.items()):
        yield f"has id2label={labels} and label2id={numbers}. The labels are the first."


def _in_the_tokenizer(settings: Settings, folder: Path, model: dict[str, Any]) -> Iterator[str]:
    def text(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    config = files.read_json(folder / "tokenizer_config.json")
    special = files.read_json(folder / "special_tokens_map.json")
    for role in ("bos_token", "eos_token"):
        first, second = text(config.get(role)), text(special.get(role))
        if first and second and first != second:
            used = first if "added_tokens_decoder" in config else second
            yield (
                f"has the {role} {first} in tokenizer_config.json and {second} in "
                f"special_tokens_map.json. It is served with {used}."
            )
    # A multimodal model's processor and tokenizer may each have a template of their own.
    if settings.chat_template or "vision_config" in model:
        return
    served, other = chat_template.find(folder), config.get("chat_template")
    if served and served.file and isinstance(other, str) and other.strip() != served.text.strip():
        yield (
            f"has two chat templates that differ. That in {chat_template.FILE} is served, and that "
            "in tokenizer_config.json is not; CHAT_TEMPLATE chooses another."
        )


def _in_the_generation_config(config: dict[str, Any]) -> Iterator[str]:
    if config.get("do_sample") is False and config.get("temperature") not in (None, 0, 1):
        yield (
            f"has do_sample=false and temperature={config['temperature']} in "
            "generation_config.json. vLLM samples at that temperature, while transformers would "
            "not sample; for that, set "
            """OVERRIDE_GENERATION_CONFIG='{"temperature": 0}'."""
        )
    if unread := [key for key, idle in _UNREAD.items() if config.get(key) and config[key] != idle]:
        yield f"sets {', '.join(unread)} in generation_config.json, which vLLM does not apply."
