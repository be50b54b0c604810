"""Create or update the endpoint resource itself, which holds the instances, and wait for it."""

import re
from collections.abc import Callable
from typing import Any

from worker.deploy.command import DeployError
from worker.deploy.sagemaker import existing, resources, scaling
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.resources import VARIANT, Json
from worker.deploy.sagemaker.spec import EndpointSpec
from worker.deploy.sagemaker.versions import Version


class RolloutFailed(DeployError):
    """SageMaker reported a failed endpoint or component. The message has SageMaker's reason."""


def billed(name: str) -> str:
    return f"endpoint {name} (billed while it runs)"


def wait(sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None) -> Json:
    """Wait until the endpoint has no change in progress, and return its description."""
    if not (endpoint := resources.settled_endpoint(sagemaker, name, watch)):
        raise DeployError(f"{name} was deleted meanwhile.")
    return endpoint


def create(spec: EndpointSpec, request: Json, left: list[str], watch: Callable[[], None]) -> None:
    sagemaker, config = resources.client("sagemaker", spec), request["EndpointConfigName"]

    def exists() -> bool:
        found = resources.describe_endpoint(sagemaker, spec.name)
        return bool(found and found.get("EndpointConfigName") == config)

    resources.send(sagemaker.create_endpoint, request, exists, billed(spec.name), left)
    _require_in_service(spec, config, watch)


def update(
    spec: EndpointSpec, config: Json, before: ExistingEndpoint, watch: Callable[[], None]
) -> None:
    """Move the endpoint to `config`.

    A change of instance type pauses autoscaling, and the caller has to resume it.
    """
    sagemaker, name = resources.client("sagemaker", spec), config["EndpointConfigName"]
    request: Json = {"EndpointName": spec.name, "EndpointConfigName": name}
    same_variant = (
        before.variant.get("VariantName") == config["ProductionVariants"][0]["VariantName"]
    )
    if same_variant and not resources.has_components(config):
        # Keep the current number of instances. Otherwise it is reset to the count in the config.
        request["RetainAllVariantProperties"] = True
        if spec.instances:
            count = {"VariantPropertyType": "DesiredInstanceCount"}
            request["ExcludeRetainedVariantProperties"] = [count]
    if changes_type(before.config, config) and not resources.has_components(config):
        scaling.pause(spec, before.endpoint)
    resources.send(
        sagemaker.update_endpoint,
        request,
        lambda: wait(sagemaker, spec.name, watch)["EndpointConfigName"] == name,
    )
    _require_in_service(spec, name, watch)


def config_to_send(config: Json | None, before: ExistingEndpoint | None) -> Json | None:
    """Return the config to create, or None if the instances under the components can stay."""
    if not (config and before and resources.has_components(config)):
        return config
    if _fleet(before.config) == _fleet(config):
        return None
    # Start with at least the instances that run now.
    (variant,) = config["ProductionVariants"]
    running = before.endpoint["ProductionVariants"][0].get("CurrentInstanceCount", 1)
    most = variant["ManagedInstanceScaling"]["MaxInstanceCount"]
    count = min(max(running, variant["InitialInstanceCount"]), most)
    return config | {"ProductionVariants": [variant | {"InitialInstanceCount": count}]}


def changes_type(old: Json, new: Json) -> bool:
    """Whether two configs differ in their instance types."""
    return _types(old) != _types(new)


def shares_type(old: Json, new: Json) -> bool:
    """Whether two configs have the same first instance type, whatever their fallbacks."""
    return _types(old)[:1] == _types(new)[:1]


def _types(config: Json) -> list[str]:
    return resources.instance_types(config.get("ProductionVariants", [{}])[0])


def lacks_capacity(reason: str) -> bool:
    return re.search("(?i)insufficient ?(instance)? ?capacity", reason) is not None


def with_model(component: Json, version: Version) -> Json:
    """Return the request that gives the model's component the model of another version."""
    specification = {
        "ModelName": version.model,
        "ComputeResourceRequirements": component["Specification"]["ComputeResourceRequirements"],
    }
    if seconds := version.startup_timeout:
        timeouts = component["Specification"].get("StartupParameters", ())
        specification["StartupParameters"] = dict.fromkeys(timeouts, seconds)
    name = component["InferenceComponentName"]
    return {
        "InferenceComponentName": name,
        "EndpointName": name,
        "VariantName": VARIANT,
        "RuntimeConfig": {"CopyCount": 1},
        "Specification": specification,
        "Tags": [resources.owner_tag(name)],
    }


def set_tags(sagemaker: Any, endpoint: ExistingEndpoint, wanted: dict[str, str]) -> None:
    """Give the endpoint and its components the user's tags. New resources have them already."""
    if (present := existing.users_tags(endpoint.tags)) == wanted:
        return
    parts = filter(None, [endpoint.base, *endpoint.adapters.values()])
    for arn in (*(one["InferenceComponentArn"] for one in parts), endpoint.endpoint["EndpointArn"]):
        if gone := sorted(present.keys() - wanted.keys()):
            sagemaker.delete_tags(ResourceArn=arn, TagKeys=gone)
        if tags := [{"Key": key, "Value": value} for key, value in wanted.items()]:
            sagemaker.add_tags(ResourceArn=arn, Tags=tags)


def _require_in_service(spec: EndpointSpec, config: str, watch: Callable[[], None]) -> None:
    endpoint = wait(resources.client("sagemaker", spec), name := spec.name, watch)
    status = endpoint["EndpointStatus"]
    if status == "InService" and endpoint["EndpointConfigName"] == config:
        return
    message = f"{name} failed: {endpoint.get('FailureReason', 'no reason given').rstrip('.')}."
    if status == "InService" and "FailureReason" not in endpoint:
        raise DeployError(f"Another deployment of {name} has replaced this version.")
    if status == "InService":  # The update failed and SageMaker rolled it back.
        message += " It still serves its previous version."
    elif status == "UpdateRollbackFailed":
        delete_command = resources.command_line("delete", spec)
        message += f" {existing.cannot_be_updated(name, status, delete_command)}"
    raise RolloutFailed(message)


def _fleet(config: Json) -> list[object]:
    """Return what a config for components says about its instances."""
    variant, vpc = config["ProductionVariants"][0], config.get("VpcConfig", {})
    counts = variant.get("ManagedInstanceScaling", {})
    return [
        config.get("ExecutionRoleArn"),
        config.get("KmsKeyId"),
        bool(config.get("EnableNetworkIsolation")),
        {key: sorted(ids) for key, ids in vpc.items()},
        resources.instance_types(variant),
        variant.get("InferenceAmiVersion"),
        counts.get("MinInstanceCount"),
        counts.get("MaxInstanceCount"),
    ]
