"""vLLM's registries: the names that it knows, and its cache of what each model class can do."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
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


@functools.cache
def separate_cache_by_platform() -> None:
    """Put the platform in the cache file's name for each class that can differ by platform.

    vLLM's own name has no platform, so a GPU would read the entry that `check` or `prepare` wrote
    on a CPU. Entries that earlier releases archived have vLLM's own name, and are no longer read.
    """
    from vllm.platforms import current_platform

    def replace(_: str, file_name: Callable[[Any], str]) -> Callable[[Any], str]:
        def with_platform(model: Any) -> str:
            prefix = f"{current_platform.device_type}-" if _differs_by_platform(model) else ""
            return prefix + file_name(model)

        return with_platform

    patches.apply(patches.REGISTRY_FILE_NAME, replace)


def inspect_models_here() -> None:
    """Have vLLM inspect model classes in this process, which must then never start an engine."""
    separate_cache_by_platform()
    patches.apply(patches.REGISTRY_SUBPROCESS, lambda *_: lambda inspect: inspect())


def inspect_in_a_fork(architectures: Sequence[str]) -> None:
    """Fill vLLM's cache of what this model's class can do, if that entry is missing or stale.

    vLLM would start a new Python for it, and import itself all over again. A fork is quicker. This
    process cannot do it, because importing a model's class may initialize CUDA.
    """
    from vllm.model_executor.models.registry import ModelRegistry

    separate_cache_by_platform()
    known = [name for name in architectures if name in ModelRegistry.models]
    model = ModelRegistry.models[(known or ["TransformersForCausalLM"])[0]]

    def miss(_: object) -> None:
        raise LookupError

    # vLLM asks for a new Python only if it has no entry, or one that it finds stale.
    stop_at_a_miss = patches.applied(patches.REGISTRY_SUBPROCESS, lambda *_: miss)
    with stop_at_a_miss, contextlib.suppress(LookupError):
        model.inspect_model_cls()
        return

    def inspect(_: object) -> None:
        inspect_models_here()
        _inspects(model)  # After a failure vLLM tries again by itself, and reports the cause.

    inspector = child.fork("Inspecting the model's class", inspect)
    with contextlib.suppress(EOFError, TimeoutError):
        inspector.receive(_INSPECTION_SECONDS)
    inspector.stop()


def fill_model_registry() -> list[str]:
    """Fill vLLM's cache for every architecture whose class is the same on all platforms.

    Returns the names of those that do not import.
    """
    from vllm.model_executor.models.registry import ModelRegistry

    inspect_models_here()
    models = ModelRegistry.models.items()
    return [name for name, model in models if not (_differs_by_platform(model) or _inspects(model))]


def _differs_by_platform(model: Any) -> bool:
    """Whether the class of this registry entry may be a different one on a CPU and on a GPU.

    The packages in `vllm.models` choose their class by the platform, and so might a plugin. Only
    the classes in `vllm.model_executor.models` are the same everywhere.
    """
    return not getattr(model, "module_name", "").startswith("vllm.model_executor.models.")


def _inspects(model: Any) -> bool:
    try:
        model.inspect_model_cls()
    except Exception as error:
        reraise_if_ours(error)
        return False
    return True
