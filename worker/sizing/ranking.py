"""Rank machines for a new endpoint: the cheapest with room for the traffic, on few GPUs.

    best_first = ranking.ranked(rentals.options(settings, platform="runpod", concurrency=32))
    choice, *fallbacks = ranking.with_fallbacks(best_first)

To pass over what is sold out, filter the list between the two calls.
"""

import math
from collections.abc import Sequence

from worker.sizing.rentals import Option

# Each doubling of the GPUs counts as this factor on the price. Split over several GPUs, a model
# loses time to their communication, starts later, and finds a free host less often.
_DOUBLING_FACTOR = 1.25
_FALLBACK_PRICE_FACTOR = 2  # A fallback may cost this many times the choice.
_MOST_CHOICES = {"runpod": 3, "sagemaker": 5}  # The pools or instance types of one endpoint.


def ranked(found: Sequence[Option]) -> list[Option]:
    """Return the options that the model fits on, the best first.

    Those with room for the traffic come first, by price. The others follow by the price for each
    request that they hold, since more workers have to make up for the room. An option without a
    price follows those of its group that have one. GPUs that lack the model's dtype come last.
    """

    def order(option: Option) -> tuple[float, ...]:
        price = (option.usd_per_hour or math.inf) * _DOUBLING_FACTOR ** math.log2(option.count)
        if not option.has_room:
            price /= max(option.requests_at_once, 1)
        memory = option.gpu_memory_bytes * option.count
        return option.lacks_bfloat16, not option.has_room, price, memory, option.count

    return sorted((option for option in found if option.fits), key=order)


def with_fallbacks(best_first: Sequence[Option]) -> list[Option]:
    """Return the first option, and then those that the platform may use in its place.

    A fallback runs with the first option's variables and serves its traffic. A RunPod pool is in
    the result once for each of its cards that qualifies; its other cards should be excluded.
    """
    if not best_first:
        return []
    choice = best_first[0]
    most = _MOST_CHOICES.get(choice.platform or "", 1)
    chosen = [one for one in best_first if one is choice or _can_replace(one, choice)]
    names = list(dict.fromkeys(option.rented_as for option in chosen))[:most]
    return [option for option in chosen if option.rented_as in names]


def _can_replace(other: Option, choice: Option) -> bool:
    if (other.platform, other.count) != (choice.platform, choice.count):
        return False
    ours, theirs = dict(choice.variables), dict(other.variables)
    # A card that needs a lower MAX_NUM_SEQS than the one that will be set cannot start. If none is
    # set, each worker finds its own.
    limit, other_limit = ours.pop("MAX_NUM_SEQS", None), theirs.pop("MAX_NUM_SEQS", None)
    starts = ours == theirs and not (limit and other_limit and int(other_limit) < int(limit))
    serves = other.has_room or other.requests_at_once >= choice.requests_at_once
    highest_price = (choice.usd_per_hour or 0) * _FALLBACK_PRICE_FACTOR
    affordable = (other.usd_per_hour or math.inf) <= highest_price
    return (
        starts
        and serves
        and other.lacks_bfloat16 <= choice.lacks_bfloat16
        and (affordable or other.rented_as == choice.rented_as)
    )
