"""Import vLLM, and parse the arguments of `vllm serve` into its configuration. Needs no device."""

import argparse
import copy
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from worker.errors import ModelError, SettingsError
from worker.host import environment, hardware, trust
from worker.settings import Settings
from worker.vllm_glue import patches, registry


def set_up(settings: Settings) -> None:
    """Make this process ready to use vLLM and transformers with these settings."""
    environment.export(settings)
    lacks_its_gpu = not hardware.gpus(settings) and hardware.needs_gpu(settings)
    import_libraries(settings, use_gpu=not lacks_its_gpu)


def import_libraries(settings: Settings, *, use_gpu: bool) -> None:
    """Import vLLM, and keep transformers from asking whether a model's code may run."""
    if not use_gpu:
        environment.use_no_gpu()
    import_vllm()
    trust.forbid_prompts(settings.trust_remote_code)
    patches.verify(patches.TRUST_PROMPT, sys.modules["transformers.dynamic_module_utils"])


def import_vllm() -> None:
    """Import the parts of vLLM that the engine's process needs, so that the fork inherits them."""
    if "vllm.v1.engine.async_llm" in sys.modules:
        return
    # The garbage collector would walk the growing heap hundreds of times, and free almost nothing.
    gc.disable()
    try:
        _cli_args()
        importlib.import_module("vllm.v1.engine.async_llm")
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def _allow_unstated_length() -> None:
    """Give vLLM's default length to a model whose config states none, such as BLOOM or Mamba.

    We ask for the longest context as -1, which vLLM takes literally for those models.
    """

    def or_default(config: Any, derive: Callable[..., int], asked: int | None) -> int:
        length = derive(config, asked)
        return derive(config, None) if length == -1 else length

    patches.apply(patches.UNSTATED_LENGTH, lambda _, own: functools.partialmethod(or_default, own))


def parse(arguments: Sequence[str]) -> tuple[Any, Any]:
    """Parse the arguments of `vllm serve`. Returns the server's namespace and `AsyncEngineArgs`."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.launcher import validate_api_server_args
    from vllm.logger import configure_logging_from_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    _allow_unstated_length()
    registry.separate_cache_by_platform()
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
    except ModuleNotFoundError:  # Before vLLM 0.35, the module had the path below.
        return importlib.import_module("vllm.entrypoints.launchers.cli_args")


def serve_parser() -> argparse.ArgumentParser:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise SettingsError(f"vLLM refused the settings: {message}")

    parser: Any = _cli_args().make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    return parser  # type: ignore[no-any-return]


def check_speculation(engine_args: Any, model_config: Any) -> None:
    """Have vLLM check the draft model against the model, as it otherwise does only on a device."""
    from vllm.config import ParallelConfig

    arguments = copy.deepcopy(engine_args)
    # This config describes one device, with which vLLM would compare the draft's number of GPUs.
    for key in ("draft_tensor_parallel_size", "draft-tensor-parallel-size"):
        (arguments.speculative_config or {}).pop(key, None)
    arguments.create_speculative_config(model_config, ParallelConfig())


def require_processor(model_config: Any) -> None:
    """Refuse a vision or speech model that lacks its processor's files, as many fine-tunes do."""
    from vllm.multimodal import MULTIMODAL_REGISTRY

    folder = Path(model_config.model)
    has_own_code = getattr(model_config.hf_config, "auto_map", None)
    is_mistral_format = (folder / "params.json").exists()
    if has_own_code or is_mistral_format or any(folder.glob("*processor_config.json")):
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
