"""vLLM's registries: the names that it knows, and its cache of what each model class can do."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from worker.errors import reraise_if_ours
from worker.host import child
from worker.vllm_glue import patches

_INSPECTION_SECONDS = 120


def registered_names() -> dict[str, Iterable[str]]:
    """The architectures, variables and other names that vLLM and transformers know, by kind."""
    import transformers
    from transformers.models.auto import configuration_auto, tokenization_auto
    from vllm import envs
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.model_executor.models.registry import _PREVIOUSLY_SUPPORTED_MODELS, ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    tokenizers = [name for name in dir(transformers) if name.endswith(("Tokenizer", "Backend"))]
    tokenizers += filter(None, tokenization_auto.TOKENIZER_MAPPING_NAMES.values())
    return {
        "variables": envs.environment_variables,
        "architectures": ModelRegistry.get_supported_archs(),
        "model_types": [*configuration_auto.CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY],
        "tokenizer_classes": [name.removesuffix("Fast") for name in tokenizers],
        "quantizations": QUANTIZATION_METHODS,
        "dropped": map(" ".join, _PREVIOUSLY_SUPPORTED_MODELS.items()),
    }


def inspect_models_here() -> None:
    """Have vLLM inspect model classes in this process, which must then never start an engine."""
    patches.apply(patches.REGISTRY_SUBPROCESS, lambda *_: lambda inspect: inspect())


def inspect_in_a_fork(architectures: Sequence[str]) -> None:
    """Fill vLLM's cache of what this model's class can do, if that entry is missing.

    vLLM would start a new Python for it, and import itself all over again. A fork is quicker. This
    process cannot do it, because importing a model's class may initialize CUDA.
    """
    from vllm.model_executor.models.registry import ModelRegistry

    known = [name for name in architectures if name in ModelRegistry.models]
    model = ModelRegistry.models[(known or ["TransformersForCausalLM"])[0]]
    if not hasattr(model, "_get_cache_dir"):  # A plugin's class, which is imported already.
        return
    if (model._get_cache_dir() / model._get_cache_filename()).exists():
        return

    def inspect(_: object) -> None:
        inspect_models_here()
        _inspects(model)  # After a failure vLLM tries again by itself, and reports the cause.

    inspector = child.fork("Inspecting the model's class", inspect)
    with contextlib.suppress(EOFError, TimeoutError):
        inspector.receive(_INSPECTION_SECONDS)
    inspector.stop()


def fill_model_registry() -> list[str]:
    """Fill vLLM's cache for every architecture. Returns the names of those that do not import."""
    from vllm.model_executor.models.registry import ModelRegistry

    inspect_models_here()
    return [name for name, model in ModelRegistry.models.items() if not _inspects(model)]


def _inspects(model: Any) -> bool:
    try:
        model.inspect_model_cls()
    except Exception as error:
        reraise_if_ours(error)
        return False
    return True
