"""Parse the command line and run the command's module.

A command's module is imported only when the command runs, to keep `--help` quick.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from worker import __version__, terminal
from worker.cli import given_settings
from worker.errors import StartupError, excerpt
from worker.host import process
from worker.log import logger, mask

if TYPE_CHECKING:
    from worker.settings import Settings

process.enter_if_spawned()

_COMMANDS = {
    "runpod": "take jobs from RunPod's queue, or run one (the default)",
    "serve": "serve HTTP: SageMaker, a RunPod load balancer or Docker (default with TGI's flags)",
    "plan": "say which GPUs to rent, at what price and with how much room; needs no vLLM",
    "check": "say whether these settings and this model will work; loads no weights",
    "verify": "compare the worker's answers with those of transformers and peft",
    "prepare": "download, merge and fill the caches ahead of time",
}
ENDPOINT_COMMANDS = {
    "deploy": "create or update an endpoint on RunPod or SageMaker, and try it",
    "update": "change only the named variables or options of an endpoint",
    "rollback": "return an endpoint to its previous version",
    "status": "list the endpoints, or show one: state, hardware, price and variables",
    "invoke": "send a message or a file of requests to an endpoint, or hold a conversation",
    "bench": "measure an endpoint's speed and cost under load",
    "logs": "print the logs of an endpoint's workers",
    "delete": "delete an endpoint, and all that `deploy` made for it",
}
_NAMING_THE_MODEL = (
    "MODEL is a model or an adapter: a Hub id such as Qwen/Qwen3-8B, a folder or an s3:// address. "
    "Without it, the variable MODEL_NAME names the model. Every other setting is a variable too, "
    "and also a flag: DTYPE=float16 or --dtype float16."
)
SDK_OPTIONS = ("--rp_api_host", "--rp_api_port", "--rp_api_concurrency", "--rp_log_level")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv and _has_nothing_to_run():
        argv = ["--help"]
    # These commands start no worker, so they skip `process.enter`, which needs Linux.
    if argv and argv[0] in ENDPOINT_COMMANDS:
        module = "calls" if argv[0] in ("invoke", "bench") else "endpoint"
        with terminal.printing():
            importlib.import_module(f"worker.cli.{module}").main(argv[0], argv[1:])
    if argv[:1] in (["-h"], ["--help"], ["--version"]):
        _parse(argv)
    if argv[:1] == ["plan"]:
        with terminal.printing():
            importlib.import_module("worker.cli.plan").main(*_parse(argv)[1:])
    if argv[:1] == ["verify"] and _names_endpoint(argv[1:]):
        with terminal.printing():
            importlib.import_module("worker.cli.verify_endpoint").main(argv[1:])
    process.enter()
    command, options, rest = _parse(argv)

    def load_settings() -> "Settings":
        from worker.settings import Settings
        from worker.startup import steps

        settings = Settings(rest)
        if command != "check":  # The report of `check` lists the settings itself.
            steps.announce(settings)
        return settings

    process.on_stop_signal(lambda number: process.leave(128 + number))
    try:
        run: Callable[..., NoReturn] = importlib.import_module(f"worker.cli.{command}").run
        run(load_settings, options)
    except StartupError as error:
        _fail(command, str(error), transient=not error.permanent)
    except Exception as error:
        logger.exception("Unexpected error.")
        _fail(command, process.describe(error), transient=False)


def _has_nothing_to_run() -> bool:
    """Whether a person typed the bare command, with neither RunPod's queue nor a job's file."""
    has_jobs = "RUNPOD_WEBHOOK_GET_JOB" in os.environ or os.path.isfile("test_input.json")
    return sys.stdout.isatty() and not has_jobs


def _fail(command: str, cause: str, *, transient: bool) -> NoReturn:
    if command in ("runpod", "serve"):  # `deploy` reads this line, whatever LOG_LEVEL is.
        event = {"event": "start_failed", "format": 1, "transient": transient, "cause": mask(cause)}
        print(json.dumps(event), file=sys.stderr, flush=True)
    if transient:  # The `deploy` of earlier releases looks for this exact line.
        logger.warning("This fault may pass: another host, or a later start, can succeed.")
    process.leave(1, f"Cannot start: {cause}")


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="llm-worker",
        description="Serve a Hugging Face model with vLLM. Settings are environment variables, "
        "such as MODEL_NAME. Each is also a flag, as are the flags of `vllm serve` and of TGI.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"llm-worker {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    runpod, _, plan, check, verify, prepare = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    )
    for name, text in ENDPOINT_COMMANDS.items():
        commands.add_parser(name, help=text)
    runpod.add_argument(
        "--test_input", "--test-input", metavar="JSON", help="run this job and print its result"
    )
    runpod.add_argument("--rp_serve_api", action="store_true", help="run the SDK's test server")
    for option in SDK_OPTIONS:
        runpod.add_argument(option, metavar="VALUE", help="passed to the SDK")
    plan.add_argument("--gpu", metavar="NAME", help="a card, a RunPod pool or an instance type")
    plan.add_argument("--gpu-count", metavar="N", type=_positive, help="GPUs in one worker")
    plan.add_argument("--context", metavar="N", type=_positive, help="tokens in one request")
    text = "requests that one worker should run at once, each of --context tokens or else 2,048"
    plan.add_argument("--concurrency", metavar="N", type=_positive, help=f"{text}; default: 16")
    plan.add_argument("--region", help="for SageMaker's prices; default: from AWS's configuration")
    plan.add_argument("--all", action="store_true", help="show every machine that the model fits")
    plan.add_argument("--json", action="store_true", help="print every option as JSON")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    verify.add_argument("--json", action="store_true", help="print the report as JSON")
    verify.add_argument("--prompts", metavar="FILE", help="use these prompts: lines or JSON")
    text = "only warn of what this setting changes, such as CHAT_TEMPLATE"
    verify.add_argument("--accept", metavar="VARIABLE", action="append", default=[], help=text)
    verify.add_argument("--save", metavar="FILE", help="write a record from transformers' answers")
    verify.epilog = (
        "To replay the model's training record on a live endpoint: verify --url URL, "
        "verify runpod NAME, or verify sagemaker NAME."
    )
    for command in (plan, check, verify):
        given_settings.add_arguments(command)
    for command in (plan, check, verify, prepare):
        command.usage, command.epilog = "%(prog)s [MODEL] [options]", _NAMING_THE_MODEL
    prepare.add_argument("--bake", action="store_true", help="make the model the image's own")

    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        argv.insert(0, "serve" if _is_tgi_launch(argv) else "runpod")
    options, rest = parser.parse_known_args(given_settings.spelled_out(argv))
    given_settings.apply(options)
    return options.command, options, rest


def _names_endpoint(arguments: list[str]) -> bool:
    has_url = any(word.partition("=")[0] == "--url" for word in arguments)
    return has_url or arguments[:1] in (["runpod"], ["sagemaker"])


def _positive(text: str) -> int:
    from worker.config import values

    with contextlib.suppress(ValueError):
        if 0 < (number := values.size(text)) < 2**31:
            return number
    raise argparse.ArgumentTypeError(f"{excerpt(text)} is not a whole number above 0")


def _is_tgi_launch(argv: list[str]) -> bool:
    from worker.config import aliases, sources

    flags = {sources.variable_name(word.partition("=")[0]) for word in argv if word[:2] == "--"}
    one_job = flags & {"TEST_INPUT", "RP_SERVE_API"}
    return bool(flags & {*aliases.TGI_FLAGS, "PORT", "HOSTNAME"}) and not one_job
