"""`llm-worker verify`: does the worker, as configured, answer as transformers and peft do?"""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TextIO

from worker import terminal
from worker.errors import ModelError, StartupError
from worker.host import process
from worker.log import logger, mask
from worker.platforms.service import start
from worker.settings import Settings
from worker.verify import findings, generation, probes
from worker.verify.reference import Reference
from worker.verify.vectors import Pooling

# The settings that can change the model's numbers, and those that can change a prompt's ids.
_CHANGE_NUMBERS = """hf_overrides rope_scaling rope_factor hf_config_path model_impl load_format
    pooler_config convert logits_processors logprobs_mode disable_sliding_window""".split()
_CHANGE_PROMPTS = """chat_template tokenizer tokenizer_mode default_chat_template_kwargs
    chat_template_content_format""".split()


def run(load_settings: Callable[[], Settings], options: argparse.Namespace) -> NoReturn:
    stdout = process.reserve_stdout()
    report: dict[str, Any] = {"ok": False, "probes": [], "notes": []}
    try:
        prompts = probes.read(Path(options.prompts)) if options.prompts else []
        verify(load_settings(), prompts, report)
    except StartupError as error:
        report["error"] = {"cause": mask(error.cause), "remedy": error.remedy}
    process.stop_children()  # Stop them before printing, so that the report comes last.
    if options.json:
        print(json.dumps(report, indent=2), file=stdout, flush=True)
    else:
        _print(report, stdout)
    process.leave(0 if report["ok"] else 1)


def verify(settings: Settings, prompts: list[Any], report: dict[str, Any]) -> None:
    """Compare the worker's answers with those of transformers, and write the results to `report`.

    The engine stops before transformers loads the model, so one GPU is enough.
    """
    service = start(settings)
    served, criteria = service.gateway.served, _criteria(settings, service.model_config())
    report |= {"model": served.names[0], "dtype": criteria.dtype, "quantized": criteria.quantized}

    def post(name: str, path: str, body: dict[str, Any]) -> Any:
        return service.submit(service.gateway.json("POST", path, body | {"model": name})).result()

    kinds: dict[str, Callable[..., generation.Generation | Pooling]] = {
        "generate": generation.Generation,
        "embed": functools.partial(Pooling, embeds=True),
        "classify": functools.partial(Pooling, embeds=False),
    }
    if not (task := next((task for task in kinds if task in served.tasks), None)):
        raise ModelError(f"verify has no probes for the task {', '.join(served.tasks)}.")
    try:
        runs = []
        for name in (served.names[0], *served.adapters):
            reference = Reference(settings, criteria.dtype, name)
            comparison = kinds[task](functools.partial(post, name), reference, criteria)
            comparison.ask(prompts)
            runs.append((name, reference, comparison))
        service.stop()
        for name, reference, comparison in runs:
            logger.info("Running %s through transformers.", name)
            found = comparison.compare()
            report["probes"] += [{"model": name} | dataclasses.asdict(one) for one in found]
            report["notes"] = list(dict.fromkeys([*report["notes"], *reference.notes]))
    except Exception as error:
        logger.debug("The reference failed.", exc_info=True)
        reason = error.cause if isinstance(error, StartupError) else process.describe(error)
        raise ModelError(
            f"There is no reference to compare with: {' '.join(reason.split())[:500]}",
            "verify needs a model that the installed transformers can run from its own files.",
        ) from None
    report["ok"] = all(one["ok"] for one in report["probes"])
    if criteria.quantized:
        drifts = [one["difference"] for one in report["probes"] if one["difference"] is not None]
        report["drift"] = max(drifts, default=None)


def _criteria(settings: Settings, model_config: Any) -> findings.Criteria:
    def causes(names: list[str]) -> str:
        """Return a likely cause that lists the settings in `names` that the user has set."""
        given = {path.partition(".")[0]: origin for path, origin in settings.origins.items()}
        found = [given[name] for name in names if name in given]
        return f"{', '.join(found)} differs from the model's own" if found else ""

    cache_dtype = settings.engine.get("kv_cache_dtype", "auto")
    dtype = str(model_config.dtype).removeprefix("torch.")
    quantized_cache = cache_dtype not in ("auto", "bfloat16", "float16")
    quantized = bool(model_config.quantization) or quantized_cache
    return findings.Criteria(dtype, quantized, causes(_CHANGE_NUMBERS), causes(_CHANGE_PROMPTS))


def _print(report: dict[str, Any], file: TextIO) -> None:
    several = len({one["model"] for one in report["probes"]}) > 1
    rows = [
        (
            f"{one['model']}: {one['probe']}" if several else one["probe"],
            "ok" if one["ok"] else "DIFFERS",
            "" if one["difference"] is None else f"{one['difference']:.2g}",
            one["first_difference"],
            one["cause"],
        )
        for one in report["probes"]
    ]
    if rows:
        header = ("Probe", "Result", "Difference", "First difference", "Likely cause")
        width = 3 if report["ok"] else 5
        terminal.table([row[:width] for row in rows], header[:width], file=file)
    lines = list(report["notes"])
    if error := report.get("error"):
        lines.append(f"Not verified: {error['cause']} {error['remedy']}".strip())
    elif report["ok"] and report.get("drift") is not None:
        drift = f"{report['drift']:.2g}"
        lines.append(f"Prompts and ends agree. The model is quantized, and drifts by {drift}.")
    else:
        verb = "answers" if report["ok"] else "does NOT answer"
        lines.append(f"In {report['dtype']}, the worker {verb} as the model does in transformers.")
    print("\n".join(lines), file=file, flush=True)
