"""Tell a model's own tokenizer code from the code of transformers and of the worker."""

from typing import Any

from worker.errors import reraise_if_ours


def is_used_by(loaded: Any) -> bool:
    """Whether this tokenizer's class, or one of its bases, came with the model."""
    return any(base.__module__.startswith("transformers_modules") for base in type(loaded).__mro__)


def reraise_worker_bug(loaded: Any, error: Exception) -> None:
    """Raise `error` again if the worker caused it while calling the tokenizer `loaded`.

    Nothing is raised if the tokenizer's class came with the model. Such a class can cause an error
    that seems to come from the worker's code, for example when one of its methods does not take the
    arguments that transformers defines.
    """
    if not is_used_by(loaded):
        reraise_if_ours(error)
