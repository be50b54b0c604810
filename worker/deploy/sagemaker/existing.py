"""The endpoint as it stands before `deploy`, and what an update keeps of it."""

import argparse
from dataclasses import dataclass, field
from typing import Any

from worker.deploy.command import DeployError
from worker.deploy.sagemaker import components, invoke, resources, scaling
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.resources import Json
from worker.deploy.variables import Variables


@dataclass(frozen=True)
class ExistingEndpoint:
    endpoint: Json
    config: Json
    variables: Variables | None = None
    components: list[str] = field(default_factory=list)

    @property
    def variant(self) -> Json:
        return dict(self.config.get("ProductionVariants", [{}])[0])

    @property
    def has_failed(self) -> bool:
        return bool(self.endpoint["EndpointStatus"] == "Failed")


def find(options: argparse.Namespace) -> ExistingEndpoint | None:
    """Waits for a deployment that is under way."""
    sagemaker, name = resources.client("sagemaker", options), options.name
    if not (endpoint := resources.settled_endpoint(sagemaker, name)):
        return None
    config = resources.config_of(sagemaker, endpoint)
    is_ours = resources.is_our_endpoint(sagemaker, endpoint, config)
    if not (is_ours or options.take_over or options.is_script):
        raise DeployError(
            f"llm-worker did not make the endpoint {name}. Choose another name, or add "
            "--take-over to replace its model."
        )
    status = endpoint["EndpointStatus"]
    if status == "Failed" and is_ours:
        return ExistingEndpoint(endpoint, config)
    if status != "InService":
        raise DeployError(
            cannot_be_updated(name, status, resources.command_line("delete", options))
        )
    parts = components.listed(sagemaker, name) if resources.has_components(config) else []
    names = [part["InferenceComponentName"] for part in parts]
    return ExistingEndpoint(endpoint, config, _variables(sagemaker, name, config), names)


def cannot_be_updated(name: str, status: str, delete_command: str) -> str:
    if status == "UpdateRollbackFailed":
        return (
            f"An update of {name} and its rollback both failed, so the old and the new version "
            "are both serving, and billed. Update it to the old config in SageMaker's console, or "
            f"run {delete_command}."
        )
    return f"{name} is {status}, so it cannot be updated. Run {delete_command}."


def keep(options: argparse.Namespace, present: ExistingEndpoint) -> None:
    """Fill in, from the endpoint, the options about its kind and scale that were left out."""
    folder = invoke.async_folder(present.config)
    has_components = resources.has_components(present.config)
    options.async_folder = options.async_folder or folder
    options.components = options.components or has_components
    same_calls = bool(options.async_folder) == bool(folder)
    if not same_calls or deploy_options.uses_components(options) != has_components:
        kind = "an asynchronous" if folder else "a component" if has_components else "a real-time"
        raise DeployError(
            f"{options.name} is {kind} endpoint, and these options make another kind, which its "
            "callers could not use. Choose another name, or delete it first."
        )
    if not (scale := scaling.present(options, present.endpoint)):
        return
    count = options.instances
    if options.min_instances is None and not (count and options.max_instances):
        options.min_instances = min(scale.least, count or options.max_instances or scale.least)
    if options.max_instances is None:
        options.max_instances = max(scale.most, options.min_instances, count or 1)
    options.target_concurrency = options.target_concurrency or scale.concurrency


def _variables(sagemaker: Any, name: str, config: Json) -> Variables | None:
    """None while no model has been served."""
    holder = config.get("ProductionVariants", [{}])[0]
    if resources.has_components(config):
        component = components.describe(sagemaker, name)
        if not component or component["InferenceComponentStatus"] == "Failed":
            return None
        holder = component["Specification"]
    model = holder.get("ModelName")
    found = model and resources.if_found(sagemaker.describe_model, ModelName=model)
    return dict((found or {}).get("PrimaryContainer", {}).get("Environment", {}))
