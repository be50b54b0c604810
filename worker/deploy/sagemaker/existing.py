"""Read the endpoint that already exists, and decide what an update inherits from it."""

from dataclasses import dataclass, field, replace
from typing import Any

from worker.deploy.command import DeployError
from worker.deploy.sagemaker import components, invoke, programs, resources, scaling
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.spec import EndpointSpec, Options
from worker.deploy.variables import Variables


@dataclass(frozen=True)
class ExistingEndpoint:
    endpoint: Json  # The result of DescribeEndpoint.
    config: Json  # The result of DescribeEndpointConfig. Empty if the config was deleted.
    # The container's environment variables. None if the endpoint has never had a container.
    variables: Variables | None = None
    components: list[str] = field(default_factory=list)  # The names of its inference components.
    image: str | None = None  # The name of the container's image.
    model: Json = field(default_factory=dict)  # The result of DescribeModel.
    base: Json = field(default_factory=dict)  # The description of the model's component.
    adapters: dict[str, Json] = field(default_factory=dict)  # Its adapters' components, by name.
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def variant(self) -> Json:
        return dict(self.config.get("ProductionVariants", [{}])[0])

    @property
    def has_failed(self) -> bool:
        return bool(self.endpoint["EndpointStatus"] == "Failed")

    @property
    def startup_timeout(self) -> int | None:
        holder = self.base.get("Specification", {}).get("StartupParameters") or self.variant
        return holder.get("ContainerStartupHealthCheckTimeoutInSeconds")

    @property
    def count(self) -> int:
        """The number of instances, or of the model's copies, that it is meant to have now."""
        variant = (self.endpoint.get("ProductionVariants") or [{}])[0]
        instances = variant.get("DesiredInstanceCount", variant.get("CurrentInstanceCount", 0))
        return int(self.base.get("RuntimeConfig", {}).get("DesiredCopyCount", instances))


def find(options: Options) -> ExistingEndpoint | None:
    """Return the endpoint with this name, or None. A deployment in progress is waited for.

    Raises a DeployError if the endpoint may not or cannot be updated. A failed endpoint that
    llm-worker created is returned, so that the caller can replace it.
    """
    sagemaker, name = resources.client("sagemaker", options), options.name
    if not (endpoint := resources.settled_endpoint(sagemaker, name)):
        return None
    config = resources.config_of(sagemaker, endpoint)
    is_ours = resources.is_our_endpoint(sagemaker, endpoint, config)
    if programs.of(options).checks_owner and not (is_ours or options.take_over):
        raise DeployError(
            f"llm-worker did not make the endpoint {name}. Choose another name, or add "
            "--take-over to replace its model."
        )
    status = endpoint["EndpointStatus"]
    if status != "InService" and not (status == "Failed" and is_ours):
        delete_command = resources.command_line("delete", options)
        raise DeployError(cannot_be_updated(name, status, delete_command))
    if resources.has_components(config):
        components.settled(sagemaker, name)
    return read(sagemaker, endpoint, config)


def require(options: Options) -> ExistingEndpoint:
    """Like `find`, for a command that needs an endpoint with a model."""
    if not (found := find(options)) or not found.model:
        region = resources.client("sagemaker", options).meta.region_name
        raise DeployError(f"There is no endpoint {options.name} with a model in {region}.")
    return found


def read(sagemaker: Any, endpoint: Json, config: Json) -> ExistingEndpoint:
    """Describe the rest of an endpoint, whatever its state."""
    name = endpoint["EndpointName"]
    listed = components.listed(sagemaker, name) if resources.has_components(config) else []
    names = [one["InferenceComponentName"] for one in listed]
    parts = {one: part for one in names if (part := components.describe(sagemaker, one))}
    base = parts.pop(name, {})
    holder = base.get("Specification") or config.get("ProductionVariants", [{}])[0]
    model_name = holder.get("ModelName")
    model = model_name and resources.if_found(sagemaker.describe_model, ModelName=model_name)
    container = (model or {}).get("PrimaryContainer", {})
    has_not_served = resources.has_components(config) and (
        not base or base["InferenceComponentStatus"] == "Failed"
    )
    return ExistingEndpoint(
        endpoint,
        config,
        None if has_not_served else container.get("Environment", {}),
        names,
        container.get("Image"),
        model or {},
        base,
        {k: v for k, v in parts.items() if v["Specification"].get("BaseInferenceComponentName")},
        resources.tags_of(sagemaker, endpoint["EndpointArn"]),
    )


def cannot_be_updated(name: str, status: str, delete_command: str) -> str:
    """Return the message that says why an endpoint in this status cannot be updated."""
    if status == "UpdateRollbackFailed":
        return (
            f"An update of {name} and its rollback both failed, so the old and the new version "
            "are both serving, and billed. Update it to the old config in SageMaker's console, or "
            f"run {delete_command}."
        )
    return f"{name} is {status}, so it cannot be updated. Run {delete_command}."


def inherit(spec: EndpointSpec, existing: ExistingEndpoint) -> EndpointSpec:
    """Return the spec with the endpoint's kind and autoscaling wherever the user left them out.

    The kinds are real-time, asynchronous and with components. A change of kind is refused.
    Without --cuda, an endpoint whose image stays the same also keeps the AMI for CUDA 12.
    """
    is_on_cuda_12 = existing.variant.get("InferenceAmiVersion") == deploy_options.AMI_BY_CUDA[12]
    if is_on_cuda_12 and not spec.cuda and spec.image == existing.image:
        spec = replace(spec, cuda=12)
    folder = invoke.async_folder(existing.config)
    has_components = resources.has_components(existing.config)
    becomes_async = spec.async_folder and not folder
    spec = replace(spec, async_folder=spec.async_folder or folder)
    spec = replace(spec, components=spec.components or has_components)
    if becomes_async or deploy_options.uses_components(spec) != has_components:
        kind = "an asynchronous" if folder else "a component" if has_components else "a real-time"
        raise DeployError(
            f"{spec.name} is {kind} endpoint, and these options make another kind, which its "
            "callers could not use. Choose another name, or delete it first."
        )
    if not (scale := scaling.current_scale(spec, existing.endpoint)):
        return spec
    # An inherited limit is widened as far as the numbers that the user gave require.
    least, most, count = spec.min_instances, spec.max_instances, spec.instances
    if least is None and not (count and most):
        least = min(scale.least, count or most or scale.least)
    if most is None:
        most = max(scale.most, least or 0, count or 1)
    concurrency = spec.target_concurrency or scale.concurrency
    return replace(spec, min_instances=least, max_instances=most, target_concurrency=concurrency)


def with_account_options(spec: EndpointSpec, existing: ExistingEndpoint | None) -> EndpointSpec:
    """Keep the endpoint's VPC, KMS key and tags unless the spec replaces or removes them."""
    none = deploy_options.NONE
    vpc = existing.model.get("VpcConfig", {}) if existing else {}
    subnets = spec.subnet or tuple(vpc.get("Subnets", ()))
    groups = spec.security_group or tuple(vpc.get("SecurityGroupIds", ()))
    if none in (*subnets, *groups):
        subnets = groups = ()
    key = spec.kms_key or (existing and existing.config.get("KmsKeyId"))
    tags = (users_tags(existing.tags) if existing else {}) | spec.tags
    return replace(
        spec,
        subnet=subnets,
        security_group=groups,
        kms_key=key if key and key != none else None,
        tag=tuple(f"{name}={value}" for name, value in tags.items() if value),
    )


def users_tags(tags: dict[str, str]) -> dict[str, str]:
    reserved = deploy_options.RESERVED_TAGS
    return {key: value for key, value in tags.items() if value and not key.startswith(reserved)}
