"""Return a SageMaker endpoint to its previous version. Its scaling and tags stay as they are."""

import argparse
from dataclasses import replace

from worker.deploy import changes
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import create, difference, existing, instances, versions
from worker.deploy.sagemaker import resources as resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    changes.add_arguments(parser)
    parser.add_argument("--skip-request", action="store_true", help="do not try that version")
    parser.set_defaults(take_over=False)


def execute(options: argparse.Namespace) -> None:
    before, sagemaker = existing.require(options), resources.client("sagemaker", options)
    if not (previous := versions.to_go_back_to(before)):
        raise DeployError(f"{options.name} has no previous version to go back to.")
    model = resources.if_found(sagemaker.describe_model, ModelName=str(previous.model))
    config = resources.config_of(sagemaker, {"EndpointConfigName": previous.config})
    if not (model and config):
        gone = previous.config if model else previous.model
        raise DeployError(f"The previous version needs {gone}, which was deleted.")
    places = {k.removeprefix(f"{options.name}-"): v for k, v in previous.adapters.items()}
    spec = replace(
        versions.spec_of(options, model, config, previous.startup_timeout),
        adapter=tuple(f"{name}={uri}" for name, uri in places.items() if uri),
        tag=versions.live_spec(options, before).tag,
    )
    added = tuple(k for k, uri in previous.adapters.items() if not uri and k in before.adapters)
    spec = existing.inherit(spec, before)
    plan = difference.plan(spec, before, force=options.force, removed_adapters=added)
    create.carry_out(options, plan, instances.prices_for(spec))
