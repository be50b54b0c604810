"""Split a GPU's memory between the model of MODEL_NAME and those of EXTRA_MODELS.

Each extra model gets a fixed amount on the first GPU. The main model is then sized as if its GPUs
were smaller by the sum. `plan` and the start both take these numbers from here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from worker import extra_models
from worker.settings import Settings
from worker.sizing import checkpoint
from worker.sizing.cards import Card
from worker.sizing.checkpoint import Checkpoint
from worker.sizing.fit import GIB, Load

# What a process takes on a GPU and vLLM does not count, chiefly its CUDA context.
_PROCESS_BYTES = int(0.6 * GIB)
_LEAST_CACHE_TOKENS = 8192
_CACHE_MARGIN = 1.1


@dataclass(frozen=True)
class Share:
    """The GPU memory of one extra model."""

    engine_bytes: int  # Its weights, its working memory and its KV cache.
    kv_cache_bytes: int  # 0 for an encoder.

    def options(self, card: Card) -> dict[str, float]:
        """Return the options of vLLM that hold the model to this share.

        The size of the KV cache sets the limit. The utilization only makes vLLM check, as it
        starts, that this part of the GPU is free.
        """
        part = math.ceil(100 * self.engine_bytes / card.memory) / 100 if card.memory else 0.01
        cache = {"kv_cache_memory_bytes": self.kv_cache_bytes} if self.kv_cache_bytes else {}
        return {"gpu_memory_utilization": min(part, 1), **cache}


def read(settings: Settings) -> list[Checkpoint]:
    """Read the sizes of the extra models. Downloads no weights."""
    found = []
    for extra in extra_models.of(settings):
        with extra_models.blamed(extra):
            found.append(checkpoint.read(extra))
    return found


def share_of(extra: Checkpoint, card: Card) -> Share:
    """Return the memory that a model needs for one request of its whole context.

    KV_CACHE_MEMORY_BYTES or GPU_MEMORY_UTILIZATION in the model's settings can change the amount.
    """
    engine = dict(extra.engine)
    context = max(engine.get("max_model_len") or 0, 0) or extra.shape.max_length
    if not extra.shape.generates:  # An encoder reads a whole input in one step.
        engine.setdefault("max_num_batched_tokens", max(context, _LEAST_CACHE_TOKENS))
    load = Load(extra.shape, extra.weights, card, engine)
    fixed = load.bytes_beside_the_cache()
    least = int(_CACHE_MARGIN * load.cache.bytes_for(max(context, _LEAST_CACHE_TOKENS)))
    allowed = int(engine.get("gpu_memory_utilization", 0) * card.memory)
    cache = least and (engine.get("kv_cache_memory_bytes") or max(least, allowed - fixed))
    return Share(max(fixed + cache, allowed), cache)


def taken(extras: Sequence[Checkpoint], card: Card) -> int:
    """Return the bytes of one GPU that the extra models take together."""
    return sum(share_of(extra, card).engine_bytes + _PROCESS_BYTES for extra in extras)
