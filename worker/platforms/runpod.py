"""Take jobs from RunPod's queue and run them, through the public entry point of RunPod's SDK."""

import asyncio
import contextlib
import functools
import os
import platform
import sys
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from worker import request_log
from worker.api.dialects import job
from worker.errors import RequestError, SettingsError, StartupError
from worker.host import environment, process
from worker.log import logger, mask
from worker.platforms import capacity, job_loop, queue_posts
from worker.platforms.service import Supervisor, start
from worker.settings import Settings
from worker.vllm_glue import patches

Handler = Callable[[dict[str, Any]], AsyncGenerator[Any, None]]
_END = object()
_IDLE_CHECK_SECONDS = 0.002
REPEAT_NOTICE = ": the chunk before this one was sent again and may have arrived twice\n\n"


def run(settings: Settings, sdk_arguments: Sequence[str]) -> NoReturn:
    service = start(settings, meanwhile=import_sdk)
    logger.info("Taking up to %d jobs at once.", service.concurrency())
    if not settings.max_concurrency:
        service.submit(service.follow_request_lengths())
    intake = Intake(
        service.concurrency,
        closed=lambda: service.refusal() is not None,
        deadline=lambda: service.deadline,
        on_signal=service.terminate,
        loop=service.loop,
    )
    intake.run(handler_for(service), sdk_arguments)
    service.exit()


def fail_jobs(error: StartupError, seconds: float) -> None:
    """Take jobs for `seconds`, and fail each with the reason why this worker cannot start.

    Otherwise the jobs would wait in the queue for a day.
    """
    process.stop_children()
    import_sdk()
    logger.error("%s Failing jobs with this for %g s.", error, seconds)
    closes = time.monotonic() + seconds
    formats = _settings_for_refusals()

    def close(_: int) -> None:
        nonlocal closes
        closes = time.monotonic()

    async def handler(given: dict[str, Any]) -> AsyncGenerator[Any, None]:
        for output in _refuse(given, startup_failure(error), formats):
            yield output

    intake = Intake(lambda: 64, lambda: time.monotonic() > closes, lambda: closes + 3, close)
    intake.run(handler, ())


def _refuse(given: dict[str, Any], error: RequestError, settings: Settings | None) -> Iterator[Any]:
    """Log a job that will not be run, and return its outputs."""
    entry = request_log.begin(given.get("id"), None, enabled=not settings or settings.request_log)
    entry.write(error.status, error)
    return job.refusal(given.get("input"), error, settings)


def _settings_for_refusals() -> Settings | None:
    """Read only the settings for refusing jobs, which may be valid when others are not."""
    names = ("STREAM_FORMAT", "RAW_OPENAI_OUTPUT", "REQUEST_LOG")
    try:
        return Settings(environ={name: os.environ[name] for name in names if name in os.environ})
    except SettingsError:
        return None


def startup_failure(error: StartupError) -> RequestError:
    return RequestError(f"The worker cannot start: {mask(str(error))}", 500, type(error).__name__)


def handler_for(service: Supervisor) -> Handler:
    """Return the job handler for RunPod's SDK.

    Each output is made on the engine's event loop. The handler runs there too, except in the SDK's
    local modes.
    """
    settings = service.gateway.settings

    def on_engines_loop(work: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        is_there = asyncio.get_running_loop() is getattr(service, "loop", None)
        return work if is_there else asyncio.wrap_future(service.submit(work))

    async def handler(given: dict[str, Any]) -> AsyncGenerator[Any, None]:
        if refusal := service.refusal():
            for output in _refuse(given, refusal, settings):
                yield output
            return
        outputs = job.run(service.gateway, given.get("input"), given.get("id", ""))
        lock = asyncio.Lock()  # A generator cannot be closed in the middle of a step.

        async def step(error: RequestError | None) -> Any:
            async with lock:
                with contextlib.suppress(StopAsyncIteration):
                    return await (outputs.athrow(error) if error else anext(outputs))
                return _END

        async def close() -> None:
            async with lock:
                await outputs.aclose()

        # The SDK cancels a job's task without closing our generator, so we close it when the task
        # ends.
        task, has_ended = asyncio.current_task(), False
        assert task is not None
        task.add_done_callback(lambda _: has_ended or service.submit(close()))
        del task  # A cancelled task keeps this frame, and the two would form a reference cycle.
        # A lost chunk matters only if the job is streamed.
        streamed = job.is_streamed(given.get("input"))
        error = None
        while (output := await on_engines_loop(step(error))) is not _END:
            yield output
            posted = queue_posts.last_chunk.get(queue_posts.Outcome())
            error = _broken_stream(posted, settings) if streamed else None
            if posted.in_doubt and not error and _is_mid_stream(output):
                yield REPEAT_NOTICE
        has_ended = True

    return handler


def _broken_stream(posted: queue_posts.Outcome, settings: Settings) -> RequestError | None:
    if posted.failure:
        problem = f"RunPod did not take a chunk of this stream ({posted.failure})"
    elif posted.in_doubt and settings.exact_streams:
        problem = "A chunk of this stream was sent again and may have arrived twice (EXACT_STREAMS)"
    else:
        return None
    return queue_posts.queue_error(f"{problem}. Send the job again.")


def _is_mid_stream(output: object) -> bool:
    return isinstance(output, str) and output.endswith("\n\n") and not output.endswith("[DONE]\n\n")


def import_sdk() -> None:
    environment.export_for_runpod()
    # runpod 1.10 keeps its jobs in this file, and would count those of a killed worker for ever.
    with contextlib.suppress(OSError):
        Path(".runpod_jobs.pkl").unlink()
    processor = {"brand_raw": platform.machine()}
    if "runpod" not in sys.modules:
        with patches.applied(patches.PROCESSOR_NAME, lambda *_: lambda: processor):
            import runpod  # noqa: F401


@dataclass(eq=False)
class Intake:
    """Runs the SDK's job loop, and ends it without stranding a job.

    The SDK's own shutdown stops running jobs while its long poll is still open, so a job that
    arrives then is never answered. Here the loop keeps running until no job is left, and is then
    cancelled, which closes the poll.
    """

    wanted: Callable[[], int]  # Returns how many jobs to hold at once.
    closed: Callable[[], bool]  # Returns whether to stop taking jobs.
    deadline: Callable[[], float]  # Returns the `time.monotonic()` at which to abandon jobs.
    on_signal: Callable[[int], None]
    loop: asyncio.AbstractEventLoop | None = None  # The engine's loop, on which to run the jobs.

    def __post_init__(self) -> None:
        self._concurrency = self.wanted()
        self._watcher: asyncio.Task[None] | None = None

    def run(self, handler: Handler, sdk_arguments: Sequence[str]) -> None:
        import runpod

        queue_posts.install()
        queue_posts.log_refused_heartbeats()
        _let_jobs_begin_before_they_stop()
        job_loop.install(self.loop, self._take_signals)
        sys.argv[1:] = sdk_arguments
        config = {
            "handler": handler,
            "concurrency_modifier": self._concurrency_now,
            "return_aggregate_stream": True,
        }
        with contextlib.suppress(asyncio.CancelledError):
            runpod.serverless.start(config)

    def _take_signals(self) -> None:
        """Replace the signal handlers that the SDK has installed. Only the main thread can."""
        if threading.current_thread() is threading.main_thread():
            process.on_stop_signal(self.on_signal)

    def _concurrency_now(self, current: int) -> int:
        """Return how many jobs the SDK may hold. Its polling task calls this before each poll."""
        if self._watcher is None:
            self._take_signals()
            polling = asyncio.current_task()
            assert polling is not None
            self._watcher = asyncio.create_task(self._end_when_idle(polling))
        if not self.closed():
            wanted = self.wanted()
            if capacity.worth_changing(self._concurrency, wanted, idle=not _jobs_held()):
                self._concurrency = wanted
            return self._concurrency
        return _NoRoom(self._concurrency + 1)

    async def _end_when_idle(self, polling: asyncio.Task[Any]) -> None:
        while not self.closed():
            await asyncio.sleep(0.05)
        while _jobs_held() and time.monotonic() < self.deadline():
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
        polling.cancel()


class _NoRoom(int):
    """A concurrency with which the SDK starts the jobs that it holds, but asks for no more.

    The SDK polls for its concurrency minus the jobs that it holds, and here that difference is
    always 0. A plain 0 would keep the SDK from starting the jobs that it holds, and any other plain
    number would let it poll as soon as the last job ends.
    """

    def __sub__(self, held: int) -> int:
        return 0


def _let_jobs_begin_before_they_stop() -> None:
    """Give a job's task one turn of the event loop before the SDK cancels it.

    The SDK frees a job's slot inside the task, which does not run at all if it is cancelled first.
    """

    async def stop_once_begun(scaler: Any, stop_job: Callable[..., Any], job_id: str) -> bool:
        if job_id not in scaler.jobs_tasks:
            return False
        await asyncio.sleep(0)
        return bool(await stop_job(scaler, job_id))

    patches.apply(patches.STOP_JOB, lambda _, stop: functools.partialmethod(stop_once_begun, stop))


def _jobs_held() -> int:
    """Return the number of jobs that the SDK has taken and whose result it has not yet posted."""
    from runpod.serverless.modules.worker_state import JobsProgress

    return int(JobsProgress().get_job_count())
