"""Run the steps of a start, from settings to a loaded engine.

The commands `check` and `prepare` run the same steps, but stop before the engine loads.
"""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from worker.config import table
from worker.engine import Engine
from worker.host import environment, hardware
from worker.log import logger
from worker.model.resolve import NO_LORA_LAYERS, Model
from worker.settings import Settings
from worker.startup import loading, preparation
from worker.startup.deadline import Deadline
from worker.startup.phases import Phases
from worker.storage.compile_cache import EngineCache
from worker.tokenizer import Tokenizer
from worker.vllm_glue import cpu_tuning, diagnosis, dry_load, engine_options, registry, vllm_config

Purpose = Literal["serve", "check", "prepare"]


@dataclass(frozen=True)
class Booted:
    """The model, the engine and the other results of `boot`."""

    model: Model
    tokenizer: Tokenizer | None
    engine: Engine
    # The engine's event loop. None unless the purpose of the start was "serve".
    loop: asyncio.AbstractEventLoop | None
    phases: Phases
    keep_caches: Callable[[], None]  # Stores what vLLM compiled. Call it once the engine is warm.


def boot(
    settings: Settings,
    meanwhile: Callable[[], object] = lambda: None,
    *,
    purpose: Purpose = "serve",
    after_step: Callable[[str, object], object] = lambda step, result: None,
) -> Booted:
    """Run the steps of a start and return their results, or raise `StartupError`.

    `meanwhile` runs while the weights load. `after_step` gets each step's name and its result. Two
    failures are retried, once each: a fork that CUDA refuses, and an adapter that vLLM's LoRA
    cannot apply. The deadline starts with the first load and covers the retries.
    """
    phases, serving = Phases(), purpose == "serve"

    def done(step: str, result: object = None) -> None:
        phases.end(step)
        after_step(step, result)

    if serving:
        hardware.require_device(settings)
    cache_root = environment.export(settings)
    done("settings")

    must_merge, spawn, deadline = "", False, None
    while True:
        # A child process finds the model. Once we have checked that the model fits, the child
        # downloads it while we import vLLM.
        preparer = preparation.fork(
            settings,
            cache_root,
            read_ahead=serving,
            refresh=purpose == "prepare",
            must_merge=must_merge,
            fetch=purpose != "check",
        )
        model = preparation.receive_model(preparer, deadline)
        done("checks", model)
        engine_options.require_fit(settings, model)
        preparer.pipe.send("proceed")
        to_touch = cpu_tuning.engine_bytes(settings, model) if serving else 0
        release_memory = cpu_tuning.start(to_touch)

        engine = loop = None
        try:
            vllm_config.import_libraries(settings, use_gpu=serving)
            if serving:
                registry.inspect_in_a_fork(model.config.get("architectures") or ())
            else:
                registry.inspect_models_here()
            done("imports")

            model = preparation.receive_model(preparer, deadline)
            caches = EngineCache(settings, cache_root, model)
            keep_caches = functools.partial(caches.publish, caches.contents())
            done("weights", model)

            # `for_model` runs the steps "config", "tensors", "tokenizer" and "parsers".
            engine = Engine.for_model(settings, model, serving, spawn=spawn, after_step=done)

            if serving:
                deadline = deadline or Deadline(settings)
                loop = loading.load_engine(engine, deadline, release_memory, meanwhile)
                done("engine")
                loading.build_app(engine, loop, deadline)
                done("app")
            return Booted(model, engine.tokenizer, engine, loop, phases, keep_caches)

        except Exception as error:
            failure = diagnosis.explain(error, since=phases.last_ended_at)
            needs_merge = isinstance(error, dry_load.NeedsMergeError)
        release_memory()
        if engine:
            engine.stop()
            needs_merge = model.served_by_lora and bool(diagnosis.NO_LORA.search(failure.cause))
        fork_failed = engine and engine.forks and diagnosis.FORK_BROKE_CUDA.search(failure.cause)
        if fork_failed and not spawn:
            logger.warning("%s Starting once more, with spawn.", failure.cause)
            spawn = True
        elif needs_merge and not must_merge:
            logger.warning("%s Merging the adapter instead.", failure.cause)
            must_merge = NO_LORA_LAYERS
        else:
            raise failure


def announce(settings: Settings) -> None:
    """Log the settings, and warn about those that have no effect and about an unsupported vLLM."""
    logger.setLevel(settings.log_level)
    for line in settings.describe():
        logger.info("Setting %s", line)
    for warning in settings.warnings:
        logger.warning("%s", warning)
    for script in (*settings.model_dir.glob("model.py"), *settings.model_dir.glob("*/model.py")):
        logger.warning("The handlers in %s are not run.", script)
    oldest, newest = table.SUPPORTED_VLLM
    if not oldest <= table.vllm_release() <= newest:
        message = "vLLM %s is outside the supported range, %d.%d to %d.%d."
        logger.warning(message, table.vllm_version(), *oldest, *newest)
