"""Judge whether a worker applies an adapter, and as strongly as training did.

The adapter's effect is how much it moves the log-probability of each token. Rounding may be as
large as a light adapter's effect, but it does not follow that effect over hundreds of tokens. So
the served effect is regressed on the trained one: the slope is 1 if the adapter is applied as in
training, and 0 if it is not applied.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from worker.verify.findings import Finding

_SMALLEST_EFFECT = 1e-4  # Below this mean effect, the adapter changes nothing that can be seen.
_CLEAR = 4  # An effect is clear if it is this many times as large as rounding.
_STRENGTH = (0.8, 1.2)  # The slopes that a clear effect may have.
_MISSING = 0.3  # Below this slope, the adapter is not applied.
NAME = "differs from the base"
UNTRAINED = "the adapter changes nothing: it was saved untrained"


def judge(
    trained: Sequence[float], served: Sequence[float], noise: float, *, exact: bool, excuse: str
) -> Finding:
    """Compare the effects of an adapter on the same tokens, in training and on the worker.

    `noise` is the mean difference that rounding makes. `exact` says that `served` was measured
    against the worker's own base, so it is all zero without the adapter. `excuse` names what may
    make the adapter seem stronger or weaker, or is "".
    """
    finding = Finding(NAME, difference=fmean(map(abs, served)))
    if (effect := fmean(map(abs, trained))) < _SMALLEST_EFFECT:
        return finding.warn("it does not", UNTRAINED)
    square = sum(one * one for one in trained)
    slope = sum(x * y for x, y in zip(trained, served, strict=True)) / square
    # This standard error allows for tokens that are noisier than others.
    residuals = (x * (y - slope * x) for x, y in zip(trained, served, strict=True))
    error = math.hypot(*residuals) / square
    is_clear, is_absent = effect > _CLEAR * noise, exact and not any(served)
    if is_absent or (is_clear and slope + 3 * error < _MISSING and (exact or not excuse)):
        return finding.fail("it answers as the base does", "the adapter is not applied")
    if is_clear and not _STRENGTH[0] - error <= slope <= _STRENGTH[1] + error:
        what = f"the adapter acts {slope:.2f} times as strongly as in training"
        if excuse:
            return finding.warn(what, excuse)
        return finding.fail(what, "another lora_alpha, checkpoint or base")
    if not is_clear and not (exact and slope > 3 * error):
        what = f"the adapter's effect, {effect:.2g}, is lost in rounding"
        return finding.warn(what, "it is trained very lightly; DTYPE=float32 can tell")
    return finding
