"""`check` and `prepare`: the steps of a start that need no GPU, taken ahead of time."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from worker import diagnosis, engine, environment, flags, hardware, tokenizer, trust
from worker.config import layers
from worker.errors import StartupError, gib
from worker.log import logger, mask
from worker.model import cache
from worker.model.background import Preparation
from worker.model.engine_cache import EngineCache
from worker.model.resolve import Model
from worker.settings import Settings
from worker.tokenizer_checks import Report

# What decides which files a start needs, and so has to stay with a baked model.
_BAKED = """model revision tokenizer tokenizer_revision base_model base_model_revision merge_adapter
    trust_remote_code lora_modules dtype quantization load_format""".split()


def check(load_settings: Callable[[], Settings]) -> dict[str, Any]:
    """The report, as far as the first fault. No weights are downloaded."""
    report: dict[str, Any] = {"ok": False}
    try:
        settings = load_settings()
        report |= {"settings": settings.describe(), "warnings": list(settings.warnings)}
        model = Preparation(settings, environment.export(settings)).plan()
        gpus = hardware.gpus(settings)
        report |= {
            "model": model.name,
            "revision": model.revision,
            "kind": _kind(model),
            "architectures": model.config.get("architectures") or [],
            "adapters": [{"name": one.name, "rank": one.rank} for one in model.adapters],
            "weight_bytes": sum(model.weights.values()),
            "gpus": [{"name": gpu.name, "memory_bytes": gpu.memory} for gpu in gpus],
        }
        flags.require_fit(settings, model)
        _import_without_gpu(settings)
        # A merge resizes the embedding matrix to what the adapter's weights hold.
        runner, checked = _confirm(settings, model, check_rows=not model.merged_for)
        report["runner"] = runner
        report["tokenizer"] = checked and {"class": checked.name, "size": checked.size}
        report["chat_template"] = checked.template if checked else "none"
        report["warnings"] += checked.faults + checked.doubts if checked else []
        report["ok"] = True
    except StartupError as error:
        report["error"] = {"cause": mask(error.cause), "remedy": error.remedy}
    return report


def readable(report: dict[str, Any]) -> str:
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
        rows += [
            ("Tokenizer", f"{found['class']}, {found['size']} tokens" if found else "none"),
            ("Template", report["chat_template"]),
        ]
    rows += [("Warning", line) for line in report.get("warnings", ())]
    if report["ok"]:
        rows.append(("Result", "OK"))
    else:
        rows += [("Problem", report["error"]["cause"]), ("Remedy", report["error"]["remedy"])]
    return "\n".join(f"{label:<10} {text}".rstrip() for label, text in rows if text)


def prepare(settings: Settings, *, bake: bool) -> None:
    """Download, merge and fill vLLM's model registry. `bake` keeps it all in the image."""
    if bake:
        baked = settings.baked_dir
        baked.mkdir(parents=True, exist_ok=True)
        settings = settings.model_copy(update={"cache_dir": baked, "download_dir": baked / "hub"})
    cache_root = environment.export(settings)
    preparation = Preparation(settings, cache_root, read_ahead=False, refresh=True)
    flags.require_fit(settings, preparation.plan())
    preparation.proceed()
    model = preparation.finish()
    _import_without_gpu(settings)
    engine_cache = EngineCache(settings, cache_root, model)
    before = engine_cache.contents()
    _confirm(settings, model, check_rows=True)
    engine_cache.publish(before)
    if bake:
        _bake(settings)
    logger.info("Prepared %s in %s.", model.name, model.folder)


def _kind(model: Model) -> str:
    if model.merged_for:
        return f"adapter on {model.base_name}, merged because of {', '.join(model.merged_for)}"
    return f"LoRA adapter on {model.base_name}" if model.base_name else "whole model"


def _import_without_gpu(settings: Settings) -> None:
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # Else the CUDA build cannot make its parser.
    engine.import_vllm()
    engine.inspect_models_here()
    trust.forbid_prompts(settings.trust_remote_code)


def _confirm(settings: Settings, model: Model, *, check_rows: bool) -> tuple[str, Report | None]:
    """Have vLLM parse the settings and the model's config, and load the tokenizer."""
    began = time.time()
    try:
        parsed = engine.Engine(flags.arguments(flags.options(settings, model)))
        config = parsed.model_config()
        rows = config.get_vocab_size() if check_rows else None
        loaded = tokenizer.load(settings, config, parsed.args.chat_template, rows)
    except Exception as error:
        raise diagnosis.explain(error, began) from error
    return config.runner_type, loaded.report if loaded else None


def _bake(settings: Settings) -> None:
    values = {}
    for name in _BAKED:
        if name in settings.origins:
            values[name.upper()] = getattr(settings, name, settings.engine.get(name))
    content = {"format": layers.BAKED_FORMAT, "settings": values}
    cache.write_atomically(
        settings.baked_dir / layers.BAKED_FILE, json.dumps(content, default=vars)
    )
