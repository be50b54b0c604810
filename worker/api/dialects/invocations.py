"""What SageMaker adds to `/invocations`: its headers, and batch transform."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from worker.api import limits
from worker.api.asgi import Message, together
from worker.api.exchange import JSON_LINES, Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError, excerpt

Dispatch = Callable[[Gateway, Exchange, dict[str, Any]], Awaitable[None]]
_LINES_TYPES = re.compile(r"application/(jsonlines|jsonl|x-ndjson|x-jsonlines)\b", re.IGNORECASE)
_RECORDS_AT_ONCE = 128
_MOST_RECORDS = 400_000


def is_batch(gateway: Gateway, exchange: Exchange) -> bool:
    in_batch_job = gateway.settings.environ.get("SAGEMAKER_BATCH", "").lower() == "true"
    as_lines = _LINES_TYPES.match(exchange.headers.get("content-type", ""))
    return bool(as_lines) or (in_batch_job and _holds_lines(exchange.body))


def named_route(exchange: Exchange) -> str | None:
    attributes = exchange.headers.get("x-amzn-sagemaker-custom-attributes", "")
    return named[1] if (named := re.search(r"\broute=([^,\s]+)", attributes)) else None


def take_adapter(exchange: Exchange, body: dict[str, Any]) -> str | None:
    """The adapter that SageMaker's header, or LMI's `adapters` key, asks for."""
    named = body.pop("adapters", None)
    if isinstance(named, list) and len(named) == 1:
        named = named[0]
    if named and not isinstance(named, str):
        raise RequestError(f"adapters must name one adapter, not {excerpt(named)}.")
    return exchange.headers.get("x-amzn-sagemaker-adapter-identifier") or named or None


def execution_parameters(gateway: Gateway) -> dict[str, object]:
    # SageMaker allows 100 MB in flight, and without this route sends one request at a time.
    payload = max(min(6, gateway.settings.max_body_bytes // 2**20), 1)
    return {
        "MaxConcurrentTransforms": 8,
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": payload,
    }


def _holds_lines(data: bytes) -> bool:
    """Tell JSON Lines sent under another type from one object spread over lines."""
    return re.search(rb"\}[ \t\r]*\n\s*\{|\A\s*\{.*\}\s*\Z", data) is not None


async def transform(gateway: Gateway, exchange: Exchange, dispatch: Dispatch) -> None:
    """One line out for each record in, in order. A bad record's line is its error."""
    if exchange.body.count(b"\n") > _MOST_RECORDS:
        message = "The batch has too many lines; lower MaxPayloadInMB."
        raise RequestError(message, 413, "PayloadTooLargeError")
    records = [line for line in exchange.body.split(b"\n") if line.strip(b" \t\r\xef\xbb\xbf")]
    results = [b""] * len(records)
    pending = iter(enumerate(records))

    async def work() -> None:
        for index, record in pending:
            results[index] = await _transform_one(gateway, exchange, record, dispatch)
            await asyncio.sleep(0)  # A run of bad records must not starve /ping.

    await together(work() for _ in range(min(len(records), _RECORDS_AT_ONCE)))
    await exchange.reply_bytes(b"".join(result + b"\n" for result in results), JSON_LINES)


async def _transform_one(
    gateway: Gateway, outer: Exchange, record: bytes, dispatch: Dispatch
) -> bytes:
    parts = []

    async def collect(message: Message) -> None:
        parts.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "", "query_string": b"", "headers": ()}
    exchange = Exchange(scope, collect)
    exchange.headers = outer.headers
    try:
        body = limits.parse(record, gateway.settings)
        parameters = body.get("parameters")
        if body.get("stream") or (isinstance(parameters, dict) and parameters.get("stream")):
            raise RequestError("A record of a batch cannot be streamed.", param="stream")
        await dispatch(gateway, exchange, body)
    except RequestError as error:
        if error.status == 503:  # Not this record's fault, and SageMaker retries the request.
            raise
        return json.dumps(exchange.error_response(error)[1]).encode()
    return b"".join(parts)
