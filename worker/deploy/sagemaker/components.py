"""Create, update and delete inference components.

The model's component is named after the endpoint, and each adapter has a component of its own.
"""

from collections.abc import Callable
from typing import Any

from worker import terminal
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
    found = settled(sagemaker, name)
    if found and found["InferenceComponentStatus"] == "Failed":
        delete(sagemaker, name)
        found = None

    def is_new() -> bool:
        return artifact(settled(sagemaker, name, watch)) == artifact(request)

    if found:
        left.append(f"component {name}")
        change = {"InferenceComponentName": name, "Specification": wanted}
        if "ModelName" not in wanted:  # The update of an adapter must not name its base.
            change["Specification"] = {"Container": wanted["Container"]}
        elif copies:
            change["RuntimeConfig"] = {"CopyCount": copies}
        if artifact(found) == artifact(request):  # Nothing would show that it took effect.
            sagemaker.update_inference_component(**change)
        else:
            resources.send(sagemaker.update_inference_component, change, is_new)
    else:
        create = sagemaker.create_inference_component
        resources.send(create, request, is_new, f"component {name}", left)
    found = settled(sagemaker, name, watch) or {"FailureReason": "It was deleted meanwhile."}
    # After a failed update the component is in service again, but with its old model or adapter.
    if artifact(found) == artifact(request) and found["InferenceComponentStatus"] == "InService":
        return None
    return str(found.get("FailureReason", "no reason given"))


def delete(sagemaker: Any, name: str) -> None:
    if settled(sagemaker, name):
        request = {"InferenceComponentName": name}
        resources.send(
            sagemaker.delete_inference_component, request, lambda: not settled(sagemaker, name)
        )
        if found := settled(sagemaker, name):
            reason = found.get("FailureReason", "no reason given")
            raise DeployError(f"SageMaker did not delete the component {name}: {reason}")
        terminal.say(f"Deleted component {name}.")


def settled(sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None) -> Json | None:
    return resources.settled(f"Component {name}", lambda: describe(sagemaker, name), watch)


def artifact(component: Json | None) -> str | None:
    """Return what a component serves: the name of its model, or the URL of its adapter."""
    specification = (component or {}).get("Specification", {})
    found = specification.get("ModelName") or specification.get("Container", {}).get("ArtifactUrl")
    return str(found) if found else None
