"""Whether a model fits on some GPUs, and what is left for the KV cache.

    KV cache = the GPU's memory x its utilization - weights - working memory

Weights and cache follow from the model. vLLM measures its working memory, so here it is an
estimate, and a fit is only called safe with a margin on top.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from worker.errors import gib
from worker.sizing import layers
from worker.sizing.cards import Card
from worker.sizing.kv_cache import KvCache
from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights

GIB = 2**30
USEFUL_CONTEXT = 4096  # vLLM would shorten the context to any length, however useless.
_UTILIZATION = 0.92
_NO_FLOAT16 = ("gemma2", "gemma3_text", "glm4")
_NEEDS_AMPERE = ("mxfp4", "gpt_oss_mxfp4", "modelopt", "fbgemm_fp8", "experts_int8")

FitLevel = Literal["fits", "tight", "no"]


@dataclass(frozen=True)
class Fit:
    verdict: FitLevel
    reason: str  # Why it is not "fits".
    weight_bytes: int  # On each GPU, like the next.
    kv_cache_bytes: int
    longest_context: int
    max_model_len: int  # The context that was asked for, or else the longest.
    sequences: float  # Of that length, at once.
    max_num_seqs: int | None  # Set where the model starts only with a lower limit.

    @property
    def kv_cache_tokens(self) -> int:
        """As vLLM logs it."""
        return int(self.sequences * self.max_model_len)


class Load:
    """One model on one kind of card, with these options of vLLM's."""

    def __init__(
        self, shape: Shape, weights: Weights, card: Card, engine: Mapping[str, Any]
    ) -> None:
        self._shape, self._weights, self._card, self._engine = shape, weights, card, engine
        self._split: int = engine.get("tensor_parallel_size", 1)
        dtype = engine.get("dtype", "auto")
        widened = dtype == "auto" and 0 < card.capability < 8 and shape.family in _NO_FLOAT16
        self._width = 4 if dtype in ("float32", "float") or widened else 2
        tokens, sequences = batch_defaults(card)
        self._tokens: int = engine.get("max_num_batched_tokens") or tokens
        self._sequences: int = min(engine.get("max_num_seqs") or sequences, self._tokens)
        self._asked: int = max(engine.get("max_model_len") or 0, 0)
        self.cache = KvCache(
            layers.of(shape, engine, self._width, self._split), engine, self._tokens
        )

    def estimate(self) -> Fit:
        shape, cache = self._shape, self.cache
        context = self._asked or min(shape.max_length, USEFUL_CONTEXT)
        weights = self._weights.on_each_gpu(shape, self._engine, self._width) + self._extras()
        given = self._engine.get("kv_cache_memory_bytes")
        budget = int(self._card.memory * (1 if given else self._utilization))
        working = self._working_bytes()
        left = budget - weights - working
        room = min(given or left, left)
        needed = cache.bytes_for(context)
        longest = cache.longest(room, max(shape.max_length, self._asked))
        length = min(self._asked or longest, longest)
        margin = max(0.75 * GIB, working / 4) + (GIB if self._has_encoder else 0)
        spare = left - max(needed, given or 0)

        verdict: FitLevel = "no"
        if unsupported := self._unsupported():
            reason = unsupported
        elif weights > budget:
            reason = f"the weights take {gib(weights)} a GPU, of {gib(budget)} that vLLM may use"
        elif room < needed:
            verdict = "tight" if longest and not self._asked else "no"
            reason = (
                f"{gib(max(room, 0))} a GPU is left for the KV cache, and {context:,} tokens "
                f"need {gib(needed)}"
            )
        elif spare < 0:
            reason = f"KV_CACHE_MEMORY_BYTES is more than the {gib(left)} that are left"
        elif spare < margin:
            verdict = "tight"
            reason = f"only {gib(spare)} a GPU is to spare, which is within the estimate's error"
        else:
            reason = self._risk()
            verdict = "tight" if reason else "fits"

        # With CUDA graphs, each running sequence must have a block for its state.
        blocks = cache.blocks_in(room if given else int(max(room - margin, room / 2)))
        limited = cache.has_states and self._has_graphs and verdict != "no"
        return Fit(
            verdict,
            reason,
            weights,
            max(room, 0),
            longest,
            length,
            cache.sequences(room, length),
            blocks if limited and 0 < blocks < self._sequences else None,
        )

    def impossible(self, default_utilization: float = _UTILIZATION) -> str:
        """Why this cannot start even if vLLM needed no working memory at all; else nothing."""
        engine = self._engine
        weights = self._weights.least_on_each_gpu(self._shape, engine, self._width)
        given = engine.get("kv_cache_memory_bytes") or 0
        share = 1 if given else engine.get("gpu_memory_utilization") or default_utilization
        budget = self._card.memory * share
        has = f"vLLM may use {gib(budget)} of the {gib(self._card.memory)} on each"
        if weights + given > budget:
            cache = f" and KV_CACHE_MEMORY_BYTES {gib(given)}" if given else ""
            return f"its weights take {gib(weights)} a GPU{cache}, and {has}"
        plain_cache = engine.get("kv_cache_dtype", "auto") in ("auto", "fp8", "fp8_e4m3")
        shared = engine.get("decode_context_parallel_size", 1) > 1
        if self._asked and self._shape.family in layers.VERIFIED and plain_cache and not shared:
            # Less a tenth, since the stages of a pipeline and the size of a block vary.
            needed = 0.9 * self.cache.bytes_for(self._asked)
            if weights + needed > budget and engine.get("runner") != "pooling":
                return (
                    f"its weights take {gib(weights)} a GPU, a context of {self._asked:,} tokens "
                    f"over {gib(needed)}, and {has}"
                )
        return ""

    @property
    def _utilization(self) -> float:
        return float(self._engine.get("gpu_memory_utilization") or _UTILIZATION)

    @property
    def _has_encoder(self) -> bool:
        loaded = "encoder" in self._weights.numbers or "vision_config" in self._shape.config
        return loaded and not self._engine.get("language_model_only")

    @property
    def _has_graphs(self) -> bool:
        level = str(self._engine.get("optimization_level", 2))
        return not self._engine.get("enforce_eager") and level != "0"

    def _extras(self) -> int:
        """What vLLM loads beside the checkpoint: the RoPE table, and slots for adapters."""
        shape, engine = self._shape, self._engine
        numbers = float(shape.max_length * shape.head_size)
        if engine.get("enable_lora"):
            mlp = shape["moe_intermediate_size"] or shape["intermediate_size"]
            # Each of a layer's seven matrices has one half that is split, and one that is not.
            per_rank = 4 * shape.hidden + 3 * shape.hidden / self._split
            per_rank += max(shape["num_experts"], 1) * 3 * (shape.hidden + mlp / self._split)
            ranks = engine.get("max_loras", 1) * engine.get("max_lora_rank", 16)
            numbers += ranks * per_rank * shape.layers / engine.get("pipeline_parallel_size", 1)
        return int(numbers * self._width)

    def _working_bytes(self) -> int:
        logits = self._sequences * self._shape.vocabulary * 4
        peak = max(self._activations(), logits, 1.25 * GIB if self._has_encoder else 0)
        outside_torch = 0.45 if self._has_encoder else 0.25
        if self._split > 1 and 9 <= self._card.capability < 12:
            outside_torch += 1.85  # NCCL's buffers and vLLM's own all-reduce, over NVLink.
        return int(peak + outside_torch * GIB + self._graphs())

    def _activations(self) -> float:
        """A full batch at its widest: the MLP's gate, up and product, beside the residual."""
        shape = self._shape
        mlp = shape["intermediate_size"] or 4 * shape.hidden
        if experts := shape["num_experts_per_tok"]:  # Each token is copied for its experts.
            mlp = experts * (shape["moe_intermediate_size"] or mlp)
        return self._tokens * 3 * (mlp / self._split + shape.hidden) * self._width

    def _graphs(self) -> float:
        """Compiled code keeps further buffers, and the graphs grow with layers and sequences."""
        if not self._has_graphs:
            return 0
        layers_here = self._shape.layers / self._engine.get("pipeline_parallel_size", 1)
        per_layer = (0.016 if self._card.capability >= 9 else 0.008) * GIB
        captured = min(self._sequences / 256, 1)  # Batches of up to twice the sequences, or 512.
        experts = 2 if self._shape["num_experts"] else 1
        return float(0.4 * self._activations() + experts * layers_here * per_layer * captured)

    def _unsupported(self) -> str:
        if not 0 < self._card.capability < 8:
            return ""
        method = self._engine.get("quantization") or self._shape.quantization.get("quant_method")
        if method in _NEEDS_AMPERE:
            return f"{method} needs a newer GPU"
        return "this GPU has no bfloat16" if self._engine.get("dtype") == "bfloat16" else ""

    def _risk(self) -> str:
        """What has ended starts that had the room."""
        if "fp8" in self._engine.get("kv_cache_dtype", "") and 0 < self._card.capability < 8.9:
            return "an FP8 KV cache may not start on a GPU this old"
        # Once the cache is allocated, the sampler warms up with five float32 copies of the logits,
        # and the graphs may outgrow vLLM's estimate of them.
        warm_up = self._sequences * self._shape.vocabulary * 20 + self._graphs() / 2
        free = self._card.memory * (1 - self._utilization)
        if self._utilization > _UTILIZATION and free < warm_up:
            return (
                f"GPU_MEMORY_UTILIZATION leaves {gib(free)} free, and vLLM's warm-up may take "
                f"{gib(warm_up)}"
            )
        return ""


def batch_defaults(card: Card) -> tuple[int, int]:
    """vLLM's limits on the tokens and the sequences in one step."""
    if card.memory >= 160 * GIB:
        return 16384, 1024
    large = card.memory >= 70 * GIB and "a100" not in card.name.lower()
    return (8192, 1024) if large else (2048, 256)
