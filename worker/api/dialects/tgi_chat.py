"""Accept TGI's variants of a chat request, and answer TGI's Python client, `text-generation`."""

import json
from typing import Any

from worker.api import routes, sse
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError

IGNORED = ("tool_prompt",)  # The model's own chat template presents the tools.
# No header identifies the `text-generation` client, but it always sends all of these keys, even
# when they are null.
_CLIENT_KEYS = {"repetition_penalty", "logit_bias", "top_logprobs", "seed", "tools", "tool_choice"}
_CLIENT_MESSAGE_KEYS = {"role", "content", "name", "tool_calls"}


def for_vllm(body: dict[str, Any]) -> dict[str, Any]:
    """Return a chat body with TGI's forms of messages and tools rewritten as vLLM's.

    Malformed fields are left for vLLM to refuse.
    """
    body = dict(body)
    if isinstance(messages := body.get("messages"), list):
        body["messages"] = [_without_nulls(message) for message in messages]
    choice, tools = body.get("tool_choice"), body.get("tools")
    if isinstance(tools, list) and tools:
        body["tools"] = [_with_parameters(tool) for tool in tools]
        if choice is None:
            body.pop("tool_choice", None)  # To vLLM, null means that no tool is called.
        elif isinstance(choice, str) and choice not in ("auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "function": {"name": choice}}
    elif not tools and choice in (None, "auto", "none"):
        body.pop("tools", None)
        body.pop("tool_choice", None)
    return body


def _without_nulls(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def _with_parameters(tool: Any) -> Any:
    """Rename a tool's `arguments`, which is TGI's name for the schema, to `parameters`."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or function.get("arguments") is None:
        return tool
    rest = {key: value for key, value in function.items() if key != "arguments"}
    rest["parameters"] = rest.get("parameters") or function["arguments"]
    return tool | {"function": rest}


def is_from_its_client(body: dict[str, Any]) -> bool:
    """Whether a chat body comes from the `text-generation` client."""
    messages = body.get("messages")
    first = messages[0] if isinstance(messages, list) and messages else None
    same_keys = isinstance(first, dict) and first.keys() == _CLIENT_MESSAGE_KEYS
    return same_keys and body.get("model") == "tgi" and body.keys() >= _CLIENT_KEYS


async def answer_its_client(gateway: Gateway, exchange: Exchange, body: dict[str, Any]) -> None:
    """Answer a chat from the `text-generation` client.

    That client needs every field in every chunk, and fails on `[DONE]`.
    """
    exchange.error_response = lambda error: (error.status, {"error": error.message})
    try:
        async with gateway.call("POST", routes.CHAT, for_vllm(body)) as call:
            if not call.headers.get("content-type", "").startswith(sse.MEDIA_TYPE):
                await exchange.reply(_with_fingerprint(json.loads(await call.read_all())))
                return
            await exchange.begin(sse.MEDIA_TYPE)
            async for events in gateway.events(call):
                chunks = filter(None, map(sse.payload, events))
                await exchange.write("".join(sse.encode(_full_chunk(chunk)) for chunk in chunks))
            await exchange.end()
    except RequestError:
        # The client ignores the HTTP status of a stream, so send the error as an event.
        if body.get("stream") and not exchange.begun:
            await exchange.begin(sse.MEDIA_TYPE)
        raise


def _with_fingerprint(result: dict[str, Any]) -> dict[str, Any]:
    return result | {"system_fingerprint": result.get("system_fingerprint") or ""}


def _full_chunk(chunk: dict[str, Any]) -> dict[str, Any]:
    """Return a stream chunk with every field that the `text-generation` client requires."""
    choices = []
    for choice in chunk["choices"]:
        delta = {"role": "assistant"} | choice["delta"]
        # The client reads one tool call per delta, so each further call gets its own choice with
        # the same index.
        calls: list[Any] = [_full_call(call) for call in delta.get("tool_calls") or ()]
        for call in calls or [None]:
            choices.append(choice | {"delta": delta | {"tool_calls": call}})
            delta = {"role": "assistant"}
    return _with_fingerprint(chunk) | {"choices": choices}


def _full_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or {}
    function = {"name": function.get("name"), "arguments": function.get("arguments") or ""}
    call_id = call.get("id") or ""
    return {"index": call["index"], "id": call_id, "type": "function", "function": function}
