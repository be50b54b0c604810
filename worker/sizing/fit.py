"""Whether a model fits on some GPUs, and what is left for the KV cache.

    KV cache = the GPU's memory x its utilization - weights - working memory

The sizes of the weights and of the cache follow from the model. vLLM finds its working memory by
measuring, so here that part is an estimate, and a model "fits" only if a safety margin is left too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from worker.errors import gib
from worker.sizing import cards, kv_cache, layers
from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights

GIB = 2**30
# The shortest context that counts as fitting. vLLM itself would shorten the context to any length,
# however useless.
USEFUL_CONTEXT = 4096
UTILIZATION = 0.92  # The default GPU_MEMORY_UTILIZATION before vLLM 0.34. Later ones use more.
_NO_FLOAT16 = ("gemma2", "gemma3_text", "glm4")  # Without bfloat16, vLLM runs these in float32.
_NEEDS_AMPERE = ("mxfp4", "gpt_oss_mxfp4", "modelopt", "fbgemm_fp8", "experts_int8")

FitLevel = Literal["fits", "tight", "no"]


@dataclass(frozen=True)
class Fit:
    verdict: FitLevel  # "tight" means that the model may start, but without a safe margin.
    reason: str  # Why the model is tight or does not fit. Empty if it fits.
    weight_bytes: int  # On each GPU.
    kv_cache_bytes: int  # On each GPU.
    longest_context: int
    max_model_len: int  # The context that was asked for, or else the longest.
    sequences: float  # How many requests of `max_model_len` tokens fit at once.
    max_num_seqs: int | None  # Set if the model starts only with a lower MAX_NUM_SEQS.

    @property
    def kv_cache_tokens(self) -> int:
        """The size of the KV cache in tokens, as vLLM logs it."""
        return int(self.sequences * self.max_model_len)


class Load:
    """The memory that one model needs on one kind of card. `engine` has vLLM's options."""

    def __init__(
        self, shape: Shape, weights: Weights, card: cards.Card, engine: Mapping[str, Any]
    ) -> None:
        self._shape, self._weights, self._card, self._engine = shape, weights, card, engine
        self._memory = max(card.memory - card.taken, 0)
        self._split: int = engine.get("tensor_parallel_size", 1)
        dtype = engine.get("dtype", "auto")
        widened = dtype == "auto" and 0 < card.capability < 8 and shape.family in _NO_FLOAT16
        self._width = 4 if dtype in ("float32", "float") or widened else 2
        tokens, sequences = batch_defaults(card)
        self._tokens: int = engine.get("max_num_batched_tokens") or tokens
        self._sequences: int = min(engine.get("max_num_seqs") or sequences, self._tokens)
        self._context: int = max(engine.get("max_model_len") or 0, 0)
        self._utilization: float = engine.get("gpu_memory_utilization") or UTILIZATION
        multimodal = "encoder" in weights.numbers or "vision_config" in shape.config
        self._has_encoder = multimodal and not engine.get("language_model_only")
        level = str(engine.get("optimization_level", 2))
        self._has_graphs = not engine.get("enforce_eager") and level != "0"  # CUDA graphs.
        cached_layers = layers.of(shape, engine, self._width, self._split, card.capability)
        self.cache = kv_cache.KvCache(cached_layers, engine, self._tokens)

    def estimate(self) -> Fit:
        """Estimate whether the model fits, and how large its KV cache and context can be."""
        shape, cache = self._shape, self.cache
        context = self._context or min(shape.max_length, USEFUL_CONTEXT)
        weights = self._weights.on_each_gpu(shape, self._engine, self._width) + self._extra_bytes()
        given = self._engine.get("kv_cache_memory_bytes")
        budget = int(self._memory * (1 if given else self._utilization))
        working = self._working_bytes()
        left = budget - weights - working
        room = min(given or left, left)
        needed = cache.bytes_for(context)
        longest = cache.longest(room, max(shape.max_length, self._context))
        length = min(self._context or longest, longest)
        margin = max(0.75 * GIB, working / 4) + (GIB if self._has_encoder else 0)
        spare = left - max(needed, given or 0)

        level: FitLevel = "no"
        if unsupported := self._unsupported():
            reason = unsupported
        elif weights > budget:
            reason = f"the weights take {gib(weights)} a GPU, of {gib(budget)} that vLLM may use"
        elif room < needed:
            level = "tight" if longest and not self._context else "no"
            reason = (
                f"{gib(max(room, 0))} a GPU is left for the KV cache, and {context:,} tokens "
                f"need {gib(needed)}"
            )
        elif spare < 0:
            reason = f"KV_CACHE_MEMORY_BYTES is more than the {gib(left)} that are left"
        elif spare < margin:
            level = "tight"
            reason = f"only {gib(spare)} a GPU is to spare, which is within the estimate's error"
        else:
            reason = self._risk()
            level = "tight" if reason else "fits"

        if reason and self._card.taken:
            reason += self._note_on_extras()

        # With CUDA graphs, each running sequence needs a block for its recurrent state, so
        # MAX_NUM_SEQS must not exceed the number of blocks.
        blocks = cache.blocks_in(room if given else int(max(room - margin, room / 2)))
        limited = cache.has_states and self._has_graphs and level != "no"
        return Fit(
            level,
            reason,
            weights,
            max(room, 0),
            longest,
            length,
            cache.sequences(room, length),
            blocks if limited and 0 < blocks < self._sequences else None,
        )

    def requests_at_once(self, room: int, length: int) -> int:
        """Return how many requests of `length` tokens run at once with `room` bytes of KV cache."""
        if not self.cache.block_bytes:  # An encoder keeps no cache.
            return self._sequences
        return min(int(self.cache.sequences(room, length)), self._sequences)

    def impossible(self, default_utilization: float = UTILIZATION) -> str:
        """Return why the model cannot start even without any working memory, or "" if it might."""
        engine = self._engine
        weights = self._weights.least_on_each_gpu(self._shape, engine, self._width)
        given = engine.get("kv_cache_memory_bytes") or 0
        share = 1 if given else engine.get("gpu_memory_utilization") or default_utilization
        budget = self._memory * share
        has = f"vLLM may use {gib(budget)} of the {gib(self._card.memory)} on each"
        has += self._note_on_extras() if self._card.taken else ""
        if weights + given > budget:
            cache = f" and KV_CACHE_MEMORY_BYTES {gib(given)}" if given else ""
            return f"its weights take {gib(weights)} a GPU{cache}, and {has}"
        plain_cache = engine.get("kv_cache_dtype", "auto") in ("auto", "fp8", "fp8_e4m3")
        shared = engine.get("decode_context_parallel_size", 1) > 1
        if self._context and self._shape.family in layers.VERIFIED and plain_cache and not shared:
            # Count only nine tenths, because pipeline stages and block sizes can differ from our
            # estimate.
            needed = 0.9 * self.cache.bytes_for(self._context)
            if weights + needed > budget and engine.get("runner") != "pooling":
                return (
                    f"its weights take {gib(weights)} a GPU, a context of {self._context:,} tokens "
                    f"over {gib(needed)}, and {has}"
                )
        return ""

    def bytes_beside_the_cache(self) -> int:
        """Estimate all that the model takes on each GPU, except its KV cache."""
        weights = self._weights.on_each_gpu(self._shape, self._engine, self._width)
        return weights + self._extra_bytes() + self._working_bytes()

    def _note_on_extras(self) -> str:
        return f" (EXTRA_MODELS take {gib(self._card.taken)})"

    def _extra_bytes(self) -> int:
        """Return the size of what vLLM adds to the weights: the RoPE table and adapter slots."""
        shape, engine = self._shape, self._engine
        numbers = float(shape.max_length * shape.head_size)
        if engine.get("enable_lora"):
            mlp = shape["moe_intermediate_size"] or shape["intermediate_size"]
            # LoRA adapts seven matrices in each layer. Of the two LoRA matrices for each, one is
            # split among the GPUs and the other is not.
            per_rank = 4 * shape.hidden + 3 * shape.hidden / self._split
            per_rank += max(shape["num_experts"], 1) * 3 * (shape.hidden + mlp / self._split)
            ranks = engine.get("max_loras", 1) * engine.get("max_lora_rank", 16)
            numbers += ranks * per_rank * shape.layers / engine.get("pipeline_parallel_size", 1)
        return int(numbers * self._width)

    def _working_bytes(self) -> int:
        """Estimate the memory that vLLM needs on each GPU besides the weights and the KV cache."""
        logits = self._sequences * self._shape.vocabulary * 4
        peak = max(self._activation_bytes(), logits, 1.25 * GIB if self._has_encoder else 0)
        outside_torch = 0.45 if self._has_encoder else 0.25
        if self._split > 1 and 9 <= self._card.capability < 12:
            outside_torch += 1.85  # The buffers of NCCL and of vLLM's own all-reduce over NVLink.
        return int(peak + outside_torch * GIB + self._graph_bytes())

    def _activation_bytes(self) -> float:
        """Estimate a full batch's peak: the MLP's gate, up and product, plus the residual."""
        shape = self._shape
        mlp = shape["intermediate_size"] or 4 * shape.hidden
        # Each token is copied once for each of its experts.
        if experts := shape["num_experts_per_tok"]:
            mlp = experts * (shape["moe_intermediate_size"] or mlp)
        return self._tokens * 3 * (mlp / self._split + shape.hidden) * self._width

    def _graph_bytes(self) -> float:
        """Estimate the memory for the buffers of compiled code and for CUDA graphs.

        The graphs grow with the number of layers and with the number of sequences.
        """
        if not self._has_graphs:
            return 0
        layers_here = self._shape.layers / self._engine.get("pipeline_parallel_size", 1)
        per_layer = (0.016 if self._card.capability >= 9 else 0.008) * GIB
        # vLLM captures graphs for batches of up to twice the number of sequences, and at most 512.
        captured = min(self._sequences / 256, 1)
        experts = 2 if self._shape["num_experts"] else 1
        return float(0.4 * self._activation_bytes() + experts * layers_here * per_layer * captured)

    def _unsupported(self) -> str:
        """Return why a GPU older than Ampere cannot run the model, or "" if nothing prevents it."""
        if not 0 < self._card.capability < 8:
            return ""
        method = self._engine.get("quantization") or self._shape.quantization.get("quant_method")
        if method in _NEEDS_AMPERE:
            return f"{method} needs a newer GPU"
        return "this GPU has no bfloat16" if self._engine.get("dtype") == "bfloat16" else ""

    def _risk(self) -> str:
        """Return a known reason why a start can fail despite enough memory, or ""."""
        if "fp8" in self._engine.get("kv_cache_dtype", "") and 0 < self._card.capability < 8.9:
            return "an FP8 KV cache may not start on a GPU this old"
        # Once the cache is allocated, the sampler warms up with five float32 copies of the logits,
        # and the graphs may outgrow vLLM's estimate of them.
        warm_up = self._sequences * self._shape.vocabulary * 20 + self._graph_bytes() / 2
        free = self._memory * (1 - self._utilization)
        if self._utilization > UTILIZATION and free < warm_up:
            return (
                f"GPU_MEMORY_UTILIZATION leaves {gib(free)} free, and vLLM's warm-up may take "
                f"{gib(warm_up)}"
            )
        return ""


def batch_defaults(card: cards.Card) -> tuple[int, int]:
    """Return vLLM's defaults for the tokens and the sequences in one step on this card."""
    if card.memory >= 160 * GIB:
        return 16384, 1024
    large = card.memory >= 70 * GIB and "a100" not in card.name.lower()
    return (8192, 1024) if large else (2048, 256)
