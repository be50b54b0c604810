"""What sizing needs of a model, read on any computer: its config and its tensors' headers.

Unlike a start, this needs no tokenizer, runs no code, and asks nothing of the installed packages.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from worker.errors import ModelError, SettingsError
from worker.settings import Settings
from worker.sizing import parallelism, size_options
from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights
from worker.storage import files
from worker.storage.locations import locate
from worker.storage.source import Source
from worker.weights import adapter, weight_files

_ASSUMED_RANK = 64  # For adapters beside the model, which are not read.


@dataclass(frozen=True)
class Checkpoint:
    shape: Shape
    weights: Weights
    engine: Mapping[str, Any]  # vLLM's options.
    disk_bytes: int


def read(settings: Settings, context: int | None = None) -> Checkpoint:
    """`context` takes the place of MAX_MODEL_LEN."""
    if not settings.model:
        raise SettingsError(
            "No model is set.", "Set MODEL_NAME to a Hub id, a folder or an s3:// address."
        )
    engine = dict(settings.engine) | ({"max_model_len": context} if context else {})
    variable = settings.variable("model")
    source = locate(settings, settings.model, settings.revision, variable, config_only=True)
    ranks = [engine.get("max_lora_rank", _ASSUMED_RANK)] * len(settings.lora_modules)
    copies = 1
    if adapter.is_adapter(source) and (settings.base_model or "config.json" not in source.listing):
        config = adapter.config_of(source)
        ranks += [] if settings.merge_adapter else [adapter.rank_of(config)]
        source = _base(settings, source, config)
        copies = 2  # A start may find that it has to merge.
    if ranks or settings.allow_adapter_routes:
        engine |= size_options.lora_limits(settings, ranks, engine)

    shape = Shape(_config(settings, source))
    if not shape.layers or not shape.hidden:
        raise ModelError(
            f"The config of {source.name} does not give its layers and their width.",
            "Give a model saved by transformers, or an adapter saved by peft.",
        )
    parallelism.require_valid(settings, shape)
    limit, asked = shape.length_limit, engine.get("max_model_len", 0)
    if 0 < limit < asked and settings.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") != "1":
        name = "--context" if context else settings.variable("max_model_len")
        raise SettingsError(
            f"{name} is {asked}, and {source.name} takes at most {limit} tokens.", "Lower it."
        )
    names = weight_files.weight_names(source, settings)
    disk = sum(source.listing[name] for name in [*names, *files.small(source.listing)])
    weights, draft = Weights.read(source, names, shape), _draft_bytes(settings)
    weights = dataclasses.replace(weights, packed={**weights.packed, "draft model": draft})
    return Checkpoint(shape, weights, engine, disk * copies + draft)


def _draft_bytes(settings: Settings) -> int:
    speculation = settings.engine.get("speculative_config") or {}
    name = speculation.get("model")
    if name in (None, settings.model, "ngram", "[ngram]", "suffix"):
        return 0
    revision = speculation.get("revision")
    source = locate(settings, name, revision, "the draft model", config_only=True)
    return sum(source.listing[name] for name in weight_files.weight_names(source, settings))


def _base(settings: Settings, source: Source, config: Mapping[str, Any]) -> Source:
    revision, variable = settings.base_model_revision, "BASE_MODEL"
    if not (name := settings.base_model):
        name, variable = config.get("base_model_name_or_path"), f"the base of {source.name}"
        revision = revision or config.get("revision")
    if not name:
        raise ModelError(f"The adapter {source.name} does not name its base.", "Set BASE_MODEL.")
    return locate(settings, name, revision, variable, config_only=True)


def _config(settings: Settings, source: Source) -> dict[str, Any]:
    """With the overrides that vLLM will get."""
    config = source.json("config.json") or source.json("params.json")
    if not config:
        raise weight_files.not_a_model(source)
    given = settings.engine.get("hf_overrides")
    for overrides in size_options.rope(settings, config), given:
        for name, value in (overrides if isinstance(overrides, dict) else {}).items():
            nested = name.endswith("_config") and isinstance(config.get(name), dict)
            config[name] = config[name] | value if nested and value else value
    return config
