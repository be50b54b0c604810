"""Refuse a parsed request that would cost vLLM far more time or memory than its size suggests.

The checks look at the structure of the body, so they also cover fields that vLLM adds later.
"""

import asyncio
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from worker.api import failures, json_count, limits, routes
from worker.api.tokenizer_types import Encode
from worker.errors import RequestError
from worker.settings import Settings

_MEDIA_KEY = re.compile(r"url|data|images|\w+_(url|embeds|data)")
_PROMPT_KEYS = ("prompt", "prompt_embeds", "messages", "input", "system", "instructions", "tools")
# The fields whose text can end up in the prompt. A schema or `metadata`, for example, does not.
_RENDERED_KEYS = {*_PROMPT_KEYS, "documents", "chat_template", "chat_template_kwargs"}
_NUMBERS = {int, float, bool, type(None)}
# An `input` item of /v1/responses counts as this many objects, because vLLM validates it against
# some thirty types.
_RESPONSES_WEIGHT = 4
_BYTES_PER_VALUE = 8
_MOST_COPIED_BYTES = 32 * 2**20
# vLLM tokenizes `bad_words` for each prompt, on the event loop. That counts as this many copies.
_BAD_WORDS_COPIES = 128
# For `return_token_strs`, vLLM converts every token to text on the event loop.
_MOST_TOKEN_STRS_BYTES = 1_000_000
# Text below this size is always safe to tokenize, although tokenizing takes up to 400 bytes of
# memory for each byte of text.
_CHEAP_TEXT_BYTES = 200_000
_USUAL_BYTES_PER_TOKEN = 5
_SLICE_CHARS = 32_000
_MOST_VALUES_IN_TEXT = 100_000


@dataclass
class Size:
    """Measures of a JSON value that predict what it costs vLLM to handle."""

    values: int = 0
    # How many items vLLM validates and converts one by one. An object in a list counts as one, and
    # so does each item of a list directly inside such an object. Items of other nested lists, such
    # as those in a schema, count as a tenth.
    objects: float = 0
    texts: list[str] = field(default_factory=list)  # Every string but media data and URLs.
    text_bytes: int = 0
    property_pairs: int = 0  # Unused. Programs written for earlier releases may pass it.


async def measure(value: object, key: str = "") -> Size:
    """Measure a request field or a batch item. `key` is the name of the field that holds `value`.

    Yields to the event loop regularly, so that a large value does not block other requests.
    """
    size, visited = Size(), 0
    # Each entry holds a key, its value, whether the value is an item of a list, and how much each
    # item of the value adds to `Size.objects`.
    pending = [(key, value, False, 0.0)]
    while pending:
        key, value, in_list, weight = pending.pop()
        if isinstance(value, dict):
            size.values += len(value)
            size.text_bytes += sum(map(len, map(str, value)))
            pending += ((k, child, False, 1 if in_list else 0.1) for k, child in value.items())
        elif isinstance(value, list):
            size.values += len(value)
            size.objects += len(value) * weight
            if not set(map(type, value)) <= _NUMBERS:
                size.objects += sum(type(item) is dict for item in value) * (1 - weight)
                pending += ((key, one, True, weight) for one in value if type(one) not in _NUMBERS)
        elif isinstance(value, str) and not _is_media(key, value):
            size.texts.append(value)
            if key in ("json", "schema", "structural_tag"):  # JSON as text, which is parsed later.
                json_count.require_few_values(limits.utf8(value), _MOST_VALUES_IN_TEXT)
            size.text_bytes += len(value) if value.isascii() else len(limits.utf8(value))
        if (visited := visited + 1) % 10_000 == 0:
            await asyncio.sleep(0)
    return size


def _is_media(key: str, text: str) -> bool:
    """Whether a long string looks like base64 data or a URL, which is never tokenized."""
    return len(text) > 1000 and " " not in text[:1000] and bool(_MEDIA_KEY.fullmatch(key))


async def check_cost(
    path: str, body: dict[str, Any], settings: Settings, context: int, encode: Encode | None
) -> Size:
    """Raise `RequestError` if the body is too costly, and otherwise return its size.

    `context` is the model's context length in tokens.
    """
    limits.require_few_keys(body)
    limits.require_small_batch(path, body, settings)
    sizes = {key: await measure(value, key) for key, value in body.items()}
    total = _sum(sizes.values())
    turns = len(limits.as_batch(body.get("input"))) if path == "/v1/responses" else 0
    if (objects := total.objects + turns * (_RESPONSES_WEIGHT - 1)) > settings.max_list_objects:
        raise RequestError(
            f"The messages, parts, tools and other listed objects count as {objects:.0f}; "
            f"the limit is {settings.max_list_objects} (MAX_LIST_OBJECTS)."
        )
    if limits.is_on(body.get("return_token_strs")) and total.text_bytes > _MOST_TOKEN_STRS_BYTES:
        message = f"return_token_strs takes up to {_MOST_TOKEN_STRS_BYTES} bytes of text."
        raise failures.too_large(message, "return_token_strs")
    batches = limits.batches(path, body)
    prompts = max(map(len, batches.values()), default=1)
    results = prompts * limits.n_of(body)
    for key in sizes.keys() - {*batches, *_PROMPT_KEYS}:
        copies = max(results, prompts * _BAD_WORDS_COPIES if key == "bad_words" else 0)
        copied = sizes[key].text_bytes + sizes[key].values * _BYTES_PER_VALUE
        if copies > 1 and copied * copies > _MOST_COPIED_BYTES:
            raise RequestError(
                f"{key[:100]} is too large for a request with {results} results; make it smaller, "
                "or ask for fewer at a time.",
                param=key[:100],
            )
    if total.text_bytes > min(_CHEAP_TEXT_BYTES, settings.max_prompt_chars or math.inf):
        prompt_sizes = [await measure(item, key) for key in batches for item in batches[key]]
        prompt_sizes.append(_sum(sizes[key] for key in (sizes.keys() - batches) & _RENDERED_KEYS))
        must_fit = path in routes.GENERATING and not _truncates(body)
        for prompt in prompt_sizes:
            if must_fit and encode and await is_far_beyond(prompt, context, encode):
                # The message begins with vLLM's own words, because clients look for them to
                # recognize a prompt that is too long.
                raise RequestError(
                    f"This model's maximum context length is {context} tokens. However, the "
                    f"request has {prompt.text_bytes} bytes of text, over {2 * context} tokens."
                )
            _require_tokenizable(prompt, settings, context)
        _require_tokenizable(_sum(sizes[key] for key in sizes.keys() - batches), settings, context)
    return total


async def is_far_beyond(prompt: Size, context: int, encode: Encode) -> bool:
    """Whether a long prompt has over twice `context` tokens. Tokenizes only as much as needed.

    The factor of two allows for text that a chat template leaves out. vLLM itself refuses a prompt
    that is too long by less.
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
        raise failures.too_large(
            f"One prompt has {length} characters; the limit is {limit} (MAX_PROMPT_CHARS), even if "
            "it is to be truncated."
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
    return total
