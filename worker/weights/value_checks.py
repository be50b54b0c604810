"""Check what tensors hold: whether it is finite, and of the type that the config states."""

import math
from collections.abc import Sequence
from typing import Any

from worker import record
from worker.storage import files
from worker.storage.source import Source
from worker.weights import headers, model_json, values
from worker.weights.check_result import TensorMismatchError, list_a_few

_DIVERGED = "Its training has diverged, often in float16. Use an earlier checkpoint."
_SCANNED_VALUES = 2**22  # For each tensor of an adapter. That is all of any LoRA matrix.
_SAMPLED_TENSORS = 16
# The methods whose checkpoints always have packed or 8-bit tensors.
_PACKING_METHODS = ("awq", "gptq", "fp8", "mxfp4", "bitsandbytes")
# The upper bytes that a float has if its exponent is all ones, as in NaN and infinity.
_NOT_FINITE = {"F16": b"\x7c\x7d\x7e\x7f\xfc\xfd\xfe\xff", "BF16": b"\x7f\xff", "F32": b"\x7f\xff"}


def require_finite_adapter(source: Source) -> None:
    """Raise if an adapter in safetensors holds NaN or infinity. Only a file on disk is read."""
    wrong = []
    for name, tensor in values.tensors(_on_disk(source), files.ADAPTER_WEIGHTS).items():
        width = 4 if tensor.dtype == "F32" else 2
        upper_bytes = tensor.data(0, _SCANNED_VALUES)[width - 1 :: width]
        wrong += [name] if any(byte in upper_bytes for byte in _NOT_FINITE[tensor.dtype]) else []
    _refuse(source, wrong)


def require_finite_pickle(source: Source, names: Sequence[str]) -> None:
    """Raise if one of these files is a pickle on disk that holds NaN or infinity. Imports torch."""
    for path in (source.folder / name for name in names if name.endswith(".bin")):
        tensors = headers.load_pickle(path, str(path), map_location="cpu") if path.is_file() else {}
        _refuse(source, [name for name, tensor in tensors.items() if not tensor.isfinite().all()])


def require_sample_without_nan(source: Source, names: Sequence[str]) -> None:
    """Raise if the first values of some of a model's tensors are NaN. Only a file on disk is read.

    A model is too large to read twice, but a diverged training leaves NaN everywhere.
    """
    tensors = values.tensors(_on_disk(source), names[:1])
    sample = [name for name in tensors if name.endswith(".weight")][-_SAMPLED_TENSORS:]
    _refuse(source, [name for name in sample if any(map(math.isnan, tensors[name].values(0, 16)))])


def corrected_config(config: dict[str, Any], found: headers.Headers) -> tuple[Any, list[str]]:
    """Return `config` with the dtype and quantization that its tensors have, and the repairs."""
    repairs, dtypes = [], {one.dtype for one in found.values() if len(one.shape) > 1}
    method = model_json.quantization_of(config)
    # bitsandbytes can store packed weights as floats. Its checkpoints then still have tensors with
    # "bitsandbytes" in their names.
    is_plain = dtypes <= set(record.DTYPES) and not any("bitsandbytes" in name for name in found)
    if method in _PACKING_METHODS and is_plain:
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        repairs.append(f"dropping the quantization {method}, since no tensor is quantized")
    stated = [key for key in ("dtype", "torch_dtype") if config.get(key) == "float16"]
    if stated and dtypes == {"bfloat16"}:  # Such a model may overflow in float16.
        config = config | dict.fromkeys(stated, "bfloat16")
        repairs.append("setting the dtype to bfloat16, as its tensors have it, and not float16")
    return config, repairs


def _on_disk(source: Source) -> Source:
    return Source(source.name, source.variable, source.folder, source.listing)


def _refuse(source: Source, names: list[str]) -> None:
    if names:
        cause = f"{source.name} has NaN or infinity in {list_a_few(names)}."
        raise TensorMismatchError(cause, _DIVERGED)
