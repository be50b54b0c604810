"""What the deploy, invoke and delete scripts share."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

VARIANT = "AllTraffic"


class ScriptError(Exception):
    pass


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("name", help="the endpoint's name")
    result.add_argument("--region", help="default: from your AWS configuration")
    return result


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (ScriptError, ClientError, BotoCoreError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}. Run `pip install .` in the checkout.")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


def client(service: str, options: argparse.Namespace, **more: Any) -> Any:
    return boto3.client(service, region_name=options.region, **more)


def describe_endpoint(sagemaker: Any, name: str) -> dict[str, Any] | None:
    try:
        return dict(sagemaker.describe_endpoint(EndpointName=name))
    except ClientError as error:
        if "Could not find" in str(error):
            return None
        raise


def scaling_target(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{name}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def stop_autoscaling(autoscaling: Any, name: str) -> bool:
    """Returns whether there was any."""
    target = scaling_target(name)
    found = autoscaling.describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[target["ResourceId"]]
    )["ScalableTargets"]
    if found:
        autoscaling.deregister_scalable_target(**target)
    return bool(found)


def delete_versions(sagemaker: Any, name: str, keep: str | None = None) -> None:
    """Delete the configs and models that deploy.py made for this endpoint, and no others."""
    kinds = (
        ("list_endpoint_configs", "EndpointConfig", sagemaker.delete_endpoint_config),
        ("list_models", "Model", sagemaker.delete_model),
    )
    for listing, kind, delete in kinds:
        pages = sagemaker.get_paginator(listing).paginate(NameContains=name[:40])
        for item in [item for page in pages for item in page[f"{kind}s"]]:
            tags = sagemaker.list_tags(ResourceArn=item[f"{kind}Arn"])["Tags"]
            if owner_tag(name) in tags and item[f"{kind}Name"] != keep:
                delete(**{f"{kind}Name": item[f"{kind}Name"]})
                print(f"Deleted {kind} {item[f'{kind}Name']}.")


def owner_tag(name: str) -> dict[str, str]:
    return {"Key": "llm-worker-endpoint", "Value": name}
