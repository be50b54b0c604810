"""Find and wait for an endpoint and its resources, and recognise those that llm-worker created."""

import argparse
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
    name = endpoint["EndpointConfigName"]
    return if_found(sagemaker.describe_endpoint_config, EndpointConfigName=name) or {}


def has_components(config: Json) -> bool:
    """Whether an endpoint config is one for inference components, and so names no model."""
    return any("ModelName" not in variant for variant in config.get("ProductionVariants", ()))


def settled(
    what: str, describe: Callable[[], Json | None], watch: Callable[[], None] = lambda: None
) -> Json | None:
    """Wait until an endpoint or component has no change in progress, and return its description.

    Returns None if the resource does not exist. `watch` is called between polls and may raise.
    """

    def status(found: Json | None) -> str:
        return found.get("EndpointStatus") or found["InferenceComponentStatus"] if found else "gone"

    if status(found := describe()) not in _IN_PROGRESS:
        return found
    with terminal.waiting(what) as show:
        for _ in command.polls(longest_pause=15):
            show(status(found := describe()))
            if status(found) not in _IN_PROGRESS:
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
    """List what llm-worker created for this endpoint. `kind` is "Model" or "EndpointConfig"."""
    listing = "list_models" if kind == "Model" else "list_endpoint_configs"
    pages = sagemaker.get_paginator(listing).paginate(NameContains=name[:40].rstrip("-"))
    items = [item for page in pages for item in page[f"{kind}s"]]
    return [one[f"{kind}Name"] for one in items if is_ours(sagemaker, one[f"{kind}Arn"], name)]


def delete_versions(
    sagemaker: Any, name: str, keep: str | None = None, config: str | None = None
) -> None:
    """Delete the models and configs that llm-worker created for this endpoint.

    The model named `keep` stays, and so does the config named `config`, which defaults to `keep`.
    """
    for kind, kept, delete in (
        ("Model", keep, sagemaker.delete_model),
        ("EndpointConfig", config or keep, sagemaker.delete_endpoint_config),
    ):
        for version in own_versions(sagemaker, name, kind):
            if version != kept:
                delete(**{f"{kind}Name": version})
                terminal.say(f"Deleted {kind} {version}.")


def is_ours(sagemaker: Any, arn: str, name: str) -> bool:
    """Whether the resource is tagged as one that llm-worker created for the endpoint `name`."""
    return owner_tag(name) in sagemaker.list_tags(ResourceArn=arn)["Tags"]


def is_our_endpoint(sagemaker: Any, endpoint: Json, config: Json) -> bool:
    """Whether llm-worker created the endpoint. The first release tagged only its config."""
    arns = filter(None, [config.get("EndpointConfigArn"), endpoint["EndpointArn"]])
    return any(is_ours(sagemaker, arn, endpoint["EndpointName"]) for arn in arns)


def owner_tag(name: str) -> dict[str, str]:
    return {"Key": "llm-worker-endpoint", "Value": name}
