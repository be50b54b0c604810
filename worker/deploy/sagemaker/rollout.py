"""Send the requests: create or update the endpoint and its components, and wait for them."""

import argparse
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
from worker.deploy.worker_log import FailedStart


def deploy(options: argparse.Namespace, requests: dict[str, Any], left: list[str]) -> None:
    options = deploy_options.completed(options)
    sagemaker, name = resources.client("sagemaker", options), options.name
    before = existing.find(options)
    parts = requests.get("CreateInferenceComponent", [])
    for part in parts:
        components.require_free(sagemaker, part)
    if before and before.has_failed:  # SageMaker can only delete it.
        delete.delete_endpoint(sagemaker, name)
        before = None
    if before and _changes_type(before, requests):
        if parts:
            raise DeployError(
                f"The components of {name} cannot move to another instance type. Choose another "
                "name, or delete it first."
            )
        scaling.require_only_ours(options)

    model = requests["CreateModel"]["ModelName"]
    with command.creating(f"model {model}", left, ClientError):
        sagemaker.create_model(**requests["CreateModel"])
    began = time.time()
    watch = logs.watcher(options, began)
    try:
        endpoint = _put_endpoint(options, requests, before, left, watch)
        for part in parts:
            if reason := components.put(sagemaker, part, left, watch, options.instances):
                raise _Failed(f"The component {part['InferenceComponentName']} failed: {reason}")
    except (_Failed, FailedStart) as failure:
        logs.say_last(options, began)
        if isinstance(failure, _Failed):
            try:
                watch()  # SageMaker's reason is only that the health check failed.
            except FailedStart as cause:
                raise DeployError(f"{failure} {cause}") from None
        elif before:
            terminal.say("The previous version serves on, and SageMaker will roll back to it.")
        raise
    if limits := deploy_options.limits(options):
        left.append(f"autoscaling from {limits[0]} to {limits[1]} instances")
        scaling.apply(options, endpoint)
    resources.delete_versions(sagemaker, name, model, endpoint["EndpointConfigName"])


def wait(sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None) -> Json:
    if not (endpoint := resources.settled_endpoint(sagemaker, name, watch)):
        raise DeployError(f"{name} was deleted meanwhile.")
    return endpoint


class _Failed(DeployError):
    """In SageMaker's words."""


def _put_endpoint(
    options: argparse.Namespace,
    requests: dict[str, Any],
    before: existing.ExistingEndpoint | None,
    left: list[str],
    watch: Callable[[], None],
) -> Json:
    sagemaker, name = resources.client("sagemaker", options), options.name
    config, billed = requests["CreateEndpointConfig"], f"endpoint {name} (billed while it runs)"
    version = config["EndpointConfigName"]
    if before and resources.has_components(config):
        if _is_same_fleet(before.config, config):  # Only the components change.
            left.append(billed)
            return before.endpoint
        _keep_instance_count(before, config["ProductionVariants"][0])
    with command.creating(f"endpoint config {version}", left, ClientError):
        sagemaker.create_endpoint_config(**config)
    if not before:
        with command.creating(billed, left, ClientError):
            tags = [resources.owner_tag(name)]
            sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=version, Tags=tags)
    else:
        left.append(billed)
        _update(options, requests, before)

    endpoint = wait(sagemaker, name, watch)
    status = endpoint["EndpointStatus"]
    if status == "InService" and endpoint["EndpointConfigName"] == version:
        return endpoint
    message = f"{name} failed: {endpoint.get('FailureReason', 'no reason given').rstrip('.')}."
    if status == "InService":  # A failed update rolls back.
        scaling.apply(options, endpoint)
        message += " It still serves its previous version."
    elif status == "UpdateRollbackFailed":
        delete_command = resources.command_line("delete", options)
        message += f" {existing.cannot_be_updated(name, status, delete_command)}"
    raise _Failed(message)


def _update(
    options: argparse.Namespace, requests: dict[str, Any], before: existing.ExistingEndpoint
) -> None:
    config = requests["CreateEndpointConfig"]
    request: Json = {
        "EndpointName": options.name,
        "EndpointConfigName": config["EndpointConfigName"],
    }
    if before.variant.get("VariantName") == VARIANT and not resources.has_components(config):
        request["RetainAllVariantProperties"] = True  # Or the fleet shrinks to the config's count.
        if options.instances:
            count = {"VariantPropertyType": "DesiredInstanceCount"}
            request["ExcludeRetainedVariantProperties"] = [count]
    if _changes_type(before, requests):
        scaling.pause(options, before.endpoint)
    try:
        resources.client("sagemaker", options).update_endpoint(**request)
    except ClientError:  # Such as no quota for the new type.
        scaling.apply(options, before.endpoint)
        raise


def _changes_type(before: existing.ExistingEndpoint, requests: dict[str, Any]) -> bool:
    (variant,) = requests["CreateEndpointConfig"]["ProductionVariants"]
    return bool(before.variant.get("InstanceType") != variant["InstanceType"])


def _is_same_fleet(old: Json, new: Json) -> bool:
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


def _keep_instance_count(before: existing.ExistingEndpoint, variant: Json) -> None:
    running = before.endpoint["ProductionVariants"][0].get("CurrentInstanceCount", 1)
    most = variant["ManagedInstanceScaling"]["MaxInstanceCount"]
    variant["InitialInstanceCount"] = min(max(running, variant["InitialInstanceCount"]), most)
