"""The names, shapes and types of the tensors in weight files, without their data.

A file that has not been downloaded is read in parts from its origin. Only pickles need torch.
"""

import contextlib
import functools
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from worker.errors import HostError, ModelError
from worker.storage import files
from worker.storage.source import Source

_FIRST_BYTES = 2**17  # Most headers fit, which saves a second request.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_TORCH_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As torch names it, such as "bfloat16".
    data: object = None  # In a pickle, equal for tensors that share their data.


Headers = Mapping[str, Header]


def read(source: Source, names: Sequence[str]) -> dict[str, Header]:
    """The tensors in these files. Raises `HostError` if only a download would show them."""
    if source.read_headers and not all((source.folder / name).is_file() for name in names):
        return dict(source.read_headers(names))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(functools.partial(_read_file, source), names))
    return {name: header for one in found for name, header in one.items()}


def on_meta(headers: Headers) -> dict[str, Any]:
    """Tensors of these shapes that hold no data."""
    import torch

    return {
        name: torch.empty(one.shape, dtype=getattr(torch, one.dtype, torch.uint8), device="meta")
        for name, one in headers.items()
    }


def describe(tensors: Mapping[str, Any]) -> dict[str, Header]:
    return {
        name: Header(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in tensors.items()
    }


def load_pickle(file: Any, label: str, **options: Any) -> dict[str, Any]:
    """The tensors in a pickle, none of whose code runs."""
    import torch

    try:
        content = torch.load(file, weights_only=True, **options)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{label} is damaged, or holds Python objects that could run code when loaded.",
            "Save the model again with save_pretrained.",
        ) from None
    except (RuntimeError, EOFError, ValueError, IndexError, KeyError):
        raise ModelError(f"{label} is cut short or damaged.", "Copy or save it again.") from None
    if not isinstance(content, Mapping):
        raise ModelError(f"{label} holds no named tensors.", "Save it with save_pretrained.")
    return {str(name): value for name, value in content.items() if torch.is_tensor(value)}


def _read_file(source: Source, name: str) -> dict[str, Header]:
    path, label = source.folder / name, f"{name} of {source.name}"
    if path.is_file():
        files.refuse_lfs_pointer(path)
        if path.suffix == ".safetensors":
            return _from_json(files.safetensors_header(path))
        return _from_pickle(path, label)
    if not source.read_range:
        raise HostError(f"{label} has not been downloaded.")
    part = functools.partial(source.read_range, name)
    if path.suffix == ".safetensors":
        return _from_json(_remote_header(part, source.listing[name], label))
    remote = io.BufferedReader(_RemoteFile(part, source.listing[name]), _FIRST_BYTES)
    if not zipfile.is_zipfile(remote):
        raise HostError(f"{label} is in torch's old format, which cannot be read in parts.")
    remote.seek(0)
    return _from_pickle(remote, label)


def _remote_header(part: Callable[[int, int], bytes], size: int, label: str) -> dict[str, Any]:
    start = part(0, min(_FIRST_BYTES, size)) if size else b""
    end = 8 + int.from_bytes(start[:8], "little")
    if end <= min(size, _MAX_HEADER_BYTES):
        rest = part(len(start), end - len(start)) if end > len(start) else b""
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            header: dict[str, Any] = json.loads((start + rest)[8:end])
            header.pop("__metadata__", None)
            if end + max((one["data_offsets"][1] for one in header.values()), default=0) <= size:
                return header
    raise ModelError(f"{label} is cut short or damaged.", "Upload it again.")


def _from_json(header: Mapping[str, Any]) -> dict[str, Header]:
    return {
        name: Header(tuple(one["shape"]), _TORCH_DTYPES.get(one["dtype"], one["dtype"]))
        for name, one in header.items()
    }


def _from_pickle(file: Any, label: str) -> dict[str, Header]:
    old_format = isinstance(file, Path) and not zipfile.is_zipfile(file)  # It has no header.
    tensors = load_pickle(file, label, map_location="cpu" if old_format else "meta")

    def data(tensor: Any) -> object:
        storage = tensor.untyped_storage()
        place = getattr(storage, "_checkpoint_offset", None) or storage.data_ptr()
        return label, place, tensor.storage_offset()

    return {name: one._replace(data=data(tensors[name])) for name, one in describe(tensors).items()}


class _RemoteFile(io.RawIOBase):
    def __init__(self, part: Callable[[int, int], bytes], size: int) -> None:
        self._part, self._size, self._position = part, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._part(self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
