"""Find and wait for an endpoint and its resources, and recognise those that llm-worker created."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from worker import terminal
from worker.deploy import command
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import programs
from worker.deploy.sagemaker.spec import Options

Json = dict[str, Any]
ScriptError = DeployError  # The name under which sagemaker/resources.py has always offered it.

VARIANT = "AllTraffic"
ERRORS = (ClientError, BotoCoreError)
# In these states SageMaker refuses to update, scale or delete.
_IN_PROGRESS = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return the parser that a script in `sagemaker/` starts from. See `programs.SCRIPTS`."""
    result = argparse.ArgumentParser(description=description)
    add_name(result)
    result.set_defaults(is_script=True)
    return result


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the endpoint's name")
    parser.add_argument("--region", help="default: from your AWS configuration")
    parser.set_defaults(is_script=False)


def run(main: Callable[[], None]) -> None:
    """Run a script's `main`, and end with a one-line message if an expected error occurs."""
    try:
        with command.ending_in_one_line(*ERRORS):
            main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Run `pip install .` in the checkout.")


def command_line(verb: str, options: Options) -> str:
    """Return the command that a user would type to `verb` this endpoint."""
    program = programs.of(options).command.format(verb=verb)
    return f"{program} {options.name}" + (f" --region {options.region}" if options.region else "")


def client(service: str, options: Options, **more: Any) -> Any:
    return boto3.client(service, region_name=options.region, **more)


def error_code(error: ClientError) -> str:
    return str(error.response["Error"].get("Code"))


def if_found(describe: Callable[..., Any], **name: str) -> Json | None:
    """Return the result of a Describe call, or None if the resource does not exist."""
    try:
        return dict(describe(**name))
    except ClientError as error:
        # SageMaker gives a missing resource the same error code as any other invalid request.
        if "Could not find" in str(error):
            return None
        raise


def describe_endpoint(sagemaker: Any, name: str) -> Json | None:
    return if_found(sagemaker.describe_endpoint, EndpointName=name)


def config_of(sagemaker: Any, endpoint: Json) -> Json:
    """Return the endpoint's config, or an empty dict if someone has deleted the config."""
    if not (name := endpoint.get("EndpointConfigName")):
        return {}
    return if_found(sagemaker.describe_endpoint_config, EndpointConfigName=name) or {}


def has_components(config: Json) -> bool:
    """Whether an endpoint config is one for inference components, and so names no model."""
    return any("ModelName" not in variant for variant in config.get("ProductionVariants", ()))


def instance_types(variant: Json) -> list[str]:
    """Return a variant's instance types, by priority."""
    pools = sorted(variant.get("InstancePools", ()), key=lambda pool: pool["Priority"])
    return [one["InstanceType"] for one in pools or [variant] if "InstanceType" in one]


def send(
    call: Callable[..., Any],
    request: Json,
    took_effect: Callable[[], object],
    what: str = "",
    left: list[str] | None = None,
) -> None:
    """Make a call that changes something. After an error, ask whether it `took_effect` even so.

    A call whose answer was lost may have succeeded, and boto3's retry then fails as a duplicate.
    `left` lists the resources that may exist in the account. If the call creates the resource
    `what`, that is added unless SageMaker has plainly refused the call.
    """
    left = [] if left is None else left
    left.append(what)
    try:
        call(**request)
    except ERRORS as error:
        if took_effect():
            return
        details = (
            error.response.get("ResponseMetadata", {}) if isinstance(error, ClientError) else {}
        )
        if details.get("HTTPStatusCode", 500) < 500:
            left.remove(what)
        raise


def is_in_progress(found: Json | None) -> bool:
    """Whether an endpoint or a component is being changed."""
    return _status(found) in _IN_PROGRESS


def _status(found: Json | None) -> str:
    return found.get("EndpointStatus") or found["InferenceComponentStatus"] if found else "gone"


def settled(
    what: str, describe: Callable[[], Json | None], watch: Callable[[], None] = lambda: None
) -> Json | None:
    """Wait until an endpoint or component has no change in progress, and return its description.

    Returns None if the resource does not exist. `watch` is called between polls and may raise.
    """
    if not is_in_progress(found := describe()):
        return found
    with terminal.waiting(what) as show:
        for _ in command.polls(longest_pause=15):
            show(_status(found := describe()))
            if not is_in_progress(found):
                break
            watch()
    return found


def settled_endpoint(
    sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None
) -> Json | None:
    return settled(f"Endpoint {name}", lambda: describe_endpoint(sagemaker, name), watch)


def scaling_target(name: str) -> dict[str, str]:
    """Return the parameters that identify the endpoint's variant to Application Auto Scaling."""
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def stop_autoscaling(autoscaling: Any, name: str, target: dict[str, str] | None = None) -> bool:
    """Deregister `target`, by default the endpoint's variant. Returns whether it was registered."""
    target = target or scaling_target(name)
    found = autoscaling.describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[target["ResourceId"]]
    )["ScalableTargets"]
    if found:
        autoscaling.deregister_scalable_target(**target)
    return bool(found)


def own_versions(sagemaker: Any, name: str, kind: str) -> list[str]:
    """List the endpoint's own "Model" or "EndpointConfig" resources, the oldest first."""
    listing = "list_models" if kind == "Model" else "list_endpoint_configs"
    pages = sagemaker.get_paginator(listing).paginate(
        NameContains=name[:40].rstrip("-"), SortBy="CreationTime", SortOrder="Ascending"
    )
    items = [item for page in pages for item in page[f"{kind}s"]]
    return [one[f"{kind}Name"] for one in items if is_ours(sagemaker, one[f"{kind}Arn"], name)]


def delete_versions(
    sagemaker: Any, name: str, keep: str | None = None, config: str | None = None
) -> None:
    """Delete the models and configs that llm-worker created for this endpoint.

    The model named `keep` stays, and so does the config named `config`, which defaults to `keep`.
    """
    for kind, kept in (("Model", keep), ("EndpointConfig", config or keep)):
        for version in own_versions(sagemaker, name, kind):
            if version != kept:
                delete_version(sagemaker, kind, version)


def delete_version(sagemaker: Any, kind: str, version: str) -> None:
    delete = sagemaker.delete_model if kind == "Model" else sagemaker.delete_endpoint_config
    if if_found(delete, **{f"{kind}Name": version}) is not None:
        terminal.say(f"Deleted {kind} {version}.")


def is_ours(sagemaker: Any, arn: str, name: str) -> bool:
    """Whether the resource is tagged as one that llm-worker created for the endpoint `name`."""
    return tags_of(sagemaker, arn).get(owner_tag(name)["Key"]) == name


def tags_of(sagemaker: Any, arn: str) -> dict[str, str]:
    """Return a resource's tags, or none if it was deleted meanwhile."""
    found = if_found(functools.partial(sagemaker.list_tags, MaxResults=100), ResourceArn=arn)
    return {tag["Key"]: tag["Value"] for tag in (found or {}).get("Tags", ())}


def is_our_endpoint(sagemaker: Any, endpoint: Json, config: Json) -> bool:
    """Whether llm-worker created the endpoint. The first release tagged only its config."""
    arns = filter(None, [config.get("EndpointConfigArn"), endpoint["EndpointArn"]])
    return any(is_ours(sagemaker, arn, endpoint["EndpointName"]) for arn in arns)


def owner_tag(name: str) -> dict[str, str]:
    return {"Key": "llm-worker-endpoint", "Value": name}
