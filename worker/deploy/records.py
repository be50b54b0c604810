"""Replay a model's training record on a live endpoint. Needs neither torch nor vLLM."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker import extra_models
from worker import record as recorder
from worker.deploy import preflight
from worker.deploy.answers import Body, Refused, Rows, Send
from worker.deploy.command import DeployError
from worker.deploy.variables import Variables, validated
from worker.errors import RequestError, StartupError
from worker.log import logger
from worker.model import records, resolve
from worker.settings import Settings
from worker.storage import locations
from worker.verify import against_record
from worker.verify.against_record import Serving
from worker.verify.findings import Finding
from worker.verify.replay import Target

_ASSUMED_CONTEXT = 2048  # For an endpoint that does not state its own.


def find(settings: Settings) -> dict[str | None, Path]:
    """Fetch the records of the models and of their adapters. The main model's key is None."""
    named: dict[str | None, tuple[str, str | None, str]] = {
        None: (settings.model, settings.revision, settings.variable("model"))
    }
    for one in settings.lora_modules:
        named[one.name] = one.path, one.revision, settings.variable("lora_modules")
    sources = {key: locations.locate(settings, *one, refresh=True) for key, one in named.items()}
    paths = {key: source.folder / recorder.FILE for key, source in sources.items()}
    for extra in extra_models.of(settings):
        paths |= {key or extra_models.name_of(extra): path for key, path in find(extra).items()}
    return {key: path for key, path in paths.items() if path.is_file()}


def served_models(send: Send) -> dict[str, dict[str, Any]]:
    """Return the endpoint's entries of /v1/models by name, the default model first."""
    return {one["id"]: one for one in _json(send, "/v1/models", None)["data"]}


def replay(
    send: Send, paths: Mapping[str | None, Path], serving: Serving
) -> dict[str, list[Finding]]:
    """Replay each record on the model or adapter of that name, or for None on the default one."""

    def post(route: str, body: Body) -> Any:
        try:
            return _json(send, route, body)
        except Refused as error:
            raise RequestError(str(error), error.status or 500) from None

    read = {name: records.read(path) for name, path in paths.items()}
    listed, found = served_models(send), {}
    for key, record in read.items():
        name = key or next(iter(listed))
        base = listed.get(name, {}).get("parent")
        lengths = (listed.get(one, {}).get("max_model_len") for one in (name, base or name))
        target = Target(post, name, next(filter(None, lengths), _ASSUMED_CONTEXT), base)
        found[name] = against_record.run(target, record, serving)
    return found


def hold_deployment(send: Send, variables: Variables, model_data: str | None) -> Rows:
    """Replay the records of a new version, and return a row for each. Raises if one fails.

    A model that this machine cannot read is left out. Its workers replay its record themselves.
    """
    try:
        settings = preflight.local_settings(validated(variables), model_data, reads_s3=True)
    except (StartupError, DeployError):
        return []
    rows = _hold_model(send, settings, None) if settings else []
    for extra in extra_models.of(settings) if settings else ():
        rows += _hold_model(send, extra, extra_models.name_of(extra))
    return rows


def _hold_model(send: Send, settings: Settings, served_as: str | None) -> Rows:
    try:
        if not (model := _model_with_a_record(settings)):
            return []
    except StartupError:
        return []
    adapters, found = {one.name for one in settings.lora_modules}, records.found(settings, model)
    paths = {name if name in adapters else served_as: path for name, path in found.items()}
    rows = []
    for name, findings in replay(send, paths, Serving.of(settings, model.config)).items():
        failed = [one for one in findings if not one.ok]
        if failed and settings.record_checks == "error":
            raise DeployError(f"{name} differs from its training record. {failed[0]}.")
        remarks = failed or [one for one in findings if one.first_difference]
        rows.append(("Record", f"{name}: {remarks[0] if remarks else 'answers as in training'}"))
    return rows


def _model_with_a_record(settings: Settings) -> resolve.Model | None:
    logger.disabled = True  # The check before the deployment has logged the same warnings.
    try:
        model = resolve.find_model(settings).model
    finally:
        logger.disabled = False
    return model if records.found(settings, model) else None


def _json(send: Send, route: str, body: Any) -> Any:
    answer = b"".join(send(route, body))
    try:
        return json.loads(answer)
    except ValueError:
        raise DeployError(f"The answer of {route} is not JSON: {answer[:200]!r}") from None
