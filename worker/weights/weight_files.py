"""Choose a model's weight files, and refuse a model whose files are missing or damaged."""

import re
from pathlib import Path

from worker.errors import ModelError
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source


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
    return ModelError(
        f"{source.name} holds GGUF weights, which vLLM does not load.",
        "Use the original safetensors model, or its AWQ, GPTQ or FP8 version.",
    )


def not_a_model(source: Source) -> ModelError:
    """Return the error for a source without a config, suggesting a subfolder that has one."""
    marks = ("/config.json", "/adapter_config.json")
    inner = [name.rpartition("/")[0] for name in source.listing if name.endswith(marks)]
    best = min(inner, key=_least_deep_then_newest, default=None)
    hint = f"Did you mean {source.name.rstrip('/')}/{best}?" if best else ""
    return _gguf_error(source) or ModelError(
        f"{source.name} ({source.variable}) has neither config.json nor adapter_config.json.",
        hint or "Give a model saved by transformers, or an adapter saved by peft.",
    )


def _least_deep_then_newest(folder: str) -> tuple[int, bool, list[int], str]:
    """Sort key: shallow folders first, a final model before checkpoints, and higher steps first."""
    steps = [-int(number) for number in re.findall(r"[0-9]+", folder)]
    return folder.count("/"), "checkpoint-" in folder, steps, folder
