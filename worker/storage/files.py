"""Read a model's files, and sort them by name into weights and small files.

Throughout the worker, "small files" means a model's configs, tokenizer files and code.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from worker.config.model_data import unwrapped as unwrapped
from worker.errors import ModelError
from worker.storage import json_types

Listing = Mapping[str, int]  # Maps a relative path to the file's size in bytes.

VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|.*\.model(\.v\w+)?|.*\.tiktoken|vocab\.\w+|merges\.txt"
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_UNUSED = re.compile(
    r"""(?x) (.*/)?\..*
    | (original|onnx|openvino|coreml|metal|runs|checkpoint-\d+|global_step\d+|code)/.*
    | .*\.(md|png|jpe?g|gif|svg|webp|pdf|mp[34]|wav|ipynb|pyc)
    | (.*/)?(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+"""
)
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|gguf|onnx(_data)?|h5|msgpack|ot|tflite|ckpt|tensors|nemo|zip|gz)"
)
MAIN_WEIGHTS = re.compile(r"(model|pytorch_model|consolidated|adapter_model)\b.*")
_SMALL_BYTES = 64 * 2**20
# Most safetensors headers fit in a first read of this size, which saves a second request.
_FIRST_READ_BYTES = 2**17
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
# The suffixes of weight files, for the values of LOAD_FORMAT that do not use the default suffixes.
_SUFFIXES = {"pt": (".pt",), "npcache": (".bin",), "tensorizer": (".tensors",), "dummy": ()}


def listing(folder: Path) -> dict[str, int]:
    """List the files in a folder and one level below it. A broken link counts as missing."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.is_file()}


def below(files: Listing, folder: str) -> dict[str, int]:
    """Return the part of a listing that lies in `folder`, with names relative to that."""
    prefix = f"{folder}/"
    return {n.removeprefix(prefix): size for n, size in files.items() if n.startswith(prefix)}


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def small(files: Listing) -> list[str]:
    """Return the configs, tokenizer files and code, which are enough to check a model."""
    others = [name for name in files if not (_UNUSED.fullmatch(name) or _WEIGHTS.fullmatch(name))]
    return [name for name in others if files[name] < _SMALL_BYTES or VOCABULARY.fullmatch(name)]


def has_tokenizer(files: Listing) -> bool:
    return any(VOCABULARY.fullmatch(name) for name in files)


def adapter_weights(files: Listing) -> list[str]:
    """Return the adapter's weight file as a list of one, or an empty list if there is none."""
    return [name for name in ADAPTER_WEIGHTS if name in files][:1]


def weights(folder: Path, files: Listing, load_format: str = "auto") -> list[str]:
    """Return the weight files to serve, including any that an index names but `files` lacks.

    If a folder holds files from several saves, these are the ones that transformers would load.
    """
    used = [name for name in files if not _UNUSED.fullmatch(name) and name not in ADAPTER_WEIGHTS]
    top = [name for name in used if "/" not in name]
    if "sharded" in load_format:  # Saved per rank, often beside the original model's index.
        return [name for name in top if name.endswith(".safetensors")]
    mistral = [name for name in top if re.fullmatch(r"consolidated.*\.safetensors", name)]
    if mistral and load_format in ("auto", "mistral"):
        return indexed(folder, "consolidated.safetensors.index.json") or mistral
    suffixes = _SUFFIXES.get(load_format, (".safetensors", ".bin", ".pt"))
    others = [name for name in top if name not in mistral]
    found = {suffix: [name for name in others if name.endswith(suffix)] for suffix in suffixes}
    standard = {suffix: _usual_files(folder, names, suffix) for suffix, names in found.items()}
    for suffix, main in (*standard.items(), *found.items()):
        if main:
            extra = (n for n in filter(_WEIGHTS.fullmatch, used) if _is_extra(n, files, suffix))
            return sorted({*main, *extra})
    return [] if load_format in _SUFFIXES else indexed(folder, "model.safetensors.index.json")


def _usual_files(folder: Path, found: list[str], suffix: str) -> list[str]:
    """Return the weight files that have the standard names of transformers' `save_pretrained`.

    The result is the single weight file, or else the shards that its index names.
    """
    single = ("model" if suffix == ".safetensors" else "pytorch_model") + suffix
    shards = indexed(folder, f"{single}.index.json") if found else []
    return [single] if single in found and single not in shards else shards


def _is_extra(name: str, files: Listing, suffix: str) -> bool:
    """Whether a weight file holds a sub-model or a small head, which some models also load."""
    if parent := os.path.dirname(name):
        other_format = name.endswith(".bin") and f"{parent}/model.safetensors" not in files
        return f"{parent}/config.json" in files and (name.endswith(suffix) or other_format)
    head = name.endswith((".safetensors", ".pt")) and not MAIN_WEIGHTS.fullmatch(name)
    return head and files[name] < _SMALL_BYTES


def indexed(folder: Path, index: str) -> list[str]:
    """Return the weight files that an index file names, or none if the index does not exist."""
    return sorted(set(read_json(folder / index).get("weight_map", {}).values()))


def read_json(path: Path) -> dict[str, Any]:
    """Read a model's JSON file and check its values' types. Return {} if the file is missing."""
    if not path.is_file():
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ModelError(
            f"{path} is not valid JSON: {error}.", "Save it as plain UTF-8, or fetch it again."
        ) from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} is not a JSON object.", "Fetch it again.")
    json_types.check(path, content)
    return content


def refuse_lfs_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself.",
            "Run `git lfs pull` in that folder, or give the Hub id as the model.",
        )


def safetensors_header(path: Path) -> dict[str, Any]:
    """Return the header of a local safetensors file. See `parse_safetensors_header`."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:

        def read(start: int, length: int) -> bytes:
            file.seek(start)
            return file.read(length)

        remedy = "Delete it and fetch it again."
        return parse_safetensors_header(read, path.stat().st_size, str(path), remedy)


def parse_safetensors_header(
    read: Callable[[int, int], bytes], size: int, label: str, remedy: str
) -> dict[str, Any]:
    """Return the description of each tensor in a safetensors file of `size` bytes, by name.

    `read(start, length)` returns bytes of the file, which may be local or remote. Raises
    `ModelError` if the header is invalid or the file is shorter than the header says.
    `safetensors.safe_open` is not used because it reads only local files and imports numpy (52 ms)
    or torch, and the base install has neither.
    """
    data = read(0, min(_FIRST_READ_BYTES, size)) if size else b""
    end = 8 + int.from_bytes(data[:8], "little")
    if end <= min(size, 8 + _MAX_HEADER_BYTES):
        if end > len(data):
            data += read(len(data), end - len(data))
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            header: dict[str, Any] = json.loads(data[8:end])
            header.pop("__metadata__", None)
            if end + max((one["data_offsets"][1] for one in header.values()), default=0) <= size:
                return header
    raise ModelError(f"{label} is cut short or damaged.", remedy)
