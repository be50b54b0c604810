"""Refuse a model that none of the worker's HTTP routes could serve."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from worker.errors import ModelError, SettingsError

_DECODERS = ("av", "soundfile")
_WITH_A_ROUTE = {"generate", "transcription", "embed", "classify", "token_embed", "token_classify"}


def require_usable(name: str, model_config: Any) -> None:
    """Refuse a model before it loads, if its config shows that it could answer no request."""
    if model_config.runner_type == "draft":
        raise ModelError(
            f"{name} would run as a draft model, which answers no request itself.",
            "Serve the model that it drafts for, with this one in SPECULATIVE_CONFIG.",
        )
    generates = model_config.runner_type == "generate"
    if generates and model_config._model_info.supports_transcription_only:
        if missing := [package for package in _DECODERS if not importlib.util.find_spec(package)]:
            cause = f"{name} only transcribes speech, and no audio can be decoded here."
            raise ModelError(cause, f"Run `pip install {' '.join(missing)}`.")
        if model_config.skip_tokenizer_init:
            cause = f"{name} only transcribes speech, which needs its tokenizer."
            raise SettingsError(cause, "Unset SKIP_TOKENIZER_INIT.")


def require_route(tasks: Sequence[str], model_config: Any) -> None:
    """Refuse a loaded model if none of its `tasks` has a route."""
    configs = model_config, model_config.hf_config
    has_plugin = any(getattr(config, "io_processor_plugin", None) for config in configs)
    pooled = model_config.get_pooling_task(tasks)  # vLLM serves only one pooling task.
    if not has_plugin and not _WITH_A_ROUTE.intersection([pooled] if pooled else tasks):
        others = [task for task in tasks if task in _WITH_A_ROUTE]
        raise ModelError(
            f"No route could answer for this model's task: {pooled or ', '.join(tasks) or 'none'}.",
            f'Set POOLER_CONFIG={{"task": "{others[0]}"}}, or IO_PROCESSOR_PLUGIN.'
            if others
            else "Set RUNNER and CONVERT to what it is meant for, or IO_PROCESSOR_PLUGIN.",
        )
