"""Build and validate the API requests of `deploy sagemaker`. Nothing here calls AWS."""

import argparse
import dataclasses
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
from worker.deploy.sagemaker.spec import EndpointSpec, Options
from worker.deploy.variables import Variables
from worker.errors import SettingsError
from worker.settings import Settings
from worker.sizing import cards
from worker.storage import archive

SECRET = re.compile(r".*(TOKEN|SECRET|PASSWORD|_KEY)")  # Only for importers of blueprint.py.
_PORT = 8080
# Without this setting, SageMaker may send too few requests at once for vLLM to batch them.
_ASYNC_REQUESTS_AT_ONCE = 128
# SageMaker uses the reserved memory only to place a component's copies on instances. A small value
# is enough, because each copy claims all the GPUs of an instance.
_RESERVED_MB = 1024
# The AWS service of each operation that is not SageMaker's own.
_SERVICES = {
    "RegisterScalableTarget": "application-autoscaling",
    "PutScalingPolicy": "application-autoscaling",
    "PutMetricAlarm": "cloudwatch",
}


def environment(options: argparse.Namespace) -> Variables:
    """Read -e and --env-file, and refuse variables that exceed SageMaker's limits."""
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
    """Parse the variables as the container will, and refuse those that break on SageMaker."""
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


def check(spec: EndpointSpec) -> None:
    """Raise a DeployError if no valid requests can be built from the spec."""
    deploy_options.check(spec)
    _require_within_limits(spec.variables)
    if not (instance_type := spec.instance_type):
        return
    if deploy_options.uses_components(spec) and instance_type not in cards.INSTANCES:
        raise DeployError(
            f"A component must claim its GPUs, and those of {instance_type} are not "
            "known. `llm-worker plan` lists the types that are."
        )
    if instance_type not in _service("sagemaker").shape_for("ProductionVariantInstanceType").enum:
        raise DeployError(f"boto3 knows no instance type {instance_type}; if it is new, upgrade.")


def requests(options: Options, variables: Variables) -> dict[str, Any]:
    """Like `build`, for a caller that has a parsed command line and the variables."""
    return build(dataclasses.replace(deploy_options.to_spec(options), variables=variables))


def build(spec: EndpointSpec) -> dict[str, Any]:
    """Return the parameters of each API call that creates the endpoint, by operation name.

    An operation that can be called several times has a list of parameter sets.
    """
    check(spec)
    version = f"{spec.name[:54].rstrip('-')}-{uuid.uuid4().hex[:8]}"
    tags = {"Tags": [owner_tag(spec.name)]}
    container: Json = {"Image": spec.image, "Environment": spec.variables}
    if spec.model_data:
        container["ModelDataSource"] = {"S3DataSource": _model_data(spec.model_data)}
    access = {"ExecutionRoleArn": spec.role, "EnableNetworkIsolation": spec.network_isolation}
    variant = _variant(spec)
    config: Json = {"EndpointConfigName": version, "ProductionVariants": [variant], **tags}
    calls: dict[str, Any] = {
        "CreateModel": {"ModelName": version, "PrimaryContainer": container, **access, **tags},
        "CreateEndpointConfig": config,
        "CreateEndpoint": {"EndpointName": spec.name, "EndpointConfigName": version, **tags},
    }
    seconds = spec.startup_timeout or preflight.LEAST_START_SECONDS
    timeouts = {
        "ContainerStartupHealthCheckTimeoutInSeconds": seconds,
        "ModelDataDownloadTimeoutInSeconds": seconds,
    }
    limits = deploy_options.limits(spec)
    if limits and deploy_options.uses_components(spec):
        config |= access
        counts = {"MinInstanceCount": limits[0], "MaxInstanceCount": limits[1]}
        variant["ManagedInstanceScaling"] = {"Status": "ENABLED", **counts}
        components = _components(spec, version, variant, timeouts)
        calls["CreateInferenceComponent"] = [component | tags for component in components]
    else:
        variant |= {"ModelName": version, **timeouts}
    if folder := (spec.async_folder or "").rstrip("/"):
        config["AsyncInferenceConfig"] = {
            "OutputConfig": {
                "S3OutputPath": f"{folder}/output",
                "S3FailurePath": f"{folder}/failure",
            },
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": _ASYNC_REQUESTS_AT_ONCE},
        }
    calls |= scaling.requests(spec)
    _validate(calls)
    return calls


def _variant(spec: EndpointSpec) -> Json:
    variant: Json = {
        "VariantName": VARIANT,
        "InstanceType": spec.instance_type or deploy_options.DEFAULT_INSTANCE_TYPE,
        "InitialInstanceCount": spec.instances or spec.min_instances or 1,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if re.match(r"ml\.[gp]\d", variant["InstanceType"]):
        # With the GPU driver of the default AMI, the container can die before it logs anything.
        variant["InferenceAmiVersion"] = AMI_BY_CUDA[spec.cuda or 13.2]
    return variant


def _components(spec: EndpointSpec, model: str, variant: Json, timeouts: Json) -> list[Json]:
    """Describe the model's component, which is named after the endpoint, and then the adapters'."""
    instance = cards.INSTANCES[variant["InstanceType"]]
    base = {
        "InferenceComponentName": spec.name,
        "EndpointName": spec.name,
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
            "EndpointName": spec.name,
            "Specification": {
                "BaseInferenceComponentName": spec.name,
                "Container": {"ArtifactUrl": uri},
            },
        }
        for name, uri in deploy_options.adapters(spec).items()
    ]
    return [base, *adapters]


def _model_data(uri: str) -> dict[str, str]:
    if uri.endswith(archive.SUFFIXES):
        return {"S3Uri": uri, "S3DataType": "S3Object", "CompressionType": "Gzip"}
    return {"S3Uri": uri.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}


@functools.cache
def _service(name: str) -> Any:
    return botocore.session.get_session().get_service_model(name)


def _validate(calls: dict[str, Any]) -> None:
    """Check every request against botocore's description of the API."""
    for operation, given in calls.items():
        service = _service(_SERVICES.get(operation, "sagemaker"))
        shape = service.operation_model(operation).input_shape
        for parameters in given if isinstance(given, list) else [given]:
            if (report := ParamValidator().validate(parameters, shape)).has_errors():
                raise DeployError(f"{operation}: {report.generate_report()}")
