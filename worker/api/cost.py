"""Refuse a parsed request whose shape would cost far more than its size, under whatever keys."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from worker.api import json_count, limits, routes
from worker.errors import RequestError
from worker.settings import Settings

Encode = Callable[[str], Awaitable[list[int]]]

_MEDIA_KEY = re.compile(r"url|data|images|\w+_(url|embeds|data)")
_PROMPT_KEYS = ("prompt", "prompt_embeds", "messages", "input", "system", "instructions", "tools")
_NUMBERS = {int, float, bool, type(None)}
_RESPONSES_WEIGHT = 4  # An item of its `input` is tried against some thirty shapes.
_BYTES_PER_VALUE = 8
_MOST_COPIED_BYTES = 32 * 2**20
# vLLM compiles or tokenizes these for each prompt, on the event loop, at the price of many copies.
_COMPILED = {"structured_outputs": 24, "response_format": 24, "text": 24, "bad_words": 128}
_MOST_SPELLED_BYTES = 1_000_000  # vLLM spells each token out on the event loop.
_MOST_PROPERTIES = 1000  # A grammar's cost grows faster than the square of an object's width.
_CHEAP_TEXT_BYTES = 200_000  # Tokenizing takes up to 400 bytes of memory for each.
_USUAL_BYTES_PER_TOKEN = 5
_SLICE_CHARS = 32_000


@dataclass
class Size:
    values: int = 0
    # What the app checks and converts one by one: objects in lists, and their own lists' items.
    # Items of other nested lists, such as a schema's, count for a tenth.
    objects: float = 0
    texts: list[str] = field(default_factory=list)  # Without media.
    text_bytes: int = 0
    property_pairs: int = 0  # The squares of the widths of a schema's objects, added up.


async def measure(value: object, key: str = "") -> Size:
    """`value` is a field of a request, or an item of a batch."""
    size, turn = Size(), 0
    pending = [(key, value, False, 0.0)]  # With whether it is in a list, and its items' weight.
    while pending:
        key, value, in_list, weight = pending.pop()
        if isinstance(value, dict):
            size.values += len(value)
            size.text_bytes += sum(map(len, map(str, value)))
            size.property_pairs += len(value) ** 2 if key == "properties" else 0
            pending += ((k, child, False, 1 if in_list else 0.1) for k, child in value.items())
        elif isinstance(value, list):
            size.values += len(value)
            size.objects += len(value) * weight
            size.property_pairs += (len(value) // 10) ** 2 if key in ("choice", "enum") else 0
            if not set(map(type, value)) <= _NUMBERS:
                size.objects += sum(type(item) is dict for item in value) * (1 - weight)
                pending += ((key, one, True, weight) for one in value if type(one) not in _NUMBERS)
        elif isinstance(value, str) and not _is_media(key, value):
            size.texts.append(value)
            if key in ("json", "schema") and value.lstrip().startswith("{"):  # A schema as text.
                size.property_pairs += await _property_pairs_in(value)
            size.text_bytes += len(value) if value.isascii() else len(limits.utf8(value))
        if (turn := turn + 1) % 10_000 == 0:
            await asyncio.sleep(0)
    return size


async def _property_pairs_in(text: str) -> int:
    json_count.require_few_values(limits.utf8(text), _MOST_PROPERTIES * 100)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError):
        return 0  # vLLM says what is wrong with it.
    return (await measure(schema)).property_pairs


def _is_media(key: str, text: str) -> bool:
    return len(text) > 1000 and " " not in text[:1000] and bool(_MEDIA_KEY.fullmatch(key))


async def check_cost(
    path: str, body: dict[str, Any], settings: Settings, context: int, encode: Encode | None
) -> Size:
    """`context` is the model's, in tokens. Returns the size of the whole body."""
    limits.require_few_keys(body)
    limits.require_small_batch(path, body, settings)
    sizes = {key: await measure(value, key) for key, value in body.items()}
    whole = _sum(sizes.values())
    turns = len(limits.as_batch(body.get("input"))) if path == "/v1/responses" else 0
    if (objects := whole.objects + turns * (_RESPONSES_WEIGHT - 1)) > settings.max_list_objects:
        raise RequestError(
            f"The messages, parts, tools and other listed objects count as {objects:.0f}; "
            f"the limit is {settings.max_list_objects} (MAX_LIST_OBJECTS)."
        )
    if whole.property_pairs > _MOST_PROPERTIES**2:
        raise RequestError(
            f"A schema is too wide to compile: one object may have {_MOST_PROPERTIES} properties, "
            f"or one list {_MOST_PROPERTIES * 10} choices, and several of them fewer each."
        )
    if limits.is_on(body.get("return_token_strs")) and whole.text_bytes > _MOST_SPELLED_BYTES:
        message = f"return_token_strs takes up to {_MOST_SPELLED_BYTES} bytes of text."
        raise RequestError(message, 413, "PayloadTooLargeError", "return_token_strs")
    batches = limits.batches(path, body)
    prompts = max(map(len, batches.values()), default=1)
    results = prompts * limits.n_of(body)
    for key in sizes.keys() - {*batches, *_PROMPT_KEYS}:
        copies = max(results, prompts * _COMPILED.get(key, 0))
        copied = sizes[key].text_bytes + sizes[key].values * _BYTES_PER_VALUE
        if copies > 1 and copied * copies > _MOST_COPIED_BYTES:
            raise RequestError(
                f"{key[:100]} is too large for a request with {results} results; make it smaller, "
                "or ask for fewer at a time.",
                param=key[:100],
            )
    if whole.text_bytes > min(_CHEAP_TEXT_BYTES, settings.max_prompt_chars or math.inf):
        each = [await measure(item, key) for key, items in batches.items() for item in items]
        each.append(_sum(size for key, size in sizes.items() if key not in batches))
        must_fit = path in routes.GENERATING and not _truncates(body)
        for prompt in each:
            if must_fit and encode and await is_far_beyond(prompt, context, encode):
                raise RequestError(  # Clients know an overlong prompt by vLLM's first words.
                    f"This model's maximum context length is {context} tokens. However, the "
                    f"request has {prompt.text_bytes} bytes of text, over {2 * context} tokens."
                )
            _require_tokenizable(prompt, settings, context)
    return whole


async def is_far_beyond(prompt: Size, context: int, encode: Encode) -> bool:
    """Whether a long prompt fills the context twice, found by tokenizing only its beginning.

    The margin is for text that a chat template leaves out. Closer calls are vLLM's.
    """
    if prompt.text_bytes <= max(_CHEAP_TEXT_BYTES, context * _USUAL_BYTES_PER_TOKEN):
        return False
    tokens, pending = 0, ""
    for text in prompt.texts:
        for start in range(0, len(text), _SLICE_CHARS):
            pending += text[start : start + _SLICE_CHARS]
            if len(pending) >= _SLICE_CHARS:
                tokens, pending = tokens + len(await encode(pending)), ""
            if tokens > 2 * context:
                return True
    return False


def _require_tokenizable(prompt: Size, settings: Settings, context: int) -> None:
    limit = settings.max_prompt_chars or max(limits.MAX_TOKENIZE_CHARS, 8 * context)
    if (length := sum(map(len, prompt.texts))) > limit:
        raise RequestError(
            f"One prompt has {length} characters; the limit is {limit} (MAX_PROMPT_CHARS), even if "
            "it is to be truncated.",
            413,
            "PayloadTooLargeError",
        )


def _truncates(body: dict[str, Any]) -> bool:
    return body.get("truncate_prompt_tokens") is not None or body.get("truncation") == "auto"


def _sum(sizes: Iterable[Size]) -> Size:
    total = Size()
    for size in sizes:
        total.values += size.values
        total.objects += size.objects
        total.texts += size.texts
        total.text_bytes += size.text_bytes
        total.property_pairs += size.property_pairs
    return total
