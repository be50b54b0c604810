"""Send the requests: create or update the endpoint and its components, and wait for them."""

import time
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import command
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import components, delete, existing, logs, resources, scaling
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.resources import VARIANT, Json
from worker.deploy.sagemaker.spec import EndpointSpec, Options
from worker.deploy.worker_log import FailedStart


def deploy(options: Options, requests: dict[str, Any], left: list[str]) -> None:
    """Create or update the endpoint from the result of `api_requests.build`, and wait for it.

    Each resource that then exists in the account is appended to `left`, even if a later step fails.
    """
    spec = deploy_options.to_spec(options)
    config = requests["CreateEndpointConfig"]
    sagemaker, name = resources.client("sagemaker", spec), spec.name
    before = existing.find(spec)
    wanted = requests.get("CreateInferenceComponent", [])
    for request in wanted:
        components.require_free(sagemaker, request)
    if before and before.has_failed:  # A failed endpoint cannot be updated, only deleted.
        delete.delete_endpoint(sagemaker, name)
        before = None
    if before and _changes_type(before, config):
        if wanted:
            raise DeployError(
                f"The components of {name} cannot move to another instance type. Choose another "
                "name, or delete it first."
            )
        scaling.require_only_ours(spec)

    model = requests["CreateModel"]["ModelName"]
    with command.creating(f"model {model}", left, ClientError):
        sagemaker.create_model(**requests["CreateModel"])
    began = time.time()
    watch = logs.watcher(spec, began)
    try:
        endpoint = _put_endpoint(spec, config, before, left, watch)
        for request in wanted:
            if reason := components.put(sagemaker, request, left, watch, spec.instances):
                component = request["InferenceComponentName"]
                raise _RolloutFailed(f"The component {component} failed: {reason}")
    except (_RolloutFailed, FailedStart) as failure:
        logs.say_last(spec, began)
        if isinstance(failure, _RolloutFailed):
            try:
                # Look for the cause in the log. SageMaker only says that the health check failed.
                watch()
            except FailedStart as cause:
                raise DeployError(f"{failure} {cause}") from None
        elif before:
            terminal.say("The previous version serves on, and SageMaker will roll back to it.")
        raise
    if limits := deploy_options.limits(spec):
        left.append(f"autoscaling from {limits[0]} to {limits[1]} instances")
        scaling.apply(spec, endpoint)
    resources.delete_versions(sagemaker, name, model, endpoint["EndpointConfigName"])


def wait(sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None) -> Json:
    """Wait until the endpoint has no change in progress, and return its description."""
    if not (endpoint := resources.settled_endpoint(sagemaker, name, watch)):
        raise DeployError(f"{name} was deleted meanwhile.")
    return endpoint


class _RolloutFailed(DeployError):
    """SageMaker reported a failed endpoint or component. The message has SageMaker's reason."""


def _put_endpoint(
    spec: EndpointSpec,
    config: Json,
    before: existing.ExistingEndpoint | None,
    left: list[str],
    watch: Callable[[], None],
) -> Json:
    """Create the endpoint, or update `before`, and return its description once it is in service."""
    sagemaker, name = resources.client("sagemaker", spec), spec.name
    version, billed = config["EndpointConfigName"], f"endpoint {name} (billed while it runs)"
    if before and resources.has_components(config):
        if _is_same_fleet(before.config, config):  # Only the components change.
            left.append(billed)
            return before.endpoint
        config = _with_running_count(config, before)
    with command.creating(f"endpoint config {version}", left, ClientError):
        sagemaker.create_endpoint_config(**config)
    if not before:
        with command.creating(billed, left, ClientError):
            tags = [resources.owner_tag(name)]
            sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=version, Tags=tags)
    else:
        left.append(billed)
        _update(spec, config, before)

    endpoint = wait(sagemaker, name, watch)
    status = endpoint["EndpointStatus"]
    if status == "InService" and endpoint["EndpointConfigName"] == version:
        return endpoint
    message = f"{name} failed: {endpoint.get('FailureReason', 'no reason given').rstrip('.')}."
    if status == "InService":  # The update failed and SageMaker rolled it back.
        scaling.apply(spec, endpoint)
        message += " It still serves its previous version."
    elif status == "UpdateRollbackFailed":
        delete_command = resources.command_line("delete", spec)
        message += f" {existing.cannot_be_updated(name, status, delete_command)}"
    raise _RolloutFailed(message)


def _update(spec: EndpointSpec, config: Json, before: existing.ExistingEndpoint) -> None:
    request: Json = {"EndpointName": spec.name, "EndpointConfigName": config["EndpointConfigName"]}
    if before.variant.get("VariantName") == VARIANT and not resources.has_components(config):
        # Keep the current number of instances. Otherwise it is reset to the count in the config.
        request["RetainAllVariantProperties"] = True
        if spec.instances:
            count = {"VariantPropertyType": "DesiredInstanceCount"}
            request["ExcludeRetainedVariantProperties"] = [count]
    if _changes_type(before, config):
        scaling.pause(spec, before.endpoint)
    try:
        resources.client("sagemaker", spec).update_endpoint(**request)
    except ClientError:  # Refused, for example for lack of quota. Turn autoscaling back on.
        scaling.apply(spec, before.endpoint)
        raise


def _changes_type(before: existing.ExistingEndpoint, config: Json) -> bool:
    (variant,) = config["ProductionVariants"]
    return bool(before.variant.get("InstanceType") != variant["InstanceType"])


def _is_same_fleet(old: Json, new: Json) -> bool:
    """Whether two configs for components agree on role, isolation, AMI and instance limits."""

    def fleet(config: Json) -> list[object]:
        variant = config["ProductionVariants"][0]
        counts = variant.get("ManagedInstanceScaling", {})
        return [
            config.get("ExecutionRoleArn"),
            bool(config.get("EnableNetworkIsolation")),
            variant.get("InferenceAmiVersion"),
            counts.get("MinInstanceCount"),
            counts.get("MaxInstanceCount"),
        ]

    return fleet(old) == fleet(new)


def _with_running_count(config: Json, before: existing.ExistingEndpoint) -> Json:
    """Return a config that starts with at least the instances that run now, up to its maximum."""
    (variant,) = config["ProductionVariants"]
    running = before.endpoint["ProductionVariants"][0].get("CurrentInstanceCount", 1)
    most = variant["ManagedInstanceScaling"]["MaxInstanceCount"]
    count = min(max(running, variant["InitialInstanceCount"]), most)
    return config | {"ProductionVariants": [variant | {"InitialInstanceCount": count}]}
