"""The endpoint's variables: those that the user gives, and the few that `deploy` adds."""

import argparse
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from worker import log, terminal
from worker.config import values
from worker.config.sources import read_text
from worker.deploy.command import DeployError
from worker.settings import Settings

Variables = dict[str, str]
_FILES_IN_THE_CONTAINER = ("VLLM_CONFIG_FILE", "SM_VLLM_CONFIG")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, text = parser.add_argument, "a setting; NAME alone takes the value from this shell"
    add("-e", "--env", action="append", default=[], metavar="NAME=VALUE", help=text)
    add("--env-file", type=Path, help="settings, one NAME=VALUE a line")


def read(options: argparse.Namespace) -> Variables:
    """Read --env-file and then -e, and register the secrets among them for masking."""
    variables = dict(_from_file(options.env_file)) if options.env_file else {}
    for number, entry in enumerate(options.env, 1):
        name, equals, value = entry.partition("=")
        name = name.strip()
        if not _is_name(name) or not (equals or name in os.environ):
            # The entry is not quoted, because it may be a token whose name was left out.
            raise DeployError(
                f"-e number {number} is not NAME=value with a valid name, nor the name of a "
                "variable of this shell."
            )
        value = value if equals else os.environ[name]
        variables[name] = value if _is_template(name) else value.strip()
    for name, value in variables.items():
        if log.SECRET_NAME.search(name):
            log.hide(values.clean(value))
    return variables


def _from_file(path: Path) -> Iterator[tuple[str, str]]:
    from dotenv.parser import parse_stream  # `dotenv_values` would skip a bad line.

    for entry in parse_stream(io.StringIO(read_text(path, "--env-file"), newline=None)):
        name, value, text = entry.key, entry.value, entry.original.string
        blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
        where = f"Line {entry.original.line + blank_lines} of {path}"
        if entry.error or (name and (value is None or not _is_name(name))):
            raise DeployError(f"{where} is not NAME=value.")
        if not name or value is None:
            continue
        written = text.partition("=")[2].lstrip().rstrip("\n")
        if _is_template(name) and value and written[0] not in "'\"" and written != value:
            raise DeployError(
                f"{where}: {name} ends in a space or a `#` comment, which may be part of the "
                "template. Put the template in quotes."
            )
        yield name, value


def _is_name(name: str) -> bool:
    return re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]{0,1023}", name) is not None


def _is_template(name: str) -> bool:
    return name.endswith("CHAT_TEMPLATE")


def validated(variables: Variables) -> Settings:
    """Parse the variables as the container will, and print the warnings.

    A config file that the variables name is not read, because it exists only in the container.
    """
    given = {name: v for name, v in variables.items() if name not in _FILES_IN_THE_CONTAINER}
    settings = Settings(environ=given)
    for warning in settings.warnings:
        terminal.say(f"Warning: {warning}")
    return settings


def has_no_config_file(variables: Variables) -> bool:
    """Whether the variables name no config file.

    `deploy` adds settings only then, because an added variable would override the file's value.
    """
    return not variables.keys() & _FILES_IN_THE_CONTAINER


def with_served_name(
    variables: Variables, settings: Settings, endpoint: str, before: Variables | None
) -> Variables:
    """Add the endpoint's name to SERVED_MODEL_NAME. Clients such as LiteLLM send it as `model`.

    `before` holds the variables of the endpoint that is being updated, and is None for a new one.
    """
    origin = settings.origins.get("served_model_name")
    names = [*filter(None, settings.served_model_name or [settings.model])]
    if not names and before is not None and "SERVED_MODEL_NAME" not in before:
        # Existing callers may send the name of the model in the image. That name is unknown here,
        # and setting the variable would replace it.
        return variables
    taken = endpoint in (*names, *(module.name for module in settings.lora_modules))
    if taken or not has_no_config_file(variables) or (origin and origin not in variables):
        return variables
    others = {name: value for name, value in variables.items() if name != origin}
    return others | {"SERVED_MODEL_NAME": json.dumps([*names, endpoint])}


def with_reasoning_parser(
    variables: Variables, settings: Settings, before: Variables | None
) -> Variables:
    """Add REASONING_PARSER=auto, which separates the model's reasoning from its answer.

    An existing endpoint, whose variables are `before`, gets the variable only if it already had it,
    so that an update does not change the format of its answers.
    """
    wanted = before is None or before.get("REASONING_PARSER") == "auto"
    given = "REASONING_PARSER" in variables or "reasoning_parser" in settings.origins
    if wanted and not given and has_no_config_file(variables):
        return variables | {"REASONING_PARSER": "auto"}
    return variables


def is_secret(name: str, value: str) -> bool:
    """Whether a variable has a secret's name, or holds one as VLLM_EXTRA_ARGS or a URL can."""
    return bool(value) and (bool(log.SECRET_NAME.search(name)) or log.mask(value) != value)


def masked(variables: Variables) -> Variables:
    return {
        name: log.MASK if log.SECRET_NAME.search(name) else log.mask(value)
        for name, value in variables.items()
    }
