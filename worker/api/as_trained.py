"""Complete a request so that its prompt starts, and its answer ends, as in training."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from worker.api import routes

_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_CHATS = (routes.CHAT, f"{routes.CHAT}/batch", _RESPONSES, _MESSAGES)
# The sampling parameters of the present request that its body cannot carry.
chat_defaults = ContextVar[Mapping[str, Any]]("defaults", default=MappingProxyType({}))


@dataclass
class Training:
    start_ids: list[int] = field(default_factory=list)  # The tokenizer adds them to a prompt.
    start_text: str = ""
    turn_end: int | str | None = None
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    # By adapter, the request fields that its generation_config.json stands for.
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)


async def with_one_start(
    path: str, body: dict[str, Any], start: str, encode: Callable[[str], Awaitable[list[int]]]
) -> dict[str, Any]:
    """A prompt that spells out the start token must not get a second one."""
    if not start or path not in (routes.COMPLETIONS, "/tokenize") or "add_special_tokens" in body:
        return body
    given: Any = body.get("prompt")
    prompts = given if isinstance(given, list) else [given]
    if not all(isinstance(prompt, str) for prompt in prompts):
        return body
    started = {prompt.startswith(start) for prompt in prompts}
    if started == {True, False}:
        return body | {"prompt": [await encode(prompt) for prompt in prompts]}
    return body | {"add_special_tokens": False} if started == {True} else body


def with_ends(path: str, body: dict[str, Any], training: Training) -> dict[str, Any]:
    """Add the adapter's defaults and the ways to stop. What is malformed is left for vLLM."""
    if path != routes.COMPLETIONS and path not in _CHATS:
        return body
    defaults = dict(training.defaults.get(body["model"], {}))
    ends: list[int | str] = list(defaults.pop("stop_token_ids", ()))
    if path in _CHATS and training.turn_end is not None:
        ends.append(training.turn_end)
    # As a default, vLLM cuts it to what the context leaves. As a field, it would be refused.
    limit = {"max_tokens": count} if (count := defaults.pop("max_tokens", None)) else {}
    given = {key for key, value in body.items() if value is not None}
    added = {key: value for key, value in defaults.items() if key not in given}

    key = "stop_sequences" if path == _MESSAGES else "stop"
    stop, ids = body.get(key) or [], body.get("stop_token_ids") or []
    stop = [stop] if isinstance(stop, str) else stop
    if isinstance(stop, list) and isinstance(ids, list):
        texts = [text for text in stop[:100] if isinstance(text, str)]
        ends = [] if body.get("ignore_eos") else ends
        # vLLM looks for `stop` in text from which the special tokens have been removed.
        special = training.special_tokens
        ends += [special[text.strip()] for text in texts if text.strip() in special]
        mixed = [text for text in texts if text.strip() not in special]
        if any(token in text for text in mixed for token in special if token):
            unset = {"skip_special_tokens", "spaces_between_special_tokens"} - given
            added |= dict.fromkeys(unset, False)
        if tokens := [end for end in ends if isinstance(end, int)]:
            added["stop_token_ids"] = [*ids, *tokens]
        if markers := [end for end in ends if isinstance(end, str)]:
            body = body | {key: [*stop, *markers]}
    chat_defaults.set(limit | added if path == _MESSAGES else limit)
    return body if path == _MESSAGES else body | added
