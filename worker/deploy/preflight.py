"""Check the model from this machine, and work out the hardware and the time that it needs."""

import argparse
import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from worker import terminal
from worker.config import values
from worker.deploy import variables as endpoint_variables
from worker.deploy.command import DeployError
from worker.deploy.variables import Variables
from worker.errors import MissingPackageError, StartupError
from worker.model import resolve
from worker.settings import Settings
from worker.sizing.rentals import Option
from worker.storage import archive, locations

LEAST_START_SECONDS = 1800
_SECONDS_BESIDE_WEIGHTS = 900  # Imports, compilation and CUDA graphs.
_SLOW_BYTES_PER_SECOND = 40e6  # Download and load together. Too long a limit costs nothing.
_MODEL_SETTINGS = ("model", "base_model", "tokenizer")


class CheckedModel(NamedTuple):
    settings: Settings  # Under which this machine sees the model that the endpoint will.
    needs_bfloat16: bool = True
    merge_bytes: int = 0  # The weights that a merge will hold in the host's memory.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--skip-model-check", action="store_true", help="neither check nor size the model")
    add("--skip-settings-check", action="store_true", help="for an image with a newer vLLM")
    add("--skip-request", action="store_true", help="do not send the first request")
    add("--take-over", action="store_true", help="update an endpoint that was made otherwise")


def check_model(
    settings: Settings, model_data: str | None = None, *, reads_s3: bool = True
) -> CheckedModel | None:
    """None if the model cannot be read from here."""
    _act_as_the_endpoint(settings)
    _refuse_files_of_this_machine(settings)
    try:
        with terminal.waiting("Checking the model") as show:
            if here := _seen_from_here(settings, model_data, reads_s3):
                show(here.model)
                return _checked(here)
    except StartupError as error:
        raise DeployError(f"{error} (--skip-model-check deploys it all the same.)") from None
    terminal.say("The model's files cannot be read from here, so they were not checked.")
    return None


def require_fit(found: Sequence[Option], flag: str) -> Option:
    """The smallest of the machines that the user named."""
    if fitting := [option for option in found if option.fits]:
        return fitting[0]
    raise DeployError(
        f"The model does not fit safely on {found[-1].label}: {found[-1].reason}. Leave {flag} "
        "out, or see `llm-worker plan`. (--skip-model-check deploys it all the same.)"
    )


def variables_for(option: Option, settings: Settings, variables: Variables) -> Variables:
    """Add what the model needs on this machine, unless the user has decided it."""
    if not endpoint_variables.has_no_config_file(variables):
        return variables
    needed = option.variables.items()
    return variables | {name: v for name, v in needed if name.lower() not in settings.origins}


def start_seconds(disk_bytes: int) -> int:
    seconds = _SECONDS_BESIDE_WEIGHTS + disk_bytes / _SLOW_BYTES_PER_SECOND
    return max(LEAST_START_SECONDS, math.ceil(seconds / 60) * 60)


def _act_as_the_endpoint(settings: Settings) -> None:
    """A token that only this machine has would open a model that the endpoint cannot."""
    if mirror := values.clean(settings.environ.get("HF_ENDPOINT", "")):
        os.environ["HF_ENDPOINT"] = mirror
    from huggingface_hub import constants

    # A reference to a stored secret has no value here, so this machine's token stands in for it.
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = not _is_reference(settings.token)


def _is_reference(token: str | None) -> bool:
    return (token or "").startswith("{{")


def _refuse_files_of_this_machine(settings: Settings) -> None:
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


def _seen_from_here(settings: Settings, model_data: str | None, reads_s3: bool) -> Settings | None:
    mounts = [settings.model_dir]
    if model_data and reads_s3 and not model_data.endswith(archive.SUFFIXES):
        # Its serving.properties may name the model and set options.
        mounts += [locations.locate(settings, model_data, None, "--model-data").folder]
        settings = Settings(environ={**settings.environ, "MODEL_DIR": str(mounts[-1])})

    def address(name: str) -> str | None:
        path = Path(name)
        if not path.is_absolute() and name and (mounts[-1] / path).is_dir():
            path = mounts[-1] / path
        if model_data and (mount := next(filter(path.is_relative_to, mounts), None)):
            name = "/".join([model_data.rstrip("/"), *path.relative_to(mount).parts])
        if name.startswith("s3://"):  # An archive would have to be downloaded whole.
            in_archive = any(part.endswith(archive.SUFFIXES) for part in name.split("/"))
            return name if reads_s3 and not in_archive else None
        return name if name and (not name.startswith("/") or path.exists()) else None

    named = {name: getattr(settings, name) for name in _MODEL_SETTINGS}
    changes: dict[str, object] = {k: address(v) for k, v in named.items() if v is not None}
    if None in changes.values():
        return None
    changes["lora_modules"] = tuple(
        dataclasses.replace(module, path=path)
        for module in settings.lora_modules
        if (path := address(module.path))
    )
    if _is_reference(settings.token):
        changes["hf_token"] = None
    return settings.model_copy(update=changes)


def _checked(settings: Settings) -> CheckedModel:
    try:
        plan = resolve.find_model(settings, refresh=True)
    except MissingPackageError:  # The image's packages count, and they are not known here.
        return CheckedModel(settings)
    if plan.base.read_range and plan.weights:  # A copy in this machine's cache proves no access.
        plan.base.read_range(plan.weights[0], 0, 8)
    model, asked = plan.model, settings.engine.get("dtype", "auto")
    dtype = model.stored_dtype if asked == "auto" else asked
    merge_bytes = sum(model.weights.values()) if model.merged_for else 0
    return CheckedModel(settings, dtype == "bfloat16", merge_bytes)
