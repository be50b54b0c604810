"""The rules that the gateway applies to a JSON request before vLLM sees it.

`RULES`, at the end of this file, lists them in order. To add a rule, write an async function that
takes the `Request`, and list it there. A rule may raise `RequestError` to refuse the request, or
assign a new `request.body`. A rule must not modify the dict that the caller passed in.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from worker import ignored
from worker.api import (
    as_trained,
    cancelled_fields,
    cost,
    foreign_ids,
    json_count,
    limits,
    routes,
    tokenizer_types,
)
from worker.api.pooling_requests import EMBEDDINGS, Pooling
from worker.api.tools import Tools
from worker.api.unknown_fields import Shape
from worker.errors import RequestError, excerpt
from worker.settings import Settings

REMOVED_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class ServedModel(Protocol):
    """The fields of `gateway.Served` that the rules read."""

    max_model_len: int
    tasks: tuple[str, ...]
    tokenizer: tokenizer_types.Tokenizer | None
    training: as_trained.Training
    tools: Tools | None
    pooling: Pooling | None
    chat_template: str | None


@dataclass
class Request:
    """One request on its way through the rules."""

    path: str
    body: dict[str, Any]
    settings: Settings
    served: ServedModel
    # The method `Gateway.model_name`, which resolves the `model` that a caller asked for.
    model_name: Callable[[object], str]
    shape: Shape  # The fields that vLLM declares for this route.
    json_values: int = 0  # How many values `limit_cost` found in the body.
    encoded: bytes = b""  # The body as JSON, if `limit_json_values` had to encode it.


async def check_tools(request: Request) -> None:
    """Refuse a request with tools if the model cannot call tools.

    Warns if the model can call tools but its chat template does not show them.
    """
    if tools := request.served.tools:
        for warning in tools.check(request.path, request.body, request.settings).values():
            ignored.report("tools", f"may have no effect. {warning}")


async def limit_cost(request: Request) -> None:
    """Refuse a request with so many messages or prompts that it would overload vLLM.

    `cost.check_cost` has the limits. This rule also records how many JSON values the body has.
    """
    context, tokenizer = request.served.max_model_len, request.served.tokenizer
    encode = tokenizer.encode if tokenizer else None
    size = await cost.check_cost(request.path, request.body, request.settings, context, encode)
    request.json_values = size.values


async def refuse_removed_fields(request: Request) -> None:
    """Refuse the old `guided_*` fields where they could not be translated."""
    for key in REMOVED_FIELDS:
        if request.body.get(key) is not None:
            raise RequestError(
                f"vLLM no longer reads {key} and would not constrain the output. Use "
                f'"structured_outputs": {{"{key.removeprefix("guided_")}": ...}}.',
                param=key,
            )


async def refuse_malformed_structured_outputs(request: Request) -> None:
    if not isinstance(given := request.body.get("structured_outputs"), dict | None):
        message = f"structured_outputs must be an object, not {excerpt(given)}."
        raise RequestError(message, param="structured_outputs")


async def refuse_foreign_token_ids(request: Request) -> None:
    """Refuse to embed token ids that come from another model's tokenizer."""
    tokenizer = request.served.tokenizer
    if tokenizer and request.path == EMBEDDINGS and "embed" in request.served.tasks:
        await foreign_ids.refuse(request.body, tokenizer.encode, tokenizer.decode)


async def resolve_model_name(request: Request) -> None:
    """Set `model` to the name under which vLLM serves the requested model or adapter."""
    request.body = request.body | {"model": request.model_name(request.body.get("model"))}


async def add_pooling_prompt_and_truncation(request: Request) -> None:
    if pooling := request.served.pooling:
        request.body = pooling.completed(request.path, request.body, request.settings.auto_truncate)


async def report_fields_without_effect(request: Request) -> None:
    for name in request.shape.unknown(request.body):
        ignored.report(name)
    for name, why in cancelled_fields.find(
        request.path, request.body, request.served.chat_template
    ):
        ignored.report(name, why)


async def avoid_second_start_token(request: Request) -> None:
    if tokenizer := request.served.tokenizer:
        start, encode = request.served.training.start_text, tokenizer.encode
        request.body = await as_trained.with_one_start(request.path, request.body, start, encode)


async def add_stop_tokens_and_adapter_defaults(request: Request) -> None:
    request.body = as_trained.with_ends(request.path, request.body, request.served.training)


async def add_default_max_tokens(request: Request) -> None:
    """Give a text completion DEFAULT_MAX_TOKENS, or as many tokens as the context has room for.

    Without `max_tokens` vLLM stops after 16 tokens, and it refuses a value that does not fit.
    """
    if request.path != routes.COMPLETIONS or request.body.get("max_tokens") is not None:
        return
    default, context = request.settings.default_max_tokens, request.served.max_model_len
    prompts, tokenizer = request.body.get("prompt"), request.served.tokenizer
    if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int)):
        prompts = [prompts]
    longest = 0
    for prompt in prompts:
        length = len(prompt) if isinstance(prompt, list) else 0
        if isinstance(prompt, str) and tokenizer:
            # A text has no more tokens than bytes, plus a few special tokens. Tokenize only when
            # that bound leaves too little room and the prompt might still fit in the context.
            length = len(prompt.encode(errors="replace")) + 8
            might_fit = len(prompt) <= context * tokenizer.max_chars_per_token
            if length + default > context and might_fit:
                length = len(await tokenizer.encode(prompt.encode(errors="replace").decode()))
        longest = max(longest, length)
    if isinstance(kept := request.body.get("truncate_prompt_tokens"), int) and kept > 0:
        longest = min(longest, kept)
    request.body = request.body | {"max_tokens": max(min(default, context - longest), 1)}


async def limit_json_values(request: Request) -> None:
    """Apply MAX_JSON_VALUES to a large body, encoding it off the event loop.

    An HTTP body is counted before it is parsed, but RunPod's SDK hands over a job already parsed.
    """
    limit = request.settings.max_json_values
    if request.json_values > limit // 4:
        request.encoded = await asyncio.to_thread(limits.as_json, request.body)
        await asyncio.to_thread(json_count.require_few_values, request.encoded, limit)


RULES = (
    check_tools,
    limit_cost,  # Keep this before any rule that tokenizes or copies the body.
    refuse_removed_fields,
    refuse_malformed_structured_outputs,
    refuse_foreign_token_ids,  # Reads `model` as the caller sent it.
    resolve_model_name,
    add_pooling_prompt_and_truncation,
    report_fields_without_effect,  # Keep this before the rules that add fields of our own.
    avoid_second_start_token,
    add_stop_tokens_and_adapter_defaults,  # Reads the resolved `model`.
    add_default_max_tokens,
    limit_json_values,  # Keep this last: a later change would be missing from `encoded`.
)
