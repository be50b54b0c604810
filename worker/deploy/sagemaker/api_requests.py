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
from worker.deploy.sagemaker.resources import VARIANT, Json, instance_types, owner_tag
from worker.deploy.sagemaker.spec import EndpointSpec, Options
from worker.deploy.variables import Variables
from worker.errors import SettingsError
from worker.settings import Settings
from worker.sizing import cards
from worker.storage import archive

SECRET = re.compile(r".*(TOKEN|SECRET|PASSWORD|_KEY)")  # Only for importers of blueprint.py.
LONGEST_VALUE = 1024  # Of a variable, in bytes.
_PORT = 8080
_METRICS = {"MetricsEndpointPath": "/metrics"}  # SageMaker scrapes it into CloudWatch.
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
    variables = without_empty(endpoint_variables.read(options))
    _require_within_limits(variables)
    return variables


def without_empty(variables: Variables) -> Variables:
    """Leave out the empty variables, for which an inference component gets a placeholder text.

    An empty `SM_VLLM_*` switch means true, as in AWS's vLLM image, so it is given that value.
    """
    switches = [name for name, v in variables.items() if not v and name.startswith("SM_VLLM_")]
    on = {name: "true" for name in switches if _is_switch(name)}
    return {name: value for name, value in (variables | on).items() if value}


def _is_switch(name: str) -> bool:
    try:
        return name in Settings(environ={name: ""}).origins.values()
    except SettingsError:
        return False


def _require_within_limits(variables: Variables) -> None:
    for name, value in variables.items():
        if len(value.encode()) > LONGEST_VALUE:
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
    if len(types := spec.instance_types) > 5 or (types[1:] and not has_instance_pools()):
        raise DeployError("Give up to five instance types. More than one needs a recent boto3.")
    for kind in types:
        if deploy_options.uses_components(spec) and kind not in cards.INSTANCES:
            raise DeployError(
                f"A component must claim its GPUs, and those of {kind} are not "
                "known. `llm-worker plan` lists the types that are."
            )
        if not is_known_type(kind):
            raise DeployError(f"boto3 knows no instance type {kind}; if it is new, upgrade.")
        if not _has_gpus(kind) and "cpu" not in spec.image.rpartition("/")[2].lower():
            raise DeployError(
                f"{kind} has no NVIDIA GPU, which the image needs. Use an ml.g5 or ml.g6 type. "
                "For an image of your own that runs on a CPU, put `cpu` in its tag."
            )
    if len({cards.INSTANCES[kind].gpus for kind in types if kind in cards.INSTANCES}) > 1:
        raise DeployError("The instance types must all have the same number of GPUs.")
    if not re.match(r"\d{12}\.dkr[.-]ecr[\w.-]*/\S+\Z", spec.image):
        raise DeployError(
            "SageMaker pulls images only from ECR. Push the image there, and give --image as "
            "ACCOUNT.dkr.ecr.REGION.amazonaws.com/NAME:TAG."
        )


def is_known_type(kind: str) -> bool:
    return kind in _service("sagemaker").shape_for("ProductionVariantInstanceType").enum


def has_instance_pools() -> bool:
    """Whether the installed boto3 can ask for several instance types."""
    return "InstancePools" in _service("sagemaker").shape_for("ProductionVariant").members


def ami(spec: EndpointSpec) -> str | None:
    """Return the AMI to ask for. With the default AMI's driver, the container can die unlogged."""
    types = spec.instance_types or [deploy_options.DEFAULT_INSTANCE_TYPE]
    return AMI_BY_CUDA[spec.cuda or 13.2] if _has_gpus(types[0]) else None


def _has_gpus(kind: str) -> bool:
    return re.match(r"ml\.(gr?|p)\d", kind) is not None


def requests(options: Options, variables: Variables) -> dict[str, Any]:
    """Like `build`, for a caller that has a parsed command line and the variables."""
    return build(dataclasses.replace(deploy_options.to_spec(options), variables=variables))


def build(spec: EndpointSpec, model: str | None = None) -> dict[str, Any]:
    """Return the parameters of each API call that creates the endpoint, by operation name.

    An operation that can be called several times has a list of parameter sets. `model` names a
    SageMaker model that exists already, to use in place of a new one.
    """
    check(spec)
    version = f"{spec.name[:54].rstrip('-')}-{uuid.uuid4().hex[:8]}"
    model = model or version
    own_tags = [{"Key": key, "Value": value} for key, value in spec.tags.items() if value]
    tags = {"Tags": [owner_tag(spec.name), *own_tags]}
    container: Json = {"Image": spec.image, "Environment": spec.variables}
    if spec.model_data:
        container["ModelDataSource"] = {"S3DataSource": _model_data(spec.model_data)}
    if "ContainerMetricsConfig" in _service("sagemaker").shape_for("ContainerDefinition").members:
        container["ContainerMetricsConfig"] = {"MetricsEndpoints": [_METRICS]}
    access = {"ExecutionRoleArn": spec.role, "EnableNetworkIsolation": spec.network_isolation}
    access |= _vpc(spec)
    key = {"KmsKeyId": spec.kms_key} if spec.kms_key else {}
    variant = _variant(spec)
    config: Json = {"EndpointConfigName": version, "ProductionVariants": [variant], **key, **tags}
    calls: dict[str, Any] = {
        "CreateModel": {"ModelName": model, "PrimaryContainer": container, **access, **tags},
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
        # An update runs each new copy beside the old one, on a further instance. The limit on the
        # copies, which autoscaling has, is the one that caps the cost.
        counts = {"MinInstanceCount": limits[0], "MaxInstanceCount": 2 * limits[1]}
        variant["ManagedInstanceScaling"] = {"Status": "ENABLED", **counts}
        components = _components(spec, model, variant, timeouts)
        calls["CreateInferenceComponent"] = [component | tags for component in components]
    else:
        variant |= {"ModelName": model, **timeouts}
    if folder := (spec.async_folder or "").rstrip("/"):
        config["AsyncInferenceConfig"] = {
            "OutputConfig": {
                "S3OutputPath": f"{folder}/output",
                "S3FailurePath": f"{folder}/failure",
                **key,
            },
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": _ASYNC_REQUESTS_AT_ONCE},
        }
    calls |= scaling.requests(spec)
    _validate(calls)
    return calls


def _variant(spec: EndpointSpec) -> Json:
    types = spec.instance_types or [deploy_options.DEFAULT_INSTANCE_TYPE]
    pools = [{"InstanceType": kind, "Priority": number} for number, kind in enumerate(types, 1)]
    return {
        "VariantName": VARIANT,
        **({"InstancePools": pools} if types[1:] else {"InstanceType": types[0]}),
        "InitialInstanceCount": spec.instances or spec.min_instances or 1,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
        **({"InferenceAmiVersion": ami(spec)} if ami(spec) else {}),
    }


def _vpc(spec: EndpointSpec) -> Json:
    if bool(spec.subnet) != bool(spec.security_group):
        raise DeployError("A VPC needs both --subnet and --security-group.")
    vpc = {"Subnets": list(spec.subnet), "SecurityGroupIds": list(spec.security_group)}
    return {"VpcConfig": vpc} if spec.subnet else {}


def _components(spec: EndpointSpec, model: str, variant: Json, timeouts: Json) -> list[Json]:
    """Describe the model's component, which is named after the endpoint, and then the adapters'."""
    instance = cards.INSTANCES[instance_types(variant)[0]]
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
    adapters = deploy_options.adapters(spec).items()
    return [base, *(adapter(spec.name, name, uri) for name, uri in adapters)]


def adapter(endpoint: str, component: str, uri: str) -> Json:
    """Return the request that creates an adapter's component."""
    return {
        "InferenceComponentName": component,
        "EndpointName": endpoint,
        "Specification": {
            "BaseInferenceComponentName": endpoint,
            "Container": {"ArtifactUrl": uri},
        },
        "Tags": [owner_tag(endpoint)],
    }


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
