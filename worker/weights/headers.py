"""Read the names, shapes and dtypes of the tensors in weight files, without loading the data.

A file that has not been downloaded is read with range requests. torch is imported only for the
shapes in a pickle (.bin or .pt), and to make tensors on the meta device.
"""

import functools
import io
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from worker.errors import HostError, ModelError
from worker.storage import files
from worker.storage.source import Source

_BUFFER_BYTES = 2**17  # The size of one range request for a remote pickle.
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
    dtype: str  # The dtype's name in torch, such as "bfloat16".
    # Identifies the tensor's storage, so tensors that share their data have equal values here. It
    # is set only for tensors in a pickle (.bin or .pt).
    data: object = None


Headers = Mapping[str, Header]


def read(source: Source, names: Sequence[str]) -> dict[str, Header]:
    """Return the header of each tensor in the files `names`, by the tensor's name.

    Raises `HostError` if a file would have to be downloaded to read its headers.
    """
    if source.read_headers and not all((source.folder / name).is_file() for name in names):
        return dict(source.read_headers(names))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(functools.partial(_read_file, source), names))
    return {name: header for one in found for name, header in one.items()}


def adapter_names(source: Source) -> list[str]:
    """Return the names of an adapter's tensors, without importing torch or downloading anything.

    The list is empty if the file is not on disk and its headers have not been read before.
    """
    path = source.folder / files.adapter_weights(source.listing)[0]
    if not path.is_file():
        return list(source.read_headers([path.name])) if source.read_headers else []
    if path.suffix == ".safetensors":
        return list(_read_file(source, path.name))
    files.refuse_lfs_pointer(path)
    try:
        return [text for text in _pickled_strings(path) if text.startswith("base_model.")]
    except (zipfile.BadZipFile, StopIteration, ValueError):
        raise ModelError(f"{path} is damaged.", "Save the adapter again.") from None


def _pickled_strings(path: Path) -> list[str]:
    """Return the strings in a file from `torch.save`, without running any code in it."""
    with path.open("rb") as file:
        if file.peek(1).startswith(pickle.PROTO):
            # The format of torch before 1.6 is a series of pickles. The fourth has the tensors.
            operations = [step for _ in range(4) for step in pickletools.genops(file)]
        else:
            archive = zipfile.ZipFile(file)
            data = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
            operations = list(pickletools.genops(data))
    return [value for _, value, _ in operations if isinstance(value, str)]


def on_meta(headers: Headers) -> dict[str, Any]:
    """Return tensors with these shapes and dtypes on torch's meta device, which holds no data."""
    import torch

    return {
        name: torch.empty(one.shape, dtype=getattr(torch, one.dtype, torch.uint8), device="meta")
        for name, one in headers.items()
    }


def describe(tensors: Mapping[str, Any]) -> dict[str, Header]:
    """Return the header of each of these tensors. This is the reverse of `on_meta`."""
    return {
        name: Header(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in tensors.items()
    }


def load_pickle(file: Any, label: str, **options: Any) -> dict[str, Any]:
    """Load the tensors in a pickle with `weights_only=True`, so that no code in the file runs.

    `label` names the file in errors, and `options` go to `torch.load`.
    """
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
            return _from_safetensors(files.safetensors_header(path))
        return _from_pickle(path, label)
    if not source.read_range:
        raise HostError(f"{label} has not been downloaded.")
    read_range, size = functools.partial(source.read_range, name), source.listing[name]
    if path.suffix == ".safetensors":
        header = files.parse_safetensors_header(read_range, size, label, "Upload it again.")
        return _from_safetensors(header)
    remote = io.BufferedReader(_RemoteFile(read_range, size), _BUFFER_BYTES)
    if not zipfile.is_zipfile(remote):
        raise HostError(f"{label} is in torch's old format, which cannot be read in parts.")
    remote.seek(0)
    return _from_pickle(remote, label)


def _from_safetensors(header: Mapping[str, Any]) -> dict[str, Header]:
    return {
        name: Header(tuple(entry["shape"]), _TORCH_DTYPES.get(entry["dtype"], entry["dtype"]))
        for name, entry in header.items()
    }


def _from_pickle(file: Any, label: str) -> dict[str, Header]:
    # torch's old format has no index of its tensors, so the data has to be loaded too.
    old_format = isinstance(file, Path) and not zipfile.is_zipfile(file)
    tensors = load_pickle(file, label, map_location="cpu" if old_format else "meta")

    def storage_id(tensor: Any) -> object:
        storage = tensor.untyped_storage()
        place = getattr(storage, "_checkpoint_offset", None) or storage.data_ptr()
        return label, place, tensor.storage_offset()

    found = describe(tensors)
    return {name: one._replace(data=storage_id(tensors[name])) for name, one in found.items()}


class _RemoteFile(io.RawIOBase):
    """A seekable, read-only file whose bytes come from `read_range(start, length)`."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size, self._position = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._read_range(self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
