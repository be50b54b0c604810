"""Choose and check how a model is split among the GPUs of one machine."""

from collections.abc import Mapping
from typing import Any

from worker.errors import SettingsError
from worker.settings import Settings
from worker.sizing.cards import Card
from worker.sizing.fit import Load
from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights
from worker.weights import model_json

TENSOR, PIPELINE = "tensor_parallel_size", "pipeline_parallel_size"
_RANK = {"fits": 0, "tight": 1, "no": 2}


def choose(
    shape: Shape, weights: Weights, card: Card, count: int, engine: Mapping[str, Any]
) -> dict[str, int]:
    """Choose the tensor and pipeline parallel sizes for `count` GPUs.

    The choice is the widest valid tensor parallelism. A pipeline is added only if the model needs
    the remaining GPUs too. Sizes that are set in `engine`, vLLM's options, are kept.
    """
    available = count // max(engine.get("data_parallel_size", 1), 1)
    sizes = range(available // max(engine.get(PIPELINE, 1), 1), 1, -1)
    valid = [size for size in sizes if not obstacle(shape, size)] + [1]
    widest = {TENSOR: engine.get(TENSOR, valid[0])}
    if TENSOR in engine or PIPELINE in engine or not (card.memory and shape.layers):
        return widest
    stages = {size: min(available // size, shape.layers) for size in valid}
    pipelines = [{TENSOR: size, PIPELINE: n} for size, n in stages.items() if size * n > valid[0]]

    def badness(split: dict[str, int]) -> tuple[int, int]:
        fit = Load(shape, weights, card, {**engine, **split}).estimate()
        return _RANK[fit.verdict], fit.weight_bytes if fit.verdict == "no" else 0

    return min([widest, *pipelines], key=badness) if pipelines else widest


def require_valid(settings: Settings, shape: Shape) -> None:
    """Raise now for parallel sizes that vLLM would certainly reject after the download."""
    for name in (TENSOR, PIPELINE, "data_parallel_size"):
        if (size := settings.engine.get(name, 1)) < 1:
            raise SettingsError(f"{settings.variable(name)} is {size}.", "Give 1 or more.")
    size, variable = settings.engine.get(TENSOR, 1), settings.variable(TENSOR)
    if shape.heads % size:
        raise SettingsError(
            f"{variable} is {size}, which does not divide the model's {shape.heads} attention "
            "heads.",
            "Choose a divisor, or unset it.",
        )
    if size > 1 and _is_bitsandbytes(shape):
        raise SettingsError(
            f"{variable} is {size}, and {obstacle(shape, size)}.",
            f"Unset it, or set PIPELINE_PARALLEL_SIZE={size} instead.",
        )


def obstacle(shape: Shape, size: int) -> str:
    """Return why vLLM cannot split each layer among `size` GPUs, or "" if it can."""
    if size == 1:
        return ""
    if _is_bitsandbytes(shape):
        return "a bitsandbytes checkpoint has no tensor parallelism"
    if not shape.heads:
        return "the config names no attention heads"
    totals = {
        "attention heads": shape.heads,
        "padded tokens": -(-shape.vocabulary // 64) * 64,
        "linear attention heads": shape["linear_num_key_heads"],
        "Mamba heads": shape["mamba_n_heads"] or shape["mamba_num_heads"],
        "key-value heads": shape.kv_heads if size % shape.kv_heads else 0,
    }
    for what, total in totals.items():
        if total % size:
            return f"{size} does not divide the model's {total} {what}"
    group = _group_size(shape.quantization)
    attention = shape.heads * (shape["v_head_dim"] or shape.head_size)
    for width in (shape["intermediate_size"], shape["moe_intermediate_size"], attention):
        if width % (size * group):
            groups = f" in quantized groups of {group}" if group > 1 else ""
            return f"{size} does not divide a layer of width {width}{groups}"
    return ""


def _is_bitsandbytes(shape: Shape) -> bool:
    return model_json.quantization_of({"quantization_config": shape.quantization}) == "bitsandbytes"


def _group_size(quantization: Mapping[str, Any]) -> int:
    """Return the largest quantization group or block. A layer cannot be split inside one."""
    groups = (quantization.get("config_groups") or {}).values()
    sizes = [1]
    for scheme in (quantization, *(g.get("weights") or {} for g in groups if isinstance(g, dict))):
        sizes += [scheme.get("group_size") or scheme.get("q_group_size") or 1]
        sizes += scheme.get("weight_block_size") or scheme.get("block_structure") or []
    return max(size for size in sizes if isinstance(size, int))
