"""Warm up a loaded engine, watch it while the platforms use it, and shut it down."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from worker.engine import finished_totals
from worker.errors import RequestError, StartupError
from worker.host import memory, process
from worker.log import logger
from worker.model import records
from worker.platforms import capacity, probe_target, served_model, warm_up
from worker.platforms.extra_workers import ExtraWorkers
from worker.settings import Settings
from worker.startup import extras, steps
from worker.verify import held_to_record
from worker.verify.replay import Target
from worker.vllm_glue import diagnosis

_T = TypeVar("_T")
_REPORT_SECONDS = 4  # The time that errors get to reach their callers before the process ends.
_SAMPLE_SECONDS = 5


def start(
    settings: Settings, meanwhile: Callable[[], object] = lambda: None, *, replays: bool = True
) -> "Supervisor":
    """Start a worker and warm it up, or raise `StartupError`.

    `meanwhile` runs during the load. With `replays` off, training records are not replayed.
    """
    settings, others = extras.share_the_gpu(settings)
    workers = ExtraWorkers(others, _start_extra) if others else None
    if workers:
        booted = steps.boot(settings, meanwhile, after_step=workers.after_step)
    else:
        booted = steps.boot(settings, meanwhile)
    service = Supervisor(settings, booted)
    service.warm_up(replays=replays, workers=workers)
    return service


def _start_extra(settings: Settings, after_step: Callable[[str, object], object]) -> "Supervisor":
    booted = steps.boot(settings, after_step=after_step)
    # All engines write to one cache folder. The main process stores it, once none is compiling.
    service = Supervisor(settings, dataclasses.replace(booted, keep_caches=lambda: None))
    service.warm_up()
    return service


class Supervisor:
    """Watches a loaded engine, says when no work can be taken, and ends the process."""

    def __init__(self, settings: Settings, booted: steps.Booted) -> None:
        assert booted.loop
        self.settings, self.model, self.loop = settings, booted.model, booted.loop
        self.deadline = math.inf  # The `time.monotonic()` by which the process has to end.
        self._booted = booted
        self._engine = engine = booted.engine
        self.model_config = engine.model_config
        self.gateway = served_model.gateway_for(
            settings, booted.model, booted.tokenizer, engine, self._engine_failure
        )
        self.gateway.on_load = memory.scale_garbage_collection
        self._refusal: RequestError | None = None
        self._cause_of_death = ""
        self._exiting = threading.Lock()
        self._cache_saver = threading.Thread(target=booted.keep_caches, daemon=True)
        self._capacity = capacity.Capacity(engine.max_sequences, engine.kv_cache_tokens)
        self._ready = False

    def warm_up(self, *, replays: bool = True, workers: ExtraWorkers | None = None) -> None:
        """Begin to watch the engine and send it the first requests, or raise `StartupError`."""
        phases, tokenizer, served = self._booted.phases, self._booted.tokenizer, self.gateway.served
        has_template = bool(tokenizer and tokenizer.report.template != "none")
        failure = self._engine.wait_for_failure(self.settings.stall_timeout)
        self._watchers = [self.submit(self._watch(failure))]
        try:
            self.submit(served_model.check_body_validators(self.gateway, self._engine.app)).result()
            self.submit(warm_up.run(self.gateway, has_chat_template=has_template)).result()
            if replays:
                self._replay_records()
            if workers:
                served.extras = workers.wait_until_ready()
                self._watchers.append(self.submit(self._watch(workers.wait_for_failure())))
            if self._refusal:
                raise self._refusal
        except (RequestError, StartupError) as error:
            self._stop_watching()
            raise diagnosis.explain(error, phases.last_ended_at) from None
        phases.end("warm-up")
        logger.info("Ready in %s.", phases)
        name, context = served.names[0], served.max_model_len
        logger.info("Serving %s with a context of %d tokens.", name, context)
        self._ready = True
        self._cache_saver.start()

    def _replay_records(self) -> None:
        """Raise `ModelError` if the model or an adapter differs from its training record."""
        for name, path in records.found(self.settings, self.model).items():
            target, config = self.target(name), self.model_config()
            held_to_record.hold_start(self.settings, self.model, config, target, path)

    def target(self, name: str) -> Target:
        """Return the way to send probes to the model or adapter that is served as `name`."""
        return probe_target.target_for(self.gateway, self.loop, name)

    def concurrency(self) -> int:
        return self.settings.max_concurrency or self._capacity.jobs

    def submit(self, work: Coroutine[Any, Any, _T]) -> "concurrent.futures.Future[_T]":
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def refusal(self) -> RequestError | None:
        """Return the error for new requests, or None if the worker can serve them."""
        return self._refusal

    def check_adapter(self, path: str) -> tuple[str, dict[str, Any]]:
        return served_model.check_adapter(self.settings, self.model, path)

    def terminate(self, number: int) -> None:
        """Handle a signal: stop taking work, and fail what still runs after SHUTDOWN_GRACE."""
        if self._refusal:
            return
        grace = self.settings.shutdown_grace
        self._refusal = _unavailable("The worker is shutting down; send the request again.")
        late = _unavailable(
            f"The worker was stopped, and this request did not end within {grace:g} s "
            "(SHUTDOWN_GRACE); send it again."
        )
        self._end_within(grace + _REPORT_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.call_later, grace, self.gateway.fail, late)
        self.loop.call_soon_threadsafe(logger.info, "Stopping on %s.", signal.Signals(number).name)

    def exit(self, status: int = 0) -> NoReturn:
        self.stop()
        process.leave(1 if self._cause_of_death else status, self._cause_of_death)

    def stop(self) -> None:
        """Stop the engine. The caller must then end the process."""
        self._exiting.acquire()  # A second caller waits here until the process ends.
        self._stop_watching()

        async def stop() -> None:
            self._engine.stop()

        if not self._cause_of_death:
            self._cache_saver.join(1)
        with contextlib.suppress(TimeoutError):  # The processes are killed in any case.
            self.submit(stop()).exception(2)
        process.stop_children()

    def _end_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)
        # A failure before the worker is ready is a failed start, which ends the process itself.
        if self._ready:
            backstop = threading.Timer(seconds + 1, self.exit)
            backstop.daemon = True
            backstop.start()

    async def _watch(self, cause_of_failure: Awaitable[str]) -> None:
        self._die(await cause_of_failure)

    def _stop_watching(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    async def follow_request_lengths(self) -> None:
        """Keep `concurrency` in line with the lengths of the requests that the engine finishes."""
        while not self._refusal:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._capacity.observe(*finished_totals())

    def _engine_failure(self) -> RequestError | None:
        return None if self._engine.alive else self._die(self._engine.cause_of_death())

    def _die(self, cause: str) -> RequestError:
        first = not self._cause_of_death
        self._cause_of_death = self._cause_of_death or cause
        self._refusal = RequestError(self._cause_of_death, 503, "EngineDeadError")
        if first:
            self.gateway.fail(self._refusal)
            self._end_within(_REPORT_SECONDS)
        return self._refusal


def _unavailable(message: str) -> RequestError:
    return RequestError(message, 503, "ServiceUnavailableError")
