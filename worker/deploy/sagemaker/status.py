"""List the region's SageMaker endpoints, or show one."""

import argparse

import boto3

from worker.deploy import live_prices, overview
from worker.deploy.command import DeployError
from worker.deploy.overview import Status
from worker.deploy.sagemaker import access, components, existing, instances, scaling, versions
from worker.deploy.sagemaker import resources as resources
from worker.deploy.sagemaker.resources import Json
from worker.sizing.prices import Prices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    overview.add_arguments(parser)
    text = "only print a key for the OpenAI URL, which lasts up to 12 hours"
    parser.add_argument("--api-key", action="store_true", help=text)


def execute(options: argparse.Namespace) -> None:
    if options.api_key:
        print(access.api_key(options))
        return
    if not options.name:
        overview.show_all(*everything(options), as_json=options.json)
        return
    sagemaker = resources.client("sagemaker", options)
    if not (endpoint := resources.describe_endpoint(sagemaker, options.name)):
        raise DeployError(f"There is no endpoint {options.name} in {sagemaker.meta.region_name}.")
    status = _status(options.region, endpoint, live_prices.of_sagemaker(options.region))
    overview.show_one(status, as_json=options.json)


def has_credentials(options: argparse.Namespace) -> bool:
    session = boto3.Session(region_name=options.region)
    return bool(session.region_name and session.get_credentials())


def everything(options: argparse.Namespace) -> tuple[list[Status], list[str]]:
    """Return every endpoint's status. `deploy` makes nothing else that is billed by the hour."""
    sagemaker = resources.client("sagemaker", options)
    pages = sagemaker.get_paginator("list_endpoints").paginate()
    names = sorted(one["EndpointName"] for page in pages for one in page["Endpoints"])
    prices = live_prices.of_sagemaker(options.region) if names else {}
    endpoints = filter(None, (resources.describe_endpoint(sagemaker, name) for name in names))
    return [_status(options.region, endpoint, prices) for endpoint in endpoints], []


def _status(region: str | None, endpoint: Json, prices: Prices) -> Status:
    options = argparse.Namespace(name=endpoint["EndpointName"], region=region)
    sagemaker = resources.client("sagemaker", options)
    config = resources.config_of(sagemaker, endpoint)
    found = existing.read(sagemaker, endpoint, config)
    spec = versions.live_spec(options, found)
    variant = (endpoint.get("ProductionVariants") or [{}])[0]
    workers = {"running": variant.get("CurrentInstanceCount", 0)}
    if scale := scaling.current_scale(spec, endpoint):
        workers |= {"min": scale.least, "max": scale.most}
    state = endpoint["EndpointStatus"]
    if state == "InService":
        state = found.base.get("InferenceComponentStatus", state)
    parts = [endpoint, found.base, *found.adapters.values()]
    notes = [f"The last failure: {one['FailureReason']}" for one in parts if "FailureReason" in one]
    if scaling.paused_scale(spec, endpoint):
        notes.append("Autoscaling is paused for an update. If none is under way, deploy again.")
    if versions.untried_since(found):
        notes.append("This version has not answered yet. Deploy again to try it.")
    # The price is that of a type which runs now, since a fallback costs more than the first choice.
    pools = variant.get("InstancePools", ())
    running = [pool["InstanceType"] for pool in pools if pool.get("CurrentInstanceCount")]
    price, date = instances.price(running or spec.instance_types, prices)
    if running and running != spec.instance_types[:1]:
        notes.append(f"It runs on {' and '.join(running)} now.")
    return Status(
        platform="sagemaker",
        name=spec.name,
        id=endpoint["EndpointArn"],
        managed=resources.is_our_endpoint(sagemaker, endpoint, config),
        state=state,
        workers=workers,
        hardware=" or ".join(spec.instance_types) or "serverless",
        usd_per_hour=price,
        price_date=date,
        image=found.image,
        url=access.openai_url(options, config),
        variables=spec.variables,
        can_roll_back=bool(versions.to_go_back_to(found)),
        adapters={
            name.removeprefix(f"{spec.name}-"): str(components.artifact(component))
            for name, component in found.adapters.items()
        },
        notes=notes,
    )
