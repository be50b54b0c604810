"""RunPod's queue, through the SDK's public entry point."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from worker.api.dialects import job
from worker.errors import RequestError, StartupError
from worker.host import environment, process
from worker.log import logger, mask
from worker.platforms.capacity import worth_changing
from worker.platforms.service import Service
from worker.settings import Settings

Handler = Callable[[dict[str, Any]], AsyncGenerator[Any, None]]
_END = object()
_IDLE_CHECK_SECONDS = 0.002


def run(settings: Settings, sdk_arguments: Sequence[str]) -> NoReturn:
    service = Service(settings, meanwhile=import_sdk)
    logger.info("Taking up to %d jobs at once.", service.concurrency())
    if not settings.max_concurrency:
        service.submit(service.follow_request_lengths())
    intake = Intake(
        service.concurrency,
        closed=lambda: service.refusal() is not None,
        deadline=lambda: service.deadline,
        on_signal=service.terminate,
    )
    intake.run(handler_for(service), sdk_arguments)
    service.exit()


def fail_jobs(error: StartupError, seconds: float) -> None:
    """Tell waiting jobs why this worker cannot serve; otherwise they would wait for a day."""
    process.stop_children()
    import_sdk()
    logger.error("%s Failing jobs with this for %g s.", error, seconds)
    closes = time.monotonic() + seconds

    def close(_: int) -> None:
        nonlocal closes
        closes = time.monotonic()

    async def handler(given: dict[str, Any]) -> AsyncGenerator[Any, None]:
        for output in job.refusal(given.get("input"), startup_failure(error)):
            yield output

    Intake(lambda: 64, lambda: time.monotonic() > closes, lambda: closes + 3, close).run(
        handler, ()
    )


def startup_failure(error: StartupError) -> RequestError:
    return RequestError(f"The worker cannot start: {mask(str(error))}", 500, type(error).__name__)


def handler_for(service: Service) -> Handler:
    """A handler for the SDK's loop that pulls each output from the engine's."""

    async def handler(given: dict[str, Any]) -> AsyncGenerator[Any, None]:
        if refusal := service.refusal():
            for output in job.refusal(given.get("input"), refusal):
                yield output
            return
        outputs = job.run(service.gateway, given.get("input"))
        turn = asyncio.Lock()  # A generator cannot be closed in the middle of a step.

        async def step() -> Any:
            async with turn:
                return await anext(outputs, _END)

        async def close() -> None:
            async with turn:
                await outputs.aclose()

        # The SDK cancels a job's task without closing our generator, so the task is what we watch.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: service.submit(close()))
        while (output := await asyncio.wrap_future(service.submit(step()))) is not _END:
            yield output

    return handler


def import_sdk() -> None:
    environment.export_for_runpod()
    with contextlib.suppress(OSError):  # runpod 1.10 would count a killed worker's jobs for ever.
        Path(".runpod_jobs.pkl").unlink()
    import runpod  # noqa: F401


class Intake:
    """Runs the SDK's job loop, and ends it without stranding a job.

    The SDK's own shutdown stops running jobs while its long poll is still open, so a job that
    arrives then is never answered. Here the loop keeps running until no job is left, and is then
    cancelled, which closes the poll.
    """

    def __init__(
        self,
        wanted: Callable[[], int],
        closed: Callable[[], bool],
        deadline: Callable[[], float],
        on_signal: Callable[[int], None],
    ) -> None:
        self._wanted = wanted
        self._concurrency = wanted()
        self._closed = closed
        self._deadline = deadline
        self._on_signal = on_signal
        self._watcher: asyncio.Task[None] | None = None

    def run(self, handler: Handler, sdk_arguments: Sequence[str]) -> None:
        import runpod

        # After each socket call the SDK's thread waits this long for the interpreter lock.
        sys.setswitchinterval(0.0005)
        sys.argv[1:] = sdk_arguments
        config = {
            "handler": handler,
            "concurrency_modifier": self._concurrency_now,
            "return_aggregate_stream": True,
        }
        with contextlib.suppress(asyncio.CancelledError):
            runpod.serverless.start(config)

    def _concurrency_now(self, current: int) -> int:
        """The SDK calls this before each poll, from its polling task."""
        if self._watcher is None:
            process.on_stop_signal(self._on_signal)  # The SDK has just installed its own handlers.
            polling = asyncio.current_task()
            assert polling is not None
            self._watcher = asyncio.create_task(self._end_when_idle(polling))
        if not self._closed():
            wanted = self._wanted()
            if worth_changing(self._concurrency, wanted, idle=not _jobs_held()):
                self._concurrency = wanted
            return self._concurrency
        return _NoRoom(self._concurrency + 1)

    async def _end_when_idle(self, polling: asyncio.Task[Any]) -> None:
        while not self._closed():
            await asyncio.sleep(0.05)
        while _jobs_held() and time.monotonic() < self._deadline():
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
        polling.cancel()


class _NoRoom(int):
    """A concurrency under which the SDK starts the jobs that it holds and asks for no more.

    It polls for this number less the jobs held. Zero would keep it from starting those jobs, and
    any other plain number lets it poll in the instant that the last one ends.
    """

    def __sub__(self, held: int) -> int:
        return 0


def _jobs_held() -> int:
    """Jobs that the SDK has taken and whose result it has not yet posted."""
    from runpod.serverless.modules.worker_state import JobsProgress

    return int(JobsProgress().get_job_count())
