"""Refuse, cheaply and before vLLM sees it, a request that would take too much."""

import contextlib
import json
from typing import Any

from worker.errors import RequestError, excerpt
from worker.settings import Settings

MAX_TOKENIZE_CHARS = 2_000_000  # Tokenizing takes some 200 bytes of memory per character.
_BATCHED = ("prompt", "input", "documents", "texts", "queries", "text_1", "text_2", "items")


def too_large(settings: Settings) -> RequestError:
    return RequestError(
        f"The request is larger than {settings.max_body_bytes} bytes (MAX_BODY_BYTES).",
        413,
        "PayloadTooLargeError",
    )


def parse(data: bytes, settings: Settings) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except RecursionError:
        raise _too_deep(settings) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    require_shallow(body, settings)
    return body


def require_shallow(body: object, settings: Settings) -> None:
    level = [body]
    for _ in range(settings.max_json_depth):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise _too_deep(settings)


def is_on(switch: object) -> bool:
    """As vLLM reads a boolean."""
    if isinstance(switch, str):
        return switch.lower() in ("1", "on", "t", "true", "y", "yes")
    return switch == 1


def n_of(body: dict[str, Any]) -> int:
    given = body.get("n")
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (n := 1 if given is None else int(float(given))) >= 1:  # vLLM takes "2" as well.
            return n
    raise RequestError(f"n must be a whole number from 1 up, not {excerpt(given)}.", param="n")


def as_batch(value: object) -> list[Any]:
    """The items of a list. Anything else, a list of token ids too, is a batch of one."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int | float)
    return value if isinstance(value, list) and is_batch else [value]


def require_small_batch(path: str, body: dict[str, Any], settings: Settings) -> None:
    n = n_of(body)
    if n > settings.max_n:
        raise RequestError(f"n is {n}; the limit is {settings.max_n} (MAX_N).", param="n")
    keys = ("messages",) if path.endswith("/batch") else _BATCHED
    for key in () if path == "/v1/responses" else keys:  # There, `input` is one conversation.
        items = body.get(key)
        is_batch = isinstance(items, list) and items and not isinstance(items[0], int)
        if is_batch and len(body[key]) * n > settings.max_batch_inputs:
            raise RequestError(
                f"{key} has {len(body[key])} items and n is {n}; the limit on their product is "
                f"{settings.max_batch_inputs} (MAX_BATCH_INPUTS).",
                param=key,
            )


def require_tokenizable(length: int) -> None:
    if length > MAX_TOKENIZE_CHARS:
        raise RequestError(
            f"The text to tokenize is over {MAX_TOKENIZE_CHARS} characters long.",
            413,
            "PayloadTooLargeError",
        )


def _too_deep(settings: Settings) -> RequestError:
    return RequestError(
        f"The request is nested deeper than {settings.max_json_depth} levels (MAX_JSON_DEPTH)."
    )
