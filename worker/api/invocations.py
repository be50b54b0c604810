"""SageMaker's `/invocations`, where the body picks the dialect, and its batch transform."""

import asyncio
import json
import re
from typing import Any

from worker.api import limits, lmi, openai, routes, tgi
from worker.api.asgi import Message, together
from worker.api.exchange import JSON_LINES, Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError, excerpt

_LINES_TYPES = re.compile(r"application/(jsonlines|jsonl|x-ndjson|x-jsonlines)\b", re.IGNORECASE)
_RECORDS_AT_ONCE = 128
_MOST_RECORDS = 400_000


async def invoke(gateway: Gateway, exchange: Exchange) -> None:
    content_type = exchange.headers.get("content-type", "")
    in_batch_job = gateway.settings.environ.get("SAGEMAKER_BATCH", "").lower() == "true"
    if _LINES_TYPES.match(content_type) or (in_batch_job and _holds_lines(exchange.body)):
        await _transform(gateway, exchange)
    else:
        await dispatch(gateway, exchange, limits.parse(exchange.body, gateway.settings))


async def dispatch(gateway: Gateway, exchange: Exchange, body: dict[str, Any]) -> None:
    is_lmi = gateway.settings.inputs_dialect == "lmi"
    attributes = exchange.headers.get("x-amzn-sagemaker-custom-attributes", "")
    routed = re.search(r"\broute=([^,\s]+)", attributes)
    if "inputs" in body and not routed:
        dialect = lmi if is_lmi else tgi
        dialect.use_errors(exchange)
        adapter = take_adapter(exchange, body) or body.get("model")
        await dialect.generate(gateway, exchange, body, adapter=adapter)
        return
    if adapter := take_adapter(exchange, body):
        body["model"] = adapter
    path = routed[1] if routed else _route_for(body, gateway.served.tasks)
    as_lines = is_lmi and lmi.streams_lines(gateway.settings)
    await openai.forward(gateway, exchange, path, body, as_lines=as_lines)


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


def _route_for(body: dict[str, Any], tasks: tuple[str, ...]) -> str:
    pooled = "/v1/embeddings" if "embed" in tasks else "/classify"
    if "generate" not in tasks and not {"embed", "classify"}.intersection(tasks):
        pooled = "/pooling"
    if "documents" in body and "query" in body:
        return "/v1/rerank"
    if "text_1" in body or "queries" in body:
        return "/v1/score"
    if "messages" in body:
        return routes.CHAT if "generate" in tasks else pooled
    if "prompt" in body:
        return routes.COMPLETIONS
    if "input" in body:
        return "/v1/responses" if "generate" in tasks else pooled
    raise RequestError(
        "The body needs messages, prompt, inputs, input, or query with documents; it has "
        f"{excerpt(list(body))}."
    )


def _holds_lines(data: bytes) -> bool:
    """Tell JSON Lines sent under another type from one object spread over lines."""
    return re.search(rb"\}[ \t\r]*\n\s*\{|\A\s*\{.*\}\s*\Z", data) is not None


async def _transform(gateway: Gateway, exchange: Exchange) -> None:
    """One line out for each record in, in order. A bad record's line is its error."""
    if exchange.body.count(b"\n") > _MOST_RECORDS:
        message = "The batch has too many lines; lower MaxPayloadInMB."
        raise RequestError(message, 413, "PayloadTooLargeError")
    records = [line for line in exchange.body.split(b"\n") if line.strip(b" \t\r\xef\xbb\xbf")]
    results = [b""] * len(records)
    pending = iter(enumerate(records))

    async def work() -> None:
        for index, record in pending:
            results[index] = await _transform_one(gateway, exchange, record)
            await asyncio.sleep(0)  # A run of bad records must not starve /ping.

    await together(work() for _ in range(min(len(records), _RECORDS_AT_ONCE)))
    await exchange.reply_bytes(b"".join(result + b"\n" for result in results), JSON_LINES)


async def _transform_one(gateway: Gateway, outer: Exchange, record: bytes) -> bytes:
    parts = []

    async def collect(message: Message) -> None:
        parts.append(message.get("body", b""))

    exchange = Exchange({"method": "POST", "path": "", "query_string": b"", "headers": ()}, collect)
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
