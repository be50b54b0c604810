"""Seeded, quick settings for the property-based tests, and any JSON value."""

import os

from hypothesis import HealthCheck, Phase, given, settings, strategies
from hypothesis.internal.conjecture import providers

LONGER = int(os.environ.get("FUZZ_TIMES", 1))  # `make fuzz` draws this many times more, unseeded.
if LONGER == 1:
    # Hypothesis also draws the literals of whichever of our modules are imported by then, so a
    # seed's examples would change with the order of the tests and with any edit.
    providers._get_local_constants = providers.Constants
seeded = settings(
    derandomize=LONGER == 1,
    database=None,
    deadline=None,
    max_examples=200 * LONGER,
    suppress_health_check=[HealthCheck.too_slow],
)
json_values = strategies.recursive(
    strategies.none()
    | strategies.booleans()
    | strategies.integers()
    | strategies.floats()
    | strategies.text(max_size=12),
    lambda inner: (
        strategies.lists(inner, max_size=3)
        | strategies.dictionaries(strategies.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=8,
)


def examples(strategy, count):
    """Values to send all at once, where one at a time would be slow."""
    drawn = []

    @settings(seeded, max_examples=count * LONGER, phases=[Phase.generate])
    @given(strategy)
    def draw(value):
        drawn.append(value)

    draw()
    return drawn
