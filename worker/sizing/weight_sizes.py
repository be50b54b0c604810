"""Compute how many bytes of a checkpoint's weights each GPU holds."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worker.errors import HostError
from worker.log import logger
from worker.sizing.shape import Shape
from worker.storage.source import Source
from worker.weights import headers, model_json

# Tensors are grouped into parts by how vLLM loads them and splits them among GPUs. A tensor belongs
# to the first part whose pattern matches its name, or else to `linear`, which is split among the
# GPUs. Every GPU holds a full copy of the part `whole`.
_PARTS = {
    "unused": r"^(talker|token2wav|code2wav|tts)\.|inv_freq$|\.attn\.(masked_)?bias$",
    "draft": r"(^|\.)mtp[._]",
    "encoder": r"(^|\.)(visual|vision\w*|audio_\w+|vpm|apm|resampler|multi_modal_projector)\.",
    "head": r"(^|\.)(lm_head|embed_out|output_layer)\.|^output\.",
    "embedding": r"(^|\.)(embed_tokens\w*|embed_in|wte|(word_|tok_)?embeddings?)\.",
    "whole": r"norm|\.(gate|router|q_a_proj|kv_a_proj_with_mqa|indexer)\.",
    "expert": r"\.experts\.",
    "kv": r"\.([kv]_proj|w[kv])\.",
}
_PATTERNS = {part: re.compile(pattern) for part, pattern in _PARTS.items()}
_LAYER = re.compile(r"^(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")
_SCALE = re.compile(r"scale|absmax|quant_map|SCB")
_FLOATS = {"float64", "float32", "float16", "bfloat16"}
# The bytes per value after vLLM quantizes a model while loading it, by a word in the method's name.
_QUANTIZED_WIDTHS = {"8": 1, "fp4": 17 / 32, "bitsandbytes": 9 / 16}


@dataclass(frozen=True)
class Weights:
    """The sizes of a checkpoint's tensors, summed for each group of tensors in `_PARTS`."""

    numbers: Mapping[str, int]  # The number of values that are converted to the running dtype.
    packed: Mapping[str, int]  # The bytes of the other tensors, which are loaded as stored.
    certain: bool = True  # False if the files may be twice as large as the loaded weights.

    @classmethod
    def read(cls, source: Source, names: Sequence[str], shape: Shape) -> "Weights":
        """Size the weight files `names` by their tensor headers, or else by the files' sizes.

        Headers are used for safetensors files that are local or can be read with range requests.
        """
        by_size = cls.of_files({name: source.listing[name] for name in names}, shape)
        if not (readable := [name for name in names if name.endswith(".safetensors")]):
            return by_size  # Reading the shapes in a pickle needs torch.
        try:
            return cls.of_tensors(headers.read(source, readable), shape)
        except HostError as error:
            logger.warning("%s Sizing the model by its files instead.", error.cause)
            return replace(by_size, certain=False)

    @classmethod
    def of_tensors(cls, tensors: headers.Headers, shape: Shape) -> "Weights":
        numbers, packed = Counter[str](), Counter[str]()
        for name, tensor in tensors.items():
            part, count = _part(name, shape), math.prod(tensor.shape)
            if tensor.dtype in _FLOATS and not (shape.quantization and _SCALE.search(name)):
                numbers[part] += count
            else:
                bits = re.search(r"\d+", tensor.dtype)
                packed[part] += count * int(bits[0] if bits else 8) // 8
        if shape.tied and (numbers["embedding"] or packed["embedding"]):
            del numbers["head"], packed["head"]
        return cls(numbers, packed)

    @classmethod
    def of_files(cls, files: Mapping[str, int], shape: Shape) -> "Weights":
        """Estimate the weights from the files' sizes, for files whose headers cannot be read."""
        if shape.quantization:
            return cls({}, {"linear": sum(files.values())})
        config = {**shape.text, **shape.config}
        numbers = model_json.weight_bytes(files, config, "float16") // 2
        stated = config.get("dtype") or config.get("torch_dtype")
        return cls({"linear": numbers}, {}, bool(stated) or "safetensors" in "".join(files))

    def on_each_gpu(self, shape: Shape, engine: Mapping[str, Any], width: int) -> int:
        """Return the bytes on the fullest GPU. `width` is the running dtype's bytes per value."""
        sizes = self._loaded(shape, engine, width)
        stages = engine.get("pipeline_parallel_size", 1)
        # The first stage of a pipeline has the embedding, and the last the head.
        ends = sizes.pop("embedding", 0), sizes.pop("head", 0)
        outside = (sum(ends) if stages == 1 else max(ends)) + sizes.pop("encoder", 0)
        layers = sum(size / _shares(part, shape, engine) for part, size in sizes.items()) / stages
        return _after_offload(layers, outside / engine.get("tensor_parallel_size", 1), engine)

    def least_on_each_gpu(self, shape: Shape, engine: Mapping[str, Any], width: int) -> int:
        """Return a lower bound for `on_each_gpu`, safe enough to refuse a start on."""
        sizes = self._loaded(shape, engine, width, least=True)
        stages = engine.get("pipeline_parallel_size", 1)
        total = sum(size / _shares(part, shape, engine) for part, size in sizes.items()) / stages
        return _after_offload(total if self.certain else total / 2, 0, engine)

    def _loaded(
        self, shape: Shape, engine: Mapping[str, Any], width: int, least: bool = False
    ) -> dict[str, float]:
        """Return the bytes that vLLM loads for each group of tensors in `_PARTS`.

        With `least`, an option whose effect is uncertain is assumed to save as much as it can.
        """
        method = engine.get("quantization") or engine.get("load_format", "")
        at_load = next((w for word, w in _QUANTIZED_WIDTHS.items() if word in method), None)
        if least and not at_load and {"quantization", "quantization_config"} & engine.keys():
            at_load = 0.5  # No method goes below four bits.
        quantized = ("expert",) if method == "experts_int8" else ("expert", "linear", "kv")
        skipped = ["unused"]
        if not engine.get("speculative_config") or least:
            skipped.append("draft")
        if engine.get("language_model_only") or (least and engine.get("limit_mm_per_prompt")):
            skipped.append("encoder")
        sizes = {}
        for part in {*self.numbers, *self.packed}.difference(skipped):
            shrunk = at_load if part in quantized and not shape.quantization else None
            sizes[part] = self.numbers.get(part, 0) * (shrunk or width) + self.packed.get(part, 0)
        return sizes


def _part(name: str, shape: Shape) -> str:
    if (layer := _LAYER.match(name)) and 0 < shape.layers <= int(layer[1]):
        return "draft"  # Layers for multi-token prediction follow the model's own.
    return next((part for part, pattern in _PATTERNS.items() if pattern.search(name)), "linear")


def _shares(part: str, shape: Shape, engine: Mapping[str, Any]) -> int:
    """Return how many GPUs of one pipeline stage share the tensors in `part`, such as "expert"."""
    size: int = engine.get("tensor_parallel_size", 1)
    if part == "expert":
        return size * int(engine.get("data_parallel_size", 1))
    if part == "kv":
        return min(size, shape.kv_heads or size)
    return 1 if part == "whole" else size


def _after_offload(layers: float, others: float, engine: Mapping[str, Any]) -> int:
    """Return the bytes that stay on the GPU. Only `layers` can be offloaded to the CPU."""
    if group := engine.get("offload_group_size"):
        layers *= 1 - min(engine.get("offload_num_in_group", 1) / group, 1)
    return int(max(layers - engine.get("cpu_offload_gb", 0) * 2**30, 0) + others)
