"""Compare the files that an adapter brings of its own with those of its base.

vLLM and peft read only an adapter's tensors and adapter_config.json. Its other files were saved
from the model in training, so they count wherever the base's do.
"""

import re
from pathlib import Path
from typing import Any

from worker.log import logger
from worker.model import config_repairs
from worker.storage import files
from worker.storage.source import Source
from worker.tokenization import tokenizer_files
from worker.weights import check_result, merge

_PROCESSORS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# The keys of config.json that change the answers without changing any tensor's shape.
_MODEL_KEYS = """rms_norm_eps layer_norm_eps sliding_window hidden_act attn_logit_softcapping
    final_logit_softcapping""".split()
_HEAD_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id")
# Trainers such as LLaVA's and LongLoRA's save further trained tensors in these files.
_FURTHER_WEIGHTS = re.compile(
    r"(non_lora_trainables|trainable_params|mm_projector|new_embeddings)\.\w+"
)


def config_changes(adapter: Source, base: dict[str, Any]) -> dict[str, Any]:
    """Return the values in which the adapter's config.json differs from `base`, its base's config.

    They belong into the config of the text model. A value of None removes its key.
    """
    own = config_repairs.repaired(adapter.json("config.json"))[0]
    if own.get("model_type") != base.get("model_type"):
        return {}
    own, base = (one.get("text_config") or one for one in (own, base))
    keys = [key for key in _MODEL_KEYS if own.get(key) and base.get(key)]
    if merge.auto_class(adapter.json("adapter_config.json")):
        keys += [key for key in _HEAD_KEYS if own.get(key) is not None]
    changes = {key: own[key] for key in keys if own[key] != base.get(key)}
    trained, stated = config_repairs.rope_of(own), config_repairs.rope_of(base)
    if "rope_theta" in trained and "rope_theta" in stated and trained != stated:
        changes |= {key: own.get(key) for key in config_repairs.ROPE_KEYS}
        changes |= {key: own[key] for key in ["max_position_embeddings"] if key in own}
    return changes


def other_processors(adapter: Source, base: Source) -> list[str]:
    """Return the names of the adapter's processor files, if they differ from the base's."""
    own, theirs = _processor_values(adapter), _processor_values(base)
    # A newer transformers writes more keys, so only those that both sides have are compared.
    differ = not theirs or any(own[key] != theirs[key] for key in own.keys() & theirs.keys())
    return [name for name in _PROCESSORS if name in adapter.listing and differ]


def _processor_values(source: Source) -> dict[tuple[str, str], Any]:
    """Return a processor's settings by part and key. transformers 5 saves all parts in one file."""
    images, whole, videos = map(source.json, _PROCESSORS)
    parts = {"image_processor": images, "feature_extractor": images, "video_processor": videos}
    parts = {name: whole.pop(name, None) or part for name, part in parts.items()} | {"": whole}
    pairs = (((name, key), part[key]) for name, part in parts.items() for key in part)
    return {key: value for key, value in pairs if not key[1].endswith(("_type", "_class"))}


def warn_of_further_weights(adapter: Source) -> None:
    if names := sorted(filter(_FURTHER_WEIGHTS.fullmatch, adapter.listing)):
        logger.warning(
            "The adapter %s comes with %s, which neither peft nor vLLM loads. If that holds "
            "trained tensors, merge the model with the trainer's own script.",
            adapter.name,
            ", ".join(names),
        )


def warn_if_shared(adapter: Source, base: Source, config: dict[str, Any], tokenizer: Path) -> None:
    """Warn of an adapter's files that cannot count, because other adapters share its base."""
    changes = {key: new for key, new in config_changes(adapter, config).items() if new is not None}
    ignored = [f"{key}={new} in its config.json" for key, new in changes.items()]
    ignored += [f"its {name}" for name in other_processors(adapter, base)]
    if own := _added_tokens(adapter.folder):
        shared = _added_tokens(tokenizer)
        if other := [token for token, number in own.items() if shared.get(token) != number]:
            ignored.append(f"its tokens {check_result.list_a_few(other)}")
    if ignored:
        logger.warning(
            "The adapter %s shares the files of %s, so these differences are ignored: %s. Serve it "
            "as MODEL_NAME to have them count.",
            adapter.name,
            base.name,
            "; ".join(ignored),
        )


def _added_tokens(folder: Path) -> dict[str, int]:
    if declared := tokenizer_files.declared_tokens(folder):
        return declared
    listed = files.read_json(folder / "tokenizer.json").get("added_tokens", ())
    return {token["content"]: token["id"] for token in listed}
