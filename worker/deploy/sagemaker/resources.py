"""Find an endpoint and its parts, wait for them, and tell ours from the rest of the account."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from worker import terminal
from worker.deploy import command
from worker.deploy.command import DeployError

Json = dict[str, Any]
ScriptError = DeployError

VARIANT = "AllTraffic"
ERRORS = (ClientError, BotoCoreError)
# In these states SageMaker refuses to update, scale or delete.
_PASSING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


def parser(description: str | None) -> argparse.ArgumentParser:
    """For the scripts, which keep the defaults that they were released with."""
    result = argparse.ArgumentParser(description=description)
    add_name(result)
    result.set_defaults(is_script=True)
    return result


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the endpoint's name")
    parser.add_argument("--region", help="default: from your AWS configuration")
    parser.set_defaults(is_script=False)


def run(main: Callable[[], None]) -> None:
    try:
        with command.ending_in_one_line(*ERRORS):
            main()
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Run `pip install .` in the checkout.")


def command_line(verb: str, options: argparse.Namespace) -> str:
    program = f"python sagemaker/{verb}.py" if options.is_script else f"llm-worker {verb} sagemaker"
    return f"{program} {options.name}" + (f" --region {options.region}" if options.region else "")


def client(service: str, options: argparse.Namespace, **more: Any) -> Any:
    return boto3.client(service, region_name=options.region, **more)


def error_code(error: ClientError) -> str:
    return str(error.response["Error"].get("Code"))


def if_found(describe: Callable[..., Any], **name: str) -> Json | None:
    try:
        return dict(describe(**name))
    except ClientError as error:
        if "Could not find" in str(error):  # Its code is that of any invalid request.
            return None
        raise


def describe_endpoint(sagemaker: Any, name: str) -> Json | None:
    return if_found(sagemaker.describe_endpoint, EndpointName=name)


def config_of(sagemaker: Any, endpoint: Json) -> Json:
    """Empty if someone has deleted it."""
    name = endpoint["EndpointConfigName"]
    return if_found(sagemaker.describe_endpoint_config, EndpointConfigName=name) or {}


def has_components(config: Json) -> bool:
    return any("ModelName" not in variant for variant in config.get("ProductionVariants", ()))


def settled(
    what: str, describe: Callable[[], Json | None], watch: Callable[[], None] = lambda: None
) -> Json | None:
    """Wait until an endpoint or a component is at rest. None if it is gone."""

    def status(found: Json | None) -> str:
        return found.get("EndpointStatus") or found["InferenceComponentStatus"] if found else "gone"

    if status(found := describe()) not in _PASSING:
        return found
    with terminal.waiting(what) as show:
        for _ in command.polls(longest_pause=15):
            show(status(found := describe()))
            if status(found) not in _PASSING:
                break
            watch()
    return found


def settled_endpoint(
    sagemaker: Any, name: str, watch: Callable[[], None] = lambda: None
) -> Json | None:
    return settled(f"Endpoint {name}", lambda: describe_endpoint(sagemaker, name), watch)


def scaling_target(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def stop_autoscaling(autoscaling: Any, name: str, target: dict[str, str] | None = None) -> bool:
    """Returns whether there was any."""
    target = target or scaling_target(name)
    found = autoscaling.describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[target["ResourceId"]]
    )["ScalableTargets"]
    if found:
        autoscaling.deregister_scalable_target(**target)
    return bool(found)


def own_versions(sagemaker: Any, name: str, kind: str) -> list[str]:
    """The names of each `Model` or `EndpointConfig` that was made for this endpoint."""
    listing = "list_models" if kind == "Model" else "list_endpoint_configs"
    pages = sagemaker.get_paginator(listing).paginate(NameContains=name[:40].rstrip("-"))
    items = [item for page in pages for item in page[f"{kind}s"]]
    return [one[f"{kind}Name"] for one in items if is_ours(sagemaker, one[f"{kind}Arn"], name)]


def delete_versions(
    sagemaker: Any, name: str, keep: str | None = None, config: str | None = None
) -> None:
    """Delete our models and configs, but for `keep`, or that model and another `config`."""
    kept = {"Model": keep, "EndpointConfig": config or keep}
    kinds = (
        ("Model", sagemaker.delete_model),
        ("EndpointConfig", sagemaker.delete_endpoint_config),
    )
    for kind, delete in kinds:
        for version in own_versions(sagemaker, name, kind):
            if version != kept[kind]:
                delete(**{f"{kind}Name": version})
                terminal.say(f"Deleted {kind} {version}.")


def is_ours(sagemaker: Any, arn: str, name: str) -> bool:
    return owner_tag(name) in sagemaker.list_tags(ResourceArn=arn)["Tags"]


def is_our_endpoint(sagemaker: Any, endpoint: Json, config: Json) -> bool:
    """The first release tagged the config, but not the endpoint."""
    arns = filter(None, [config.get("EndpointConfigArn"), endpoint["EndpointArn"]])
    return any(is_ours(sagemaker, arn, endpoint["EndpointName"]) for arn in arns)


def owner_tag(name: str) -> dict[str, str]:
    return {"Key": "llm-worker-endpoint", "Value": name}
