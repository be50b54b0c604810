"""Tell whether the weights that lie beside an adapter are its untouched base, or the merged model.

Trainers save both kinds of folder, and no config tells them apart.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from worker import record
from worker.errors import StartupError
from worker.storage import files
from worker.storage.source import Source
from worker.weights import values

_LAYERS, _ROWS = 64, 256  # How much of the weights is read.
_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def is_merged(source: Source, find_base: Callable[[], Source | None]) -> bool | None:
    """Return whether the adapter is merged into the weights, or None if that cannot be told.

    `find_base` returns the base that the adapter names, or None if it names none or `source`.
    """
    weights = values.tensors(source, files.weights(source.folder, source.listing))
    adapter = values.tensors(source, files.adapter_weights(source.listing))
    layers = [name.removesuffix(_A) for name in adapter if name.endswith(_A)]
    layers = [one for one in layers if _weight(one) in weights and one + _B in adapter]
    layers = layers[:: max(len(layers) // _LAYERS, 1)]
    config = source.json("adapter_config.json")
    # The matrices of PiSSA and its kin come from the base's weights, so they are not orthogonal.
    if len(layers) > 1 and not record.takes_from_base(config.get("init_lora_weights")):
        shares = list(_shares(config, weights, adapter, layers))
        if len(shares) > 1:
            mean, error = statistics.fmean(shares), statistics.stdev(shares) / len(shares) ** 0.5
            if error < 0.1 and min(abs(mean), abs(mean - 1)) < 0.25:
                return mean > 0.5
    with contextlib.suppress(StartupError):
        if base := find_base():
            theirs = values.tensors(base, files.weights(base.folder, base.listing))
            for name in (one for one in map(_weight, layers) if one in theirs):
                pairs = (one[name].values(0, 4096) for one in (weights, theirs))
                return not all(map(values.are_equal, *pairs))
    return None


def _weight(layer: str) -> str:
    return f"{layer.removeprefix(_PREFIX)}.weight"


def _shares(
    config: dict[str, Any],
    weights: dict[str, values.Stored],
    adapter: dict[str, values.Stored],
    layers: list[str],
) -> Iterator[float]:
    """Yield for each layer how much of the adapter's change its weight contains.

    The change is nearly orthogonal to the base's weight. So the projection of the weight onto the
    change is near 0 for the base, and near 1 for the merged model.
    """
    import numpy

    def matrix(tensor: values.Stored, rows: int | None = None) -> Any:
        count = tensor.count if rows is None else rows * tensor.shape[1]
        kind = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[tensor.dtype]
        found = numpy.frombuffer(tensor.data(0, count), kind)
        found = (found.astype("<u4") << 16).view("<f4") if tensor.dtype == "BF16" else found
        return found.astype("f4").reshape(-1, tensor.shape[1])

    scale = next(iter(record.facts({}, config).values()), 1.0)
    for layer in layers:
        stored, first, second = weights[_weight(layer)], adapter[layer + _A], adapter[layer + _B]
        if stored.shape == (second.shape[0], *first.shape[1:]) and len(stored.shape) == 2:
            change = scale * matrix(second, _ROWS) @ matrix(first)
            if (square := float((change * change).sum())) and not config.get("fan_in_fan_out"):
                yield float((matrix(stored, _ROWS) * change).sum()) / square
