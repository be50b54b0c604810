"""Create a RunPod serverless endpoint for the llm-worker image, or update it."""

import argparse
import json
import os
from dataclasses import dataclass

from worker import log, terminal
from worker.config import values
from worker.deploy import answers, command, preflight, snippets, variables
from worker.deploy.command import DeployError
from worker.deploy.runpod import api_requests, gpus, resources
from worker.deploy.runpod.api import ENDPOINTS, GPUS, SECRETS, VOLUMES, Api, Json, Rejected
from worker.deploy.runpod.api_requests import add_arguments as add_arguments
from worker.deploy.runpod.invoke import Client
from worker.deploy.variables import Variables
from worker.deploy.worker_log import FailedStart
from worker.settings import Settings
from worker.sizing import rentals


@dataclass(frozen=True)
class _Account:
    """What the RunPod account has before the deployment. A dry run assumes an empty account."""

    existing: Json | None  # The endpoint to update.
    volume: Json | None  # The volume to mount. It has no `id` if it must be created first.
    catalogue: list[Json]  # The GPUs that RunPod offers.


@dataclass(frozen=True)
class _Changes:
    """The bodies of the requests to send. They are built once and not changed afterwards."""

    secrets: list[Json]
    volume: Json | None  # A volume to create or, if it has an `id`, to enlarge.
    endpoint: Json


def execute(options: argparse.Namespace) -> None:
    env = variables.read(options)
    settings = Settings(environ={}) if options.skip_settings_check else variables.validated(env)
    api = None if options.dry_run else Api()
    account = _read_account(api, options)
    api_requests.check_options(options, settings, account.existing)
    choice = _choose_gpus(options, settings, account)
    terminal.say(f"GPUs: {gpus.describe(choice, account.catalogue)}.")
    if not options.skip_settings_check:
        env = preflight.variables_for(choice.fit, settings, env) if choice.fit else env
        before = account.existing and (account.existing.get("env") or {})
        env = variables.with_served_name(env, settings, options.name, before)
        env = variables.with_reasoning_parser(env, settings, before)
    changes = _changes(options, settings, env, choice, account)
    if api is None:
        print(json.dumps(_as_requests(changes), indent=2))
        return
    with command.saying_what_is_left(f"llm-worker delete runpod {options.name}") as left:
        endpoint = _apply(api, changes, account, left)
        rows: answers.Rows = []
        answered = None
        if not options.skip_request:
            answered, rows = _smoke_test(api, endpoint, changes.endpoint, account.existing, left)
            if account.existing and resources.secrets_of(account.existing):
                resources.delete_unused_secrets(api, options.name)
    model = options.name if f'"{options.name}"' in env.get("SERVED_MODEL_NAME", "") else ""
    _report(endpoint, rows, model, answered)


def _read_account(api: Api | None, options: argparse.Namespace) -> _Account:
    existing = resources.find(api, options.name) if api else None
    if existing and (existing["name"] != options.name or not existing.get("gpu")):
        raise DeployError(f"{options.name} is an endpoint's id, or an endpoint without GPUs.")
    if existing and not resources.is_ours(existing) and not options.take_over:
        raise DeployError(
            f"llm-worker did not make the endpoint {options.name}. Choose another name, or add "
            "--take-over to replace its image and variables."
        )
    if api is None:
        volume = options.volume and {"id": options.volume, "name": options.volume}
        return _Account(None, volume or _new_volume(options), gpus.KNOWN_CARDS)
    cuda = api_requests.min_cuda(options, existing)
    hosts = {"minCudaVersion": cuda} if cuda else {}
    catalogue = api.listed(GPUS, include="AVAILABILITY", product="SERVERLESS", **hosts)
    return _Account(existing, _find_volume(api, options, existing), catalogue)


def _new_volume(options: argparse.Namespace) -> Json | None:
    volume = {"name": resources.own_name(options.name), "dataCenter": options.new_volume}
    return volume if options.new_volume else None


def _find_volume(api: Api, options: argparse.Namespace, existing: Json | None) -> Json | None:
    """Return the volume that the options name, or else the one that the endpoint has mounted."""
    new, mounted = _new_volume(options), existing["networkVolumes"] if existing else []
    if not (name := options.volume or (new and new["name"]) or next(iter(mounted), None)):
        return None
    found = [one for one in api.listed(VOLUMES) if name in (one["id"], one["name"])]
    if new and found and found[0]["dataCenter"] != new["dataCenter"]:
        raise DeployError(f"The volume {name} is in {found[0]['dataCenter']}, and cannot move.")
    if len(found) > 1 or not (found or new):
        raise DeployError(f"{len(found)} volumes are named {name}; give --volume the id of one.")
    return found[0] if found else new


def _choose_gpus(options: argparse.Namespace, settings: Settings, account: _Account) -> gpus.Choice:
    sized = None
    if not (options.skip_model_check or options.skip_settings_check):
        # An s3:// model is checked with the keys that the endpoint will have.
        for name, value in settings.environ.items():
            if name.startswith("AWS_") and not resources.SECRET_REFERENCE.search(value):
                os.environ[name] = values.clean(value)
        if model := preflight.check_model(settings):
            sized = rentals.options(model.settings, platform="runpod", count=options.gpu_count)
    current_gpus = account.existing and account.existing["gpu"]
    data_center = (account.volume or {}).get("dataCenter")
    return gpus.choose(options, sized, account.catalogue, current_gpus, data_center)


def _changes(
    options: argparse.Namespace,
    settings: Settings,
    env: Variables,
    choice: gpus.Choice,
    account: _Account,
) -> _Changes:
    """Build the bodies of all requests. Secret variables become references to stored secrets."""
    secrets = api_requests.secrets(options, env)
    env = env | {name: f"{{{{ RUNPOD_SECRET_{one['name']} }}}}" for name, one in secrets.items()}
    volume, to_change = account.volume, None
    body = api_requests.endpoint(options, settings, env, choice, account.existing, bool(volume))
    if volume and volume["name"] == resources.own_name(options.name):
        current_size = volume.get("size", 0)
        needed = api_requests.gigabytes(choice) if choice.fit or not current_size else 0
        size = max(options.volume_size or needed, current_size)  # A volume cannot shrink.
        api_requests.require_room(choice, size, "--volume-size")
        to_change = volume | {"size": size} if size > current_size else None
    elif options.volume_size:
        raise DeployError("--volume-size is for a volume that --new-volume makes.")
    elif volume and "size" in volume:
        api_requests.require_room(choice, volume["size"], f"The volume {volume['name']}")
    if volume and (options.volume or options.new_volume):
        body = body | {"networkVolumes": [volume.get("id", "ID_OF_THE_NEW_VOLUME")]}
    return _Changes(list(secrets.values()), to_change, body)


def _as_requests(changes: _Changes) -> list[Json]:
    """Return the requests as a dry run prints them, with the secrets masked."""
    env = changes.endpoint["env"]
    shown = variables.masked(env) | {
        name: value for name, value in env.items() if resources.SECRET_REFERENCE.fullmatch(value)
    }
    bodies = [(SECRETS, secret | {"value": log.MASK}) for secret in changes.secrets]
    bodies += [(VOLUMES, changes.volume)] if changes.volume else []
    bodies += [(ENDPOINTS, changes.endpoint | {"env": shown})]
    return [{"method": "POST", "path": path, "body": body} for path, body in bodies]


def _apply(api: Api, changes: _Changes, account: _Account, left: list[str]) -> Json:
    """Send the changes and return the endpoint. What exists afterwards is appended to `left`."""

    def create(path: str, body: Json, kind: str) -> Json:
        with command.creating(f"{kind} {body['name']}", left, Rejected):
            made = api.create(path, body)
        terminal.say(f"Created {kind} {body['name']}.")
        return made

    body = changes.endpoint
    for secret in changes.secrets:
        create(SECRETS, secret, "secret")
    if (volume := changes.volume) and "id" in volume:
        api.call("PATCH", f"{VOLUMES}/{volume['id']}", {"size": volume["size"]})
        terminal.say(f"Grew volume {volume['name']} to {volume['size']} GB.")
    elif volume:
        body = body | {"networkVolumes": [create(VOLUMES, volume, "billed volume")["id"]]}
    if not (existing := account.existing):
        return create(ENDPOINTS, body, "endpoint")
    left.append(f"endpoint {existing['name']}")
    endpoint = api.call("PATCH", f"{ENDPOINTS}/{existing['id']}", body)
    terminal.say(f"Updated endpoint {existing['name']}.")
    return endpoint


def _smoke_test(
    api: Api, endpoint: Json, body: Json, existing: Json | None, left: list[str]
) -> tuple[answers.Answered, answers.Rows]:
    """Send one request to the endpoint, and undo the update `body` if the request fails.

    RunPod does not roll back by itself: it keeps a version even if that version cannot start.
    """
    client = Client(api, endpoint)
    try:
        if existing:
            client.wait_for_release()
        return answers.first_request(client.send)
    except (FailedStart, answers.Refused) as error:
        if not existing:
            raise
        api.call("PATCH", f"{ENDPOINTS}/{existing['id']}", api_requests.undoing(body, existing))
        if any(what.startswith("secret ") for what in left):
            for name in resources.delete_unused_secrets(api, existing["name"]):
                left[:] = [what for what in left if what != f"secret {name}"]
        raise DeployError(f"{error} The endpoint is back at its previous version.") from None


def _report(endpoint: Json, rows: answers.Rows, model: str, test: answers.Answered | None) -> None:
    """Print a summary of the endpoint, and client code if a `test` request was answered."""
    urls, workers = endpoint["requestUrls"], endpoint["workers"]
    base_url = urls.get("base") or urls["run"].removesuffix("/run") + "/openai"
    about = [
        ("Endpoint", f"{endpoint['name']} ({endpoint['id']})"),
        ("URL", f"{base_url}/v1"),
        *([("Jobs", urls["run"])] if "run" in urls else []),
        ("Workers", f"{workers['min']} to {workers['max']}"),
    ]
    terminal.table([*about, *rows, ("Try", f"llm-worker invoke runpod {endpoint['name']} Hello")])
    if test:
        print(f"\n{snippets.runpod(base_url, urls.get('runSync'), model, test)}\n", flush=True)
