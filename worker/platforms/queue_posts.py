"""Post chunks and results to RunPod's queue until it has them.

The SDK's own two functions give up on a 429 or a lost connection and only log it, which leaves a
gap in a stream or a job without an end.
"""

import asyncio
import json
import random
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from worker.api.dialects import job
from worker.errors import RequestError
from worker.log import logger

CHUNK_SECONDS = 20  # For how long a post is tried again.
RESULT_SECONDS = 300
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5
_REPLY_SECONDS = 60
_NOT_STORED = (408, 429, 503)  # After any other 5xx, the post may or may not have been stored.
_HEADERS = {"charset": "utf-8", "Content-Type": "application/x-www-form-urlencoded"}


@dataclass
class Outcome:
    failure: str = ""  # Why the last attempt failed, if it did.
    refused: bool = False  # For good: another attempt would get the same answer.
    in_doubt: bool = False  # A failed attempt may have been stored all the same.


# The SDK posts a chunk on the job's own task, just before it asks the handler for the next.
last_chunk = ContextVar[Outcome]("last_chunk")


def install() -> None:
    from runpod.serverless.modules import rp_http, rp_job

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
        if outcome.refused and not outcome.in_doubt:  # A short one may pass, and ends the job.
            error = queue_error(
                f"RunPod refused this job's result ({outcome.failure}). If it is large, ask for "
                "less in one job and lower MAX_RESULT_BYTES."
            )
            await _post(session, address, job.failure(error), given["id"], RESULT_SECONDS)

    rp_job.stream_result, rp_job.send_result = stream_result, send_result


def queue_error(message: str) -> RequestError:
    return RequestError(message, 502, "QueueError")


async def _post(session: Any, url: str, content: object, job_id: str, seconds: float) -> Outcome:
    import aiohttp

    data = json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")
    headers = _HEADERS | {"X-Request-ID": job_id}
    timeout = aiohttp.ClientTimeout(_REPLY_SECONDS)
    outcome, pause, deadline = Outcome(), _FIRST_PAUSE_SECONDS, time.monotonic() + seconds
    while True:
        status, asked_pause = 0, ""
        try:
            async with session.post(url, data=data, headers=headers, timeout=timeout) as response:
                status, asked_pause = response.status, response.headers.get("retry-after", "")
                await response.read()  # So that the connection can be used again.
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
        wait = int(asked_pause) if asked_pause.isdecimal() else pause * random.uniform(0.5, 1)
        await asyncio.sleep(min(wait, left))
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
