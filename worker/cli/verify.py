"""`llm-worker verify`: does the worker, as configured, answer as transformers and peft do?"""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from worker import extra_models
from worker.errors import ModelError, SettingsError, StartupError
from worker.host import process
from worker.log import logger, mask
from worker.model import records
from worker.platforms.service import Supervisor, start
from worker.settings import Settings
from worker.startup import extras, steps
from worker.verify import adapter_effect, findings, from_reference, held_to_record, probes
from worker.verify import report as reporting
from worker.verify.deliberate import Deliberate
from worker.verify.generation import Generation
from worker.verify.reference import Reference
from worker.verify.scored import Scored
from worker.verify.vectors import Pooling
from worker.vllm_glue import vllm_config

_TASKS = ("generate", "embed", "classify")


def run(load_settings: Callable[[], Settings], options: argparse.Namespace) -> NoReturn:
    stdout = process.reserve_stdout()
    report: dict[str, Any] = {"ok": False, "probes": [], "notes": []}
    try:
        examples = probes.read_examples(Path(options.prompts)) if options.prompts else []
        if path := getattr(options, "save", None):
            _save(load_settings(), examples, Path(path))
            report |= {"ok": True, "saved": path}
        else:
            verify(load_settings(), examples, report, getattr(options, "accept", ()))
    except StartupError as error:
        report["error"] = {"cause": mask(error.cause), "remedy": error.remedy}
    process.stop_children()  # Stop them before printing, so that the report comes last.
    reporting.show(report, _verdict(report), stdout, as_json=options.json)
    process.leave(0 if report["ok"] else 1)


def verify(
    settings: Settings, prompts: list[Any], report: dict[str, Any], accept: Sequence[str] = ()
) -> None:
    """Compare the worker's answers with those of transformers, and write the results to `report`.

    The engine stops before transformers loads the model, so one GPU is enough. `accept` names the
    variables whose effects are only warnings.
    """
    examples = [one if isinstance(one, probes.Example) else probes.Example(one) for one in prompts]
    accepted = Deliberate.of(settings, only=accept)
    if others := extra_models.of(settings):
        _verify_extras(settings, others, report, accept)
        settings = settings.model_copy(update={"extra_models": ()})
    # The start must not refuse over a training record, whose findings belong in the report.
    service = start(settings, replays=False)
    served, criteria = service.gateway.served, _criteria(settings, service, accepted)
    report |= {"model": served.names[0], "dtype": criteria.dtype, "quantized": criteria.quantized}
    if not (task := next((task for task in _TASKS if task in served.tasks), None)):
        raise ModelError(f"verify has no probes for the task {', '.join(served.tasks)}.")
    if given := Deliberate.of(settings).sampling:
        report["notes"].append(f"{given} changes the model's own sampling defaults.")

    for name, path in records.found(settings, service.model).items():
        model, config, target = service.model, service.model_config(), service.target(name)
        found = held_to_record.replayed(settings, model, config, target, path, accepted)
        named = (dataclasses.replace(one, probe=f"record: {one.probe}") for one in found)
        report["probes"] += reporting.rows(name, named)
    with _needing_a_reference():
        asked = (served.names[0], *served.adapters)
        runs = [_ask(settings, service, name, task, criteria, examples) for name in asked]
        service.stop()
        for compare in runs:
            compare(report)
    report["ok"] = all(one["ok"] for one in report["probes"])
    if criteria.quantized:
        own = [one for one in report["probes"] if _is_drift(one) and one["model"] in asked]
        report["drift"] = max((one["difference"] for one in own), default=None)


def _verify_extras(
    settings: Settings, others: list[Settings], report: dict[str, Any], accept: Sequence[str]
) -> None:
    """Verify the models of EXTRA_MODELS one by one, each on an engine of its own."""

    def verify_one(extra: Settings) -> dict[str, Any]:
        own: dict[str, Any] = {"probes": [], "notes": []}
        verify(extra, [], own, accept)
        return own

    vllm_config.set_up(settings)  # Their processes then share the imports.
    for own in extras.in_turn(others, verify_one):
        report["probes"] += own["probes"]
        report["notes"] += [f"{own['model']}: {note}" for note in own["notes"]]


def _ask(
    settings: Settings,
    service: Supervisor,
    name: str,
    task: str,
    criteria: findings.Criteria,
    examples: list[probes.Example],
) -> Callable[[dict[str, Any]], None]:
    """Send the probes to one model or adapter. Returns the step that adds its rows to a report."""
    reference, target = Reference(settings, criteria.dtype, name), service.target(name)
    generation = Generation(target.send, reference, criteria)
    served_config = service.model_config().hf_config.to_dict()
    scored = Scored(target, reference, criteria)
    pooling = Pooling(target.send, reference, criteria, embeds=task == "embed")
    (generation if task == "generate" else pooling).ask([one.prompt for one in examples])
    if task == "generate":
        scored.ask(examples)

    def compare(report: dict[str, Any]) -> None:
        logger.info("Running %s through transformers.", name)
        if task == "generate":
            model = reference.load()
            found = generation.compare(model) + scored.compare(model, served_config)
        else:
            found = pooling.compare()
        report["probes"] += reporting.rows(name, found)
        if scored.examples:
            report.setdefault("examples", []).extend({"model": name} | e for e in scored.examples)
        notes = [*report["notes"], *reference.notes, scored.note()]
        report["notes"] = list(dict.fromkeys(filter(None, notes)))

    return compare


def _save(settings: Settings, examples: list[probes.Example], path: Path) -> None:
    """Write a record that is made from the reference. No engine is started."""
    config = steps.boot(settings, purpose="check").engine.model_config()
    task = "generate" if config.runner_type == "generate" else "embed"
    with _needing_a_reference():
        reference = Reference(settings, str(config.dtype).removeprefix("torch."))
        task = "classify" if reference.classifies else task
        content = json.dumps(from_reference.describe(reference, task, examples))
    try:
        path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"--save: cannot write {path} ({error.strerror}).") from None


@contextlib.contextmanager
def _needing_a_reference() -> Iterator[None]:
    """Report any error in the block as the lack of a reference, since transformers raises any."""
    try:
        yield
    except Exception as error:
        logger.debug("The reference failed.", exc_info=True)
        reason = error.cause if isinstance(error, StartupError) else process.describe(error)
        raise ModelError(
            f"There is no reference to compare with: {' '.join(reason.split())[:500]}",
            "verify needs a model that the installed transformers can run from its own files.",
        ) from None


def _criteria(settings: Settings, service: Supervisor, accepted: Deliberate) -> findings.Criteria:
    def cause(*variables: str) -> str:
        given = ", ".join(filter(None, variables))
        return given and f"{given} differs from the model's own"

    config, given = service.model_config(), Deliberate.of(settings)
    # These two should change no answer, but they choose the code that reads and runs the model.
    loaders = (settings.origins.get(name, "") for name in ("model_impl", "load_format"))
    return findings.Criteria(
        str(config.dtype).removeprefix("torch."),
        held_to_record.is_quantized(settings, config),
        cause(given.numbers, *loaders),
        cause(given.chats),
        accepted,
    )


def _is_drift(row: dict[str, Any]) -> bool:
    """Whether a row's difference is one between the worker and the reference on ordinary text."""
    is_other = row["probe"] in ("long", adapter_effect.NAME) or row["probe"].startswith("record: ")
    return row["difference"] is not None and not is_other


def _verdict(report: dict[str, Any]) -> str:
    if "saved" in report:
        return f"Wrote {report['saved']}. A worker replays it as training_record.json in the model."
    if report["ok"] and (drift := report.get("drift")) is not None:
        return f"Prompts and ends agree. The model is quantized, and drifts by {drift:.2g}."
    verb = "answers" if report["ok"] else "does NOT answer"
    warned = report["ok"] and any(one["first_difference"] for one in report["probes"])
    end = ", apart from the warnings." if warned else "."
    return f"In {report.get('dtype')}, the worker {verb} as the model does in transformers{end}"
