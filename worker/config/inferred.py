"""Defaults that depend on the platform, or on the server that a deployment was written for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker.config import aliases, layers, model_data, values
from worker.config.names import Value
from worker.config.sources import Given

_SAGEMAKER_PORT = 8080
_SET_ON_SAGEMAKER = """SAGEMAKER_BIND_TO_PORT SAGEMAKER_SAFE_PORT_RANGE SAGEMAKER_BATCH
    SAGEMAKER_REGION""".split()
_SAGEMAKER_MOUNT = Path("/opt/ml")


def on_runpod(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("RUNPOD_ENDPOINT_ID") or environ.get("RUNPOD_POD_ID"))


def on_sagemaker(environ: Mapping[str, str]) -> bool:
    """Whether a variable that only SageMaker itself sets is present.

    The worker may be on SageMaker even if this is false, because no variable is set on every kind
    of endpoint.
    """
    return any(environ.get(name) for name in _SET_ON_SAGEMAKER)


def looks_like_sagemaker(environ: Mapping[str, str]) -> bool:
    """Whether /opt/ml or an `SM_*` or `SAGEMAKER_*` variable exists, and this is not RunPod."""
    # The worker itself sets this variable for vLLM, so it is no sign of SageMaker.
    ours = "SAGEMAKER_CONTAINER_LOG_LEVEL"
    named = any(name.startswith(("SM_", "SAGEMAKER_")) for name in environ if name != ours)
    return (named or _SAGEMAKER_MOUNT.is_dir()) and not on_runpod(environ)


def may_be_sagemaker(environ: Mapping[str, str]) -> bool:
    """Like `looks_like_sagemaker`, but also true for HF_MODEL_ID or OPTION_MODEL_ID.

    Those two variables are typical of SageMaker, but are also used elsewhere.
    """
    named = "HF_MODEL_ID" in environ or "OPTION_MODEL_ID" in environ
    return looks_like_sagemaker(environ) or (named and not on_runpod(environ))


def _choose_port(fields: dict[str, Any], stack: layers.Stack, environ: Mapping[str, str]) -> None:
    """Make sure that the worker listens on the port that SageMaker calls, unless `--port` is given.

    SageMaker ignores PORT, and deployments written for TGI often set PORT=80.
    """
    if "PORT" in stack.flags:
        return
    given, name, warnings = stack.origins.get("port"), "SAGEMAKER_BIND_TO_PORT", stack.warnings
    if on_sagemaker(environ):
        fields["port"] = values.clean(environ.get(name, "")) or _SAGEMAKER_PORT
        stack.origins.pop("port", None)
        if fields["port"] != _SAGEMAKER_PORT:
            stack.origins["port"] = Value("port", fields["port"], Given(name, environ[name], name))
        if given and str(given.value) != str(fields["port"]):
            warnings.append(f"{given} has no effect: SageMaker calls port {fields['port']}.")
    elif given and given.value != _SAGEMAKER_PORT and "port_health" not in fields:
        is_tgi_default = given.value == 80 and may_be_sagemaker(environ)
        if is_tgi_default or _SAGEMAKER_MOUNT.is_dir():
            fields["port_health"] = _SAGEMAKER_PORT  # The second port serves every route.
            warnings.append(f"{given} is not the port that SageMaker calls; serving 8080 too.")


def from_platform(
    fields: dict[str, Any], stack: layers.Stack, environ: Mapping[str, str], tgi_launch: bool
) -> None:
    """Fill in the defaults that depend on the platform, or on the server that we replace."""
    _choose_port(fields, stack, environ)
    if tgi_launch or on_runpod(environ):
        fields.setdefault("port", 80)
    if (payload := environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "")).isdecimal():
        fields.setdefault("max_body_bytes", max(int(payload), 32) * 2**20)
    if any(name.startswith(("OPTION_", "SERVING_")) or name in aliases.LMI for name in stack.names):
        fields.setdefault("inputs_dialect", "lmi")

    model_dir = stack.model_dir
    # Keep the folder as the user gave it, because this path becomes the served model name.
    as_given = str(Path(fields.get("model_dir", _SAGEMAKER_MOUNT / "model")))
    named_by = stack.origins["model"].given.name if "model" in stack.origins else None
    for_aws_vllm = any(name.startswith("SM_VLLM_") for name in stack.names)
    if not named_by and model_dir.is_dir() and any(model_dir.iterdir()):
        fields["model"] = as_given
    # AWS's vLLM image prefers the model data to HF_MODEL_ID; TGI and LMI do not.
    elif named_by == "HF_MODEL_ID" and for_aws_vllm and model_data.holds_model(model_dir):
        fields.setdefault("served_model_name", (fields["model"],))
        fields["model"] = as_given


def complete_speculation(engine: dict[str, Any], warnings: list[str]) -> None:
    """Complete a speculative config that was built from worker-vllm's separate variables.

    A config whose method is missing and cannot be inferred is removed, with a warning.
    """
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
