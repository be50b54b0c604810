"""The start-up sequence, each phase timed.

The engine lives on an event loop with a thread of its own, because its tasks are bound to the loop
that built it, and RunPod's SDK makes and closes loops of its own on the main thread.
"""

import asyncio
import functools
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from worker import diagnosis, engine, environment, flags, hardware, prefault, tokenizer, trust
from worker.config import table
from worker.engine import Engine
from worker.errors import StartupError
from worker.log import logger
from worker.model.background import Preparation
from worker.model.engine_cache import EngineCache
from worker.model.resolve import Model
from worker.settings import Settings
from worker.tokenizer import Tokenizer


class Phases:
    """Seconds per phase, counted from the start of the process."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        # Both clocks count from the machine's boot.
        started = psutil.Process().create_time() - psutil.boot_time()
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
        self._last = time.monotonic() - (age if 0 <= age < 60 else 0)

    def end(self, name: str) -> None:
        now = time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0) + now - self._last
        self._last = now

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.1f} s ({parts})"


@dataclass(frozen=True)
class Booted:
    model: Model
    tokenizer: Tokenizer | None
    engine: Engine
    loop: asyncio.AbstractEventLoop
    phases: Phases
    keep_caches: Callable[[], None]  # To call once the engine is warm.


def announce(settings: Settings) -> None:
    logger.setLevel(settings.log_level)
    for line in settings.describe():
        logger.info("Setting %s", line)
    for warning in settings.warnings:
        logger.warning("%s", warning)
    if (settings.model_dir / "model.py").is_file():
        logger.warning("The handlers in %s are not run.", settings.model_dir / "model.py")
    if release := re.match(r"(\d+)\.(\d+)", table.vllm_version() or ""):
        oldest, newest = table.SUPPORTED_VLLM
        if not oldest <= (int(release[1]), int(release[2])) <= newest:
            logger.warning(
                "vLLM %s is outside the supported range, %d.%d to %d.%d.",
                table.vllm_version(),
                *oldest,
                *newest,
            )


def boot(settings: Settings, meanwhile: Callable[[], object]) -> Booted:
    """Start the engine, or raise `StartupError`. `meanwhile` runs while the weights load."""
    phases = Phases()
    hardware.require_device(settings)
    cache_root = environment.export(settings)
    phases.end("settings")
    preparation = Preparation(settings, cache_root)
    model = preparation.plan()
    flags.require_fit(settings, model)
    preparation.proceed()
    release = prefault.start(prefault.engine_bytes(settings, model))
    phases.end("checks")
    try:
        engine.import_vllm()
        trust.forbid_prompts(settings.trust_remote_code)
        engine.guard_media(settings.allowed_media_networks)
    except Exception as error:
        raise diagnosis.explain(error, time.time()) from error
    phases.end("imports")
    loop = _start_loop()
    load = functools.partial(_load, loop=loop, release_memory=release, meanwhile=meanwhile)

    while True:
        model = preparation.finish()
        engine_cache = EngineCache(settings, cache_root, model)
        cached = engine_cache.contents()
        phases.end("weights")
        try:
            started, loaded = _start_or_respawn(settings, model, loop, phases, load)
        except StartupError as error:
            if not (model.served_by_lora and diagnosis.NO_LORA.search(error.cause)):
                raise
            logger.warning("%s Merging the adapter instead.", error.cause)
            preparation = Preparation(
                settings, cache_root, must_merge="layers without LoRA in vLLM"
            )
            preparation.plan()
            preparation.proceed()
        else:
            break
    return Booted(model, loaded, started, loop, phases, lambda: engine_cache.publish(cached))


def _start_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="engine", daemon=True).start()
    return loop


def _start_or_respawn(
    settings: Settings,
    model: Model,
    loop: asyncio.AbstractEventLoop,
    phases: Phases,
    load: Callable[[Engine, Tokenizer | None], None],
) -> tuple[Engine, Tokenizer | None]:
    while True:
        since = time.time()
        started = None
        try:
            started = Engine(flags.arguments(flags.options(settings, model)))
            started.configure()
            phases.end("config")
            config = started.config.model_config
            loaded = tokenizer.load(
                settings, config, started.args.chat_template, config.get_vocab_size()
            )
            phases.end("tokenizer")
            load(started, loaded)
            phases.end("engine")
            asyncio.run_coroutine_threadsafe(started.build_app(), loop).result()
            phases.end("app")
            return started, loaded
        except Exception as error:
            failure = diagnosis.explain(error, since)
            if started:
                started.stop()
            if not (started and started.forks and diagnosis.FORK_BROKE_CUDA.search(failure.cause)):
                raise failure from error
            logger.warning("%s Starting once more, with spawn.", failure.cause)
            started.use_spawn()


def _load(
    started: Engine,
    loaded: Tokenizer | None,
    loop: asyncio.AbstractEventLoop,
    release_memory: Callable[[], None],
    meanwhile: Callable[[], object],
) -> None:
    """This thread idles until the engine's process exists, so it holds no lock at the fork."""
    free = threading.Event()
    if not started.forks:
        free.set()
    elif started.config.parallel_config.data_parallel_size == 1:
        os.register_at_fork(after_in_parent=free.set)
    else:  # More forks follow, so this thread idles to the end.
        release_memory()
    loading = asyncio.run_coroutine_threadsafe(started.load(), loop)
    loading.add_done_callback(lambda _: free.set())
    free.wait()
    release_memory()
    if not (loading.done() and loading.exception()):
        engine.import_app()
        meanwhile()
        if started.forks:  # Else the loop's thread may still be using the tokenizer.
            started.rehearse_app()
            if loaded:
                loaded.warm_up()
    loading.result()
