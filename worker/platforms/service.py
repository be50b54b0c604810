"""A started engine as the platforms use it: warm it up, watch it, and shut it down."""

import asyncio
import concurrent.futures
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from worker.api import as_trained, audio, routes
from worker.api.asgi import together
from worker.api.gateway import Gateway, Served
from worker.engine import finished_totals
from worker.errors import RequestError, StartupError
from worker.host import process
from worker.log import logger
from worker.platforms import abilities
from worker.platforms.capacity import Capacity
from worker.settings import Settings
from worker.startup import steps
from worker.storage import files
from worker.storage.source import Source
from worker.vllm_glue import diagnosis
from worker.weights import adapter
from worker.weights.tensor_checks import TensorChecker

_T = TypeVar("_T")
_REPORT_SECONDS = 4  # For failed work to reach its callers before the process ends.
_SAMPLE_SECONDS = 5


class Service:
    def __init__(self, settings: Settings, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Boot and warm up, or raise `StartupError`."""
        self.settings = settings
        self.deadline = math.inf  # When the process has to end.
        self._refusal: RequestError | None = None
        self._cause_of_death = ""
        self._exiting = threading.Lock()
        self._booted = booted = steps.boot(settings, meanwhile)
        self._engine = engine = booted.engine
        self.model = model = booted.model
        self.loop = booted.loop
        self.model_config = engine.model_config
        served = Served(
            names=settings.served_model_name or (settings.model,),
            max_model_len=engine.max_model_len,
            tasks=engine.tasks,
            adapters=[one.name for one in model.adapters if not model.served_by_lora],
            base_name=engine.args.served_model_name[0] if model.served_by_lora else None,
            tokenizer=booted.tokenizer,
            request_fields=engine.request_fields(),
            revision=model.revision,
            pipeline_tag=model.pipeline_tag,
            training=_training(settings, booted),
            tools=abilities.tools(engine),
            pooling=abilities.pooling(settings, model, engine),
            fetch_audio=engine.fetch_audio if "transcription" in engine.tasks else None,
        )
        engine.extend_chat_defaults(as_trained.chat_defaults.get)
        self.gateway = Gateway(engine.app, settings, served, self._engine_failure)
        self._cache_saver = threading.Thread(target=booted.keep_caches, daemon=True)
        self._capacity = Capacity(engine.max_sequences, engine.kv_cache_tokens)
        self._ready = False
        self._watcher = self.submit(self._watch())
        began = time.time()
        try:
            self.submit(self._warm_up()).result()
        except RequestError as error:
            self._watcher.cancel()
            raise diagnosis.explain(error, began) from None
        booted.phases.end("warm-up")
        logger.info("Ready in %s.", booted.phases)
        logger.info(
            "Serving %s with a context of %d tokens.", served.names[0], served.max_model_len
        )
        self._ready = True
        self._cache_saver.start()

    def concurrency(self) -> int:
        return self.settings.max_concurrency or self._capacity.jobs

    def submit(self, work: Coroutine[Any, Any, _T]) -> "concurrent.futures.Future[_T]":
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def refusal(self) -> RequestError | None:
        """Why no new work can be taken, if that is so."""
        return self._refusal

    def check_adapter(self, path: str) -> tuple[str, dict[str, Any]]:
        """For an adapter that is registered at run time: its folder and its request defaults."""
        if not (folder := Path(path)).is_dir():
            message = f"src must be a folder in the container, not {path!r}."
            raise RequestError(message, param="src")
        try:
            source = Source(path, "src", folder, files.listing(folder))
            adapter.config_of(source)
            model = self.model
            base = Source(model.name, "MODEL_NAME", model.folder, files.listing(model.folder))
            TensorChecker(self.settings, base, list(model.weights)).check_adapter(
                source, alone=False
            )
            source.fetch(files.adapter_weights(source.listing))
            adapter.require_plain(source, model.tokenizer, self.settings)
            return str(source.folder), adapter.request_defaults(folder, self.settings)
        except StartupError as error:
            raise RequestError(str(error), param="src") from None

    def terminate(self, number: int) -> None:
        """Stop taking work, and fail what still runs when the grace period is over."""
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
        self._watcher.cancel()

        async def stop() -> None:
            self._engine.stop()

        if not self._cause_of_death:
            self._cache_saver.join(1)
        with contextlib.suppress(Exception):
            self.submit(stop()).result(2)
        process.stop_children()

    def _end_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)
        if self._ready:  # Before that, the failure is a failed start, which the platform reports.
            backstop = threading.Timer(seconds + 1, self.exit)
            backstop.daemon = True
            backstop.start()

    async def _watch(self) -> None:
        self._die(await self._engine.wait_for_failure(self.settings.stall_timeout))

    async def follow_request_lengths(self) -> None:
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

    async def _warm_up(self) -> None:
        """Run each path once, so that the first caller pays for no import and no kernel."""
        served = self.gateway.served
        text: Any = "Hello" if served.tokenizer else [0]
        short = {"max_tokens": 2, "ignore_eos": True}
        requests: list[tuple[str, dict[str, Any]]] = []
        if "generate" in served.tasks:
            messages = [{"role": "user", "content": text}]
            requests += [(routes.COMPLETIONS, short | {"prompt": text, "temperature": 0})]
            tokenizer = self._booted.tokenizer
            if tokenizer and tokenizer.report.template != "none":
                requests += [(routes.CHAT, short | {"messages": messages, "stream": True})]
        elif "embed" in served.tasks:
            requests += [("/v1/embeddings", {"input": text})]
        elif "classify" in served.tasks:
            requests += [("/classify", {"input": text})]

        if served.fetch_audio:
            sound = {"file": audio.silence(), "max_completion_tokens": 2}
            requests += [(audio.TRANSCRIPTIONS, sound)]

        async def send(path: str, body: dict[str, Any]) -> None:
            begin = self.gateway.call if path in audio.ROUTES else self.gateway.own_call
            try:
                async with begin("POST", path, body | {"model": served.names[0]}) as call:
                    await call.read_all()
            except RequestError as error:  # A model may well reject our sample.
                if error.status >= 500:
                    raise
                logger.debug("Warming up %s: %s", path, error)

        await together(send(path, body) for path, body in requests)
        if self._refusal:
            raise self._refusal


def _training(settings: Settings, booted: steps.Booted) -> as_trained.Training:
    defaults = {
        one.name: adapter.request_defaults(one.folder, settings) for one in booted.model.adapters
    }
    if not (tokenizer := booted.tokenizer):
        return as_trained.Training(defaults=defaults)
    special = tokenizer.special_tokens if settings.repair_model else {}
    return as_trained.Training(
        tokenizer.start_ids, tokenizer.start_text, tokenizer.turn_end, special, defaults
    )


def _unavailable(message: str) -> RequestError:
    return RequestError(message, 503, "ServiceUnavailableError")
