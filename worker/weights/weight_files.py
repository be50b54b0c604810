"""Choose a model's weight files, and refuse a model whose files are missing or damaged."""

import re
from pathlib import Path

from worker.errors import ModelError
from worker.settings import Settings
from worker.storage import archive, files, gguf
from worker.storage.source import Source

_CONFIGS = ("config.json", "adapter_config.json")


def weight_names(source: Source, settings: Settings) -> list[str]:
    """Return the names of the weight files to load. Raises if any is missing or damaged."""
    load_format = settings.engine.get("load_format", "auto")
    names = files.weights(source.folder, source.listing, load_format)
    if missing := [name for name in names if name not in source.listing]:
        raise ModelError(
            f"{source.name} lacks {len(missing)} of the shards that its index names: "
            f"{', '.join(missing[:3])}.",
            "Copy or upload the model again, with all its files.",
        )
    if not names and load_format in ("auto", "hf", "safetensors", "mistral", "pt"):
        raise _gguf_error(source) or ModelError(
            f"{source.name} has no weights for LOAD_FORMAT={load_format}.",
            "Add its .safetensors or .bin files.",
        )
    for name in names:  # Only the files that are already on disk are checked.
        weight_file(source.folder / name)
    return names


def weight_file(path: Path) -> None:
    """Raise if the file is a Git LFS pointer or a truncated safetensors file.

    A file that does not exist is accepted.
    """
    if path.is_file():
        files.refuse_lfs_pointer(path)
        if path.suffix == ".safetensors":
            files.safetensors_header(path)


def _gguf_error(source: Source) -> ModelError | None:
    if not any(name.endswith(".gguf") for name in source.listing):
        return None
    return gguf.error(source.name, source.variable, source.made_from)


def not_a_model(source: Source) -> ModelError:
    """Return the error for a source without a config, suggesting a subfolder that has one."""
    return _gguf_error(source) or ModelError(
        f"{source.name} ({source.variable}) has neither config.json nor adapter_config.json.",
        suggest_inner(source) or "Give a model saved by transformers, or an adapter saved by peft.",
    )


def suggest_inner(source: Source, marks: tuple[str, ...] = _CONFIGS) -> str:
    """Return a question that names the best model inside `source`, or "" if there is none.

    That is a folder with one of the files `marks`, or else an archive.
    """
    names = set(source.listing)
    if not source.download:  # The listing of a local folder is only two levels deep.
        deeper = (*source.folder.glob("*/*/*"), *source.folder.glob("*/*/*/*"))
        names |= {path.relative_to(source.folder).as_posix() for path in deeper}
    parts = [name.rpartition("/") for name in names]
    inner = {folder for folder, _, file in parts if folder and file in marks}
    # A checkpoint has no weights if training was stopped while it was saved.
    saved = {folder for folder, _, file in parts if files.MAIN_WEIGHTS.fullmatch(file)}
    on_hub = source.address.startswith("hf://")
    archives = [name for name in names if name.endswith(archive.SUFFIXES) and not on_hub]
    best = min(inner & saved or inner or archives, key=_least_deep_then_newest, default=None)
    return f"Did you mean {(source.address or source.name).rstrip('/')}/{best}?" if best else ""


def _least_deep_then_newest(folder: str) -> tuple[int, bool, list[int], str]:
    """Sort key: shallow folders first, a final model before checkpoints, and higher steps first."""
    steps = [-int(number) for number in re.findall(r"[0-9]+", folder)]
    return folder.count("/"), "checkpoint-" in folder, steps, folder
