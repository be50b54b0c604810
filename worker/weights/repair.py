"""Make a repaired copy of a model or adapter in the cache. The original files never change."""

import dataclasses
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files, room
from worker.storage.source import Source
from worker.weights import headers

# A function that takes some of a model's tensors by name, and returns the tensors that replace
# them. It is also called with tensors on the meta device, to learn the new names and shapes.
Convert = Callable[[dict[str, Any]], dict[str, Any]]

_INDEX = "model.safetensors.index.json"


def identity(source: Source, weights: Sequence[str]) -> str:
    """Return a cache key that changes whenever the configs, tokenizer, code or `weights` change.

    A local folder is identified by its files' sizes and times, because hashing would take too long.
    """
    if known := source.identity:
        return cache.digest(source.name, known, sorted(weights))
    names = (*files.small(source.listing), *weights)
    stats = {name: (source.folder / name).stat() for name in names}
    versions = {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
    return cache.digest(source.folder.resolve(), versions)


def apply(
    settings: Settings,
    source: Source,
    weights: Sequence[str],
    *,
    key: object,
    contents: Mapping[str, bytes | None] | None = None,
    convert: Convert | None = None,
) -> list[str]:
    """Point `source` at a repaired copy with only these `weights`, and return their new names.

    `contents` replaces files such as configs, and a value of None removes a file. The configs,
    tokenizer and code are written now. The weights are written when they are fetched: as symbolic
    links, or through `convert` if it is given. `key` must identify what `convert` does, because it
    is part of the cache key.
    """
    original, changed = dataclasses.replace(source), dict(contents or {})
    main = main_files(source, weights)
    new_names = {name: name for name in weights} | (_converted_names(main) if convert else {})
    written = {name: data for name, data in changed.items() if data is not None}
    copied = [n for n in files.small(source.listing) if n not in changed and not _is_index(n)]
    entry = cache.digest(identity(source, weights), key, changed)

    def write_small(folder: Path) -> None:
        cache.write_files(folder, {name: original.folder / name for name in copied} | written)

    def write_all(folder: Path) -> None:
        original.fetch(weights)
        write_small(folder)
        if convert:
            size = sum(original.listing[name] for name in main)
            room.require(settings, folder, size, f"the corrected copy of {source.name}")
            logger.info("Writing a corrected copy of %s; later starts reuse it.", source.name)
        weight_map: dict[str, str] = {}
        for name, new in new_names.items():
            (folder / new).parent.mkdir(exist_ok=True)
            if convert and name in main:
                tensor_names = _rewrite(original.folder / name, folder / new, convert)
                weight_map |= dict.fromkeys(tensor_names, new)
            else:
                (folder / new).symlink_to((original.folder / name).resolve())
        if convert and len(main) > 1:
            (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        for index in () if convert else filter(_is_index, original.listing):
            if files.indexed(original.folder, index) == sorted(main):
                cache.write_files(folder, {index: original.folder / index})

    def read_headers(names: Sequence[str]) -> headers.Headers:
        old = [name for name, new in new_names.items() if new in names]
        if not convert:
            return headers.read(original, old)
        found = headers.on_meta(headers.read(original, [name for name in old if name in main]))
        others = headers.read(original, [name for name in old if name not in main])
        return headers.describe(convert(found)) | others

    source.folder = cache.build_once(settings, f"repaired/{entry}-small", write_small)
    sizes = {new: original.listing[name] for name, new in new_names.items()}
    source.listing = {name: (source.folder / name).stat().st_size for name in (*copied, *written)}
    source.listing |= sizes
    source.download = lambda _: cache.build_once(settings, f"repaired/{entry}", write_all)
    source.read_range, source.read_headers, source.repair_key = None, read_headers, entry
    return sorted(sizes)


def main_files(source: Source, weights: Sequence[str]) -> list[str]:
    """Return those of `weights` that hold the model itself, not a separate head or sub-model."""
    indexed = files.indexed(source.folder, _INDEX)
    if indexed and set(indexed) <= set(weights):
        return indexed
    top = [name for name in weights if "/" not in name]
    return list(filter(files.MAIN_WEIGHTS.fullmatch, top)) or top


def _is_index(name: str) -> bool:
    return name.endswith(".index.json") and "/" not in name


def _converted_names(main: Sequence[str]) -> dict[str, str]:
    """Map each weight file's name to the standard name of its safetensors copy."""
    if len(main) == 1:
        is_adapter = main[0] in files.ADAPTER_WEIGHTS
        return {main[0]: files.ADAPTER_WEIGHTS[0] if is_adapter else "model.safetensors"}
    return {
        name: f"model-{number:05}-of-{len(main):05}.safetensors"
        for number, name in enumerate(sorted(main), 1)
    }


def _rewrite(path: Path, target: Path, convert: Convert) -> list[str]:
    """Convert the tensors in `path`, save them in `target`, and return their names."""
    from safetensors.torch import load_file, save_file

    if path.suffix == ".safetensors":
        tensors = convert(load_file(path))
    else:
        options = {"map_location": "cpu", "mmap": zipfile.is_zipfile(path)}
        tensors = convert(headers.load_pickle(path, str(path), **options))
    seen = set()
    # safetensors refuses tensors that are not contiguous or that share their storage.
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    save_file(tensors, target, {"format": "pt"})
    return list(tensors)
