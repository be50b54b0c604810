"""Delete an endpoint, with all that `deploy` made for it."""

import argparse
from typing import Any

from worker import terminal
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import components, programs, resources, scaling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    parser.add_argument("--adapter", metavar="NAME", help="delete only this adapter")


def main() -> None:
    parser = resources.parser(__doc__)
    parser.set_defaults(adapter=None)
    execute(parser.parse_args())


def execute(options: argparse.Namespace) -> None:
    """Delete the endpoint and its resources, or only one adapter.

    The configs are deleted last, because a run after an interruption reads them to find the rest.
    """
    sagemaker, name = resources.client("sagemaker", options), options.name
    if options.adapter:
        _delete_adapter(sagemaker, name, f"{name}-{options.adapter}")
        return
    endpoint = resources.settled_endpoint(sagemaker, name)
    if endpoint and programs.of(options).checks_owner:
        config = resources.config_of(sagemaker, endpoint)
        if not resources.is_our_endpoint(sagemaker, endpoint, config):
            raise DeployError(f"llm-worker did not make {name}. Delete it in SageMaker's console.")
    configs = [
        sagemaker.describe_endpoint_config(EndpointConfigName=version)
        for version in resources.own_versions(sagemaker, name, "EndpointConfig")
    ]
    has_components = any(map(resources.has_components, configs))
    component_names = _own_components(sagemaker, name) if has_components else []
    if has_components or any("AsyncInferenceConfig" in config for config in configs):
        scaling.delete_alarm(options)
    if endpoint or configs:
        scaling.remove(options, of_component=has_components)
    for component in component_names:
        components.delete(sagemaker, component)
    if not delete_endpoint(sagemaker, name):
        terminal.say(f"There is no endpoint {name}.")
    resources.delete_versions(sagemaker, name)
    terminal.say("Kept: the image, S3 data and CloudWatch's logs.")


def delete_endpoint(sagemaker: Any, name: str) -> bool:
    """Delete only the endpoint and wait until it is gone. Returns whether it existed."""
    if not resources.settled_endpoint(sagemaker, name):
        return False
    resources.send(
        sagemaker.delete_endpoint,
        {"EndpointName": name},
        lambda: not resources.settled_endpoint(sagemaker, name),
    )
    if endpoint := resources.settled_endpoint(sagemaker, name):
        reason = endpoint.get("FailureReason", "no reason given")
        raise DeployError(f"SageMaker did not delete {name}, which is still billed: {reason}")
    terminal.say(f"Deleted endpoint {name}.")
    return True


def _own_components(sagemaker: Any, name: str) -> list[str]:
    """Return the names of the endpoint's components. Raises if llm-worker did not create one."""
    found = components.listed(sagemaker, name)
    for one in found:
        if not resources.is_ours(sagemaker, one["InferenceComponentArn"], name):
            raise DeployError(
                f"llm-worker did not make the component {one['InferenceComponentName']} of {name}. "
                "Delete that first; nothing was deleted."
            )
    return [one["InferenceComponentName"] for one in found]


def _delete_adapter(sagemaker: Any, name: str, component: str) -> None:
    found = components.describe(sagemaker, component)
    if not found or not resources.is_ours(sagemaker, found["InferenceComponentArn"], name):
        raise DeployError(f"llm-worker made no adapter {component} for {name}.")
    components.delete(sagemaker, component)
