"""OpenAI's first form of tools, `functions` and `function_call`, which vLLM would ignore."""

from typing import Any

from worker.api.schema_check import at

_OLD_KEYS = ("functions", "function_call")


def as_tools(body: dict[str, Any]) -> dict[str, Any]:
    """Return a chat request with `tools`, or the same object if it has no `functions`."""
    functions, messages = body.get("functions"), body.get("messages")
    if not (functions and isinstance(functions, list) and isinstance(messages, list)):
        return body
    if body.get("tools"):
        return body
    choice = body.get("function_call") or "auto"
    named = {"type": "function", "function": choice}
    return {key: value for key, value in body.items() if key not in _OLD_KEYS} | {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": named if isinstance(choice, dict) else choice,
        "parallel_tool_calls": False,  # The old form has room for one call.
        "messages": _with_tool_messages(messages),
    }


def _with_tool_messages(messages: list[Any]) -> list[Any]:
    converted, call_id = [], "call00000"
    for number, message in enumerate(messages):
        if function := at(message, "function_call"):
            call_id = f"call{number:05}"  # Mistral's templates demand nine letters or digits.
            call = {"id": call_id, "type": "function", "function": function}
            message = message | {"function_call": None, "tool_calls": [call]}
        elif at(message, "role") == "function":
            message = message | {"role": "tool", "tool_call_id": call_id}
        converted.append(message)
    return converted


def as_function_call(part: dict[str, Any]) -> dict[str, Any]:
    """Return a chat's response, or a chunk of its stream, with `function_call` for `tool_calls`."""
    for choice in part.get("choices", ()):
        message = choice.get("message") or choice.get("delta") or {}
        for call in (message.pop("tool_calls", None) or ())[:1]:
            message["function_call"] = call.get("function")
        if choice.get("finish_reason") == "tool_calls":
            choice["finish_reason"] = "function_call"
    return dict(part)
