"""Delete an endpoint, with the secrets and the volume that `deploy` made for it."""

import argparse

from worker import terminal
from worker.deploy.command import DeployError
from worker.deploy.runpod import resources
from worker.deploy.runpod.api import ENDPOINTS, VOLUMES, Api, Rejected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    parser.add_argument("--keep-volume", action="store_true", help="a later deploy can use it")


def execute(options: argparse.Namespace) -> None:
    api, name = Api(), options.name
    if not (endpoint := resources.find(api, name)):
        terminal.say(f"There is no endpoint {name}.")
    elif not resources.is_ours(endpoint):
        raise DeployError(f"llm-worker did not make {name}. Delete it in RunPod's console.")
    else:
        name = endpoint["name"]
        api.delete(ENDPOINTS, endpoint)
        terminal.say(f"Deleted endpoint {name} ({endpoint['id']}).")

    used = {volume for one in api.listed(ENDPOINTS) for volume in one["networkVolumes"]}
    for volume in api.listed(VOLUMES):
        if volume["name"] != resources.own_name(name):
            continue
        if options.keep_volume or volume["id"] in used:
            why = "another endpoint uses it" if volume["id"] in used else "it is still billed"
            terminal.say(f"Kept volume {volume['name']} ({volume['id']}); {why}.")
        else:
            api.delete(VOLUMES, volume)
            terminal.say(f"Deleted volume {volume['name']} ({volume['id']}).")
    try:
        resources.delete_unused_secrets(api, name)
    except Rejected as error:  # An API key without access to secrets cannot have created any.
        terminal.say(f"Warning: no secret was deleted. {error}")
