"""Errors for architectures that vLLM has removed, where upgrading vLLM would not help."""

from collections.abc import Sequence

from worker.config import table
from worker.errors import ModelError
from worker.storage import files
from worker.storage.source import Source

# A model whose own code uses this name, transformers' table of attention functions, can run in
# vLLM's Transformers back end.
_FITS_THE_BACK_END = b"ALL_ATTENTION_FUNCTIONS"


def remedy(last_version: str) -> str:
    """Return the advice for an architecture that vLLM last supported in `last_version`."""
    if table.vllm_release(last_version) >= table.SUPPORTED_VLLM[0]:
        return f"Build the image with `--build-arg VLLM_VERSION={last_version}`."
    return (
        "No vLLM that this worker supports has it. Serve it with the image "
        f"vllm/vllm-openai:v{last_version}, or choose another model."
    )


def refusal(model: str, architecture: str, more: str = "") -> ModelError:
    """Return the error for a model with a removed architecture. `more` is added to the cause."""
    last = _last_versions()[architecture]
    cause = f"{model} has the architecture {architecture}, which vLLM dropped after {last}."
    return ModelError(f"{cause} {more}".strip(), remedy(last))


def refuse(source: Source, architectures: Sequence[str]) -> None:
    """Raise if vLLM has removed the architecture and the model's own code cannot replace it.

    This is meant for a model that transformers does not know either. Call it before asking for
    TRUST_REMOTE_CODE, which would not help.
    """
    if gone := [name for name in architectures if name in _last_versions()]:
        code = [source.folder / n for n in files.small(source.listing) if n.endswith(".py")]
        if not any(_FITS_THE_BACK_END in path.read_bytes() for path in code):
            raise refusal(source.name, gone[0])


def _last_versions() -> dict[str, str]:
    """Map each removed architecture to the last version of vLLM that had it."""
    return dict(entry.split(" ") for entry in table.load().dropped)
