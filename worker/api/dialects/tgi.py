"""The routes and responses of Hugging Face's Text Generation Inference (TGI)."""

import asyncio
import json
import random
import time
from typing import Any

from worker import __version__, ignored
from worker.api import asgi, limits, sse
from worker.api.dialects import generation, tgi_request
from worker.api.dialects.generation import Generation, Token
from worker.api.dialects.tgi_request import Request
from worker.api.exchange import JSON, Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError

# TGI counts at most this much of `max_new_tokens` when it checks that a request fits the context.
_COUNTED_NEW_TOKENS = 1024
_TOKENS_PER_WRITE = 5000
_ERROR_TYPES = {401: "unauthorized", 424: "generation", 429: "overloaded", 503: "unavailable"}
_ERROR_TYPES |= dict.fromkeys((408, 413), "validation")


def use_errors(exchange: Exchange) -> None:
    """Make the exchange report errors in TGI's format."""
    exchange.error_response = _error
    exchange.error_event = lambda error: sse.encode(_error(error)[1])


async def generate(
    gateway: Gateway,
    exchange: Exchange,
    body: dict[str, Any],
    *,
    stream: bool | None = None,
    adapter: str | None = None,
) -> None:
    """Answer `/generate` (`stream` false), `/generate_stream` (true) or `/` (None).

    On `/`, the body says whether to stream, and an unstreamed result is wrapped in a list.
    """
    use_errors(exchange)
    at_root = stream is None
    stream = body.get("stream") is True if stream is None else stream
    began = time.monotonic()
    try:
        request = tgi_request.validated(Request, body)
        _report_ignored(gateway, request, stream, adapter)
        ignored.current().refuse_if_strict()
        runs = await _new_generations(gateway, request, stream, adapter)
    except RequestError:
        if stream:  # TGI answers a failed stream with status 200 and one error event.
            await exchange.begin(sse.MEDIA_TYPE)
        raise
    given = request.parameters
    is_text_generation = gateway.served.pipeline_tag in (None, "text-generation")
    wanted = given.return_full_text
    repeats_prompt = at_root and is_text_generation if wanted is None else wanted
    prefix = request.inputs if repeats_prompt else ""
    if stream:
        await _stream(gateway, exchange, request, runs[0], prefix)
        return

    await asgi.together(run.run(gateway) for run in runs)
    best, *others = sorted(runs, key=_mean_logprob, reverse=True)
    result: dict[str, Any] = {"generated_text": prefix + best.text}
    if given.details or given.decoder_input_details:
        result["details"] = _details(request, best)
        if others:
            result["details"]["best_of_sequences"] = [
                {"generated_text": prefix + run.text, **_details(request, run)} for run in others
            ]
    seconds = time.monotonic() - began
    exchange.extra_headers |= {
        "x-prompt-tokens": str(len(best.prompt)),
        "x-generated-tokens": str(len(best.tokens)),
        "x-compute-time": f"{seconds:.3f}",
        "x-total-time": str(round(seconds * 1000)),
    }
    await exchange.reply([result] if at_root else result)


async def tokenize(gateway: Gateway, exchange: Exchange, body: dict[str, Any]) -> None:
    """Answer `/tokenize`. The JSON is written in parts, so that other requests can run too."""
    use_errors(exchange)
    request = tgi_request.validated(Request, body)
    text = request.inputs
    limits.require_tokenizable(len(text))
    tokenizer = gateway.served.tokenizer
    if not tokenizer or (spans := await tokenizer.spans(text)) is None:
        raise RequestError('This tokenizer gives no offsets; send "prompt" to get the ids alone.')
    spans = spans[-(request.parameters.truncate or 0) :]
    offset = _ByteOffsets(text)
    await exchange.begin(JSON)
    await exchange.write("[")
    for first in range(0, len(spans), _TOKENS_PER_WRITE):
        tokens = [
            {"id": token, "text": text[start:end], "start": offset(start), "stop": offset(end)}
            for token, start, end in spans[first : first + _TOKENS_PER_WRITE]
        ]
        await exchange.write("," * bool(first) + json.dumps(tokens, separators=(",", ":"))[1:-1])
        await asyncio.sleep(0)
    await exchange.write("]")
    await exchange.end()


class _ByteOffsets:
    """Converts character positions in a text to UTF-8 byte offsets.

    A conversion is fast when its position is near that of the previous conversion.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = self._offset = 0

    def __call__(self, position: int) -> int:
        self._offset += len(self._text[self._position : position].encode())
        self._offset -= len(self._text[position : self._position].encode())
        self._position = position
        return self._offset


def info(gateway: Gateway) -> dict[str, Any]:
    """Return the body of TGI's `/info`."""
    settings, served = gateway.settings, gateway.served
    return {
        "model_id": served.names[0],
        "model_sha": served.revision,
        "model_pipeline_tag": served.pipeline_tag,
        "max_concurrent_requests": settings.max_concurrent_requests,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": generation.input_limit(gateway),
        "max_total_tokens": served.max_model_len,
        "validation_workers": 1,
        "max_client_batch_size": settings.max_batch_inputs,
        "router": "llm-worker",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


async def _new_generations(
    gateway: Gateway, request: Request, stream: bool, adapter: str | None
) -> list[Generation]:
    """Check the parameters and return one completion to run for each of `best_of`."""
    given = request.parameters
    tgi_request.require_supported(given, stream, gateway.settings, generation.input_limit(gateway))
    model = gateway.model_name(adapter or given.adapter_id)
    prompt = await generation.prompt_ids(gateway, request.inputs, given.truncate)
    room = gateway.served.max_model_len - len(prompt)
    if min(given.max_new_tokens or 0, _COUNTED_NEW_TOKENS) > room:
        raise RequestError(
            f"`inputs` tokens + `max_new_tokens` must be <= {gateway.served.max_model_len}. Given: "
            f"{len(prompt)} `inputs` tokens and {given.max_new_tokens} `max_new_tokens`"
        )
    detailed = given.details or given.decoder_input_details
    common: dict[str, Any] = {"model": model, "max_tokens": min(given.max_new_tokens or room, room)}
    if detailed or stream or given.best_of > 1:
        common |= {"logprobs": given.top_n_tokens, "echo": given.decoder_input_details}
    runs = []
    for _ in range(given.best_of):
        seed = given.seed if given.samples else None
        # The response's `details` must report the seed, so choose one here.
        if seed is None and given.samples and detailed:
            seed = random.getrandbits(63)
        runs.append(Generation(prompt, common | given.for_vllm(seed), given.stop))
    return runs


async def _stream(
    gateway: Gateway, exchange: Exchange, request: Request, run: Generation, prefix: str
) -> None:
    def event(index: int, token: Token) -> str:
        content: dict[str, Any] = {"index": index, "token": token.as_dict()}
        content |= {"generated_text": None, "details": None}  # Only the last event has these.
        if token.alternatives:
            content["top_tokens"] = [other.as_dict() for other in token.alternatives]
        if run.finish_reason and index == len(run.tokens):
            content["generated_text"] = prefix + run.text
            if request.parameters.details:
                content["details"] = _summary(request, run) | {"input_length": len(run.prompt)}
        return sse.encode(content)

    async def write(seen: int) -> None:
        new_tokens = enumerate(run.tokens[seen:], seen + 1)
        await exchange.write("".join(event(index, token) for index, token in new_tokens))

    await exchange.begin(sse.MEDIA_TYPE)
    await run.run(gateway, write)
    await exchange.end()


def _summary(request: Request, run: Generation) -> dict[str, Any]:
    seed = run.request.get("seed")
    return {
        "finish_reason": run.finish_reason,
        "generated_tokens": len(run.tokens),
        "seed": None if seed is None else request.parameters.seed or seed,
    }


def _details(request: Request, run: Generation) -> dict[str, Any]:
    details = _summary(request, run) | {
        "prefill": [{"id": t.id, "text": t.text, "logprob": t.logprob} for t in run.prefill],
        "tokens": [token.as_dict() for token in run.tokens],
    }
    if request.parameters.top_n_tokens:
        details["top_tokens"] = [[other.as_dict() for other in t.alternatives] for t in run.tokens]
    return details


def _mean_logprob(run: Generation) -> float:
    return sum(token.logprob or 0 for token in run.tokens) / len(run.tokens)


def _report_ignored(gateway: Gateway, request: Request, stream: bool, adapter: str | None) -> None:
    """Report the parameters that TGI declares but that have no effect on this request."""
    given = request.parameters
    if given.typical_p:
        ignored.report("typical_p", "only turns sampling on, because vLLM has no such parameter.")
    if request.stream and not stream:
        ignored.report("stream", "has no effect on /generate; use /generate_stream.")
    if given.top_n_tokens and not (stream or given.details or given.decoder_input_details):
        ignored.report("top_n_tokens", "has no effect without `details`.")
    if adapter and given.adapter_id not in (None, adapter):
        ignored.report("adapter_id", "has no effect, because the request names another model.")
    model = (request.model_extra or {}).get("model")
    if model != (adapter or given.adapter_id) and model in gateway.served.adapters:
        ignored.report("model", "has no effect here; name the adapter as `adapter_id`.")


def _error(error: RequestError) -> tuple[int, object]:
    if error.status in (400, 404, 422):
        message = f"Input validation error: {error.message}"
        return 422, {"error": message, "error_type": "validation"}
    status = error.status if error.status in _ERROR_TYPES else 424
    return status, {"error": error.message, "error_type": _ERROR_TYPES[status]}
