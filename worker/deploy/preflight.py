"""Check the model from this machine, and work out the hardware and the time that it needs."""

import argparse
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from worker import extra_models, terminal
from worker.config import values
from worker.deploy import pins
from worker.deploy import variables as endpoint_variables
from worker.deploy.command import DeployError, whole_number
from worker.deploy.edits import Edit
from worker.deploy.variables import Variables
from worker.errors import MissingPackageError, StartupError
from worker.model import resolve
from worker.settings import Settings
from worker.sizing.rentals import Option
from worker.storage import archive, locations

LEAST_START_SECONDS = 1800
_SECONDS_BESIDE_WEIGHTS = 900  # For imports, compilation and CUDA graphs.
# A low estimate for downloading and loading weights, because too long a timeout costs nothing.
_SLOW_BYTES_PER_SECOND = 40e6
_MODEL_SETTINGS = ("model", "base_model", "tokenizer")
_UNREADABLE_EXTRAS = (
    "Warning: some of EXTRA_MODELS cannot be read from here. They were not checked, and the "
    "choice of a GPU leaves no room for them."
)


class CheckedModel(NamedTuple):
    # Settings that resolve the model on this machine as the endpoint will resolve it.
    settings: Settings
    needs_bfloat16: bool = True
    merge_bytes: int = 0  # The size of the weights that an adapter merge holds in host memory.
    base: tuple[str, str] | None = None  # The name and revision of an adapter's base model.
    extra_bases: Mapping[str, tuple[str, str]] = {}  # The same for EXTRA_MODELS, by served name.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "requests that a worker needs room for; default: 16"
    add("--concurrency", type=whole_number(1), metavar="N", help=text)
    add("--baked-model", action="store_true", help="the image holds the model; none is named")
    add("--no-pin", action="store_true", help="do not pin the model and adapters to commits")
    add("--skip-model-check", action="store_true", help="neither check, size nor pin the model")
    add("--skip-settings-check", action="store_true", help="for an image with a newer vLLM")
    add("--skip-request", action="store_true", help="do not send the first request")
    add("--take-over", action="store_true", help="update an endpoint that was made otherwise")


def check_and_pin(
    options: argparse.Namespace,
    settings: Settings,
    edit: Edit,
    model_data: str | None = None,
    *,
    reads_s3: bool = True,
    longest: float = math.inf,
) -> tuple[CheckedModel | None, Variables]:
    """Check the model, and return the result with the edit's variables, in which it is pinned.

    `longest` is the platform's limit on a variable's bytes. See `check_model` for the others.
    """
    if options.skip_model_check or not (edit.variables_named or edit.moves):
        return None, edit.variables
    try:
        model = check_model(settings, model_data, reads_s3=reads_s3)
    except DeployError:
        # An update must work on a machine that lacks the token which the endpoint has.
        names_a_model = edit.touches(*_MODEL_SETTINGS, "lora_modules", "extra_models")
        if names_a_model or not _is_reference(settings.token):
            raise
        terminal.say("Warning: without the endpoint's token, the model was not checked.")
        return None, edit.variables
    if reads_s3:
        edit = edit.with_variables(pins.of_s3(edit, settings, model_data))
    # A worker without a network can serve only the commit that its image holds.
    isolated = getattr(options, "network_isolation", False)
    if options.no_pin or isolated or not pins.is_possible(edit.variables):
        return model, edit.variables
    if _is_reference(settings.token):
        settings = settings.model_copy(update={"hf_token": None})
    edit = edit.with_variables(pins.of_adapters(edit, settings, longest))
    bases = model.extra_bases if model else {}
    edit = edit.with_variables(pins.of_extras(edit, settings, bases, longest))
    # Model data that was not read may hold a serving.properties that sets the revision.
    unread = model_data and not (reads_s3 and not model_data.endswith(archive.SUFFIXES))
    if unread or not model:
        return model, edit.variables
    return model, pins.of_model(edit, model.settings, model.base)


def check_model(
    settings: Settings, model_data: str | None = None, *, reads_s3: bool = True
) -> CheckedModel | None:
    """Run the worker's model checks on this machine, and raise a DeployError if one fails.

    Returns None if this machine cannot read the model. `model_data` is the S3 location that
    SageMaker mounts as the model folder. With `reads_s3` off, nothing in S3 is read.
    """
    _use_endpoints_hub_access(settings)
    for one in (settings, *extra_models.of(settings)):
        _refuse_files_of_this_machine(one)
    try:
        with terminal.waiting("Checking the model") as show:
            if local := local_settings(settings, model_data, reads_s3):
                show(local.model)
                if len(local.extra_models) < len(settings.extra_models):
                    terminal.say(_UNREADABLE_EXTRAS)
                return _checked_with_extras(local)
    except StartupError as error:
        raise DeployError(f"{error} (--skip-model-check deploys it all the same.)") from None
    terminal.say("The model's files cannot be read from here, so they were not checked.")
    return None


def require_fit(found: Sequence[Option], flag: str) -> Option:
    """Return the smallest machine that the model fits on, of those the user named with `flag`."""
    if fitting := [option for option in found if option.fits]:
        return fitting[0]
    raise DeployError(
        f"The model does not fit safely on {found[-1].label}: {found[-1].reason}. Leave {flag} "
        "out, or see `llm-worker plan`. (--skip-model-check deploys it all the same.)"
    )


def variables_for(option: Option, settings: Settings, variables: Variables) -> Variables:
    """Add the variables that the model needs on the hardware `option`, unless the user set them."""
    if not endpoint_variables.has_no_config_file(variables):
        return variables
    needed = option.variables.items()
    return variables | {name: v for name, v in needed if name.lower() not in settings.origins}


def room(fit: Option | None) -> str:
    """Return a clause that says how much traffic the hardware holds, or "" if that is unknown."""
    if not (fit and fit.requests_at_once):
        return ""
    return f"; room for {fit.requests_at_once:,} requests of {fit.request_tokens:,} tokens at once"


def start_seconds(disk_bytes: int) -> int:
    """Return a generous startup timeout for a model of this size, rounded up to a minute."""
    seconds = _SECONDS_BESIDE_WEIGHTS + disk_bytes / _SLOW_BYTES_PER_SECOND
    return max(LEAST_START_SECONDS, math.ceil(seconds / 60) * 60)


def _use_endpoints_hub_access(settings: Settings) -> None:
    """Make this process reach the Hub with the endpoint's mirror and without this machine's token.

    With that token, the check could pass for a gated model that the endpoint cannot download.
    """
    if mirror := values.clean(settings.environ.get("HF_ENDPOINT", "")):
        os.environ["HF_ENDPOINT"] = mirror
    from huggingface_hub import constants

    # The value of a stored secret cannot be read, so in that case this machine's token is used.
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = not _is_reference(settings.token)


def _is_reference(token: str | None) -> bool:
    """Whether the token refers to a stored secret, as in `{{ RUNPOD_SECRET_name }}`."""
    return (token or "").startswith("{{")


def _refuse_files_of_this_machine(settings: Settings) -> None:
    """Raise if a setting is a relative path that exists here, and warn for an absolute one."""
    named = [(name, getattr(settings, name)) for name in (*_MODEL_SETTINGS, "chat_template")]
    for setting, name in [*named, *(("lora_modules", one.path) for one in settings.lora_modules)]:
        if not name or not os.path.exists(os.path.expanduser(name)):
            continue
        where = f"{name} ({settings.variable(setting)})"
        if not name.startswith("/"):
            raise DeployError(
                f"{where} is on this machine, where the endpoint cannot read it. Put it on the "
                "Hub, in S3, on a volume or in the image; a chat template may be given as text."
            )
        terminal.say(f"Warning: the endpoint needs {where} at the same path in its container.")


def local_settings(settings: Settings, model_data: str | None, reads_s3: bool) -> Settings | None:
    """Replace the container's paths in the settings with locations that this machine can read.

    Returns None if the model, its base or its tokenizer has no such location. Adapters in
    LORA_MODULES and models in EXTRA_MODELS that have none are left out.
    """
    mounts = [settings.model_dir]
    if model_data and reads_s3 and not model_data.endswith(archive.SUFFIXES):
        # The model data may hold a serving.properties that names the model and sets options.
        mounts += [locations.locate(settings, model_data, None, "--model-data").folder]
        settings = Settings(environ={**settings.environ, "MODEL_DIR": str(mounts[-1])})

    def readable(name: str) -> str | None:
        path = Path(name)
        if not path.is_absolute() and name and (mounts[-1] / path).is_dir():
            path = mounts[-1] / path
        if model_data and (mount := next(filter(path.is_relative_to, mounts), None)):
            name = "/".join([model_data.rstrip("/"), *path.relative_to(mount).parts])
        if name.startswith("s3://"):  # Skip archives, which would need a complete download.
            in_archive = any(part.endswith(archive.SUFFIXES) for part in name.split("/"))
            return name if reads_s3 and not in_archive else None
        return name if name and (not name.startswith("/") or path.exists()) else None

    named = {name: getattr(settings, name) for name in _MODEL_SETTINGS}
    changes: dict[str, object] = {k: readable(v) for k, v in named.items() if v is not None}
    if None in changes.values():
        return None
    changes["lora_modules"] = tuple(
        dataclasses.replace(module, path=path)
        for module in settings.lora_modules
        if (path := readable(module.path))
    )
    entries = []
    for entry in settings.extra_models:
        extra = extra_models.of_entry(settings, entry)
        given = (name for name in _MODEL_SETTINGS if name in extra.origins)
        places = {extra.variable(name): readable(getattr(extra, name)) for name in given}
        if not extra.served_model_name:  # The endpoint serves it under the name that was given.
            places["SERVED_MODEL_NAME"] = json.dumps([extra.model])
        if all(places.values()):
            entries.append(entry | places)
    changes["extra_models"] = tuple(entries)
    if _is_reference(settings.token):
        changes["hf_token"] = None
    return settings.model_copy(update=changes)


def _checked_with_extras(settings: Settings) -> CheckedModel:
    main, others = _checked(settings), {}
    for extra in extra_models.of(settings):
        with extra_models.blamed(extra):
            others[extra_models.name_of(extra)] = _checked(extra)
    return main._replace(
        needs_bfloat16=any(one.needs_bfloat16 for one in (main, *others.values())),
        merge_bytes=sum(one.merge_bytes for one in (main, *others.values())),
        extra_bases={name: one.base for name, one in others.items() if one.base},
    )


def _checked(settings: Settings) -> CheckedModel:
    try:
        files = resolve.find_model(settings, refresh=True)
    except MissingPackageError:  # The image may have the package that this machine lacks.
        return CheckedModel(settings)
    # Read a few bytes from the source, because a cached copy does not prove the right to download.
    if files.base.read_range and files.weights:
        files.base.read_range(files.weights[0], 0, 8)
    model, asked = files.model, settings.engine.get("dtype", "auto")
    dtype = model.stored_dtype if asked == "auto" else asked
    merge_bytes = sum(model.weights.values()) if model.merged_for else 0
    base = (files.base.name, files.base.revision) if files.adapter and files.base.revision else None
    return CheckedModel(settings, dtype == "bfloat16", merge_bytes, base)
