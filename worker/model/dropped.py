"""Architectures that vLLM once had. A newer vLLM will not bring them back."""

from collections.abc import Sequence

from worker.config import table
from worker.errors import ModelError
from worker.storage import files
from worker.storage.source import Source

# Code that looks its attention up here can run in vLLM's Transformers back end.
_FITS_THE_BACK_END = b"ALL_ATTENTION_FUNCTIONS"


def remedy(last_version: str) -> str:
    return (
        "No vLLM that this worker supports has it. Serve it with the image "
        f"vllm/vllm-openai:v{last_version}, or choose another model."
    )


def refusal(model: str, architecture: str, more: str = "") -> ModelError:
    last = _last_versions()[architecture]
    cause = f"{model} has the architecture {architecture}, which vLLM dropped after {last}."
    return ModelError(f"{cause} {more}".strip(), remedy(last))


def refuse(source: Source, architectures: Sequence[str]) -> None:
    """For a model that transformers does not know either, before its code is asked for."""
    if gone := [name for name in architectures if name in _last_versions()]:
        code = [source.folder / n for n in files.small(source.listing) if n.endswith(".py")]
        if not any(_FITS_THE_BACK_END in path.read_bytes() for path in code):
            raise refusal(source.name, gone[0])


def _last_versions() -> dict[str, str]:
    return dict(entry.split(" ") for entry in table.load().dropped)
