"""From deploy.py's options to validated API requests. Nothing here calls AWS."""

import argparse
import io
import json
import re
import sys
import uuid
from pathlib import Path
from typing import Any

import botocore.session
from botocore.validate import ParamValidator

from worker.deploy.sagemaker.resources import VARIANT, ScriptError, owner_tag
from worker.errors import SettingsError

AMI_BY_CUDA = {
    13: "al2023-ami-sagemaker-inference-gpu-4-1",
    12: "al2-ami-sagemaker-inference-gpu-3-1",
}
SECRET = re.compile(r".*(TOKEN|SECRET|PASSWORD|_KEY)")
_LOCAL_FILES = ("VLLM_CONFIG_FILE", "SM_VLLM_CONFIG")  # They name files in the container.


def environment(options: argparse.Namespace) -> dict[str, str]:
    entries = [*(_read_env_file(options.env_file) if options.env_file else ()), *options.env]
    variables = {}
    for number, entry in enumerate(entries, 1):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals or not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]{0,1023}", name):
            raise ScriptError(f"Variable number {number} is not NAME=value with a valid name.")
        if len(value.encode()) > 1024:
            raise ScriptError(
                f"{name} has {len(value.encode())} bytes, and SageMaker allows 1,024. Put it in a "
                "file in the model data or the image, and give the path."
            )
        variables[name] = value
    size = sum(len(f"{name}{value}".encode()) for name, value in variables.items())
    if len(variables) > 100 or size > 32_000:
        raise ScriptError("SageMaker allows 100 variables, and 32 KB in all.")
    return variables


def _read_env_file(path: Path) -> list[str]:
    from dotenv import dotenv_values, parser

    try:
        text = (data := path.read_bytes()).decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ScriptError(f"Cannot read {path}: {error}") from None
    for line in parser.parse_stream(io.StringIO(text)):  # `dotenv_values` would skip a bad one.
        if line.error or (line.key and line.value is None):
            raise ScriptError(f"Line {line.original.line} of {path} is not NAME=value.")
    found = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return [f"{name}={value}" for name, value in found.items()]


def check_settings(variables: dict[str, str], options: argparse.Namespace) -> None:
    """Parse the variables as the container will."""
    from worker.settings import Settings

    try:
        settings = Settings(environ={k: v for k, v in variables.items() if k not in _LOCAL_FILES})
    except SettingsError as error:
        raise ScriptError(str(error)) from None
    for warning in settings.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if not settings.model and not options.model_data:
        print("Warning: no HF_MODEL_ID or --model-data; the image must hold one.", file=sys.stderr)
    elif options.network_isolation and settings.model and not settings.model.startswith("/"):
        print("Warning: under isolation the image must hold this model.", file=sys.stderr)


def requests(options: argparse.Namespace, variables: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The parameters of CreateModel and CreateEndpointConfig."""
    if not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", options.name):
        raise ScriptError("An endpoint's name has up to 63 letters, digits and inner hyphens.")
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", options.role):
        raise ScriptError("--role must be an ARN: arn:aws:iam::ACCOUNT:role/NAME.")
    if not 60 <= options.startup_timeout <= 3600:
        raise ScriptError("--startup-timeout must be from 60 to 3600 seconds.")
    if options.max_instances is not None and options.max_instances < options.instances:
        raise ScriptError("--max-instances must not be below --instances.")

    version = f"{options.name[:54].rstrip('-')}-{uuid.uuid4().hex[:8]}"
    container: dict[str, Any] = {"Image": options.image, "Environment": variables}
    if options.model_data:
        container["ModelDataSource"] = {"S3DataSource": _model_data(options.model_data)}
    variant = {
        "VariantName": VARIANT,
        "ModelName": version,
        "InstanceType": options.instance_type,
        "InitialInstanceCount": options.instances,
        "ContainerStartupHealthCheckTimeoutInSeconds": options.startup_timeout,
        "ModelDataDownloadTimeoutInSeconds": options.startup_timeout,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if re.match(r"ml\.[gp]\d", options.instance_type):
        # With the default driver the container can die before it logs anything.
        variant["InferenceAmiVersion"] = AMI_BY_CUDA[options.cuda]
    tags = [owner_tag(options.name)]
    result: dict[str, dict[str, Any]] = {
        "CreateModel": {
            "ModelName": version,
            "ExecutionRoleArn": options.role,
            "PrimaryContainer": container,
            "EnableNetworkIsolation": options.network_isolation,
            "Tags": tags,
        },
        "CreateEndpointConfig": {
            "EndpointConfigName": version,
            "ProductionVariants": [variant],
            "Tags": tags,
        },
    }
    _validate(result, options.instance_type)
    return result


def _model_data(uri: str) -> dict[str, str]:
    if not re.match(r"s3://[^/]+", uri):
        raise ScriptError("--model-data must be an s3:// prefix or .tar.gz.")
    if uri.endswith(".tar.gz"):
        return {"S3Uri": uri, "S3DataType": "S3Object", "CompressionType": "Gzip"}
    return {"S3Uri": uri.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}


def _validate(calls: dict[str, dict[str, Any]], instance_type: str) -> None:
    service = botocore.session.get_session().get_service_model("sagemaker")
    if instance_type not in service.shape_for("ProductionVariantInstanceType").enum:
        raise ScriptError(f"boto3 knows no instance type {instance_type}; if it is new, upgrade.")
    for operation, parameters in calls.items():
        shape = service.operation_model(operation).input_shape
        report = ParamValidator().validate(parameters, shape)
        if report.has_errors():
            raise ScriptError(f"{operation}: {report.generate_report()}")
