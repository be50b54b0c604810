"""Estimate a model's weights from its config alone, for a folder that has no weight files.

The count follows a plain transformer: attention, an MLP or experts, and an embedding. Layers of
other kinds, such as Mamba's, are counted as attention.
"""

from collections import Counter

from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights

# These families have two matrices in an MLP. The others have a third, for the gate.
_UNGATED = """bloom falcon gpt2 gpt_bigcode gpt_neo gpt_neox gptj mpt nemotron opt phi starcoder2
    whisper""".split()


def weights(shape: Shape) -> Weights:
    hidden, size = shape.hidden, shape.head_size
    numbers = Counter[str](embedding=shape.vocabulary * hidden)
    numbers["head"] = numbers["embedding"] if shape.generates and not shape.tied else 0
    numbers["linear"] = shape.layers * 2 * shape.heads * size * hidden
    numbers["kv"] = shape.layers * 2 * shape.kv_heads * size * hidden
    matrices = 3 if shape.generates and shape.family not in _UNGATED else 2
    width = shape["intermediate_size"] or 4 * hidden
    dense_layers = shape["first_k_dense_replace"] if shape["num_experts"] else shape.layers
    numbers["linear"] += dense_layers * matrices * width * hidden
    experts = shape["num_experts"] + shape["n_shared_experts"]
    per_expert = matrices * (shape["moe_intermediate_size"] or width) * hidden
    numbers["expert"] = (shape.layers - dense_layers) * experts * per_expert
    if isinstance(vision := shape.config.get("vision_config"), dict):
        encoder = Shape({"num_hidden_layers": vision.get("depth")} | vision)
        numbers["encoder"] = 12 * encoder.layers * (encoder["embed_dim"] or encoder.hidden) ** 2
    if not shape.quantization:
        return Weights(numbers, {}, certain=False)
    only_experts = shape.quantization.get("quant_method") == "mxfp4"
    parts = ["expert"] if only_experts else ["expert", "linear", "kv"]
    packed = {part: int(numbers.pop(part) * _quantized_bytes(shape)) for part in parts}
    return Weights(numbers, packed, certain=False)


def _quantized_bytes(shape: Shape) -> float:
    """Return the bytes of one quantized value, with a quarter of a bit for the scales below 8."""
    config = shape.quantization
    groups = config.get("config_groups") or {}  # compressed-tensors
    stated = [
        config.get("bits"),
        *((one.get("weights") or {}).get("num_bits") for one in groups.values()),
    ]
    four = (
        config.get("load_in_4bit")
        or "fp4" in f"{config.get('quant_method')} {config.get('quant_algo')}".lower()
    )
    bits = max((one for one in stated if isinstance(one, int)), default=4 if four else 8)
    return (bits + (0.25 if bits < 8 else 0)) / 8
