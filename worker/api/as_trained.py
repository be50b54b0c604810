"""Adjust a request so that its prompt starts, and its answer ends, as they did in training."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from worker.api import routes, tokenizer_types

_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_CHATS = (routes.CHAT, f"{routes.CHAT}/batch", _RESPONSES, _MESSAGES)
# Default sampling parameters for the current request, where they cannot go in its body. The engine
# makes vLLM's chat routes read this variable.
chat_defaults = ContextVar[Mapping[str, Any]]("defaults", default=MappingProxyType({}))


@dataclass
class Training:
    """How the model's prompts began and its answers ended in training."""

    # The token ids that the tokenizer puts before every prompt.
    start_ids: list[int] = field(default_factory=list)
    start_text: str = ""  # The tokens of `start_ids`, as text.
    turn_end: int | str | None = None  # The token id, or the text, that ends the assistant's turn.
    special_tokens: Mapping[str, int] = field(default_factory=dict)  # Token ids by their text.
    # By adapter name, the default request fields from that adapter's generation_config.json.
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)


async def with_one_start(
    path: str, body: dict[str, Any], start: str, encode: tokenizer_types.Encode
) -> dict[str, Any]:
    """Keep vLLM from adding a start token to a prompt that already begins with `start`.

    A batch in which only some prompts begin with `start` is tokenized here, because vLLM's
    `add_special_tokens` applies to the entire batch.
    """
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
    """Return the body with the adapter's defaults and the stop tokens and stop strings added.

    Also sets `chat_defaults` for this request. Malformed fields are left for vLLM to refuse.
    """
    if path != routes.COMPLETIONS and path not in _CHATS:
        return body
    defaults = dict(training.defaults.get(body["model"], {}))
    ends: list[int | str] = list(defaults.pop("stop_token_ids", ()))
    if path in _CHATS and training.turn_end is not None:
        ends.append(training.turn_end)
    # The adapter's `max_tokens` goes in `chat_defaults`, because vLLM lowers a default to the room
    # left in the context but refuses a request field that does not fit.
    limit = {"max_tokens": count} if (count := defaults.pop("max_tokens", None)) else {}
    given = {key for key, value in body.items() if value is not None}
    added = {key: value for key, value in defaults.items() if key not in given}

    key = "stop_sequences" if path == _MESSAGES else "stop"
    stop, ids = body.get(key) or [], body.get("stop_token_ids") or []
    stop = [stop] if isinstance(stop, str) else stop
    if isinstance(stop, list) and isinstance(ids, list):
        texts = [text for text in stop[:100] if isinstance(text, str)]
        ends = [] if body.get("ignore_eos") else ends
        # vLLM removes special tokens from the text before it looks for `stop`. So a stop string
        # that is a special token becomes a stop token id, and one that only contains a special
        # token turns the removal off.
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
