"""What SageMaker adds to `/invocations`: its headers, and batch transform."""

import asyncio
import functools
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from worker import ignored
from worker.api import asgi, failures, limits, model_choice, routes
from worker.api.dialects import openai
from worker.api.exchange import JSON_LINES, Exchange
from worker.api.extras import Extra
from worker.api.gateway import Gateway
from worker.errors import RequestError, excerpt

Dispatch = Callable[[Gateway, Exchange, dict[str, Any]], Awaitable[None]]
_LINES_TYPES = re.compile(r"application/(jsonlines|jsonl|x-ndjson|x-jsonlines)\b", re.IGNORECASE)
_RECORDS_AT_ONCE = 128
# The records that run at once may hold about this many JSON values in total. So the larger the
# records are, the fewer run at once.
_VALUES_AT_ONCE = 16_384
_MOST_RECORDS = 400_000
_LINES_PER_WRITE = 1000


def is_batch(gateway: Gateway, exchange: Exchange) -> bool:
    """Whether the body is JSON Lines, with one request on each line."""
    in_batch_job = gateway.settings.environ.get("SAGEMAKER_BATCH", "").lower() == "true"
    as_lines = _LINES_TYPES.match(exchange.headers.get("content-type", ""))
    return bool(as_lines) or (in_batch_job and _holds_lines(exchange.body))


def named_route(exchange: Exchange) -> str | None:
    """Return the path given as `route=` in SageMaker's custom attributes header, if any."""
    attributes = exchange.headers.get("x-amzn-sagemaker-custom-attributes", "")
    return named[1] if (named := re.search(r"\broute=([^,\s]+)", attributes)) else None


def names_the_endpoint(gateway: Gateway, body: dict[str, Any]) -> bool:
    """Whether `model` should be ignored because it is probably the SageMaker endpoint's name.

    Clients often send the endpoint's name as `model`. Any unknown name is taken for the endpoint's,
    unless the worker serves adapters or can load them.
    """
    served = gateway.served
    has_choice = served.adapters or served.base_name or gateway.settings.takes_adapters_later
    name = body.get("model")
    return isinstance(name, str) and name not in served.names and not has_choice


def extra_for(
    gateway: Gateway, exchange: Exchange, path: str | None, body: dict[str, Any]
) -> Extra | None:
    """Return the model of EXTRA_MODELS that is to answer an HTTP request, if one is."""
    if not gateway.served.extras:
        return None
    parameters = body.get("parameters")
    by_id = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    asked = take_adapter(exchange, dict(body)) or by_id or body.get("model")
    return gateway.names.extra_for(asked, model_choice.needs_of(path, body))


def take_adapter(exchange: Exchange, body: dict[str, Any]) -> str | None:
    """Return the adapter named by SageMaker's header or by LMI's `adapters` key, if any.

    Removes `adapters` from the body.
    """
    named = body.pop("adapters", None)
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    if named and not isinstance(named, str):
        raise RequestError(f"adapters must name one adapter, not {excerpt(named)}.")
    return exchange.headers.get("x-amzn-sagemaker-adapter-identifier") or named or None


async def get(gateway: Gateway, exchange: Exchange, path: str) -> None:
    """Answer a route that takes no body, such as /v1/models.

    IAM can limit a caller to one adapter's component, so such a caller sees no other adapter.
    """
    exchange.method, exchange.path = "GET", path
    adapter = take_adapter(exchange, {})
    if adapter and path == routes.METRICS:
        message = "The metrics are of all adapters; ask the model's own component for them."
        raise RequestError(message, 403, "PermissionDeniedError")
    if adapter and path == routes.MODELS:
        models = await gateway.json("GET", path)
        own = [model for model in models["data"] if model["id"] == adapter]
        await exchange.reply(models | {"data": own})
    else:
        await openai.forward(gateway, exchange, path, None)


def execution_parameters(gateway: Gateway) -> dict[str, object]:
    """Return the batch sizes and the concurrency that SageMaker's batch transform should use."""
    # SageMaker allows 100 MB in flight, and sends one request at a time if this route is missing. A
    # model that generates gets one record per request, because even 1 MB of prompts is thousands of
    # generations and would run past the request's timeout.
    settings, generates = gateway.settings, "generate" in gateway.served.tasks
    requests, payload = (100, 1) if generates else (8, 6)
    return {
        "MaxConcurrentTransforms": min(requests, settings.max_concurrent_requests),
        "BatchStrategy": "SINGLE_RECORD" if generates else "MULTI_RECORD",
        "MaxPayloadInMB": max(min(payload, settings.max_body_bytes // 2**20), 1),
    }


def _holds_lines(data: bytes) -> bool:
    """Whether a body is JSON Lines, as opposed to one JSON object spread over several lines."""
    return re.search(rb"\}[ \t\r]*\n\s*\{|\A\s*\{.*\}\s*\Z", data) is not None


async def transform(gateway: Gateway, exchange: Exchange, dispatch: Dispatch) -> None:
    """Answer a batch with one line per record, in order. A failed record's line is its error."""
    if exchange.body.count(b"\n") > _MOST_RECORDS:
        raise failures.too_large("The batch has too many lines; lower MaxPayloadInMB.")
    records = [line for line in exchange.body.split(b"\n") if line.strip(b" \t\r\xef\xbb\xbf")]
    results = [b""] * len(records)
    pending = iter(enumerate(records))
    most_values = max((record.count(b",") + 1 for record in records), default=1)
    at_once = min(len(records), _RECORDS_AT_ONCE, _VALUES_AT_ONCE // most_values + 1)

    async def work() -> None:
        for index, record in pending:
            results[index] = await _transform_one(gateway, exchange, record, dispatch)
            await asyncio.sleep(0)  # Let /ping be answered during a long series of bad records.

    await asgi.together(work() for _ in range(at_once))
    await exchange.begin(JSON_LINES)
    for start in range(0, len(results), _LINES_PER_WRITE):
        lines = results[start : start + _LINES_PER_WRITE]
        await exchange.write(b"\n".join(lines).decode() + "\n")
    await exchange.end()


async def _transform_one(
    gateway: Gateway, outer: Exchange, record: bytes, dispatch: Dispatch
) -> bytes:
    """Answer one record as if it were a request of its own, and return the response body."""
    parts = []

    async def collect(message: asgi.Message) -> None:
        parts.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "", "query_string": b"", "headers": ()}
    dropped = ignored.begin(gateway.settings.strict_requests)
    exchange = Exchange(scope, collect)
    exchange.headers = outer.headers
    try:
        body = await limits.read(record, gateway.settings)
        parameters = body.get("parameters")
        if body.get("stream") or (isinstance(parameters, dict) and parameters.get("stream")):
            raise RequestError("A record of a batch cannot be streamed.", param="stream")
        if extra := extra_for(gateway, outer, named_route(outer), body):
            return await extra.answer_record(outer, record)
        await dispatch(gateway, exchange, body)
    except RequestError as error:
        # The worker is unavailable. Fail the batch, so that SageMaker retries it.
        if error.status == 503:
            raise
        return _error_line(json.dumps(exchange.error_response(error)[1]))
    line = b"".join(parts)
    if dropped.fields and line.startswith((b'{"', b'[{"')):
        result = json.loads(line)
        # A line has no headers. TGI's result is a list of one object.
        for one in result[:1] if isinstance(result, list) else [result]:
            one["warning"] = dropped.warning
        return json.dumps(result).encode()
    return line


@functools.lru_cache(maxsize=1024)
def _error_line(text: str) -> bytes:
    """Encode an error line, cached so that records with the same error share one copy.

    An error line can be a hundred times the size of its record.
    """
    return text.encode()
