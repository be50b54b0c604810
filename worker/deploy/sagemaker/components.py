"""Inference components: the model's own, with the endpoint's name, and one for each adapter."""

from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import command
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import Json


def listed(sagemaker: Any, endpoint: str) -> list[Json]:
    """The adapters first, which is the order for deleting. Components outlive their endpoint."""
    pages = sagemaker.get_paginator("list_inference_components").paginate(
        EndpointNameEquals=endpoint
    )
    found = [component for page in pages for component in page["InferenceComponents"]]
    return sorted(found, key=lambda component: component["InferenceComponentName"] == endpoint)


def describe(sagemaker: Any, name: str) -> Json | None:
    return resources.if_found(sagemaker.describe_inference_component, InferenceComponentName=name)


def require_free(sagemaker: Any, request: Json) -> None:
    """A component's name is unique in the whole account."""
    name, endpoint = request["InferenceComponentName"], request["EndpointName"]
    found = describe(sagemaker, name)
    if found and not resources.is_ours(sagemaker, found["InferenceComponentArn"], endpoint):
        raise DeployError(f"The name {name} is taken, by a component of {found['EndpointName']}.")


def put(
    sagemaker: Any, request: Json, left: list[str], watch: Callable[[], None], copies: int | None
) -> str | None:
    """Create or update a component, and wait for it. Gives the reason if that failed."""
    name, wanted = request["InferenceComponentName"], request["Specification"]
    found = _settled(sagemaker, name)
    if found and found["InferenceComponentStatus"] == "Failed":
        delete(sagemaker, name)
        found = None
    if found:
        left.append(f"component {name}")
        change = {"InferenceComponentName": name, "Specification": wanted}
        if "ModelName" not in wanted:  # An adapter cannot be given its base again.
            change["Specification"] = {"Container": wanted["Container"]}
        elif copies:
            change["RuntimeConfig"] = {"CopyCount": copies}
        sagemaker.update_inference_component(**change)
    else:
        with command.creating(f"component {name}", left, ClientError):
            sagemaker.create_inference_component(**request)
    found = _settled(sagemaker, name, watch) or {"FailureReason": "It was deleted meanwhile."}
    # A failed update rolls back, and is then in service with what it had.
    is_new = _content(found.get("Specification", {})) == _content(wanted)
    if is_new and found["InferenceComponentStatus"] == "InService":
        return None
    return str(found.get("FailureReason", "no reason given"))


def delete(sagemaker: Any, name: str) -> None:
    if _settled(sagemaker, name):
        sagemaker.delete_inference_component(InferenceComponentName=name)
        if found := _settled(sagemaker, name):
            reason = found.get("FailureReason", "no reason given")
            raise DeployError(f"SageMaker did not delete the component {name}: {reason}")
        terminal.say(f"Deleted component {name}.")


def _settled(sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None) -> Json | None:
    return resources.settled(f"Component {name}", lambda: describe(sagemaker, name), watch)


def _content(specification: Json) -> object:
    return specification.get("ModelName") or specification.get("Container", {}).get("ArtifactUrl")
