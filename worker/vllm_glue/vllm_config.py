"""vLLM's parser and registries: all of vLLM that works without a device. Its imports are late."""

import argparse
import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from worker.errors import ModelError, SettingsError
from worker.host import environment, hardware, trust
from worker.settings import Settings

_INSPECTION_SECONDS = 120


def set_up(settings: Settings) -> None:
    """Make this process ready to use vLLM and transformers with these settings."""
    environment.export(settings)
    if not hardware.gpus(settings) and hardware.needs_gpu(settings):
        environment.use_no_gpu()
    import_vllm()
    trust.forbid_prompts(settings.trust_remote_code)


def import_vllm() -> None:
    """Import what the engine's processes need too, so that forked ones inherit it."""
    if "vllm.v1.engine.async_llm" in sys.modules:
        return
    gc.disable()  # It would walk the growing heap hundreds of times and free next to nothing.
    try:
        _cli_args()
        importlib.import_module("vllm.v1.engine.async_llm")
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def _allow_unstated_length() -> None:
    """We ask for the longest context as -1, which vLLM takes literally when the config states no
    length, as with BLOOM and Mamba. Those get vLLM's default."""
    from vllm.config import ModelConfig

    derive = ModelConfig.get_and_verify_max_len

    def or_default(self: Any, asked: int | None) -> Any:
        length = derive(self, asked)
        return derive(self, None) if length == -1 else length

    ModelConfig.get_and_verify_max_len = or_default


def parse(arguments: Sequence[str]) -> tuple[Any, Any]:
    """The arguments of `vllm serve`, parsed: the server's, and the engine's."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.launcher import validate_api_server_args
    from vllm.logger import configure_logging_from_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    _allow_unstated_length()
    args = serve_parser().parse_args(list(arguments))
    configure_logging_from_args(args)
    _cli_args().validate_parsed_serve_args(args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    _cli_args().propagate_flash_late_interaction(args, engine_args)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    validate_api_server_args(args)
    return args, engine_args


def _cli_args() -> Any:
    try:
        return importlib.import_module("vllm.entrypoints.common.cli_args")
    except ModuleNotFoundError:  # Before 0.35.
        return importlib.import_module("vllm.entrypoints.launchers.cli_args")


def serve_parser() -> argparse.ArgumentParser:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise SettingsError(f"vLLM refused the settings: {message}")

    parser: Any = _cli_args().make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    return parser  # type: ignore[no-any-return]


def require_processor(model_config: Any) -> None:
    """Fine-tunes of vision and speech models are often saved without their processor."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    folder = Path(model_config.model)
    own_ways = (
        getattr(model_config.hf_config, "auto_map", None) or (folder / "params.json").exists()
    )
    if own_ways or any(folder.glob("*processor_config.json")):
        return
    try:
        if model_config.supports_multimodal_inputs:
            MULTIMODAL_REGISTRY.create_processor(model_config).info.get_hf_processor()
    except OSError:
        raise ModelError(
            f"{folder} is a multimodal model, and has no preprocessor_config.json.",
            "Copy the processor's files from the model that it was trained from, or set "
            "LANGUAGE_MODEL_ONLY=1 to serve text alone.",
        ) from None


def registered_names() -> dict[str, Iterable[str]]:
    """The names that the option table lists beside the options."""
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
    """Spare vLLM's model registry its subprocess, in a command that will never start an engine."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def inspect_in_a_fork(architectures: Sequence[str]) -> None:
    """Cache what vLLM's registry lacks of this model, for which it would start a new Python.

    That one would import vLLM all over again. Importing a model here could touch CUDA.
    """
    from vllm.model_executor.models.registry import ModelRegistry

    known = [name for name in architectures if name in ModelRegistry.models]
    model = ModelRegistry.models[(known or ["TransformersForCausalLM"])[0]]
    if not hasattr(model, "_get_cache_dir"):  # A plugin's class, which is imported already.
        return
    if (model._get_cache_dir() / model._get_cache_filename()).exists():
        return

    def inspect() -> None:
        inspect_models_here()
        with contextlib.suppress(Exception):  # vLLM will try again, and report it.
            model.inspect_model_cls()
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=inspect, daemon=True)
    child.start()
    child.join(_INSPECTION_SECONDS)
    child.kill()


def fill_model_registry() -> list[str]:
    """Cache what vLLM learns from each architecture's code. Returns those that do not import."""
    from vllm.model_executor.models.registry import ModelRegistry

    inspect_models_here()
    failed = []
    for architecture, model in ModelRegistry.models.items():
        try:
            model.inspect_model_cls()
        except Exception:
            failed.append(architecture)
    return failed
