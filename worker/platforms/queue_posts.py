"""Post chunks and results to RunPod's queue and retry each until the queue has taken it.

The SDK's own two functions give up on a 429 or a lost connection and only log it, which leaves a
gap in a stream or a job without an end.
"""

import asyncio
import functools
import json
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from worker import backoff
from worker.api.dialects import job
from worker.errors import RequestError
from worker.log import logger
from worker.vllm_glue import patches

# For how long the post of a stream chunk, and the post of a job's result, are retried.
CHUNK_SECONDS = 20
RESULT_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5
_REPLY_SECONDS = 60
# These statuses show that the queue did not store a post. After any other 5xx status, the post may
# have been stored.
_NOT_STORED = (408, 429, 503)
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


@dataclass
class Outcome:
    failure: str = ""  # Why the last attempt failed, if it did.
    refused: bool = False  # Whether the queue refused the post, so that a retry is useless.
    in_doubt: bool = False  # Whether the queue may have stored an attempt that seemed to fail.


# How the post of this job's last chunk went. The SDK posts on the job's own task, just before it
# asks the handler for the next chunk, so the handler can read this.
last_chunk = ContextVar[Outcome]("last_chunk")


def install() -> None:
    """Replace the two functions with which the SDK posts."""
    from runpod.serverless.modules import rp_http

    def url(template: str, given: dict[str, Any], is_stream: bool) -> str:
        return f"{template.replace('$ID', given['id'])}&isStream={json.dumps(is_stream)}"

    async def stream_result(session: Any, chunk: object, given: dict[str, Any]) -> None:
        address = url(rp_http.JOB_STREAM_URL, given, False)
        last_chunk.set(await _post(session, address, chunk, given["id"], CHUNK_SECONDS))

    async def send_result(
        session: Any, result: object, given: dict[str, Any], is_stream: bool = False
    ) -> None:
        address = url(rp_http.JOB_DONE_URL, given, is_stream)
        outcome = await _post(session, address, result, given["id"], RESULT_SECONDS)
        # The queue refused the result. Post a short error instead, so that the job still ends.
        if outcome.refused and not outcome.in_doubt:
            error = queue_error(
                f"RunPod refused this job's result ({outcome.failure}). If it is large, ask for "
                "less in one job and lower MAX_RESULT_BYTES."
            )
            await _post(session, address, job.failure(error), given["id"], RESULT_SECONDS)

    ours = {"stream_result": stream_result, "send_result": send_result}
    patches.apply(patches.QUEUE_POSTS, lambda target, _: ours[target.partition(":")[2]])


def log_refused_heartbeats() -> None:
    """Log a heartbeat that RunPod refuses. The SDK's heartbeat process ignores a 4xx status."""

    def check(response: Any, **_: object) -> None:
        if not response.ok:
            logger.warning(
                "RunPod refused a heartbeat with HTTP %d, and may count this worker's jobs as "
                "lost. Its URL names every job and had %d bytes; MAX_CONCURRENCY limits the jobs.",
                response.status_code,
                len(response.url),
            )

    def checked_session(make_session: Any) -> Any:
        session = make_session()
        session.hooks["response"].append(check)
        return session

    patches.apply(patches.HEARTBEAT_STATUS, lambda _, own: functools.partial(checked_session, own))


def queue_error(message: str) -> RequestError:
    return RequestError(message, 502, "QueueError")


async def _post(session: Any, url: str, content: object, job_id: str, seconds: float) -> Outcome:
    import aiohttp

    data = json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")
    headers = _HEADERS | {"X-Request-ID": job_id}
    timeout = aiohttp.ClientTimeout(_REPLY_SECONDS)
    outcome, deadline = Outcome(), time.monotonic() + seconds
    pauses = backoff.pauses(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    while True:
        status, asked_pause = 0, 0.0
        try:
            async with session.post(url, data=data, headers=headers, timeout=timeout) as response:
                status, asked_pause = response.status, backoff.retry_after(response.headers)
                await response.read()  # Frees the connection for the next post.
        except (aiohttp.ClientError, TimeoutError) as error:
            if not status:
                outcome.failure = type(error).__name__
                outcome.in_doubt |= not isinstance(error, aiohttp.ClientConnectorError)
        if 0 < status < 400:
            if outcome.in_doubt:
                logger.warning("Posted again for job %s, after %s.", job_id, outcome.failure)
            return Outcome(in_doubt=outcome.in_doubt)
        if status:
            outcome.failure = f"HTTP {status}"
            outcome.refused = status < 500 and status not in _NOT_STORED
            outcome.in_doubt |= status >= 500 and status not in _NOT_STORED
        if outcome.refused or (left := deadline - time.monotonic()) <= 0:
            logger.error("RunPod did not take a post for job %s: %s.", job_id, outcome.failure)
            return outcome
        await asyncio.sleep(min(asked_pause or next(pauses), left))
