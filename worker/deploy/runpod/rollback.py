"""Return a RunPod endpoint to its previous version. Its scaling stays as it is."""

import argparse

from worker.deploy import changes
from worker.deploy.command import DeployError
from worker.deploy.runpod import gpus, resources, rollout, secret_store, versions
from worker.deploy.runpod.api import GPUS, Api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    changes.add_arguments(parser)
    parser.add_argument("--skip-request", action="store_true", help="do not try that version")


def execute(options: argparse.Namespace) -> None:
    api = Api()
    existing = resources.require(api, options.name)
    if not (previous := resources.is_ours(existing) and versions.previous_of(existing)):
        raise DeployError(f"{options.name} has no previous version to go back to.")
    stored, own = secret_store.names(api), resources.own_name(existing["name"], "")
    if gone := [s for s in resources.secrets_of(previous) if s.startswith(own) and s not in stored]:
        raise DeployError(f"The previous version needs the secret {gone[0]}, which was deleted.")
    price = gpus.price(previous["gpu"], api.listed(GPUS))[0]
    plan = rollout.Plan(existing, previous, stored, usd_per_hour=price)
    # Each secret stays where it is: in the store, or in plain text.
    more = {"name": existing["name"], "plain_secrets": True}
    rollout.execute(api, argparse.Namespace(**vars(options) | more), plan)
