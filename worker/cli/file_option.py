"""`-f FILE` for the commands that manage an endpoint. The command line wins over the file."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worker.deploy import endpoint_file
from worker.deploy.command import DeployError, ending_in_one_line
from worker.deploy.endpoint_file import PLATFORMS, EndpointFile

# `deploy` takes every key. The others take only the keys that say which endpoint is meant.
_COMMANDS = ("deploy", "update", "rollback", "status", "delete")


def take(
    command: str, parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[EndpointFile | None, Sequence[str]]:
    """Read the file that `argv` names, if any. Return it and the rest, with the platform first."""
    if command not in _COMMANDS:
        return None, argv
    _add_flag(parser)
    only_file = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    _add_flag(only_file)
    found, rest = only_file.parse_known_args(argv)
    if not found.file:
        return None, argv
    if found.file[1:]:
        parser.error("give -f once")
    named = rest.pop(0) if rest and rest[0] in PLATFORMS else None
    with ending_in_one_line():
        file = endpoint_file.read(found.file[0], named)
        if not file.platform:
            raise DeployError(f"{file.path} needs `platform: runpod` or `platform: sagemaker`.")
    return file, [file.platform, *rest]


def parse(
    command: str, parser: argparse.ArgumentParser, argv: Sequence[str], file: EndpointFile | None
) -> tuple[argparse.Namespace, list[str]]:
    """Like `parser.parse_known_args`, with the file's values for what `argv` leaves out."""
    if command in _COMMANDS:
        _add_flag(parser)
    if not file:
        return parser.parse_known_args(argv)
    given: dict[str, Any] = file.options | ({"name": file.name} if file.name else {})
    if command != "deploy":
        given = {key: value for key, value in given.items() if key in ("name", "region")}
    for action in parser._actions:
        if action.dest in given:
            action.required = False
            action.nargs = action.nargs if action.option_strings else "?"
    options, rest = parser.parse_known_args(argv)
    for key, value in given.items():
        own = getattr(options, key)
        if own == parser.get_default(key):
            setattr(options, key, value)
        elif key == "env_file":
            options.env_file = [*value, *own]
        elif key in ("adapter", "tag"):
            pairs = dict(one.partition("=")[::2] for one in [*value, *own])
            setattr(options, key, ["=".join(pair) for pair in pairs.items()])
    options.endpoint_file = file if command == "deploy" else None
    return options, rest


def _add_flag(parser: argparse.ArgumentParser) -> None:
    text = "an endpoint file, which gives the platform, the name and the options of `deploy`"
    parser.add_argument("-f", "--file", type=Path, action="append", help=text)
