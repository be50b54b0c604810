"""Run a RunPod job, and yield what worker-vllm's callers expect.

RunPod's SDK posts each yielded output and waits for the reply, so one output carries everything
that has arrived since the previous one. A failed job ends with `{"error": "<JSON>"}`.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from worker import ignored, request_log
from worker.api import failures, limits, model_choice, routes, sse
from worker.api.dialects import job_input
from worker.api.gateway import Gateway
from worker.errors import RequestError
from worker.log import logger
from worker.settings import Settings

_ENVELOPE_BYTES = 64  # Room for the JSON that the SDK wraps around a chunk or a result.
# One post costs as much CPU as dozens of events, so a fast stream is posted only ten times a
# second. The first and the last chunk are never delayed.
_FAST_STREAM_SECONDS = 0.1
_FAST_STREAM_EVENTS = 8  # A stream counts as fast when this many events arrive at once.


async def run(gateway: Gateway, given: object, id: str = "") -> AsyncGenerator[Any, None]:
    """Run the job whose input is `given`, and yield its outputs. Errors are yielded, not raised.

    The consumer can fail the job by throwing a `RequestError` into this generator. `id` is the
    job's id, for the request log.
    """
    settings = gateway.settings
    entry = request_log.begin(id, None, enabled=settings.request_log)
    inside_event = False
    ignored.begin(settings.strict_requests)
    try:
        extra = gateway.served.extras and gateway.names.extra_for(*model_choice.of_job(given))
        if extra:
            async with contextlib.aclosing(extra.run_job(given, entry.id)) as relayed:
                async for output in relayed:
                    yield output
            return
        job = job_input.parse(given, settings, gateway.served)
        entry.route = job.path
        total = _ENVELOPE_BYTES
        async with contextlib.aclosing(_outputs(gateway, job)) as groups:
            async for outputs in groups:
                # RunPod drops a result that is over its limit, and shows the job as complete and
                # empty.
                total += sum(_size(output) + 2 for output in outputs)
                if total > settings.max_result_bytes:
                    raise failures.too_large(
                        f"The output is larger than the {settings.max_result_bytes} bytes that "
                        "RunPod keeps (MAX_RESULT_BYTES). Ask for less in one job."
                    )
                inside_event = len(outputs) > 1
                for output in outputs:
                    yield output
                inside_event = False
        entry.write(200)
        return
    except (asyncio.CancelledError, GeneratorExit):
        entry.write(request_log.CALLER_LEFT)
        raise
    except RequestError as error:
        problem = error.without_frames()
    except Exception as error:
        logger.exception("A job failed unexpectedly.")
        problem = failures.internal(f"Internal error: {error!r}")
    entry.write(problem.status, problem)
    for output in refusal(given, problem, settings):
        # If the consumer throws in a second error, ignore it and go on reporting the first.
        with contextlib.suppress(RequestError):
            yield f"\n\n{output}" if inside_event and isinstance(output, str) else output


def refusal(given: object, error: RequestError, settings: Settings | None = None) -> Iterator[Any]:
    """Yield the last outputs of a failed job. `given` is the job's input, valid or not."""
    # A client that reads the stream gets only chunks, so send the error as a chunk too.
    if is_streamed(given):
        path = job_input.named_route(given)
        if settings and path is None and settings.stream_format == "tokens":
            yield {"choices": [], "failure": error.as_dict()}
        elif settings and path and _sends_parsed_chunks(settings, path):
            yield [{"error": error.as_dict()}]
        else:
            yield sse.error_event(path or "", error)
    yield failure(error)


def failure(error: RequestError) -> dict[str, str]:
    """Return the output that marks a job as failed.

    The error is JSON text, because the SDK applies `str` to it and a dict would become a Python
    repr.
    """
    return {"error": json.dumps(error.as_dict())}


def is_streamed(given: object) -> bool:
    """Whether the job's input asks for a stream, in any place where callers put `stream`."""
    if not isinstance(given, dict):
        return False
    places = (given, *(given.get(key) for key in ("openai_input", "body", "sampling_params")))
    return any(isinstance(place, dict) and limits.is_on(place.get("stream")) for place in places)


def _sends_parsed_chunks(settings: Settings, path: str) -> bool:
    return path in (routes.CHAT, routes.COMPLETIONS) and not settings.raw_openai_output


async def _outputs(gateway: Gateway, job: job_input.Job) -> AsyncGenerator[list[Any], None]:
    """Yield the job's outputs in lists. A list has one output, or the pieces of one huge event."""
    if job.path in routes.AMENDED:
        yield [await gateway.json(job.method, job.path)]
        return
    limit = gateway.settings.max_chunk_bytes - _ENVELOPE_BYTES
    parsed = not job.plain and _sends_parsed_chunks(gateway.settings, job.path)
    async with gateway.call(job.method, job.path, job.body) as call:
        if not call.headers.get("content-type", "").startswith(sse.MEDIA_TYPE):
            yield [_unstreamed(job, await call.read_all())]
        elif job.batching:
            async for batch in _token_batches(gateway.events(call), job.batching, job):
                yield [batch]
        else:
            async for events in gateway.events(call):
                due = time.monotonic() + _FAST_STREAM_SECONDS
                if parsed:
                    for chunks in _list_chunks(events, limit):
                        yield [chunks]
                else:
                    for pieces in _text_chunks(events, limit):
                        yield pieces
                if len(events) >= _FAST_STREAM_EVENTS:
                    await call.let_gather(due - time.monotonic())


def _unstreamed(job: job_input.Job, data: bytes) -> Any:
    """Return the job's output for a response that is not a stream."""
    if job.path == routes.METRICS:
        return {"metrics": data.decode()}
    try:
        result = json.loads(data or b"{}")
    except ValueError:
        raise RequestError("A job can only return JSON; choose another encoding_format.") from None
    if job.plain:  # Add the fields that worker-vllm returned up to v2.23.
        for choice in result["choices"]:
            choice["tokens"] = [_text(choice)]
        usage = result["usage"]
        usage |= {"input": usage["prompt_tokens"], "output": usage["completion_tokens"]}
    return job.reshape(result) if job.reshape else result


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


def _size(output: object) -> int:
    return len(json.dumps(output, ensure_ascii=False).encode())


def _groups(items: list[Any], limit: int, joined: Any) -> Iterator[Any]:
    """Split items into groups that fit in `limit` bytes, and yield `joined(group)` for each.

    A single item is yielded even if it is too large.
    """
    if len(items) == 1 or _size(joined(items)) <= limit:
        yield joined(items)
    else:
        yield from _groups(items[: len(items) // 2], limit, joined)
        yield from _groups(items[len(items) // 2 :], limit, joined)


def _text_chunks(events: list[str], limit: int) -> Iterator[list[str]]:
    """Join events into chunks of SSE text that fit in `limit` bytes.

    Each yielded list holds one chunk, or the pieces of one event that is too large for a chunk.
    """
    step = limit // 6  # A character takes at most six bytes in JSON.
    small = sum(map(len, events)) <= step
    for text in ["".join(events)] if small else _groups(events, limit, "".join):
        if len(text) <= step or _size(text) <= limit:
            yield [text]
        else:  # One event is too large for a chunk. Split it; the client joins the text again.
            yield [text[start : start + step] for start in range(0, len(text), step)]


def _list_chunks(events: list[str], limit: int) -> Iterator[list[Any]]:
    """Parse events and group them into lists within `limit` bytes, for RAW_OPENAI_OUTPUT=false."""
    if chunks := [chunk for chunk in map(sse.payload, events) if chunk is not None]:
        for group in _groups(chunks, limit, list):
            if len(group) == 1 and _size(group) > limit:
                raise failures.too_large(
                    "One chunk is larger than RunPod carries (MAX_CHUNK_BYTES). Ask for fewer "
                    "logprobs, or set RAW_OPENAI_OUTPUT=true."
                )
            yield group


async def _token_batches(
    arrivals: AsyncIterator[list[str]], batching: job_input.Batching, job: job_input.Job
) -> AsyncIterator[dict[str, Any]]:
    """Yield a stream as worker-vllm's token batches, which grow as `batching` says."""
    assert job.body is not None
    count = limits.n_of(job.body) * len(limits.as_batch(job.body.get("prompt")))
    choices: list[dict[str, Any]] = [{"tokens": []} for _ in range(count)]
    produced = [0] * count
    prompt_tokens, size, pieces = 0, batching.first, 0
    warning: dict[str, str] = {}

    def flush() -> dict[str, Any]:
        nonlocal choices, size, pieces, warning
        batch: dict[str, Any] = {
            "choices": choices,
            "usage": {"input": prompt_tokens, "output": sum(produced)},
        }
        choices = [{"tokens": []} for _ in range(count)]
        size, pieces = min(size * batching.growth, batching.largest), 0
        batch, warning = batch | warning, {}
        return batch

    async for events in arrivals:
        for chunk in filter(None, map(sse.payload, events)):
            warning |= {"warning": chunk["warning"]} if "warning" in chunk else {}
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
