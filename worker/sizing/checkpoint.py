"""Read what sizing needs to know about a model: its config and its tensors' headers.

This works on any computer. Unlike a start, it needs no tokenizer, runs none of the model's code,
and does not check which packages are installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from worker.errors import ModelError, SettingsError
from worker.log import logger
from worker.settings import Settings
from worker.sizing import config_sizes, parallelism, size_options, weight_sizes
from worker.sizing.shape import Shape
from worker.storage import files, locations
from worker.storage.source import Source
from worker.weights import adapter, model_json, weight_files

_ASSUMED_RANK = 64  # The rank assumed for adapters in LORA_MODULES, whose files are not read.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Checkpoint:
    shape: Shape
    weights: weight_sizes.Weights
    engine: Mapping[str, Any]  # vLLM's options.
    disk_bytes: int
    merge_bytes: int = 0  # The size of the weights that an adapter's merge holds in host memory.


def read(settings: Settings, context: int | None = None) -> Checkpoint:
    """Locate the model in `settings` and read its sizes. `context` overrides MAX_MODEL_LEN."""
    served_adapter, source = adapter.locate_model(settings, config_only=True)
    engine = dict(settings.engine) | ({"max_model_len": context} if context else {})
    ranks = [engine.get("max_lora_rank", _ASSUMED_RANK)] * len(settings.lora_modules)
    must_merge = settings.merge_adapter or settings.lora_source
    if served_adapter and not must_merge:
        ranks.append(adapter.rank_of(adapter.config_of(served_adapter)))
    if ranks or settings.takes_adapters_later:
        engine |= size_options.lora_limits(settings, ranks, engine)

    if not (config := model_json.read(source, engine)):
        raise weight_files.not_a_model(source)
    # ROPE_SCALING is applied after HF_OVERRIDES, as it is in a start.
    shape = Shape(model_json.overridden(config, size_options.rope(settings, config)))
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
    (weights, disk), draft = _weights(source, settings, shape), _draft_bytes(settings)
    weights = replace(weights, packed={**weights.packed, "draft model": draft})
    # Allow disk space for a second copy, in case the adapter has to be merged.
    copies = 2 if served_adapter else 1
    merged = served_adapter and (must_merge or _needs_merge(served_adapter, source))
    return Checkpoint(shape, weights, engine, disk * copies + draft, disk if merged else 0)


def _weights(source: Source, settings: Settings, shape: Shape) -> tuple[weight_sizes.Weights, int]:
    """Return the sizes of the model's weights, and the bytes of its files."""
    small = sum(source.listing[name] for name in files.small(source.listing))
    if any(name.endswith(_WEIGHT_SUFFIXES) for name in source.listing):
        names = weight_files.weight_names(source, settings)
        size = sum(source.listing[name] for name in names)
        return weight_sizes.Weights.read(source, names, shape), small + size
    logger.warning("%s has no weights, so their size is estimated from its config.", source.name)
    weights = config_sizes.weights(shape)
    return weights, small + 2 * sum(weights.numbers.values()) + sum(weights.packed.values())


def _needs_merge(served_adapter: Source, base: Source) -> bool:
    try:
        return bool(adapter.reasons_to_merge(served_adapter, base.folder, alone=True))
    except ModelError:  # A plan needs no readable weights. `check` reports the damage.
        return False


def _draft_bytes(settings: Settings) -> int:
    """Return the size of the weight files of a separate draft model for speculative decoding."""
    speculation = settings.engine.get("speculative_config") or {}
    name = speculation.get("model")
    if name in (None, settings.model, "ngram", "[ngram]", "suffix"):
        return 0
    revision = speculation.get("revision")
    source = locations.locate(settings, name, revision, "the draft model", config_only=True)
    return sum(source.listing[name] for name in weight_files.weight_names(source, settings))
