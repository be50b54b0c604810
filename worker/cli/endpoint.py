"""The commands that manage an endpoint, such as `deploy`. They run modules of `worker.deploy`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from worker.cli import ENDPOINT_COMMANDS, file_option
from worker.deploy.command import DeployError, ending_in_one_line

_PLATFORMS = ("runpod", "sagemaker")


def main(command: str, argv: Sequence[str]) -> NoReturn:
    program = f"llm-worker {command}"
    parser = argparse.ArgumentParser(program, description=ENDPOINT_COMMANDS[command])
    parser.add_argument("platform", choices=_PLATFORMS, help="put --help after it for its options")
    file, argv = file_option.take(command, parser, argv)
    if command == "status" and set(argv) <= {"--json"}:
        _list_everywhere(as_json=bool(argv))
    platform = parser.parse_args(argv[:1]).platform

    module_name = "create" if command == "deploy" else command
    module = importlib.import_module(f"worker.deploy.{platform}.{module_name}")
    program += f" {platform}"
    parser = argparse.ArgumentParser(program, description=module.__doc__, allow_abbrev=False)
    module.add_arguments(parser)
    options, rest = file_option.parse(command, parser, argv[1:], file)
    if rest:  # Print only the unknown flags. After `-e HF_TOKEN hf_...`, the value is a secret.
        flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
        parser.error(f"unknown: {' '.join(flags) or 'a value without an option; use NAME=VALUE'}")
    errors = module.resources.ERRORS if platform == "sagemaker" else ()
    with ending_in_one_line(*errors):
        module.execute(options)
    sys.exit(0)


def _list_everywhere(*, as_json: bool) -> NoReturn:
    """`llm-worker status` alone: list the endpoints of each platform that has credentials."""
    from worker.deploy import overview
    from worker.deploy.runpod import status as runpod
    from worker.deploy.sagemaker import status as sagemaker

    options = argparse.Namespace(region=None)
    with ending_in_one_line(*sagemaker.resources.ERRORS):
        found = [
            one.everything(options) for one in (runpod, sagemaker) if one.has_credentials(options)
        ]
        if not found:
            raise DeployError("Set RUNPOD_API_KEY, or AWS credentials and a region.")
        statuses = [status for listed, _ in found for status in listed]
        also_billed = [text for _, texts in found for text in texts]
        overview.show_all(statuses, also_billed, as_json=as_json)
    sys.exit(0)
