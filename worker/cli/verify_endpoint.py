"""`llm-worker verify --url URL`, `verify runpod NAME` and `verify sagemaker NAME`."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any, NoReturn

from worker import record as recorder
from worker.cli import given_settings
from worker.deploy import client, records
from worker.deploy.command import DeployError, ending_in_one_line
from worker.errors import StartupError
from worker.log import mask
from worker.settings import Settings
from worker.verify import report as reporting
from worker.verify.against_record import Serving
from worker.verify.deliberate import Deliberate

_HOW = (
    "Give its file with --record, or name the model with -e MODEL_NAME=... For a model without a "
    "record, `llm-worker verify --save FILE` makes one."
)


def main(arguments: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="llm-worker verify",
        description="Replay the model's training record on a live endpoint.",
        allow_abbrev=False,
    )
    client.add_arguments(parser, arguments)
    add = parser.add_argument
    add("--record", metavar="FILE", help=f"default: {recorder.FILE} of MODEL_NAME")
    add("--model", metavar="NAME", help="the served name to try --record on; default: the first")
    add("--accept", metavar="VARIABLE", action="append", default=[], help="only warn of its effect")
    add("--json", action="store_true", help="print the report as JSON")
    given_settings.add_arguments(parser)
    options = parser.parse_args(given_settings.spelled_out(["verify", *arguments])[1:])
    given_settings.apply(options)
    report: dict[str, Any] = {"ok": False, "probes": [], "notes": []}
    with ending_in_one_line():
        try:
            _verify(options, report)
        except (StartupError, DeployError) as error:
            cause, remedy = getattr(error, "cause", str(error)), getattr(error, "remedy", "")
            report["error"] = {"cause": mask(cause), "remedy": remedy}
    verb = "answers" if report["ok"] else "does NOT answer"
    verdict = f"The endpoint {verb} as the model did in training."
    reporting.show(report, verdict, sys.stdout, as_json=options.json)
    sys.exit(0 if report["ok"] else 1)


def _verify(options: argparse.Namespace, report: dict[str, Any]) -> None:
    settings = Settings()
    serving = Serving(excused=Deliberate.named(options.accept))
    with contextlib.closing(client.connect(options)) as endpoint:
        paths = _paths(options, settings, endpoint)
        for name, findings in records.replay(endpoint.send, paths, serving).items():
            report["probes"] += reporting.rows(name, findings)
    if not any(one["difference"] is not None for one in report["probes"]):
        raise DeployError("The endpoint gave no numbers to compare with the record.")
    report["ok"] = all(one["ok"] for one in report["probes"])


def _paths(
    options: argparse.Namespace, settings: Settings, endpoint: client.Client
) -> dict[str | None, Path]:
    """Return the records to replay, by served name. The default model's key is None."""
    if options.record:
        given = Path(options.record)
        return {options.model: given / recorder.FILE if given.is_dir() else given}
    # Unless SERVED_MODEL_NAME is set, an endpoint serves its model under the value of MODEL_NAME.
    name = settings.model or next(iter(records.served_models(endpoint.send)))
    try:
        paths = records.find(settings.model_copy(update={"model": name}))
    except StartupError as error:
        raise DeployError(f"The training record was not found: {error.cause} {_HOW}") from None
    if not paths:
        raise DeployError(f"{name} has no {recorder.FILE}. {_HOW}")
    return {options.model: paths[None]} if options.model and paths.keys() == {None} else paths
