"""The start, as a list of named steps. `check` and `prepare` run the first of them.

The engine lives on an event loop with a thread of its own, because its tasks are bound to the loop
that built it, and RunPod's SDK makes and closes loops of its own on the main thread.
"""

import asyncio
import concurrent.futures
import functools
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from worker.config import table
from worker.engine import Engine, import_app
from worker.errors import HostError
from worker.host import environment, hardware, process
from worker.log import logger
from worker.model.resolve import NO_LORA_LAYERS, Model
from worker.settings import Settings
from worker.startup.phases import Phases
from worker.startup.preparation import Preparation
from worker.storage.compile_cache import EngineCache
from worker.tokenizer import Tokenizer
from worker.vllm_glue import cpu_tuning, diagnosis, dry_load, engine_options, vllm_config

Purpose = Literal["serve", "check", "prepare"]
_STARTUP_SECONDS = 3600


class Start:
    """One start. Each step is a method, and leaves here what later steps need."""

    model: Model
    engine: Engine
    tokenizer: Tokenizer | None

    def __init__(
        self, settings: Settings, purpose: Purpose, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        """`meanwhile` runs while the weights load."""
        self.settings = settings
        self.phases = Phases()
        self._purpose = purpose
        self._meanwhile = meanwhile
        self._must_merge = ""
        self._release_memory: Callable[[], None] = lambda: None

    def run(self, until: str = "app") -> None:
        """Take the steps up to this one, or raise `StartupError`."""
        steps = {
            "settings": self._export_settings,
            "checks": self._check_small_files,
            "imports": self._import_vllm,
            "weights": self._wait_for_weights,
            "config": self._configure_engine,
            "tensors": self._try_tensors_in_vllm,
            "tokenizer": self._load_tokenizer,
            "parsers": self._choose_parsers,
            "engine": self._load_engine,
            "app": self._build_app,
        }
        names, position = list(steps), 0
        while position <= names.index(until):
            began = time.time()
            try:
                steps[names[position]]()
            except Exception as error:
                if position < names.index("imports"):  # Not vLLM's error.
                    raise
                position = names.index(self._step_to_retry_from(error, began))
            else:
                self.phases.end(names[position])
                position += 1

    def _step_to_retry_from(self, error: Exception, began: float) -> str:
        """Change what can be changed about this failure. Each change is possible only once."""
        failure = diagnosis.explain(error, began)
        no_lora = isinstance(error, dry_load.NeedsMergeError)
        if self._purpose == "serve" and hasattr(self, "engine"):
            self.engine.stop()
            if self.engine.forks and diagnosis.FORK_BROKE_CUDA.search(failure.cause):
                logger.warning("%s Starting once more, with spawn.", failure.cause)
                self.engine.use_spawn()
                return "config"
            no_lora |= self.model.served_by_lora and bool(diagnosis.NO_LORA.search(failure.cause))
        if no_lora:
            logger.warning("%s Merging the adapter instead.", failure.cause)
            self._must_merge = NO_LORA_LAYERS
            return "checks"
        raise failure

    def _export_settings(self) -> None:
        if self._purpose == "serve":
            hardware.require_device(self.settings)
        self._cache_root = environment.export(self.settings)

    def _check_small_files(self) -> None:
        self._preparation = Preparation(
            self.settings,
            self._cache_root,
            read_ahead=self._purpose == "serve",
            refresh=self._purpose == "prepare",
            must_merge=self._must_merge,
            fetch=self._purpose != "check",
        )
        self.model = self._preparation.plan()
        engine_options.require_fit(self.settings, self.model)
        self._preparation.proceed()
        if self._purpose == "serve":
            size = cpu_tuning.engine_bytes(self.settings, self.model)
            self._release_memory = cpu_tuning.start(size)

    def _import_vllm(self) -> None:
        if self._purpose != "serve":
            environment.use_no_gpu()
        vllm_config.import_vllm()
        if self._purpose == "serve":
            vllm_config.inspect_in_a_fork(self.model.config.get("architectures") or ())
        else:
            vllm_config.inspect_models_here()

    def _wait_for_weights(self) -> None:
        self.model = self._preparation.finish()
        if self._purpose != "check":
            cache = EngineCache(self.settings, self._cache_root, self.model)
            self.keep_caches = functools.partial(cache.publish, cache.contents())

    def _configure_engine(self) -> None:
        for_serving = self._purpose == "serve"
        self.engine = Engine.from_settings(self.settings, self.model, for_serving=for_serving)
        self.engine.model_config()

    def _try_tensors_in_vllm(self) -> None:
        dry_load.check(self.settings, self.model, starts=self._purpose == "serve")

    def _load_tokenizer(self) -> None:
        self.tokenizer = self.engine.tokenizer

    def _choose_parsers(self) -> None:
        self.parsers = self.engine.parsers

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        import uvloop

        loop = uvloop.new_event_loop()
        threading.Thread(target=loop.run_forever, name="engine", daemon=True).start()
        return loop

    def _load_engine(self) -> None:
        """This thread idles until the engine's process exists, so it holds no lock at the fork."""
        self._deadline = time.monotonic() + self._timeout
        engine, forked = self.engine, threading.Event()
        if not engine.forks:
            forked.set()
        elif engine.config.parallel_config.data_parallel_size == 1:
            os.register_at_fork(after_in_parent=forked.set)
        else:  # More forks follow, so this thread idles to the end.
            self._release_memory()
        loading = asyncio.run_coroutine_threadsafe(engine.load(), self.loop)
        loading.add_done_callback(lambda _: forked.set())
        if not forked.wait(self._timeout):
            self._await(loading, "starting its processes")
        self._release_memory()
        if not (loading.done() and loading.exception()):
            import_app()
            self._meanwhile()
            if engine.forks:  # Else the loop's thread may still be using the tokenizer.
                engine.warm_app_caches()
                if self.tokenizer:
                    self.tokenizer.warm_up()
        self._await(loading, "loading, compiling or warming up the model")

    def _build_app(self) -> None:
        building = asyncio.run_coroutine_threadsafe(self.engine.build_app(), self.loop)
        self._await(building, "building its app")

    @property
    def _timeout(self) -> int:
        return self.settings.startup_timeout or _STARTUP_SECONDS

    def _await(self, work: concurrent.futures.Future[None], doing: str) -> None:
        """vLLM itself waits for its engine without a limit, so a hung load would bill for ever."""
        if concurrent.futures.wait([work], self._deadline - time.monotonic()).not_done:
            process.stop_children()
            name = self.settings.variable("startup_timeout")
            raise HostError(
                f"vLLM was still {doing} after {self._timeout} s.",
                f"Raise {name} if the model needs longer; else another host may work.",
            )
        work.result()


@dataclass(frozen=True)
class Booted:
    model: Model
    tokenizer: Tokenizer | None
    engine: Engine
    loop: asyncio.AbstractEventLoop
    phases: Phases
    keep_caches: Callable[[], None]  # To call once the engine is warm.


def boot(settings: Settings, meanwhile: Callable[[], object]) -> Booted:
    """Take every step."""
    (done := Start(settings, "serve", meanwhile)).run()
    return Booted(done.model, done.tokenizer, done.engine, done.loop, done.phases, done.keep_caches)


def announce(settings: Settings) -> None:
    logger.setLevel(settings.log_level)
    for line in settings.describe():
        logger.info("Setting %s", line)
    for warning in settings.warnings:
        logger.warning("%s", warning)
    for script in (*settings.model_dir.glob("model.py"), *settings.model_dir.glob("*/model.py")):
        logger.warning("The handlers in %s are not run.", script)
    if release := re.match(r"(\d+)\.(\d+)", table.vllm_version() or ""):
        oldest, newest = table.SUPPORTED_VLLM
        if not oldest <= (int(release[1]), int(release[2])) <= newest:
            logger.warning(
                "vLLM %s is outside the supported range, %d.%d to %d.%d.",
                table.vllm_version(),
                *oldest,
                *newest,
            )
