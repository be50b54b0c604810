"""The options of `deploy runpod`, and the request bodies built from them. Nothing calls RunPod."""

import argparse
import math
import re

from worker import terminal
from worker.deploy import changes, preflight, variables
from worker.deploy.command import DeployError, whole_number
from worker.deploy.runpod import resources, secret_store, versions
from worker.deploy.runpod.api import Json
from worker.deploy.runpod.gpus import Choice
from worker.deploy.runpod.invoke import START_TIMEOUT
from worker.deploy.variables import Variables
from worker.settings import Settings

MIN_CUDA = {13.2: "13.2", 13: "13.0", 12: "12.9"}
_NEW_WORKERS = {"min": 0, "max": 3, "idleTimeout": 60}
_INIT_TIMEOUTS = 60, 14_400  # The least and the most that RunPod takes.
_TARGET_CONCURRENCY = 32
_GB_BESIDE_THE_MODEL = 20  # For compiled code and temporary files.
_GB_FOR_AN_UNSIZED_MODEL = 130
_WORKER_TIMEOUT_SECONDS = 3600  # How long the worker allows a start without STARTUP_TIMEOUT.
_LONGEST_JOB_SECONDS = 7 * 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    resources.add_name(parser)
    add("--image", required=True, help="such as ghcr.io/OWNER/llm-worker:0.1.0")
    add("--registry", metavar="ID", help="RunPod's stored login for a private image")
    variables.add_arguments(parser)
    add("--gpu", action="append", help="a card or a pool, or several; default: by the model")
    add("--gpu-count", type=positive, metavar="N", help="for each worker; default: by the model")
    add("--disk", type=positive, metavar="GB", help="default: by the model")
    add("--cuda", type=float, choices=MIN_CUDA, help="the image's CUDA; default: by the image")
    add("--startup-timeout", type=positive, metavar="SECONDS", help="default: by the model")
    add("--min-workers", type=whole_number(0), metavar="N", help="always running; default: 0")
    add("--max-workers", type=positive, metavar="N", help="default: 3")
    add("--idle-timeout", type=whole_number(1, 3600), metavar="SECONDS", help="default: 60")
    add("--load-balancer", action="store_true", help="plain HTTP in place of a queue")
    add("--target-concurrency", type=positive, metavar="N", help="its requests per worker (32)")
    volume = parser.add_mutually_exclusive_group().add_argument
    volume("--volume", metavar="NAME_OR_ID", help="mount this network volume")
    volume("--new-volume", metavar="DATA_CENTER", help="make one there, such as EU-RO-1")
    add("--volume-size", type=whole_number(10, 4096), metavar="GB", help="default: by the model")
    add("--plain-secrets", action="store_true", help="keep them out of RunPod's secret store")
    preflight.add_arguments(parser)
    changes.add_arguments(parser)
    add("--dry-run", action="store_true", help="print a new endpoint's requests; send none")


def check_options(options: argparse.Namespace, settings: Settings, existing: Json | None) -> None:
    """Raise a DeployError for options that are invalid, or that conflict with the endpoint."""
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_-]{0,62}", options.name):
        raise DeployError("An endpoint's name has up to 63 letters, digits, - and _.")
    if not re.fullmatch(r"\S+", options.image):
        raise DeployError("--image must name an image, such as ghcr.io/OWNER/llm-worker:0.1.0.")
    limits = (existing["workers"] if existing else _NEW_WORKERS) | _worker_limits(options)
    if limits["min"] > limits["max"] or not limits["max"]:
        raise DeployError(
            f"The endpoint would have from {limits['min']} to {limits['max']} workers. Raise "
            "--max-workers."
        )
    if options.volume and options.new_volume:  # An endpoint file may give one of them.
        raise DeployError("Give either --volume or --new-volume.")
    if existing and options.load_balancer and existing["type"] != "LOAD_BALANCER":
        raise DeployError(
            f"{options.name} is a queue, which RunPod cannot change. Delete it first."
        )
    if not _is_load_balancer(options, existing):
        if options.target_concurrency:
            raise DeployError(
                "--target-concurrency needs --load-balancer; a queue scales by delay."
            )
    elif settings.api_key:
        raise DeployError(
            f"Remove {settings.variable('api_key')}: RunPod's load balancer needs RunPod's own key "
            "in the same header."
        )


def min_cuda(options: argparse.Namespace, existing: Json | None) -> str:
    """Return the lowest CUDA version that a host's driver may have, or "" for no limit.

    Without --cuda, an endpoint whose image stays the same keeps its lowest version. Any other image
    is taken for one that this release's Dockerfile or workflow builds.
    """
    if options.cuda:
        return MIN_CUDA[options.cuda]
    if existing and existing.get("image") == options.image:
        gpu = existing["gpu"]
        allowed = gpu.get("allowedCudaVersions") or [gpu.get("minCudaVersion") or ""]
        return str(min(allowed, key=lambda version: [*map(int, re.findall(r"\d+", version))]))
    return "13.0" if options.image.endswith("-cuda13.0") else "13.2"


def secrets(options: argparse.Namespace, env: Variables) -> dict[str, Json]:
    """Return the body of each secret to create, by the name of the variable that it holds.

    A new value gets a new secret, so that the previous version keeps its own.
    """
    return {
        name: secret_store.new(options.name, name, value)
        for name, value in env.items()
        if variables.is_secret(name, value)
        and not resources.SECRET_REFERENCE.search(value)
        and not options.plain_secrets
    }


def referring(env: Variables, secrets: dict[str, Json]) -> Variables:
    """Replace each variable that one of these `secrets` holds with the reference to it."""
    return env | {name: secret_store.reference(one["name"]) for name, one in secrets.items()}


def gigabytes(choice: Choice) -> int:
    """Return the size in GB for the disk or volume that holds the model, with a margin."""
    model = math.ceil(choice.fit.disk_bytes * 1.1e-9) if choice.fit else _GB_FOR_AN_UNSIZED_MODEL
    return model + _GB_BESIDE_THE_MODEL


def require_room(choice: Choice, size: int, what: str) -> None:
    """Raise if the model does not fit in `size` GB. `what` names the disk or volume."""
    if choice.fit and size * 10**9 < choice.fit.disk_bytes:
        raise DeployError(f"{what} has {size} GB, and the model needs {gigabytes(choice)} GB.")


def endpoint(
    options: argparse.Namespace,
    settings: Settings,
    env: Variables,
    choice: Choice,
    existing: Json | None,
    has_volume: bool,
) -> Json:
    """Return the body that creates the endpoint, or that updates `existing`.

    An update changes only those scaling settings that the user gave.
    """
    # RunPod's limit for a start is --startup-timeout, else the user's variable, else our estimate.
    # An update of a model that could not be sized keeps the endpoint's limit.
    estimate = str(preflight.start_seconds(choice.fit.disk_bytes if choice.fit else 0))
    previous = None if choice.fit else ((existing or {}).get("env") or {}).get(START_TIMEOUT)
    given = {START_TIMEOUT: str(options.startup_timeout)} if options.startup_timeout else {}
    env = {START_TIMEOUT: previous or estimate} | env | given
    timeout = env[START_TIMEOUT]
    may_add = variables.has_no_config_file(env) and not options.skip_settings_check
    is_longer = timeout.isdecimal() and int(timeout) > _WORKER_TIMEOUT_SECONDS
    if may_add and is_longer and not settings.startup_timeout:
        env = env | {"STARTUP_TIMEOUT": timeout}  # The worker must not give up before RunPod does.
    body: Json = {
        "image": options.image,
        "env": env | {resources.MARK: options.name},
        "disk": _disk(options, choice, (existing or {}).get("disk") or 0, has_volume),
        "gpu": choice.request | {"minCudaVersion": min_cuda(options, existing)},
        # A minute more than the worker's limit, so that the caller gets its 504 with the reason.
        "timeout": math.ceil(min(settings.request_timeout + 60, _LONGEST_JOB_SECONDS) * 1000),
    }
    body |= {"registry": options.registry} if options.registry else {}
    scaling: Json = {"type": "QUEUE_DELAY", "queueDelay": 4}
    if is_load_balancer := _is_load_balancer(options, existing):
        port = settings.port if "port" in settings.origins else 80
        ports = dict.fromkeys([port, settings.port_health or port])
        body |= {"env": body["env"] | {"PORT": str(port)}}
        body |= {"args": "serve", "ports": [f"{one}/http" for one in ports]}
        target = options.target_concurrency or _TARGET_CONCURRENCY
        scaling = {"type": "REQUEST_COUNT", "requestCount": target}
    elif settings.api_key:
        terminal.say(f"Warning: {settings.variable('api_key')} has no effect on a queue.")
    limits = _worker_limits(options)
    if timeout.isdecimal():  # RunPod has this limit both as a variable and as a field.
        limits["initTimeout"] = min(max(int(timeout), _INIT_TIMEOUTS[0]), _INIT_TIMEOUTS[1])
    if not existing:
        kind = "LOAD_BALANCER" if is_load_balancer else "QUEUE"
        body |= {"scaling": scaling, "workers": _NEW_WORKERS | limits, "flashboot": "FLASHBOOT"}
        return {"name": options.name, "type": kind} | body
    # Clear any list of CUDA versions, because RunPod refuses one together with minCudaVersion.
    body |= {"gpu": body["gpu"] | {"allowedCudaVersions": []}}
    body |= {"workers": limits}
    return body | ({"scaling": scaling} if options.target_concurrency else {})


def undoing(body: Json, existing: Json) -> Json:
    """Return the body that undoes the update `body`, by restoring each field that it sends."""
    before = versions.of(existing) | {"env": existing.get("env") or {}}
    workers = {key: n for key, n in existing["workers"].items() if key in body.get("workers", ())}
    before |= {"workers": workers, "scaling": existing["scaling"]}
    return {key: before[key] for key in body if key in before}


def _disk(options: argparse.Namespace, choice: Choice, current: int, has_volume: bool) -> int:
    """Return the container disk's size in GB. Only --disk makes it smaller than `current`."""
    if options.disk:
        if not has_volume:
            require_room(choice, options.disk, "--disk")
        return int(options.disk)
    if has_volume or (current and not choice.fit):
        return max(current, _GB_BESIDE_THE_MODEL)
    return max(current, gigabytes(choice))


def _is_load_balancer(options: argparse.Namespace, existing: Json | None) -> bool:
    return bool(existing["type"] == "LOAD_BALANCER" if existing else options.load_balancer)


def _worker_limits(options: argparse.Namespace) -> dict[str, int]:
    """Return the fields of the endpoint's `workers` that the user gave."""
    given = options.min_workers, options.max_workers, options.idle_timeout
    return {key: n for key, n in zip(_NEW_WORKERS, given, strict=True) if n is not None}
