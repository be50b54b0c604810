"""What TGI's chat route takes and vLLM's does not, rewritten in vLLM's terms."""

from typing import Any

IGNORED = ("tool_prompt",)  # The model's own chat template presents the tools.


def for_vllm(body: dict[str, Any]) -> dict[str, Any]:
    """What is malformed is left for vLLM."""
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
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or function.get("arguments") is None:
        return tool
    rest = {key: value for key, value in function.items() if key != "arguments"}
    return tool | {
        "function": rest | {"parameters": rest.get("parameters") or function["arguments"]}
    }
