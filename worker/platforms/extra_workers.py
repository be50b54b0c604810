"""Start the processes of EXTRA_MODELS, and watch them from the worker's main process."""

import asyncio
import functools
from dataclasses import dataclass

from worker import extra_models
from worker.api.extras import Extra
from worker.api.link import Link
from worker.engine import import_app
from worker.host import child, process
from worker.platforms import extra_worker
from worker.settings import Settings
from worker.startup import extras

_TICK_SECONDS = 0.2


@dataclass
class _Worker:
    settings: Settings
    link: Link
    child: child.Child
    is_loaded: bool = False


class ExtraWorkers:
    def __init__(self, settings: list[Settings], start: extra_worker.Start) -> None:
        self._settings, self._start = settings, start
        self._workers: list[_Worker] = []

    def after_step(self, step: str, _: object) -> None:
        """Follow the start of the main model, whose steps may be repeated.

        The extra models load at the same time as each other. The main model's engine waits for
        them, because it measures the GPU's free memory to size its KV cache.
        """
        if step == "imports" and self._settings and not self._workers:
            import_app()  # Before the forks, so that they share it.
            for settings in self._settings:
                run = functools.partial(extra_worker.run, settings, self._start, link := Link())
                self._workers.append(_Worker(settings, link, extras.fork(settings, run)))
        elif step == "parsers":
            for worker in self._workers:
                with extra_models.blamed(worker.settings):
                    worker.is_loaded = worker.is_loaded or bool(extras.receive(worker.child))

    def wait_until_ready(self) -> list[Extra]:
        """Return the models once all take requests, or raise the `StartupError` of one."""
        ready = []
        for worker in self._workers:
            with extra_models.blamed(worker.settings):
                # A model whose start was retried has said twice that it is loaded.
                while (message := extras.receive(worker.child)) == extra_worker.LOADED:
                    pass
            ready.append(Extra(worker.link, *message))
        return ready

    async def wait_for_failure(self) -> str:
        """Wait until a model's engine or process dies or hangs. Returns the cause."""
        silent_ticks = [0] * len(self._workers)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for index, worker in enumerate(self._workers):
                silent_ticks[index] = 0 if worker.child.pipe.poll() else silent_ticks[index] + 1
                cause = _cause_of_death(worker.child)
                if silent_ticks[index] * _TICK_SECONDS > (limit := worker.settings.stall_timeout):
                    cause = f"Its process made no progress for {limit:g} s (STALL_TIMEOUT)."
                if cause:
                    return f"{extra_models.name_of(worker.settings)} (EXTRA_MODELS): {cause}"


def _cause_of_death(worker: child.Child) -> str | None:
    """Read the heartbeats that have arrived. Returns None if the model is alive."""
    try:
        while worker.pipe.poll():
            if cause := worker.pipe.recv():
                return str(cause)
    except (EOFError, ConnectionError):
        worker.process.join(1)
        return f"Its process {process.ending(worker.process)}."
    return None
