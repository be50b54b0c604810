"""`llm-worker invoke` and `bench`, which call an endpoint on either platform or at a URL."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from worker import log
from worker.deploy import bench, client, invocation
from worker.deploy.command import ending_in_one_line


def main(command: str, argv: Sequence[str]) -> NoReturn:
    module = bench if command == "bench" else invocation
    program = f"llm-worker {command}"
    usage = f"{program} (runpod NAME | sagemaker NAME | --url URL) "
    usage += "[TEXT] ..." if command == "invoke" else "..."
    parser = argparse.ArgumentParser(program, usage, module.__doc__, allow_abbrev=False)
    client.add_arguments(parser, argv)
    module.add_arguments(parser)
    options, rest = parser.parse_known_intermixed_args(argv)
    if not client.names_endpoint(options):
        parser.error("begin with `runpod NAME` or `sagemaker NAME`, or give --url")
    if rest:  # Only flags are printed, because the value of an unknown flag may be a secret.
        flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
        parser.error(f"unknown: {' '.join(flags) or 'a further word; put a message in quotes'}")
    log.configure()  # Without a terminal, progress is logged.
    with ending_in_one_line():
        module.run(client.connect(options), options)
    sys.exit(0)
