"""How many jobs to take at once: enough to fill the engine, leaving the rest to other workers."""

import math
from dataclasses import dataclass

_FIRST_GUESS_TOKENS = 128
_SAMPLE_REQUESTS = 16
# Take 25% more jobs than fit, so that the engine has work while results are posted and new jobs are
# fetched.
_HEADROOM = 1.25
# The SDK's heartbeat names every held job in its URL, with up to 47 bytes each. This many stay
# below 16 kB, which is a common limit of proxies. RunPod does not publish its own.
_MOST_JOBS = 320


@dataclass
class Capacity:
    max_sequences: int
    kv_cache_tokens: int | None
    _tokens_per_request: float = _FIRST_GUESS_TOKENS
    _seen: tuple[float, float] = (0, 0)

    def observe(self, requests: float, tokens: float) -> None:
        """Update the average request length from the engine's totals of requests and tokens."""
        if (count := requests - self._seen[0]) >= _SAMPLE_REQUESTS:
            self._tokens_per_request = max((tokens - self._seen[1]) / count, _FIRST_GUESS_TOKENS)
            self._seen = (requests, tokens)

    @property
    def jobs(self) -> int:
        fit = (self.kv_cache_tokens or math.inf) / self._tokens_per_request
        return min(max(math.ceil(min(self.max_sequences, fit) * _HEADROOM), 2), _MOST_JOBS)


def worth_changing(current: int, wanted: int, *, idle: bool) -> bool:
    """Whether to change the concurrency of RunPod's SDK from `current` to `wanted`.

    After a change the SDK takes no job until it is idle. So a busy worker changes only if the new
    value is under half or over twice the current one.
    """
    return idle or not current / 2 <= wanted <= current * 2
