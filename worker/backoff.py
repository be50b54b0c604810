"""How long to wait before a request that failed is sent again."""

import contextlib
import email.utils
import math
import random
import re
import time
from collections.abc import Iterator, Mapping


def pauses(first: float, longest: float, deadline: float = math.inf) -> Iterator[float]:
    """Yield the seconds to wait before each retry, until `time.monotonic()` reaches `deadline`.

    The pause doubles from `first` up to `longest`. Each pause is shortened by up to half at random,
    so that an endpoint's workers do not retry together.
    """
    while (left := deadline - time.monotonic()) > 0:
        yield min(first * random.uniform(0.5, 1), left)
        first = min(2 * first, longest)


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a response's headers ask us to wait, or 0.

    Retry-After holds seconds or a date. The Hugging Face Hub uses a RateLimit header instead.
    """
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    used_up = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0
