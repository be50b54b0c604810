"""Read a few values of a tensor from a safetensors file, without torch and without numpy."""

import functools
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from worker.storage import files
from worker.storage.source import Source

# struct's code for each float type. A bfloat16 is the upper half of a float32.
_CODES = {"F32": "f", "F16": "e", "BF16": "H"}


@dataclass(frozen=True)
class Stored:
    """A tensor of floats in a local or remote file."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors names it: F32, F16 or BF16.
    count: int  # The number of values.
    _read: Callable[[int, int], bytes]
    _offset: int

    def data(self, start: int, count: int) -> bytes:
        """Return the bytes of up to `count` values of the flattened tensor, from `start` on."""
        width = struct.calcsize(_CODES[self.dtype])
        return self._read(self._offset + start * width, min(count, self.count - start) * width)

    def values(self, start: int, count: int) -> list[float]:
        data = struct.iter_unpack(f"<{_CODES[self.dtype]}", self.data(start, count))
        return [_from_bfloat16(one) if self.dtype == "BF16" else one for (one,) in data]


def tensors(source: Source, names: Sequence[str]) -> dict[str, Stored]:
    """Return the float tensors in the files `names`, by the tensor's name.

    Left out are pickles, and files that are neither on disk nor can be read in parts.
    """
    found = {}
    for name in (one for one in names if one.endswith(".safetensors")):
        read: Callable[[int, int], bytes]
        if (path := source.folder / name).is_file():
            read, size = functools.partial(_read_local, path), path.stat().st_size
        elif source.read_range:
            read, size = functools.partial(source.read_range, name), source.listing[name]
        else:
            continue
        header = files.parse_safetensors_header(read, size, name, "Save or copy it again.")
        data_start = 8 + int.from_bytes(read(0, 8), "little")
        for tensor, entry in header.items():
            (start, end), dtype = entry["data_offsets"], entry["dtype"]
            if dtype in _CODES and end > start:
                count = (end - start) // struct.calcsize(_CODES[dtype])
                found[tensor] = Stored((*entry["shape"],), dtype, count, read, data_start + start)
    return found


def are_equal(first: float, second: float) -> bool:
    """Whether two values are equal, or one is the other rounded to a 16-bit type."""
    return first in _roundings(second) or second in _roundings(first)


def _roundings(value: float) -> list[float]:
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF
    half = struct.unpack("<e", struct.pack("<e", value)) if abs(value) <= 65504 else ()
    return [value, _from_bfloat16(nearest_even), *half]


def _from_bfloat16(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits << 16))[0])


def _read_local(path: Path, start: int, length: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), length, start)
