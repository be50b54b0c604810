"""Find a PEFT adapter's base model, and decide whether vLLM's LoRA can serve the adapter."""

import dataclasses
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.config import table
from worker.errors import ModelError, SettingsError
from worker.log import logger
from worker.settings import Settings
from worker.storage import files, locations
from worker.storage.source import Source
from worker.tokenization import chat_template, tokenizer_files
from worker.weights import (
    check_result,
    headers,
    mixed_folder,
    model_check,
    repair,
    sentence_modules,
    weight_files,
)

# PEFT methods that vLLM cannot serve and peft cannot merge.
_UNMERGEABLE = """PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING ADAPTION_PROMPT CPT
    POLY XLORA""".split()
# Keys of adapter_config.json that turn on a feature which vLLM's LoRA lacks.
_BEYOND_LORA = """use_dora lora_bias layer_replication use_bdlora use_qalora
    trainable_token_indices""".split()
# These values of `init_lora_weights` need no merge. Others, such as PiSSA, change the weights of
# the base model when peft loads the adapter.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_UNSURE = (
    "Cannot tell whether the adapter is merged into it. If it is not, set BASE_MODEL to the value "
    "of MODEL_NAME."
)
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

    A folder may hold both an adapter and a complete model. Unless BASE_MODEL is set, that model is
    the adapter's base, or is served alone if the adapter is merged into it. `hub_options` go to
    `locate`.
    """
    if not settings.model:
        raise SettingsError(
            "No model is set.",
            "Set MODEL_NAME (or HF_MODEL_ID) to a Hub id, a folder or an s3:// address.",
        )

    def find(name: str, revision: str | None, variable: str) -> Source:
        return locations.locate(settings, name, revision, variable, **hub_options)

    named = find(settings.model, settings.revision, settings.variable("model"))
    if not is_adapter(named):
        if settings.base_model:
            logger.warning("BASE_MODEL has no effect: %s is not an adapter.", named.name)
        return None, named
    has_model = "config.json" in named.listing and files.weights(named.folder, named.listing)
    # The base install has no numpy to tell with. It only plans, and the sizes are the same, unless
    # MERGE_ADAPTER asks for a merge, which needs more memory and disk.
    only_plans = hub_options.get("config_only") or not importlib.util.find_spec("numpy")
    if has_model and not settings.base_model and not (only_plans and settings.merge_adapter):
        if only_plans:
            return None, named
        is_merged = (
            _is_merged_beside(settings, named) if files.adapter_weights(named.listing) else True
        )
        if is_merged is False:
            logger.warning(
                "%s holds an adapter and its base; serving the adapted model.", named.name
            )
            return named, dataclasses.replace(named)
        if not settings.merge_adapter:
            found = "The adapter is merged into it." if is_merged else _UNSURE
            logger.warning(
                "%s holds a whole model and an adapter; serving the whole model. %s",
                named.name,
                found,
            )
            return None, named
    config = config_of(named)
    if settings.base_model:
        return named, find(settings.base_model, settings.base_model_revision, "BASE_MODEL")
    remedy = "Set BASE_MODEL to a copy of the model that the adapter was trained on."
    if not (name := config.get("base_model_name_or_path")):
        raise ModelError(f"The adapter {named.name} does not name its base.", remedy)
    own_revision = None if settings.base_model_revision else config.get("revision")
    # Unsloth used to write its own name there, to mark the adapters that it had trained.
    if own_revision == "unsloth" and settings.repair_model:
        logger.warning("Ignoring the revision 'unsloth' that %s gives for its base.", named.name)
        own_revision = None
    revision = settings.base_model_revision or own_revision
    try:
        return named, find(name, revision, f"the base of {named.name}")
    except ModelError as error:
        if own_revision and repr(own_revision) in str(error):
            raise ModelError(
                f"{error.cause} The revision {own_revision!r} comes from adapter_config.json.",
                f"Set BASE_MODEL_REVISION=main, or to the commit used in training. Or: {remedy}",
            ) from None
        raise ModelError(error.cause, f"{error.remedy} Or: {remedy}") from None


def _is_merged_beside(settings: Settings, source: Source) -> bool | None:
    """Whether the adapter in `source` is merged into the weights beside it. None if unknown."""
    name = source.json("adapter_config.json").get("base_model_name_or_path")
    is_its_own_base = name == source.name or (
        name and Path(name).resolve() == source.folder.resolve()
    )

    def find_base() -> Source | None:
        impatient = settings.model_copy(update={"download_retry_window": 0})
        if is_its_own_base or not name:
            return None
        return locations.locate(impatient, name, None, "the base")

    weights = [
        *files.weights(source.folder, source.listing),
        *files.adapter_weights(source.listing),
    ]
    present = [one for one in weights if one in source.listing]
    key = check_result.key(settings, "adapter beside weights", repair.identity(source, present))
    if stored := check_result.stored(settings, key):
        return not stored.needs_merge
    if (is_merged := mixed_folder.is_merged(source, find_base)) is not None:
        check_result.store(settings, key, check_result.CheckResult(needs_merge=not is_merged))
    return False if is_merged is None and is_its_own_base else is_merged


def config_of(source: Source) -> dict[str, Any]:
    """Return adapter_config.json. Raises if `source` is not an adapter that can be served."""
    if not is_adapter(source) or not files.adapter_weights(source.listing):
        raise ModelError(
            f"{source.name} ({source.variable}) is not a PEFT adapter: it needs "
            f"adapter_config.json and {' or '.join(files.ADAPTER_WEIGHTS)}.",
            weight_files.suggest_inner(source, ("adapter_config.json",))
            or "Give the folder that peft's save_pretrained wrote.",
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
    """Return the highest LoRA rank of any layer in this adapter_config.json."""
    return int(max([config.get("r", 8), *(config.get("rank_pattern") or {}).values()]))


def reasons_to_merge(source: Source, base: Path, *, alone: bool, towers: bool = False) -> list[str]:
    """List the adapter's features that vLLM's LoRA cannot express. Any one calls for a merge.

    The tensors' names are taken into account only if they can be read without a download. `alone`
    means that the adapter is the served model. A merge is then always possible, so features that
    vLLM might get wrong are listed too. `towers` means that vLLM has been told to adapt the vision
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
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
        reasons.append(f"init_lora_weights={init}")
    if rank_of(config) > max(map(int, table.load().options["max_lora_rank"].choices)):
        reasons.append(f"rank {rank_of(config)}")
    if alone and config.get("task_type") not in (None, "CAUSAL_LM"):
        reasons.append(f"the task {config['task_type']}")
    if sentence_modules.differ(source.folder, base):
        reasons.append("its own pooling (modules.json)")
    if alone and config.get("target_parameters"):
        reasons.append("target_parameters")
    unsupported = [
        name
        for name in headers.adapter_names(source)
        if not _LORA_TENSOR.search(name)
        or (alone and _EMBEDDING.search(name))
        or (not towers and model_check.TOWER.search(name))
    ]
    return reasons or ([f"the tensor {unsupported[0]}"] if unsupported else [])


def require_plain(source: Source, base: Path, settings: Settings) -> None:
    """Raise if the adapter needs a merge, which is impossible when the base model is shared."""
    towers = bool(settings.engine.get("enable_tower_connector_lora"))
    if reasons := reasons_to_merge(source, base, alone=False, towers=towers):
        raise ModelError(
            f"The adapter {source.name} ({source.variable}) has {', '.join(reasons)}, which "
            "vLLM's LoRA cannot express.",
            "Serve it as MODEL_NAME, where it is merged into its base.",
        )


def warn_of_own_template(source: Source, base: Path) -> None:
    """Warn if an adapter in LORA_MODULES has another chat template than the model in `base`."""
    own, shared = chat_template.find(source.folder), chat_template.find(base)
    if own and own.text != (shared and shared.text):
        logger.warning(
            "The chat template of the adapter %s is ignored: adapters share the model's. "
            "Serve it as MODEL_NAME, or set CHAT_TEMPLATE.",
            source.name,
        )


def request_defaults(folder: Path, settings: Settings) -> dict[str, Any]:
    """Return the adapter's generation_config.json as default fields for its requests.

    vLLM reads only the base model's file, so the adapter's values have to be sent with each
    request.
    """
    config = files.read_json(folder / "generation_config.json")
    if not config or not settings.repair_model:
        return {}
    ends = config.get("eos_token_id")
    stops = {"stop_token_ids": [ends] if isinstance(ends, int) else ends or []}
    if settings.engine.get("generation_config", "auto") != "auto":
        return stops
    config |= settings.engine.get("override_generation_config", {})
    # The adapter's file replaces the base model's completely, as it does in a merge. A parameter
    # that the adapter leaves out therefore gets its neutral value and not the base model's.
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1}
    sampling = {key: n if config.get(key) is None else config[key] for key, n in neutral.items()}
    return stops | sampling | {"max_tokens": config.get("max_new_tokens")}


def _added_tokens(folder: Path, base: Path) -> int:
    """Count the adapter's tokens whose ids lie beyond the vocabulary of the model in `base`."""
    ids, _ = _token_ids(folder)
    if not ids:
        return 0
    base_ids, complete = _token_ids(base)
    size = max(base_ids, default=-1) + 1
    if not complete:
        size = max(size, files.read_json(base / "config.json").get("vocab_size", 0))
    return sum(token >= size for token in ids) if size else 0


def _token_ids(folder: Path) -> tuple[set[int], bool]:
    """Return the token ids in a tokenizer's JSON files, and whether those are all of its ids.

    Without a tokenizer.json, only the ids of the added tokens are known.
    """
    tokenizer = files.read_json(folder / "tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    ids = set(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))
    ids.update(token["id"] for token in tokenizer.get("added_tokens", ()))
    ids.update(tokenizer_files.declared_tokens(folder).values())
    return ids, bool(tokenizer)
