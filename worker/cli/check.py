"""`llm-worker check`: the steps of a start that need no GPU and no weights, as a report."""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

from worker import terminal
from worker.errors import ModelError, StartupError, gib
from worker.host import hardware, process
from worker.log import logger, mask
from worker.model import records
from worker.model.resolve import Model
from worker.settings import Settings
from worker.startup import extras
from worker.startup.steps import Booted, boot
from worker.verify import held_to_record
from worker.weights import merge


def run(load_settings: Callable[[], Settings], options: argparse.Namespace) -> NoReturn:
    stdout = process.reserve_stdout()
    if stdout.isatty():
        terminal.say("Checking the settings and the model...")
    with tempfile.TemporaryFile("a+", buffering=1) as kept:
        # Forked children run this filter too, so the warnings are collected in a file.
        def keep_warning(record: logging.LogRecord) -> bool:
            if record.levelno == logging.WARNING:
                kept.write(f"{record.getMessage()}\n")
            return True

        def load_and_fall_silent() -> Settings:
            settings = load_settings()
            logger.setLevel("DEBUG" if settings.log_level == "DEBUG" else "WARNING")
            if settings.log_level != "DEBUG":
                process.silence()
            return settings

        logger.addFilter(keep_warning)
        report = check(load_and_fall_silent)
        kept.seek(0)
        # Skip the tokenizer's warnings, which the report lists already.
        lines = [line for line in kept.read().splitlines() if not line.startswith("Tokenizer: ")]
    if lines:
        report["warnings"] = list(dict.fromkeys([*report.get("warnings", ()), *lines]))
    if stdout.isatty() and not options.json:
        terminal.table(_rows(report), file=stdout)
    else:
        text = json.dumps(report, indent=2) if options.json else readable(report)
        print(text, file=stdout, flush=True)
    process.leave(0 if report["ok"] else 1)


def check(load_settings: Callable[[], Settings]) -> dict[str, Any]:
    """Run the checks and return the report, which ends at the first fault. Downloads no weights."""
    report: dict[str, Any] = {"ok": False}
    try:
        settings = load_settings()
        report |= {"settings": settings.describe(), "warnings": list(settings.warnings)}

        settings, others = extras.share_the_gpu(settings)

        def describe_model(step: str, result: object) -> None:
            if step == "imports" and others:  # Their processes then share the imports.
                report["extra_models"] = list(extras.in_turn(others, _check_extra))
                others.clear()
            if isinstance(result, Model):  # Report the model now, in case a later step fails.
                report.update(_about(settings, result))

        started = boot(settings, purpose="check", after_step=describe_model)
        checked = started.tokenizer.report if started.tokenizer else None
        report |= _as_served(started)
        report["tokenizer"] = checked and {"class": checked.name, "size": checked.size}
        report["chat_template"] = checked.template if checked else "none"
        if started.model.chat_template and not settings.chat_template:
            report["chat_template"] = "the adapter's own"
        if checked and checked.restored:
            report["tokenizer"]["ids"] = "as its files say, which transformers 5 does not follow"
        report["warnings"] += checked.faults + checked.doubts if checked else []
        parsers = started.engine.parsers
        report["tool_parser"] = parsers.tool
        report["template_shows_tools"] = parsers.found.shows_tools
        report["reasoning_parser"] = parsers.found.reasoning  # What REASONING_PARSER=auto picks.
        report["reasoning_parser_in_use"] = parsers.reasoning
        report["records"] = _hold_to_records(settings, started)
        report["ok"] = True
    except StartupError as error:
        report["error"] = {"cause": mask(error.cause), "remedy": error.remedy}
    except Exception as error:
        logger.exception("Unexpected error.")
        remedy = "LOG_LEVEL=DEBUG shows where."
        report["error"] = {"cause": mask(process.describe(error)), "remedy": remedy}
    return report


def _check_extra(settings: Settings) -> dict[str, Any]:
    """Return the report of a model of EXTRA_MODELS, or raise its fault."""
    report = check(lambda: settings)
    if not report["ok"]:
        raise ModelError(report["error"]["cause"], report["error"]["remedy"])
    del report["warnings"]  # They are logged, and so reach the main report with the model's name.
    return report


def _as_served(started: Booted) -> dict[str, Any]:
    """Return what vLLM will make of the model, also of one whose merge is still to come."""
    config = started.engine.model_config()
    gets_a_head = started.model.merged_for and merge.auto_class(started.model.adapter_config)
    pooler = config.pooler_config
    return {
        "runner": "pooling" if gets_a_head else config.runner_type,
        "pooling": pooler and pooler.seq_pooling_type and pooler.seq_pooling_type.lower(),
    }


def _hold_to_records(settings: Settings, started: Booted) -> list[str]:
    """Compare each training record with the files and the ids. Returns the models that have one."""
    paths = records.found(settings, started.model)
    for name, path in paths.items():
        with held_to_record.unreadable_as_warning(settings):
            found = held_to_record.without_engine(settings, started.model, started.tokenizer, path)
            held_to_record.enforce(settings, name, found)
    return list(paths)


def readable(report: dict[str, Any]) -> str:
    return "\n".join(f"{label:<10} {text}".rstrip() for label, text in _rows(report))


def _rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Setting", line) for line in report.get("settings", ())]
    if "model" in report:
        memory = sum(gpu["memory_bytes"] for gpu in report["gpus"])
        against = f"on {gib(memory)} of GPU memory" if memory else "(no GPU here to compare with)"
        rows += [
            ("Model", f"{report['model']} {report['revision'] or ''}"),
            ("Kind", f"{report['kind']}; {', '.join(report['architectures'])}"),
            ("Weights", f"{gib(report['weight_bytes'])} {against}"),
            *(("Adapter", f"{one['name']}, rank {one['rank']}") for one in report["adapters"]),
        ]
    if "runner" in report:
        found = report["tokenizer"]
        tokenizer = f"{found['class']}, {found['size']} tokens" if found else "none"
        tokenizer += f"; ids {found['ids']}" if found and "ids" in found else ""
        rows += [
            ("Pooling", report.get("pooling") or ""),
            ("Tokenizer", tokenizer),
            ("Template", report["chat_template"]),
        ]
    if report.get("runner") == "generate":
        rows += [("Tools", _tools(report)), ("Reasoning", _reasoning(report))]
    rows += [("Record", f"{name}; a start replays it") for name in report.get("records", ())]
    for extra in report.get("extra_models", ()):
        shown = (row for row in _rows(extra) if row[0] not in ("Setting", "Result"))
        rows += [("Also" if label == "Model" else f" {label}", text) for label, text in shown]
    rows += [("Warning", line) for line in report.get("warnings", ())]
    if report["ok"]:
        rows.append(("Result", "OK"))
    else:
        rows += [("Problem", report["error"]["cause"]), ("Remedy", report["error"]["remedy"])]
    return [(label, text) for label, text in rows if text]


def _tools(report: dict[str, Any]) -> str:
    parser = report["tool_parser"] or "no parser"
    return parser + ("" if report["template_shows_tools"] else "; the template does not show them")


def _reasoning(report: dict[str, Any]) -> str:
    if report["reasoning_parser_in_use"] or not report["reasoning_parser"]:
        return report["reasoning_parser_in_use"] or "no parser"
    return f"in the text; REASONING_PARSER=auto splits it off, with {report['reasoning_parser']}"


def _about(settings: Settings, model: Model) -> dict[str, Any]:
    return {
        "model": model.name,
        "revision": model.revision,
        "kind": _kind(model),
        "architectures": model.config.get("architectures") or [],
        "adapters": [{"name": one.name, "rank": one.rank} for one in model.adapters],
        "weight_bytes": sum(model.weights.values()),
        "gpus": [{"name": gpu.name, "memory_bytes": gpu.memory} for gpu in hardware.gpus(settings)],
    }


def _kind(model: Model) -> str:
    if model.merged_for:
        return f"adapter on {model.base_name}, merged because of {', '.join(model.merged_for)}"
    return f"LoRA adapter on {model.base_name}" if model.base_name else "whole model"
