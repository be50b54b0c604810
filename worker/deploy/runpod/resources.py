"""Find an endpoint, and recognise the resources that `deploy` created.

An endpoint is marked by the variable `MARK`, and secrets and volumes by
their names.
"""

import argparse
import re
from collections.abc import Collection

from worker import log, terminal
from worker.deploy.command import DeployError
from worker.deploy.runpod.api import ENDPOINTS, SECRETS, VOLUMES, Api, Json

MARK = "LLM_WORKER_ENDPOINT"
SECRET_REFERENCE = re.compile(r"\{\{\s*RUNPOD_SECRET_(\S+?)\s*\}\}")


def add_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the endpoint's name")


def own_name(endpoint_name: str, *parts: str) -> str:
    """Return the name for an endpoint's secret or volume.

    `deploy` allows no dot in an endpoint's name, so two endpoints never share a prefix.
    """
    return ".".join(["llm-worker", endpoint_name, *parts])


def is_ours(endpoint: Json) -> bool:
    return bool((endpoint.get("env") or {}).get(MARK) == endpoint["name"])


def find(api: Api, name: str) -> Json | None:
    """Return the endpoint with this name or id, or None. One that `deploy` created is preferred.

    Secrets that the endpoint's variables hold in plain text are masked in all later output.
    """
    found = [one for one in api.listed(ENDPOINTS) if name in (one["name"], one["id"])]
    found = list(filter(is_ours, found)) or found
    if len(found) > 1:
        ids = ", ".join(one["id"] for one in found)
        raise DeployError(
            f"Several endpoints are named {name}: {ids}. Rename all but one, or remove them with "
            "`llm-worker delete runpod ID`."
        )
    for variable, value in (found[0].get("env") or {}).items() if found else ():
        if log.SECRET_NAME.search(variable) and not SECRET_REFERENCE.search(value):
            log.hide(value)
    return found[0] if found else None


def require(api: Api, name: str) -> Json:
    if not (endpoint := find(api, name)):
        names = ", ".join(one["name"] for one in api.listed(ENDPOINTS)) or "none"
        raise DeployError(f"There is no endpoint {name}. This account has: {names}.")
    return endpoint


def only_endpoint(api: Api, name: str) -> Json | None:
    """Return the endpoint that was just created. If it was created twice, the first one stays."""
    found = [one for one in api.listed(ENDPOINTS) if one["name"] == name and is_ours(one)]
    return _only(api, ENDPOINTS, found, ())


def only_volume(api: Api, name: str) -> Json | None:
    """Like `only_endpoint`, for a volume. One that an endpoint has mounted is never deleted."""
    found = [one for one in api.listed(VOLUMES) if one["name"] == name]
    endpoints = api.listed(ENDPOINTS) if found[1:] else []
    return _only(api, VOLUMES, found, [id for one in endpoints for id in one["networkVolumes"]])


def _only(api: Api, path: str, found: list[Json], in_use: Collection[str]) -> Json | None:
    # Overlapping deployments see the same order, so they keep the same one.
    found.sort(key=lambda one: (one["id"] not in in_use, one.get("createdAt", "")))
    for twin in (one for one in found[1:] if one["id"] not in in_use):
        api.delete(path, twin)
        terminal.say(f"Deleted a second {twin['name']} ({twin['id']}), created at the same time.")
    return found[0] if found else None


def secrets_of(endpoint: Json) -> list[str]:
    """Return the names of the stored secrets that the endpoint's variables refer to."""
    return SECRET_REFERENCE.findall(" ".join((endpoint.get("env") or {}).values()))


def delete_unused_secrets(api: Api, name: str) -> list[str]:
    """Delete the secrets created for this endpoint that no endpoint uses, and return their names.

    All endpoints are checked, because a clone made in RunPod's console shares the secrets.
    """
    used = {secret for endpoint in api.listed(ENDPOINTS) for secret in secrets_of(endpoint)}
    deleted = []
    for secret in api.listed(SECRETS):
        if secret["name"].startswith(own_name(name, "")) and secret["name"] not in used:
            api.delete(SECRETS, secret)
            terminal.say(f"Deleted secret {secret['name']}.")
            deleted.append(secret["name"])
    return deleted
