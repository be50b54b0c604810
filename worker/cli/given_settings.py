"""`-f`, `-e` and `--env-file` for the commands that read the settings on this machine.

`plan`, `check` and `verify` read their settings from the environment, as the container does. So
what these options give is written into this process's environment before anything reads it.
"""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from worker import terminal

if TYPE_CHECKING:
    from worker.deploy.endpoint_file import EndpointFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # The same flags as `deploy.variables.add_arguments`, whose imports would slow `--help`.
    add, text = parser.add_argument, "a setting, such as MODEL_NAME=owner/name"
    add("-e", "--env", action="append", default=[], metavar="NAME=VALUE", help=text)
    text = "settings, one NAME=VALUE a line"
    add("--env-file", type=Path, action="append", metavar="FILE", help=text)
    add("-f", "--file", type=Path, help="an endpoint file, as for `deploy`")


def spelled_out(argv: list[str]) -> list[str]:
    """Replace vLLM's `-ep`, which argparse would read as `-e p`."""
    return ["--enable-expert-parallel" if word == "-ep" else word for word in argv]


def apply(options: argparse.Namespace) -> None:
    """Write the given variables over the shell's. Exits with a message if they cannot be read."""
    if not any(getattr(options, name, None) for name in ("file", "env", "env_file")):
        return
    from worker.deploy import command, endpoint_file, variables

    with command.ending_in_one_line():
        file = options.endpoint_file = options.file and endpoint_file.read(options.file)
        if file:
            options.env_file = [*file.options.get("env_file", ()), *(options.env_file or ())]
        given = variables.read(options)
    for name in variables.missing(options, given):
        terminal.say(f"Warning: {options.file} names {name}, which this shell does not set.")
    # A secret in RunPod's store cannot be read, so the shell's value stands in for it.
    given = {name: value for name, value in given.items() if not variables.is_reference(value)}
    if file:
        given = variables.overlaid(_from_keys(file), given)
        _use_hardware(file, options)
    merged = variables.overlaid(os.environ, given)
    for name in os.environ.keys() - merged.keys():
        del os.environ[name]
    os.environ.update(given)


def _from_keys(file: "EndpointFile") -> dict[str, str]:
    """Return the variables that stand in for the model and adapters that SageMaker mounts."""
    found = {}
    if model_data := file.options.get("model_data"):
        found["MODEL_NAME"] = model_data
    if adapters := file.options.get("adapter"):
        found["LORA_MODULES"] = json.dumps(dict(one.partition("=")[::2] for one in adapters))
    return found


def _use_hardware(file: "EndpointFile", options: argparse.Namespace) -> None:
    """Give `plan` the endpoint file's concurrency, region and first GPU, unless flags set them."""
    if options.command != "plan":
        return
    for name in ("concurrency", "region"):
        setattr(options, name, getattr(options, name) or file.options.get(name))
    if options.gpu:
        return
    if named := ",".join(file.options.get("gpu", ())) or file.options.get("instance_type"):
        options.gpu = named.split(",")[0]
    options.gpu_count = options.gpu_count or file.options.get("gpu_count")
