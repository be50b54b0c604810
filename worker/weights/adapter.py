"""Read a PEFT adapter's files and say whether vLLM's LoRA can express it."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.config import table
from worker.errors import ModelError, SettingsError
from worker.log import logger
from worker.settings import Settings
from worker.storage import files
from worker.storage.locations import locate
from worker.storage.source import Source
from worker.tokenization import chat_template
from worker.tokenization.tokenizer_files import declared_tokens
from worker.weights import headers
from worker.weights.model_check import TOWER

_UNMERGEABLE = """PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING ADAPTION_PROMPT CPT
    POLY XLORA""".split()
_BEYOND_LORA = """use_dora lora_bias layer_replication use_bdlora use_qalora
    trainable_token_indices""".split()
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_HEADS = ("classifier", "score")
_LORA_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b|\.(classifier|score)\.")
_EMBEDDING = re.compile(r"\b(embed_tokens|lm_head|wte|embed_in|embed_out|word_embeddings)\b")


@dataclass(frozen=True)
class Adapter:
    """An adapter that vLLM's LoRA serves."""

    name: str
    folder: Path
    rank: int
    is_3d_lora_weight: bool = False


def is_adapter(source: Source) -> bool:
    return "adapter_config.json" in source.listing


def locate_model(settings: Settings, **hub_options: bool) -> tuple[Source | None, Source]:
    """Locate what MODEL_NAME names, and return the adapter (or None) and the base model.

    A folder that holds both an adapter and a complete model counts as the complete model, unless
    BASE_MODEL or MERGE_ADAPTER is set. `hub_options` go to `locate`.
    """
    if not settings.model:
        raise SettingsError(
            "No model is set.",
            "Set MODEL_NAME (or HF_MODEL_ID) to a Hub id, a folder or an s3:// address.",
        )
    find = functools.partial(locate, settings, **hub_options)
    named = find(settings.model, settings.revision, settings.variable("model"))
    if not is_adapter(named):
        if settings.base_model:
            logger.warning("BASE_MODEL has no effect: %s is not an adapter.", named.name)
        return None, named
    has_model = "config.json" in named.listing and files.weights(named.folder, named.listing)
    if has_model and not (settings.base_model or settings.merge_adapter):
        logger.warning(
            "%s holds a whole model and an adapter; serving the whole model. Set BASE_MODEL "
            "to serve the adapter.",
            named.name,
        )
        return None, named
    config = config_of(named)
    if settings.base_model:
        return named, find(settings.base_model, settings.base_model_revision, "BASE_MODEL")
    remedy = "Set BASE_MODEL to a copy of the model that the adapter was trained on."
    if not (name := config.get("base_model_name_or_path")):
        raise ModelError(f"The adapter {named.name} does not name its base.", remedy)
    revision = settings.base_model_revision or config.get("revision")
    try:
        return named, find(name, revision, f"the base of {named.name}")
    except ModelError as error:
        raise ModelError(error.cause, f"{error.remedy} Or: {remedy}") from None


def config_of(source: Source) -> dict[str, Any]:
    if not is_adapter(source) or not files.adapter_weights(source.listing):
        raise ModelError(
            f"{source.name} ({source.variable}) is not a PEFT adapter: it needs "
            f"adapter_config.json and {' or '.join(files.ADAPTER_WEIGHTS)}.",
            "Give the folder that peft's save_pretrained wrote.",
        )
    config = source.json("adapter_config.json")
    method = "aLoRA" if config.get("alora_invocation_tokens") else config.get("peft_type")
    if method in (*_UNMERGEABLE, "aLoRA"):
        raise ModelError(
            f"{source.name} is a {method} adapter, which vLLM cannot serve and peft cannot merge.",
            "Train a LoRA adapter instead.",
        )
    return config


def rank_of(config: dict[str, Any]) -> int:
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def reasons_to_merge(source: Source, base: Path, *, alone: bool, towers: bool = False) -> list[str]:
    """What vLLM's LoRA cannot express. The weights count only if they are here.

    `alone` means that the adapter is the served model. It can then always be merged, so the
    doubtful cases are merged too. `towers` says that vLLM has been told to adapt the vision
    and audio layers, which it otherwise skips.
    """
    config = config_of(source)
    if (method := config.get("peft_type", "LORA")) != "LORA":
        return [f"the method {method}"]
    reasons = [feature for feature in _BEYOND_LORA if config.get(feature)]
    if count := _added_tokens(source.folder, base):
        reasons.append(f"{count} added tokens")
    if saved := [name for name in config.get("modules_to_save") or () if name not in _HEADS]:
        reasons.append(f"saved modules ({', '.join(saved)})")
    if config.get("bias", "none") != "none":
        reasons.append("trained biases")
    if (
        isinstance(init := config.get("init_lora_weights"), str)
        and init.lower() not in _PLAIN_INITS
    ):
        reasons.append(f"init_lora_weights={init}")
    if rank_of(config) > max(map(int, table.load().options["max_lora_rank"].choices)):
        reasons.append(f"rank {rank_of(config)}")
    if alone and config.get("task_type") not in (None, "CAUSAL_LM"):
        reasons.append(f"the task {config['task_type']}")
    if alone and config.get("target_parameters"):
        reasons.append("target_parameters")
    whole = [
        name
        for name in headers.adapter_names(source)
        if not _LORA_TENSOR.search(name)
        or (alone and _EMBEDDING.search(name))
        or (not towers and TOWER.search(name))
    ]
    return reasons or ([f"the tensor {whole[0]}"] if whole else [])


def require_plain(source: Source, base: Path, settings: Settings) -> None:
    """Refuse an adapter that cannot be served beside others."""
    towers = bool(settings.engine.get("enable_tower_connector_lora"))
    if reasons := reasons_to_merge(source, base, alone=False, towers=towers):
        raise ModelError(
            f"The adapter {source.name} ({source.variable}) has {', '.join(reasons)}, which "
            "vLLM's LoRA cannot express.",
            "Serve it as MODEL_NAME, where it is merged into its base.",
        )


def warn_of_own_template(source: Source, base: Path) -> None:
    own, shared = chat_template.find(source.folder), chat_template.find(base)
    if own and own.text != (shared and shared.text):
        logger.warning(
            "The chat template of the adapter %s is ignored: adapters share the model's. "
            "Serve it as MODEL_NAME, or set CHAT_TEMPLATE.",
            source.name,
        )


def request_defaults(folder: Path, settings: Settings) -> dict[str, Any]:
    """An adapter's generation_config.json as request fields. vLLM reads only the base's."""
    config = files.read_json(folder / "generation_config.json")
    if not config or not settings.repair_model:
        return {}
    ends = config.get("eos_token_id")
    stops = {"stop_token_ids": [ends] if isinstance(ends, int) else ends or []}
    if settings.engine.get("generation_config", "auto") != "auto":
        return stops
    config |= settings.engine.get("override_generation_config", {})
    # It replaces the base's as a whole, as it does in a merge.
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1}
    sampling = {key: n if config.get(key) is None else config[key] for key, n in neutral.items()}
    return stops | sampling | {"max_tokens": config.get("max_new_tokens")}


def _added_tokens(folder: Path, base: Path) -> int:
    ids, _ = _token_ids(folder)
    if not ids:
        return 0
    base_ids, complete = _token_ids(base)
    size = max(base_ids, default=-1) + 1
    if not complete:
        size = max(size, files.read_json(base / "config.json").get("vocab_size", 0))
    return sum(token >= size for token in ids) if size else 0


def _token_ids(folder: Path) -> tuple[set[int], bool]:
    """The ids that a tokenizer's JSON files name, and whether those are all that it has."""
    whole = files.read_json(folder / "tokenizer.json")
    vocabulary = whole.get("model", {}).get("vocab", {})
    ids = set(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))
    ids.update(token["id"] for token in whole.get("added_tokens", ()))
    ids.update(declared_tokens(folder).values())
    return ids, bool(whole)
