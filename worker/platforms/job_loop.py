"""Run the job loop of RunPod's SDK on the engine's event loop, and without its pauses.

Left alone, the SDK looks for jobs that it has received only ten times a second, and sleeps for a
second whenever the worker is full. It also runs on the main thread, so every chunk of a stream has
to cross from the engine's thread. The SDK still polls, handles each job and listens for stops.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from worker.api.asgi import together
from worker.vllm_glue import patches


def install(loop: asyncio.AbstractEventLoop | None, on_begin: Callable[[], None]) -> None:
    """Replace the SDK's `JobScaler.run` with one that runs on `loop`, if that is given.

    `on_begin` is called on the main thread, after the SDK has installed its signal handlers.
    """

    async def run(scaler: Any) -> None:
        on_begin()
        work = asyncio.run_coroutine_threadsafe(_run(scaler), loop or asyncio.get_running_loop())
        await asyncio.wrap_future(work)

    patches.apply(patches.JOB_LOOP, lambda *_: run)


async def _run(scaler: Any) -> None:
    from runpod.http_client import AsyncClientSession

    scaler.jobs_fetcher = functools.partial(
        _fetch_and_start, scaler, scaler.jobs_fetcher, asyncio.Event()
    )
    async with AsyncClientSession() as session:
        try:
            await together([scaler.get_jobs(session), scaler.monitor_stop_signals(session)])
        finally:
            for task in scaler.jobs_tasks.values():
                task.cancel()


async def _fetch_and_start(
    scaler: Any, fetch: Callable[..., Any], job_ended: asyncio.Event, session: Any, count: int
) -> None:
    """Poll for up to `count` jobs, start them at once, and return when there is room for more.

    Returns None, so the SDK believes that no job came, and polls again without starting any.
    """
    for job in await fetch(session, count) or ():
        # The SDK's `handle_job` calls `task_done`, so the job has to pass through its queue.
        scaler.jobs_queue.put_nowait(job)
        scaler.job_progress.add(scaler.jobs_queue.get_nowait())
        task = scaler.jobs_tasks[job["id"]] = asyncio.create_task(scaler.handle_job(session, job))
        task.add_done_callback(lambda _: job_ended.set())
    while scaler.job_progress.get_job_count() >= int(scaler.current_concurrency):
        job_ended.clear()
        await job_ended.wait()
