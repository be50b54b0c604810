"""Inspect SageMaker's model data folder, and limit what a model's serving.properties may set.

The model's author wrote that file, not the operator. The file may say how the model runs, but not
what the worker may read, reach or expose. An option that is not listed here has no effect.
"""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from worker.config.names import Value

# A model's serving.properties may always set these options, which say how the model is loaded,
# sized and prompted. The last two options can only restrict access.
_ALLOWED = frozenset(
    """revision tokenizer_revision base_model_revision served_model_name merge_adapter
    runner convert pooler_config model_impl config_format load_format safetensors_load_strategy
    dtype kv_cache_dtype quantization quantization_config hf_overrides rope_scaling rope_factor
    tokenizer_mode skip_tokenizer_init seed override_generation_config default_max_tokens
    chat_template_content_format default_chat_template_kwargs response_role
    enable_auto_tool_choice tool_call_parser exclude_tools_when_tool_choice_none reasoning_parser
    reasoning_config structured_outputs_config max_logprobs logprobs_mode
    return_tokens_as_token_ids enable_prompt_tokens_details enable_force_include_usage
    max_model_len max_input_tokens max_num_seqs max_num_batched_tokens block_size
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override cpu_offload_gb
    tensor_parallel_size pipeline_parallel_size data_parallel_size decode_context_parallel_size
    enable_expert_parallel disable_custom_all_reduce max_parallel_loading_workers
    enforce_eager optimization_level performance_mode cudagraph_capture_sizes
    max_cudagraph_capture_size attention_backend moe_backend disable_cascade_attn
    enable_prefix_caching enable_chunked_prefill long_prefill_token_threshold async_scheduling
    scheduling_policy stream_interval disable_sliding_window disable_hybrid_kv_cache_manager
    mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_ssm_cache_dtype
    enable_lora max_loras max_cpu_loras max_lora_rank lora_dtype fully_sharded_loras
    lora_target_modules enable_tower_connector_lora
    limit_mm_per_prompt language_model_only skip_mm_profiling interleave_mm_strings
    mm_processor_cache_gb mm_encoder_tp_mode disable_chunked_mm_input
    default_prompt_name default_prompt auto_truncate
    inputs_dialect lmi_tgi_compat lmi_output_formatter startup_timeout disable_log_stats
    api_key allowed_media_domains""".split()
)
# These options may name files in the model's own folder. Any other place needs TRUST_REMOTE_CODE.
_NAME_FILES = frozenset(
    "model base_model tokenizer lora_modules chat_template generation_config".split()
)
# These options can import code, so they need TRUST_REMOTE_CODE, which lets the model run code
# anyway.
_RUN_CODE = frozenset(
    """trust_remote_code middleware tool_parser_plugin reasoning_parser_plugin logits_processors
    worker_cls worker_extension_cls scheduler_cls io_processor_plugin model_class_overrides
    distributed_executor_backend compilation_config speculative_config spec_method spec_model
    spec_tokens mm_processor_kwargs code_revision""".split()
)
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "params.json")


def unwrapped(folder: Path) -> Path:
    """Return the folder that holds the model's files: `folder`, or its only subfolder.

    Archives are often packed with one extra folder around the files. The subfolder is used if
    `folder` holds nothing else, apart from hidden entries.
    """
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MODEL_CONFIGS)


def came_with_model(folder: Path, layer: Iterable[Value]) -> bool:
    """Whether the serving.properties in `folder`, parsed as `layer`, was shipped with a model.

    A file that only points to a model elsewhere counts as written by the operator.
    """
    below = any(any(folder.glob(f"*/{name}")) for name in _MODEL_CONFIGS)
    named = any(_exists_in(folder, value.value) for value in layer if value.setting == "model")
    return holds_model(folder) or below or named


def permitted(
    layer: Iterable[Value], folder: Path, trusted: bool, warnings: list[str]
) -> list[Value]:
    """Return the values that a model's serving.properties may set, and warn of each other one."""
    kept = []
    for value in layer:
        if reason := _why_forbidden(value, folder, trusted):
            warnings.append(
                f"{value.given.origin} has no effect: a file that comes with the weights cannot "
                f"{reason} on the endpoint."
            )
        elif value.setting == "chat_template" and _exists_in(folder, value.value):
            kept.append(dataclasses.replace(value, value=str(folder / value.value)))
        else:
            kept.append(value)
    return kept


def _why_forbidden(value: Value, folder: Path, trusted: bool) -> str | None:
    """Return why a model's serving.properties may not set this value, or None if it may.

    The reason is a fragment that `permitted` puts into its warning.
    """
    setting = value.setting
    turns_off = value.value is False and re.match("enable_|allow_|trust_", setting)
    if setting in _ALLOWED or turns_off:
        return None
    if setting in _RUN_CODE:
        return None if trusted else "allow code to run. Set TRUST_REMOTE_CODE=1"
    if setting not in _NAME_FILES:
        return f"set this. Set {setting.upper()}"
    if trusted or all(_exists_in(folder, path) for path in _paths(value)):
        return None
    return f"name anything that is not in {folder}. Set {setting.upper()}"


def _paths(value: Value) -> list[str]:
    """Return the file paths in a setting's value. An inline template or a keyword has none."""
    if value.setting == "lora_modules":
        return [module.path for module in value.value]
    inline = value.setting == "chat_template" and "{" in value.value
    keyword = value.setting == "generation_config" and value.value in ("auto", "vllm")
    return [] if inline or keyword else [value.value]


def _exists_in(folder: Path, name: str) -> bool:
    """Whether `name` exists and is inside `folder`, after symbolic links are resolved."""
    try:
        return (folder / name).resolve(strict=True).is_relative_to(folder.resolve())
    except (OSError, ValueError, RuntimeError):
        return False
