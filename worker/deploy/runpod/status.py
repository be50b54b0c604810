"""List the account's RunPod endpoints, or show one."""

import argparse
import os

from worker.deploy import overview
from worker.deploy.overview import Status
from worker.deploy.runpod import gpus, logs, resources, rollout, secret_store, versions
from worker.deploy.runpod.api import ENDPOINTS, GPUS, VOLUMES, Api, Json

# The endpoint's state is that of the first of these worker states that any worker has.
_STATES = {
    "RUNNING": "running",
    "IDLE": "idle",
    "INITIALIZING": "starting",
    "UNHEALTHY": "unhealthy",
    "THROTTLED": "waiting for a GPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    overview.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    if not options.name:
        overview.show_all(*everything(options), as_json=options.json)
        return
    api = Api()
    endpoint = resources.require(api, options.name)
    status = _status(api, endpoint, api.listed(GPUS), secret_store.names(api))
    status.notes.extend(
        f"The volume {one['name']} ({one['size']} GB) is billed too."
        for one in api.listed(VOLUMES)
        if one["id"] in endpoint["networkVolumes"]
    )
    overview.show_one(status, as_json=options.json)


def has_credentials(options: argparse.Namespace) -> bool:
    return bool(os.environ.get("RUNPOD_API_KEY"))


def everything(options: argparse.Namespace) -> tuple[list[Status], list[str]]:
    """Return every endpoint's status, and a description of each volume that `deploy` made."""
    api = Api()
    catalogue, stored = api.listed(GPUS), secret_store.names(api)
    volumes = [
        f"RunPod's volume {one['name']} ({one['size']} GB)"
        for one in api.listed(VOLUMES)
        if one["name"].startswith(resources.own_name(""))
    ]
    return [_status(api, one, catalogue, stored) for one in api.listed(ENDPOINTS)], volumes


def _status(api: Api, endpoint: Json, catalogue: list[Json], stored: set[str]) -> Status:
    workers, limits, gpu = logs.workers_of(api, endpoint), endpoint["workers"], endpoint.get("gpu")
    states, is_ours = [worker["status"] for worker in workers], resources.is_ours(endpoint)
    state = next((word for key, word in _STATES.items() if key in states), "scaled to zero")
    notes = []
    if not limits["max"]:
        state = "stopped"
        notes.append("RunPod stops an endpoint after a week without requests. Give --max-workers.")
    if any(worker["isStale"] for worker in workers):
        notes.append("Some workers still run an earlier version.")
    if secret_store.untried_mark(endpoint) in stored:
        notes.append("This version has not answered yet. Deploy again to try it.")
    price, date = gpus.price(gpu, catalogue) if gpu else (None, None)
    return Status(
        platform="runpod",
        name=endpoint["name"],
        id=endpoint["id"],
        managed=is_ours,
        state=state,
        workers={"running": states.count("RUNNING"), "min": limits["min"], "max": limits["max"]},
        hardware=gpus.label(gpu | {"excludedTypes": []}) if gpu else "CPU",
        usd_per_hour=price,
        price_date=date,
        image=endpoint.get("image"),
        url=f"{rollout.base_url(endpoint)}/v1" if endpoint.get("requestUrls") else None,
        variables=versions.variables_of(endpoint),
        can_roll_back=bool(is_ours and versions.previous_of(endpoint)),
        notes=notes,
    )
