"""Create, update and delete inference components.

The model's component is named after the endpoint, and each adapter has a component of its own.
"""

from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import command
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import Json


def listed(sagemaker: Any, endpoint: str) -> list[Json]:
    """List the endpoint's components in the order for deleting: the adapters, then the model.

    Components can still exist after their endpoint has been deleted.
    """
    pages = sagemaker.get_paginator("list_inference_components").paginate(
        EndpointNameEquals=endpoint
    )
    found = [component for page in pages for component in page["InferenceComponents"]]
    return sorted(found, key=lambda component: component["InferenceComponentName"] == endpoint)


def describe(sagemaker: Any, name: str) -> Json | None:
    return resources.if_found(sagemaker.describe_inference_component, InferenceComponentName=name)


def require_free(sagemaker: Any, request: Json) -> None:
    """Raise if someone else's component has the requested name. Names are unique in an account."""
    name, endpoint = request["InferenceComponentName"], request["EndpointName"]
    found = describe(sagemaker, name)
    if found and not resources.is_ours(sagemaker, found["InferenceComponentArn"], endpoint):
        raise DeployError(f"The name {name} is taken, by a component of {found['EndpointName']}.")


def put(
    sagemaker: Any, request: Json, left: list[str], watch: Callable[[], None], copies: int | None
) -> str | None:
    """Create or update a component and wait for it. Returns the reason for a failure, or None.

    An update sets the model's number of `copies` if one is given, and otherwise keeps the number.
    """
    name, wanted = request["InferenceComponentName"], request["Specification"]
    found = _settled(sagemaker, name)
    if found and found["InferenceComponentStatus"] == "Failed":
        delete(sagemaker, name)
        found = None
    if found:
        left.append(f"component {name}")
        change = {"InferenceComponentName": name, "Specification": wanted}
        if "ModelName" not in wanted:  # The update of an adapter must not name its base.
            change["Specification"] = {"Container": wanted["Container"]}
        elif copies:
            change["RuntimeConfig"] = {"CopyCount": copies}
        sagemaker.update_inference_component(**change)
    else:
        with command.creating(f"component {name}", left, ClientError):
            sagemaker.create_inference_component(**request)
    found = _settled(sagemaker, name, watch) or {"FailureReason": "It was deleted meanwhile."}
    # After a failed update the component is in service again, but with its old model or adapter.
    is_new = _artifact(found.get("Specification", {})) == _artifact(wanted)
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


def _artifact(specification: Json) -> object:
    """Return what a component serves: the name of its model, or the URL of its adapter."""
    return specification.get("ModelName") or specification.get("Container", {}).get("ArtifactUrl")
