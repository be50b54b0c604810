"""Compute how many requests of a given length fit in a KV cache, by vLLM's rules for paging.

vLLM puts layers of the same kind into groups, and pads the groups to the same number of layers. All
groups take blocks from one pool. A block holds one page for each layer of a group.
"""

import bisect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from worker.sizing.layers import Layer


class KvCache:
    """The layout of the KV cache on one GPU. `room` is always the cache's size in bytes."""

    def __init__(
        self, layers: Sequence[Layer], engine: Mapping[str, Any], batched_tokens: int
    ) -> None:
        stages = engine.get("pipeline_parallel_size", 1)
        if engine.get("disable_hybrid_kv_cache_manager"):
            local = ("sliding", "chunked")
            layers = [Layer("full", one.size) if one.kind in local else one for one in layers]
        self.has_states = any(layer.kind == "state" for layer in layers)
        self._in_flight = batched_tokens * (stages + engine.get("async_scheduling", True))

        token = max((layer.size for layer in layers if layer.kind != "state"), default=0)
        state = max((layer.size for layer in layers if layer.kind == "state"), default=0)
        self._block = engine.get("block_size") or 16
        # In a hybrid model, vLLM enlarges the attention blocks until one page can hold a recurrent
        # state.
        if token and state:
            self._block = math.lcm(self._block, *(layer.alignment for layer in layers))
            self._block *= math.ceil(state / (self._block * token))
        self._page = self._block * token or state

        counts = Counter(layers)
        fewest, most = min(counts.values(), default=0), max(counts.values(), default=0)
        group_size = most if most < 1.5 * fewest else fewest
        self._groups = {layer: math.ceil(count / group_size) for layer, count in counts.items()}
        self.block_bytes: int = math.ceil(group_size / stages) * self._page

    def blocks_in(self, room: int) -> int:
        return max(room, 0) // self.block_bytes if self.block_bytes else 0

    def blocks_for(self, length: int) -> int:
        """Return the largest number of blocks that one request of `length` tokens holds at once."""
        return sum(count * self._pages(layer, length) for layer, count in self._groups.items())

    def bytes_for(self, length: int) -> int:
        """Return the smallest cache with which vLLM starts for a context of `length` tokens.

        The size includes one block that vLLM reserves and never uses.
        """
        return (self.blocks_for(length) + 1) * self.block_bytes

    def longest(self, room: int, limit: int) -> int:
        """Return the longest context that fits in `room`, up to `limit` tokens."""
        return bisect.bisect_right(range(1, limit + 1), room, key=self.bytes_for)

    def sequences(self, room: int, length: int) -> float:
        """Return how many requests of `length` tokens fit. vLLM calls that maximum concurrency."""
        return self.blocks_in(room) / self.blocks_for(length) if self.block_bytes and length else 0

    def _pages(self, layer: Layer, length: int) -> int:
        """Return the largest number of pages that a request of `length` tokens holds in `layer`."""
        if layer.kind == "state":
            return layer.span
        # A layer that needs fewer bytes per token fits more tokens on a page, provided that a whole
        # number of its blocks fills the page exactly.
        ratio, rest = divmod(self._page, self._block * layer.size)
        block = self._block if rest else self._block * ratio
        tokens = {
            "full": length,
            "sliding": min(layer.span - 1 + self._in_flight, length),
            "chunked": min(layer.span + self._in_flight, length),
            "cross": layer.span,
        }[layer.kind]
        return int(math.ceil(tokens / block) + (layer.kind == "sliding"))
