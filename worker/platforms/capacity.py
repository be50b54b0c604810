"""How many jobs to hold so that the engine stays full and the rest stay with RunPod."""

import math
from dataclasses import dataclass

_FIRST_GUESS_TOKENS = 128
_SAMPLE_REQUESTS = 16
_HEADROOM = 1.25  # The SDK refills a full worker only once a second.


@dataclass
class Capacity:
    max_sequences: int
    kv_cache_tokens: int | None
    _tokens_per_request: float = _FIRST_GUESS_TOKENS
    _seen: tuple[float, float] = (0, 0)

    def observe(self, requests: float, tokens: float) -> None:
        """Takes the engine's totals of finished requests, and of the tokens that they held."""
        if (count := requests - self._seen[0]) >= _SAMPLE_REQUESTS:
            self._tokens_per_request = max((tokens - self._seen[1]) / count, _FIRST_GUESS_TOKENS)
            self._seen = (requests, tokens)

    @property
    def jobs(self) -> int:
        fit = (self.kv_cache_tokens or math.inf) / self._tokens_per_request
        return max(math.ceil(min(self.max_sequences, fit) * _HEADROOM), 2)


def worth_changing(current: int, wanted: int, *, idle: bool) -> bool:
    """The SDK takes no job until it is idle after a change, so a busy one avoids small ones."""
    return idle or not current / 2 <= wanted <= current * 2
