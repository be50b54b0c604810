"""Parse request bodies, and refuse oversized ones with cheap checks before vLLM sees them."""

import asyncio
import contextlib
import json
from typing import Any

from worker.api import failures, json_count, routes
from worker.errors import RequestError, excerpt
from worker.settings import Settings

MAX_TOKENIZE_CHARS = 2_000_000  # Tokenizing takes some 200 bytes of memory per character.
_QUICK_BYTES = 100_000  # A body up to this size is parsed on the event loop.
_MOST_KEYS = 1000
# Maps a route to the fields that can hold a batch of inputs. On a route that is not listed, every
# list in the body counts as a batch.
_BATCH_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*routes.GENERATING, "/v1/messages/count_tokens", "/tokenize"), ()),
    routes.COMPLETIONS: ("prompt", "prompt_embeds"),
    f"{routes.CHAT}/batch": ("messages",),
}


def too_large(settings: Settings) -> RequestError:
    """Return the error for a body over MAX_BODY_BYTES."""
    limit = settings.max_body_bytes
    return failures.too_large(f"The request is larger than {limit} bytes (MAX_BODY_BYTES).")


async def read(data: bytes, settings: Settings) -> dict[str, Any]:
    """Like `parse`, but a large body is parsed in a thread so that the event loop can run."""
    if len(data) <= _QUICK_BYTES:
        return parse(data, settings)
    return await asyncio.to_thread(parse, data, settings)


def parse(data: bytes, settings: Settings) -> dict[str, Any]:
    """Parse a JSON object, within MAX_JSON_VALUES and MAX_JSON_DEPTH."""
    json_count.require_few_values(data, settings.max_json_values)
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


def require_few_keys(body: dict[str, Any]) -> None:
    if len(body) > _MOST_KEYS:
        raise RequestError(f"The request has {len(body)} fields; the limit is {_MOST_KEYS}.")


def utf8(text: str) -> bytes:
    """Encode text as UTF-8, raising `RequestError` for a lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise RequestError("The request holds half of a UTF-16 surrogate pair.") from None


def as_json(body: dict[str, Any]) -> bytes:
    return utf8(json.dumps(body, separators=(",", ":"), ensure_ascii=False))


def is_on(switch: object) -> bool:
    """Whether vLLM would read this request field as true."""
    if isinstance(switch, str):
        return switch.lower() in ("1", "on", "t", "true", "y", "yes")
    return switch == 1


def n_of(body: dict[str, Any]) -> int:
    """Return the request's `n`, the number of answers to each prompt."""
    given = body.get("n")
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (n := 1 if given is None else int(float(given))) >= 1:  # vLLM also accepts "2".
            return n
    raise RequestError(f"n must be a whole number from 1 up, not {excerpt(given)}.", param="n")


def as_batch(value: object) -> list[Any]:
    """Return the inputs in a field. A list of token ids, or any other value, is one input."""
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return value
    return [value]


def batches(path: str, body: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the fields of the body that hold more than one input, by key."""
    lists = {key: as_batch(body.get(key)) for key in _BATCH_KEYS.get(path, body)}
    return {key: items for key, items in lists.items() if len(items) > 1}


def require_small_batch(path: str, body: dict[str, Any], settings: Settings) -> None:
    """Raise `RequestError` if the request is over MAX_N or MAX_BATCH_INPUTS."""
    n = n_of(body)
    if n > settings.max_n:
        raise RequestError(f"n is {n}; the limit is {settings.max_n} (MAX_N).", param="n")
    for key, items in batches(path, body).items():
        if len(items) * n > settings.max_batch_inputs:
            raise RequestError(
                f"{key[:100]} has {len(items)} items and n is {n}; the limit on their product is "
                f"{settings.max_batch_inputs} (MAX_BATCH_INPUTS).",
                param=key[:100],
            )


def require_tokenizable(length: int) -> None:
    """Raise `RequestError` if a text of `length` characters is too long to tokenize safely."""
    if length > MAX_TOKENIZE_CHARS:
        message = f"The text to tokenize is over {MAX_TOKENIZE_CHARS} characters long."
        raise failures.too_large(message)


def _too_deep(settings: Settings) -> RequestError:
    limit = settings.max_json_depth
    return RequestError(f"The request is nested deeper than {limit} levels (MAX_JSON_DEPTH).")
