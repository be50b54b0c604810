"""Run a RunPod job, and yield what worker-vllm's callers expect.

RunPod's SDK posts each yield and waits for the reply, so a yield carries all that has arrived since
the last one. A failure is a last yield of `{"error": "<JSON>"}`.
"""

import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from worker.api import limits, routes, sse
from worker.api.dialects import job_input
from worker.api.dialects.job_input import Batching, Job
from worker.api.gateway import Gateway
from worker.api.tools import WARNING_HEADER
from worker.errors import RequestError
from worker.log import logger
from worker.settings import Settings

_ENVELOPE_BYTES = 64  # What the SDK puts around a chunk or a result.
# A post costs as much CPU as dozens of events, so a fast stream is posted ten times a second. Its
# beginning and its end never wait.
_FAST_STREAM_SECONDS = 0.1
_FAST_STREAM_EVENTS = 8  # In one chunk.


async def run(gateway: Gateway, given: object) -> AsyncGenerator[Any, None]:
    """A `RequestError` that is thrown in at a yield fails the job as any other does."""
    settings = gateway.settings
    inside_event = False
    try:
        job = job_input.parse(given, settings, gateway.served)
        total = _ENVELOPE_BYTES
        async with contextlib.aclosing(_outputs(gateway, job)) as groups:
            async for outputs in groups:
                # RunPod drops a larger result and shows the job as complete and empty.
                total += sum(_size(output) + 2 for output in outputs)
                if total > settings.max_result_bytes:
                    raise RequestError(
                        f"The output is larger than the {settings.max_result_bytes} bytes that "
                        "RunPod keeps (MAX_RESULT_BYTES). Ask for less in one job.",
                        413,
                        "PayloadTooLargeError",
                    )
                inside_event = len(outputs) > 1
                for output in outputs:
                    yield output
                inside_event = False
        return
    except RequestError as error:
        problem = error
    except Exception as error:
        logger.exception("A job failed unexpectedly.")
        problem = RequestError(f"Internal error: {error!r}", 500, "InternalServerError")
    for output in refusal(given, problem, settings):
        with contextlib.suppress(RequestError):  # The first cause stands.
            yield f"\n\n{output}" if inside_event and isinstance(output, str) else output


def refusal(given: object, error: RequestError, settings: Settings | None = None) -> Iterator[Any]:
    """The last outputs of a job that fails, however malformed its input is."""
    if is_streamed(given):  # A stream's reader sees chunks only, not the job's error.
        path = job_input.named_route(given)
        if settings and path is None and settings.stream_format == "tokens":
            yield {"choices": [], "failure": error.as_dict()}
        elif settings and path and _parsed_chunks(settings, path):
            yield [{"error": error.as_dict()}]
        else:
            yield sse.error_event(path or "", error)
    yield failure(error)


def failure(error: RequestError) -> dict[str, str]:
    """The SDK applies `str` to an error, which would turn an object into a Python repr."""
    return {"error": json.dumps(error.as_dict())}


def is_streamed(given: object) -> bool:
    """Whether the caller asked for a stream, in any place and spelling that they may have tried."""
    if not isinstance(given, dict):
        return False
    places = (given, *(given.get(key) for key in ("openai_input", "body", "sampling_params")))
    return any(isinstance(place, dict) and limits.is_on(place.get("stream")) for place in places)


def _parsed_chunks(settings: Settings, path: str) -> bool:
    return path in (routes.CHAT, routes.COMPLETIONS) and not settings.raw_openai_output


async def _outputs(gateway: Gateway, job: Job) -> AsyncGenerator[list[Any], None]:
    """Each list is one output, or the pieces of one huge event."""
    if job.path == routes.MODELS:
        yield [await gateway.json(job.method, job.path)]
        return
    limit = gateway.settings.max_chunk_bytes - _ENVELOPE_BYTES
    parsed = not job.plain and _parsed_chunks(gateway.settings, job.path)
    async with gateway.call(job.method, job.path, job.body) as call:
        if not call.headers.get("content-type", "").startswith(sse.MEDIA_TYPE):
            yield [_whole(job, await call.read_all(), call.headers.get(WARNING_HEADER))]
        elif job.batching:
            async for batch in _token_batches(gateway.events(call), job.batching, job):
                yield [batch]
        else:
            async for events in gateway.events(call):
                due = time.monotonic() + _FAST_STREAM_SECONDS
                if parsed:
                    for chunks in _lists(events, limit):
                        yield [chunks]
                else:
                    for pieces in _texts(events, limit):
                        yield pieces
                if len(events) >= _FAST_STREAM_EVENTS:
                    await call.let_gather(due - time.monotonic())


def _whole(job: Job, data: bytes, warning: str | None) -> Any:
    try:
        result = json.loads(data or b"{}")
    except ValueError:
        raise RequestError("A job can only return JSON; choose another encoding_format.") from None
    if job.plain:  # The OpenAI object, plus the fields of worker-vllm up to v2.23.
        for choice in result["choices"]:
            choice["tokens"] = [_text(choice)]
        usage = result["usage"]
        usage |= {"input": usage["prompt_tokens"], "output": usage["completion_tokens"]}
    if warning:  # A job has no headers.
        result["warning"] = warning
    return job.reshape(result) if job.reshape else result


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


def _size(output: object) -> int:
    return len(json.dumps(output, ensure_ascii=False).encode())


def _groups(items: list[Any], limit: int, joined: Any) -> Iterator[Any]:
    """Halve a run of items until each part fits in a chunk, or is one item."""
    if len(items) == 1 or _size(joined(items)) <= limit:
        yield joined(items)
    else:
        yield from _groups(items[: len(items) // 2], limit, joined)
        yield from _groups(items[len(items) // 2 :], limit, joined)


def _texts(events: list[str], limit: int) -> Iterator[list[str]]:
    step = limit // 6  # No character takes more bytes than that in JSON.
    small = sum(map(len, events)) <= step
    for text in ["".join(events)] if small else _groups(events, limit, "".join):
        if len(text) <= step or _size(text) <= limit:
            yield [text]
        else:  # One huge event. The reader joins the text again.
            yield [text[start : start + step] for start in range(0, len(text), step)]


def _lists(events: list[str], limit: int) -> Iterator[list[Any]]:
    if chunks := [chunk for chunk in map(sse.payload, events) if chunk is not None]:
        for group in _groups(chunks, limit, list):
            if len(group) == 1 and _size(group) > limit:
                raise RequestError(
                    "One chunk is larger than RunPod carries (MAX_CHUNK_BYTES). Ask for fewer "
                    "logprobs, or set RAW_OPENAI_OUTPUT=true.",
                    413,
                    "PayloadTooLargeError",
                )
            yield group


async def _token_batches(
    arrivals: AsyncIterator[list[str]], batching: Batching, job: Job
) -> AsyncIterator[dict[str, Any]]:
    assert job.body is not None
    prompts = job.body.get("prompt")
    count = limits.n_of(job.body) * len(limits.as_batch(prompts))
    choices: list[dict[str, Any]] = [{"tokens": []} for _ in range(count)]
    produced = [0] * count
    prompt_tokens, size, pieces = 0, batching.first, 0

    def flush() -> dict[str, Any]:
        nonlocal choices, size, pieces
        batch = {"choices": choices, "usage": {"input": prompt_tokens, "output": sum(produced)}}
        choices = [{"tokens": []} for _ in range(count)]
        size, pieces = min(size * batching.growth, batching.largest), 0
        return batch

    async for events in arrivals:
        for chunk in filter(None, map(sse.payload, events)):
            for choice in chunk["choices"]:
                prompt_tokens = chunk["usage"]["prompt_tokens"]
                produced[choice["index"]] = chunk["usage"]["completion_tokens"]
                if choice.get("finish_reason"):
                    choices[choice["index"]]["finish_reason"] = choice["finish_reason"]
                if text := _text(choice):
                    choices[choice["index"]]["tokens"].append(text)
                    pieces += 1
            if pieces >= size:
                yield flush()
    if pieces or any("finish_reason" in choice for choice in choices):
        yield flush()
