"""Values that follow from the platform, or from the server that a deployment was made for."""

from collections.abc import Mapping
from typing import Any

from worker.config import aliases, layers, values


def on_runpod(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("RUNPOD_ENDPOINT_ID") or environ.get("RUNPOD_POD_ID"))


def from_platform(
    fields: dict[str, Any], stack: layers.Stack, environ: Mapping[str, str], tgi_launch: bool
) -> None:
    """Fill in the defaults that depend on the platform, or on the server that we replace."""
    if (bind := values.clean(environ.get("SAGEMAKER_BIND_TO_PORT", ""))) and (
        "PORT" not in stack.flags
    ):
        fields["port"] = bind
    elif tgi_launch or on_runpod(environ):
        fields.setdefault("port", 80)
    if (payload := environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "")).isdecimal():
        fields.setdefault("max_body_bytes", max(int(payload), 32) * 2**20)
    if any(name.startswith(("OPTION_", "SERVING_")) or name in aliases.LMI for name in stack.names):
        fields.setdefault("inputs_dialect", "lmi")

    model_dir = stack.model_dir
    named_by = stack.origins["model"].given.name if "model" in stack.origins else None
    if not named_by and model_dir.is_dir() and any(model_dir.iterdir()):
        fields["model"] = str(model_dir)
    elif (
        named_by == "HF_MODEL_ID"
        and any(name.startswith("SM_VLLM_") for name in stack.names)
        and layers.holds_model(model_dir)
    ):  # AWS's vLLM image prefers the model data to HF_MODEL_ID; TGI and LMI do not.
        fields.setdefault("served_model_name", (fields["model"],))
        fields["model"] = str(model_dir)


def complete_speculation(engine: dict[str, Any], warnings: list[str]) -> None:
    """Complete, or drop, a speculative config made from worker-vllm's separate variables."""
    config = engine.get("speculative_config")
    if not isinstance(config, dict) or {"method", "model"} & config.keys():
        return
    if "prompt_lookup_max" in config:
        config["method"] = "ngram"
    elif not {"spec_method", "spec_model"} & engine.keys():
        del engine["speculative_config"]
        warnings.append(
            "The speculative settings have no effect without SPECULATIVE_METHOD or "
            "SPECULATIVE_MODEL."
        )
