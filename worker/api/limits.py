"""Refuse, cheaply and before vLLM sees it, a request that would take too much."""

import json
from typing import Any

from worker.errors import RequestError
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


def require_small_batch(path: str, body: dict[str, Any], settings: Settings) -> None:
    try:
        n = int(float(body.get("n") or 1))  # vLLM takes numbers given as text too.
    except (TypeError, ValueError, OverflowError):
        raise RequestError("n must be a whole number.", param="n") from None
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
