"""Pass HTTP requests through to vLLM's own routes, such as the OpenAI API."""

from typing import Any

from worker import ignored
from worker.api import routes, sse
from worker.api.dialects import tgi_chat
from worker.api.exchange import JSON_LINES, Body, Exchange, json_line
from worker.api.gateway import Gateway

_PASSED_ON = ("x-request-id", "traceparent", "tracestate", "anthropic-version", "anthropic-beta")


async def forward(
    gateway: Gateway, exchange: Exchange, path: str, body: Body | None, *, as_lines: bool = False
) -> None:
    """Send the request to vLLM's route `path`, and relay the response.

    With `as_lines`, a stream is sent as LMI sends it: one JSON object per line, and no `[DONE]`.
    """
    exchange.path = path
    if path in routes.AMENDED:
        await exchange.reply(await gateway.json(exchange.method, path))
        return
    headers = {name: exchange.headers[name] for name in _PASSED_ON if name in exchange.headers}
    if body and path == routes.CHAT:
        for key in filter(body.get, tgi_chat.IGNORED):
            ignored.report(key, "has no effect; the model's chat template presents the tools.")
        if tgi_chat.is_from_its_client(body):
            await tgi_chat.answer_its_client(gateway, exchange, _from_tgi(body))
            return
        body = tgi_chat.for_vllm(body)
    async with gateway.call(exchange.method, path, body and _from_tgi(body), headers) as call:
        exchange.extra_headers |= {
            name: value for name, value in call.headers.items() if not name.startswith("content-")
        }
        media_type = call.headers.get("content-type", "")
        if not media_type.startswith(sse.MEDIA_TYPE):
            await exchange.reply_bytes(await call.read_all(), media_type, call.status)
            return
        if as_lines:
            exchange.error_event = lambda error: json_line(sse.error_body(path, error))
        await exchange.begin(JSON_LINES if as_lines else media_type)
        async for events in gateway.events(call):
            if as_lines:
                events = [json_line(chunk) for chunk in map(sse.payload, events) if chunk]
            await exchange.write("".join(events))
        await exchange.end()


def _from_tgi(body: dict[str, Any]) -> dict[str, Any]:
    """Translate a TGI grammar, `{type, value}`, in `response_format` to `structured_outputs`."""
    grammar = body.get("response_format")
    if not isinstance(grammar, dict) or "value" not in grammar:
        return body
    if body.get("structured_outputs"):
        ignored.report("structured_outputs", "has no effect beside `response_format`.")
    rest = {key: value for key, value in body.items() if key != "response_format"}
    return rest | {"structured_outputs": structured_outputs(grammar)}


def structured_outputs(grammar: dict[str, Any]) -> dict[str, Any]:
    """Return vLLM's `structured_outputs` for a TGI grammar."""
    value = grammar["value"]
    if grammar.get("type") == "json_schema" and isinstance(value, dict):
        value = value.get("schema", value)
    return {"regex" if grammar.get("type") == "regex" else "json": value}
