"""Create a RunPod serverless endpoint for the llm-worker image, or update it."""

import argparse
import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from worker import log, terminal
from worker.config import values
from worker.deploy import changes, edits, live_prices, pins, preflight, variables
from worker.deploy.command import DeployError
from worker.deploy.edits import Edit
from worker.deploy.runpod import api_requests, gpus, resources, rollout, secret_store, versions
from worker.deploy.runpod.api import ENDPOINTS, SECRETS, VOLUMES, Api, Json
from worker.deploy.runpod.api_requests import add_arguments as add_arguments
from worker.deploy.runpod.invoke import START_TIMEOUT
from worker.deploy.variables import Variables
from worker.settings import Settings
from worker.sizing import rentals

# `update` sends each of these fields only if it names one of these flags or settings.
_FIELDS_BY_CAUSE = {
    "gpu": ("gpu", "gpu_count", "cuda", "image"),
    "disk": ("disk", "model", "base_model", "lora_modules"),
    "timeout": ("request_timeout",),
    "ports": ("port", "port_health"),
    "args": (),
}


@dataclass(frozen=True)
class _Account:
    """What the RunPod account has before the deployment. A dry run assumes an empty account."""

    existing: Json | None  # The endpoint to update.
    volume: Json | None  # The volume to mount. It has no `id` if it must be created first.
    # Returns the GPUs that RunPod offers, with their stock for workers of this many GPUs.
    catalogue: Callable[[int], list[Json]]
    stored: frozenset[str] = frozenset()  # The names of its secrets.


def execute(options: argparse.Namespace) -> None:
    given = variables.read(options)
    api = None if options.dry_run else Api()
    existing = resources.find(api, options.name) if api else None
    edit = edits.for_deploy(options, given, existing and versions.variables_of(existing))
    deploy(api, options, edit, existing)


def deploy(api: Api | None, options: argparse.Namespace, edit: Edit, existing: Json | None) -> None:
    """Create the endpoint, or change `existing`. Without an `api`, only print the requests."""
    live = existing and versions.variables_of(existing)
    checks = not options.skip_settings_check
    settings = variables.validated(edit.variables) if checks else Settings(environ={})
    account = _read_account(api, options, existing)
    api_requests.check_options(options, settings, existing)
    edits.require_model(options, edit.variables, live)
    env, sized = (
        _check_model(options, settings, edit, account) if checks else (edit.variables, None)
    )
    choice = _choose_gpus(options, edit, sized, account)
    if checks and choice.fit and edit.moves:
        env = preflight.variables_for(choice.fit, settings, env)
    if checks and edit.touches("model", "served_model_name"):
        env = variables.with_served_name(env, settings, options.name, live)
    if checks and not edit.is_update:
        env = variables.with_reasoning_parser(env, settings, live)
    plan = _plan(options, settings, edit.with_variables(env), choice, account)
    if api is None:
        changes.say_commits(env)
        print(json.dumps(_as_requests(plan), indent=2))
        return
    rollout.execute(api, options, plan)
    if not (account.volume or options.diff):
        _suggest_cached_model(env, live)


def _read_account(api: Api | None, options: argparse.Namespace, existing: Json | None) -> _Account:
    if existing and (existing["name"] != options.name or not existing.get("gpu")):
        raise DeployError(f"{options.name} is an endpoint's id, or an endpoint without GPUs.")
    if existing and not resources.is_ours(existing) and not options.take_over:
        raise DeployError(
            f"llm-worker did not make the endpoint {options.name}. Choose another name, or add "
            "--take-over to replace its image and variables."
        )
    cuda = api_requests.min_cuda(options, existing)
    catalogue = functools.cache(functools.partial(gpus.read_catalogue, api, cuda))
    if api is None:
        volume = options.volume and {"id": options.volume, "name": options.volume}
        return _Account(None, volume or _new_volume(options), catalogue)
    stored = frozenset(secret_store.names(api) if existing else ())
    return _Account(existing, _find_volume(api, options, existing), catalogue, stored)


def _new_volume(options: argparse.Namespace) -> Json | None:
    volume = {"name": resources.own_name(options.name), "dataCenter": options.new_volume}
    return volume if options.new_volume else None


def _find_volume(api: Api, options: argparse.Namespace, existing: Json | None) -> Json | None:
    """Return the volume that the options name, or else the one that the endpoint has mounted."""
    new, mounted = _new_volume(options), existing["networkVolumes"] if existing else []
    if not (name := options.volume or (new and new["name"]) or next(iter(mounted), None)):
        return None
    found = [one for one in api.listed(VOLUMES) if name in (one["id"], one["name"])]
    found = [one for one in found if one["id"] in mounted] or found
    if new and found and found[0]["dataCenter"] != new["dataCenter"]:
        raise DeployError(f"The volume {name} is in {found[0]['dataCenter']}, and cannot move.")
    if len(found) > 1 or not (found or new):
        raise DeployError(f"{len(found)} volumes are named {name}; give --volume the id of one.")
    return found[0] if found else new


def _check_model(
    options: argparse.Namespace, settings: Settings, edit: Edit, account: _Account
) -> tuple[Variables, list[rentals.Option] | None]:
    """Return the variables with their pins, and how the model fits on each machine if known."""
    # An s3:// model is checked with the keys that the endpoint will have.
    for name, value in settings.environ.items():
        if name.startswith("AWS_") and not resources.SECRET_REFERENCE.search(value):
            os.environ[name] = values.clean(value)
    model, env = preflight.check_and_pin(options, settings, edit)
    if not model:
        return env, None
    count = options.gpu_count
    if edit.is_update and account.existing and not options.gpu:
        count = count or account.existing["gpu"]["count"]
    prices = live_prices.of_runpod(account.catalogue(1))
    wanted = {"platform": "runpod", "count": count, "concurrency": options.concurrency}
    return env, rentals.options(model.settings, prices=prices, **wanted)


def _choose_gpus(
    options: argparse.Namespace, edit: Edit, sized: list[rentals.Option] | None, account: _Account
) -> gpus.Choice:
    present, catalogue = account.existing and account.existing["gpu"], account.catalogue(1)
    if not (sized or options.gpu or present or variables.value_of(edit.variables, "model")):
        raise DeployError(
            "Name the model, as in `-e MODEL_NAME=owner/name`. If the image holds it, give --gpu."
        )
    data_center = (account.volume or {}).get("dataCenter")
    choice = gpus.choose(
        options, sized, catalogue, present, data_center, account.catalogue, moves=not edit.is_update
    )
    terminal.say(f"GPUs: {gpus.describe(choice, catalogue)}.")
    return choice


def _plan(
    options: argparse.Namespace,
    settings: Settings,
    edit: Edit,
    choice: gpus.Choice,
    account: _Account,
) -> rollout.Plan:
    """Build the bodies of all requests. Secret variables become references to stored secrets."""
    existing, volume, env = account.existing, account.volume, edit.variables
    price = gpus.price(choice.request, account.catalogue(1))[0]
    if existing and not options.plain_secrets:
        env = secret_store.reused(env, versions.variables_of(existing), account.stored)
    secrets = api_requests.secrets(options, {k: v for k, v in env.items() if edit.touches(k)})
    env = api_requests.referring(env, secrets)
    if edit.is_update and choice.fit and edit.touches("model") and not edit.touches(START_TIMEOUT):
        needed, limit = preflight.start_seconds(choice.fit.disk_bytes), env.get(START_TIMEOUT, "")
        env |= {START_TIMEOUT: str(max(needed, int(limit) if limit.isdecimal() else 0))}
    body = api_requests.endpoint(options, settings, env, choice, existing, bool(volume))
    body = {
        k: v
        for k, v in body.items()
        if k not in _FIELDS_BY_CAUSE or edit.touches(*_FIELDS_BY_CAUSE[k])
    }
    if not edit.touches("startup_timeout", START_TIMEOUT, "model"):
        body["workers"].pop("initTimeout", None)
    if volume and (options.volume or options.new_volume):
        body |= {"networkVolumes": [volume.get("id", "ID_OF_THE_NEW_VOLUME")]}
    plan = rollout.Plan(existing, body, account.stored, list(secrets.values()), None, price)
    return replace(plan, volume=_volume_to_change(options, choice, volume))


def _volume_to_change(
    options: argparse.Namespace, choice: gpus.Choice, volume: Json | None
) -> Json | None:
    """Return the volume to create or to enlarge, if any. Raises if the model cannot fit on it."""
    if volume and volume["name"] == resources.own_name(options.name):
        current_size = volume.get("size", 0)
        needed = api_requests.gigabytes(choice) if choice.fit or not current_size else 0
        size = max(options.volume_size or needed, current_size)  # A volume cannot shrink.
        api_requests.require_room(choice, size, "--volume-size")
        return volume | {"size": size} if size > current_size else None
    if options.volume_size:
        raise DeployError("--volume-size is for a volume that --new-volume makes.")
    if volume and "size" in volume:
        api_requests.require_room(choice, volume["size"], f"The volume {volume['name']}")
    return None


def _as_requests(plan: rollout.Plan) -> list[Json]:
    """Return the requests as a dry run prints them, with the secrets masked."""
    env = plan.body["env"]
    shown = variables.masked(env) | {k: v for k, v in env.items() if variables.is_reference(v)}
    bodies = [(SECRETS, secret | {"value": log.MASK}) for secret in plan.secrets]
    bodies += [(VOLUMES, plan.volume)] if plan.volume else []
    bodies += [(ENDPOINTS, plan.body | {"env": shown})]
    requests: list[Json] = [{"method": "POST", "path": path, "body": body} for path, body in bodies]
    requests[-1]["usd_per_hour"] = plan.usd_per_hour
    # The hash in a secret's name is left out too, since a dry run's output is often shared.
    text = json.dumps(requests)
    for secret in plan.secrets:
        text = text.replace(secret["name"], secret["name"].rpartition("-")[0])
    return list(json.loads(text))


def _suggest_cached_model(env: Variables, live: Variables | None) -> None:
    """Name RunPod's cached model for a new commit. RunPod's REST API cannot set it."""
    model = variables.value_of(env, "model") or ""
    commit = pins.commits(env).get(model)
    if commit and commit != pins.commits(live or {}).get(model):
        terminal.say(
            "For a quicker start whose download is not billed, edit the endpoint in RunPod's "
            f"console and set its cached model to https://huggingface.co/{model}:{commit}"
        )
