"""Tell the caller when the tools in a request cannot work."""

from dataclasses import dataclass
from typing import Any

from worker.api import routes
from worker.errors import RequestError
from worker.settings import Settings

WARNING_HEADER = "x-warning"
_ROUTES = (routes.CHAT, "/v1/responses", "/v1/messages")
_NOT_SHOWN = "This model's chat template does not show it the tools."
_NEW_TEMPLATE = "Set CHAT_TEMPLATE to one that does."


def forces_a_call(body: dict[str, Any]) -> bool:
    """Whether the request's `tool_choice` leaves the model no way but to call a tool."""
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        choice = choice.get("mode") or choice.get("type") or "function"
    return bool(body.get("tools")) and choice not in (None, "auto", "none")


@dataclass(frozen=True)
class Tools:
    """What the served model can do with tools."""

    parser: str | None = None  # vLLM's tool call parser, if one is in use.
    shown: bool = False  # Whether the chat template puts the tools in the prompt.

    def check(self, path: str, body: dict[str, Any], settings: Settings) -> dict[str, str]:
        """Raise `RequestError` if the request has tools but no tool call could be returned.

        Returns the headers to add to the response, which hold a warning if the model cannot see the
        tools.
        """
        choice = body.get("tool_choice")
        choice = choice.get("type") if isinstance(choice, dict) else choice
        if path not in _ROUTES or not body.get("tools") or choice == "none":
            return {}
        shown = self.shown or body.get("chat_template")
        named = self.parser == settings.engine.get("tool_call_parser")
        if self.parser and shown:
            return {}
        # The chat template does not show the tools. Only warn if a call is still possible, because
        # the operator named the parser or because the request forces a call.
        if self.parser and (named or choice not in (None, "auto")):
            return {WARNING_HEADER: f"{_NOT_SHOWN} {_NEW_TEMPLATE}"}
        if settings.engine.get("enable_auto_tool_choice") is False:
            message = "Tools are off, because ENABLE_AUTO_TOOL_CHOICE is false. Unset it."
        elif shown:
            message = "No parser was found for this model's tool calls. Set TOOL_CALL_PARSER."
        else:
            message = (
                f"{_NOT_SHOWN} {_NEW_TEMPLATE} Or describe them in the messages, and set "
                f"TOOL_CALL_PARSER to {self.parser or 'the format of its calls'}."
            )
        raise RequestError(message, param="tools")
