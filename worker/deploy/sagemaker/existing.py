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

    @property
    def variant(self) -> Json:
        return dict(self.config.get("ProductionVariants", [{}])[0])

    @property
    def has_failed(self) -> bool:
        return bool(self.endpoint["EndpointStatus"] == "Failed")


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
    if status == "Failed" and is_ours:
        return ExistingEndpoint(endpoint, config)
    if status != "InService":
        delete_command = resources.command_line("delete", options)
        raise DeployError(cannot_be_updated(name, status, delete_command))
    parts = components.listed(sagemaker, name) if resources.has_components(config) else []
    names = [part["InferenceComponentName"] for part in parts]
    if (container := _container(sagemaker, name, config)) is None:
        return ExistingEndpoint(endpoint, config, None, names)
    variables = container.get("Environment", {})
    return ExistingEndpoint(endpoint, config, variables, names, container.get("Image"))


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


def _container(sagemaker: Any, name: str, config: Json) -> Json | None:
    """Return the endpoint's container, or None if no model has been served yet."""
    holder = config.get("ProductionVariants", [{}])[0]
    if resources.has_components(config):
        component = components.describe(sagemaker, name)
        if not component or component["InferenceComponentStatus"] == "Failed":
            return None
        holder = component["Specification"]
    model = holder.get("ModelName")
    found = model and resources.if_found(sagemaker.describe_model, ModelName=model)
    return dict((found or {}).get("PrimaryContainer", {}))
