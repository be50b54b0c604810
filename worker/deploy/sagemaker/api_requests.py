"""From `deploy sagemaker`'s options to validated API requests. Nothing here calls AWS."""

import argparse
import functools
import re
import uuid
from typing import Any

import botocore.session
from botocore.validate import ParamValidator

from worker import terminal
from worker.deploy import preflight
from worker.deploy import variables as endpoint_variables
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker import scaling
from worker.deploy.sagemaker.options import AMI_BY_CUDA as AMI_BY_CUDA
from worker.deploy.sagemaker.resources import VARIANT, Json, owner_tag
from worker.deploy.variables import Variables
from worker.errors import SettingsError
from worker.settings import Settings
from worker.sizing import cards
from worker.storage import archive

SECRET = re.compile(r".*(TOKEN|SECRET|PASSWORD|_KEY)")
_PORT = 8080
_ASYNC_REQUESTS_AT_ONCE = 128  # Unset, SageMaker may send too few for vLLM to batch.
_RESERVED_MB = 1024  # It only places a copy; the GPUs already give each copy its own instance.
_SERVICES = {
    "RegisterScalableTarget": "application-autoscaling",
    "PutScalingPolicy": "application-autoscaling",
    "PutMetricAlarm": "cloudwatch",
}


def environment(options: argparse.Namespace) -> Variables:
    variables = endpoint_variables.read(options)
    _require_within_limits(variables)
    return variables


def _require_within_limits(variables: Variables) -> None:
    for name, value in variables.items():
        if len(value.encode()) > 1024:
            raise DeployError(
                f"{name} has {len(value.encode())} bytes, and SageMaker allows 1,024. Put it in a "
                "file in the model data or the image, and give the path."
            )
    size = sum(len(f"{name}{value}".encode()) for name, value in variables.items())
    if len(variables) > 100 or size > 32_000:
        raise DeployError("SageMaker allows 100 variables, and 32 KB in all.")


def check_settings(variables: Variables, options: argparse.Namespace) -> Settings:
    """Parse the variables as the container will, and refuse those that SageMaker defeats."""
    try:
        settings = endpoint_variables.validated(variables)
    except SettingsError as error:
        raise DeployError(str(error)) from None
    if settings.api_key:
        raise DeployError(
            f"Remove {settings.variable('api_key')}: SageMaker passes no key on, so every call "
            "would get 401. IAM checks the caller."
        )
    if "port" in settings.origins and settings.port != _PORT:
        raise DeployError(f"Remove {settings.variable('port')}: SageMaker calls port {_PORT}.")
    if not settings.model and not options.model_data:
        terminal.say("Warning: no HF_MODEL_ID or --model-data; the image must hold one.")
    elif options.network_isolation and settings.model and not settings.model.startswith("/"):
        terminal.say("Warning: under isolation the image must hold this model.")
    return settings


def requests(options: argparse.Namespace, variables: Variables) -> dict[str, Any]:
    """The parameters of each call for a new endpoint; a list for a call that can repeat."""
    options = deploy_options.completed(options)
    deploy_options.check(options)
    _require_within_limits(variables)
    version = f"{options.name[:54].rstrip('-')}-{uuid.uuid4().hex[:8]}"
    tags = {"Tags": [owner_tag(options.name)]}
    container: Json = {"Image": options.image, "Environment": variables}
    if options.model_data:
        container["ModelDataSource"] = {"S3DataSource": _model_data(options.model_data)}
    access = {"ExecutionRoleArn": options.role, "EnableNetworkIsolation": options.network_isolation}
    variant = _variant(options)
    config: Json = {"EndpointConfigName": version, "ProductionVariants": [variant], **tags}
    calls: dict[str, Any] = {
        "CreateModel": {"ModelName": version, "PrimaryContainer": container, **access, **tags},
        "CreateEndpointConfig": config,
        "CreateEndpoint": {"EndpointName": options.name, "EndpointConfigName": version, **tags},
    }
    seconds = options.startup_timeout or preflight.LEAST_START_SECONDS
    timeouts = {
        "ContainerStartupHealthCheckTimeoutInSeconds": seconds,
        "ModelDataDownloadTimeoutInSeconds": seconds,
    }
    limits = deploy_options.limits(options)
    if limits and deploy_options.uses_components(options):
        config |= access
        counts = {"MinInstanceCount": limits[0], "MaxInstanceCount": limits[1]}
        variant["ManagedInstanceScaling"] = {"Status": "ENABLED", **counts}
        calls["CreateInferenceComponent"] = [
            component | tags for component in _components(options, version, variant, timeouts)
        ]
    else:
        variant |= {"ModelName": version, **timeouts}
    if folder := (options.async_folder or "").rstrip("/"):
        config["AsyncInferenceConfig"] = {
            "OutputConfig": {
                "S3OutputPath": f"{folder}/output",
                "S3FailurePath": f"{folder}/failure",
            },
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": _ASYNC_REQUESTS_AT_ONCE},
        }
    calls |= scaling.requests(options)
    _validate(calls, variant["InstanceType"])
    return calls


def _variant(options: argparse.Namespace) -> Json:
    variant: Json = {
        "VariantName": VARIANT,
        "InstanceType": options.instance_type or deploy_options.DEFAULT_INSTANCE_TYPE,
        "InitialInstanceCount": options.instances or options.min_instances or 1,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if re.match(r"ml\.[gp]\d", variant["InstanceType"]):
        # With the default driver the container can die before it logs anything.
        variant["InferenceAmiVersion"] = AMI_BY_CUDA[options.cuda]
    return variant


def _components(
    options: argparse.Namespace, model: str, variant: Json, timeouts: Json
) -> list[Json]:
    """The model's own component, which has the endpoint's name, and then the adapters."""
    if not (instance := cards.INSTANCES.get(variant["InstanceType"])):
        raise DeployError(
            f"A component must claim its GPUs, and those of {variant['InstanceType']} are not "
            "known. `llm-worker plan` lists the types that are."
        )
    base = {
        "InferenceComponentName": options.name,
        "EndpointName": options.name,
        "VariantName": VARIANT,
        "RuntimeConfig": {"CopyCount": variant["InitialInstanceCount"]},
        "Specification": {
            "ModelName": model,
            "StartupParameters": timeouts,
            "ComputeResourceRequirements": {
                "NumberOfAcceleratorDevicesRequired": instance.gpus,
                "MinMemoryRequiredInMb": _RESERVED_MB,
            },
        },
    }
    adapters = [
        {
            "InferenceComponentName": name,
            "EndpointName": options.name,
            "Specification": {
                "BaseInferenceComponentName": options.name,
                "Container": {"ArtifactUrl": uri},
            },
        }
        for name, uri in deploy_options.adapters(options).items()
    ]
    return [base, *adapters]


def _model_data(uri: str) -> dict[str, str]:
    if uri.endswith(archive.SUFFIXES):
        return {"S3Uri": uri, "S3DataType": "S3Object", "CompressionType": "Gzip"}
    return {"S3Uri": uri.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}


@functools.cache
def _service(name: str) -> Any:
    return botocore.session.get_session().get_service_model(name)


def _validate(calls: dict[str, Any], instance_type: str) -> None:
    if instance_type not in _service("sagemaker").shape_for("ProductionVariantInstanceType").enum:
        raise DeployError(f"boto3 knows no instance type {instance_type}; if it is new, upgrade.")
    for operation, given in calls.items():
        shape = (
            _service(_SERVICES.get(operation, "sagemaker")).operation_model(operation).input_shape
        )
        for parameters in given if isinstance(given, list) else [given]:
            if (report := ParamValidator().validate(parameters, shape)).has_errors():
                raise DeployError(f"{operation}: {report.generate_report()}")
