"""`llm-worker plan`: say which GPUs the model fits on, without downloading its weights."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from worker import log, terminal
from worker.errors import StartupError, gib
from worker.log import logger, mask
from worker.settings import Settings
from worker.sizing import rentals

_TITLES = {"runpod": "RunPod", "sagemaker": "SageMaker", None: "Your own machine"}


def main(options: argparse.Namespace, flags: Sequence[str]) -> NoReturn:
    log.configure()
    try:
        settings = Settings(flags)
        logger.setLevel(settings.log_level if "log_level" in settings.origins else "WARNING")
        for warning in settings.warnings:
            logger.warning("%s", warning)
        found = rentals.options(
            settings, gpu=options.gpu, count=options.gpu_count, context=options.context
        )
    except StartupError as error:
        if options.json:
            problem = {"cause": mask(error.cause), "remedy": error.remedy}
            print(json.dumps({"options": [], "error": problem}, indent=2))
        sys.exit(f"Cannot plan: {mask(str(error))}")
    if options.json:
        listed = [dataclasses.asdict(option) for option in found]
        print(json.dumps({"model": settings.model, "options": listed}, indent=2))
    else:
        print(f"{settings.model}: {gib(found[0].disk_bytes)} on disk")
        for platform, title in _TITLES.items():
            if offered := [option for option in found if option.platform == platform]:
                print(f"\n{title}")
                _show(offered, every_count=bool(options.gpu))
    sys.exit(0)


def _show(offered: Sequence[rentals.Option], every_count: bool) -> None:
    """Print the GPU choices that the model fits on, and why the next smaller one is too small."""
    fitting = [option for option in offered if option.fits]
    if not fitting:
        last = offered[-1]
        print(f"No safe fit, even on {last.label}: {last.reason}.")
        return
    fewest = {option.gpu: option.count for option in reversed(fitting)}
    rows = [
        (
            option.instance_type or option.pool or "",
            f"{option.count} x {option.gpu}",
            f"{option.longest_context:,}",
            f"{option.sequences:,.1f} of {option.max_model_len:,}" if option.sequences else "-",
            f"{option.kv_cache_tokens:,}",
            " ".join(f"{name}={value}" for name, value in option.variables.items()),
        )
        for option in fitting
        if every_count or option.count == fewest[option.gpu]
    ]
    terminal.table(rows, ("Rent", "GPUs", "Longest context", "Sequences", "KV tokens", "Set"))
    if fitting[0].smaller:
        print(f"The next smaller, {fitting[0].smaller}.")
