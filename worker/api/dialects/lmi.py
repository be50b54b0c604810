"""The `inputs` shapes of AWS's Large Model Inference container.

LMI has two handlers whose shapes differ in details. Where a response can carry the fields of both,
it does.
"""

from typing import Any

from pydantic import Field

from worker.api import routes, sse
from worker.api.dialects import generation, tgi_request
from worker.api.dialects.generation import Generation, Token
from worker.api.dialects.tgi_request import Strict, Text
from worker.api.exchange import JSON_LINES, Exchange, json_line
from worker.api.gateway import Gateway
from worker.errors import RequestError, did_you_mean, excerpt
from worker.settings import Settings

# vLLM takes these, but one token stream cannot show their results.
_NOT_EXPRESSIBLE = (
    "n",
    "use_beam_search",
    "echo",
    "prompt",
    "prompt_logprobs",
    "logprobs",
    "model",
)


class Parameters(Strict):
    """Any other key goes to vLLM under its own name."""

    max_new_tokens: int = Field(default=30, gt=0)
    do_sample: bool | None = None
    stop_sequences: list[Text] = []
    ignore_eos_token: bool = False
    truncate: int | None = Field(default=None, gt=0)
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    adapter_id: str | None = None
    stream: bool = False


class Request(Strict):
    inputs: Text
    parameters: Parameters = Parameters()
    stream: bool = False


def streams_lines(settings: Settings) -> bool:
    return not settings.lmi_tgi_compat and settings.lmi_output_formatter != "sse"


def use_errors(exchange: Exchange) -> None:
    exchange.error_response = _error


async def generate(
    gateway: Gateway, exchange: Exchange, body: dict[str, Any], *, adapter: str | None = None
) -> None:
    use_errors(exchange)
    request = tgi_request.validated(Request, body)
    given = request.parameters
    stream = request.stream or given.stream
    run = await _plan(gateway, request, stream, adapter)
    frame = json_line if streams_lines(gateway.settings) else sse.encode

    def outcome() -> dict[str, Any]:
        prefix = request.inputs if given.return_full_text else ""
        result: dict[str, Any] = {"generated_text": prefix + run.engine_text}
        if given.details or given.decoder_input_details:
            result["details"] = {
                "finish_reason": run.finish_reason,
                "generated_tokens": len(run.tokens),
                "inputs": request.inputs,
                "input_length": len(run.prompt),
                "seed": run.request.get("seed"),
                "prefill": [_token(token) for token in run.prefill],
                "tokens": [_token(token) for token in run.tokens],
            }
        return result

    async def write(seen: int) -> None:
        if not exchange.begun:  # Until now a refusal could still have its own status.
            await exchange.begin(JSON_LINES if frame is json_line else sse.MEDIA_TYPE)
        unfinished = {"index": 0, "generated_text": None, "details": None}  # 0 is the choice.
        events: list[dict[str, Any]] = [
            unfinished | {"token": _token(token)} for token in run.tokens[seen:]
        ]
        if run.finish_reason:
            events[-1] |= outcome()
        await exchange.write("".join(map(frame, events)))

    if stream:
        ended = {"generated_text": "", "details": {"finish_reason": "error"}}
        exchange.error_event = lambda error: frame(_error(error)[1] | ended)
        await run.run(gateway, write)
        await exchange.end()
    else:
        await run.run(gateway)
        await exchange.reply([outcome()] if gateway.settings.lmi_tgi_compat else outcome())


async def _plan(
    gateway: Gateway, request: Request, stream: bool, adapter: str | None
) -> Generation:
    given = request.parameters
    known = gateway.served.request_fields[routes.COMPLETIONS]
    extra = dict(given.model_extra or {})
    for key in ("n", "best_of", "num_beams"):
        if extra.get(key) == 1:
            del extra[key]
    for key in extra:
        if key not in known or key in _NOT_EXPRESSIBLE:
            names = [*Parameters.model_fields, *known.difference(_NOT_EXPRESSIBLE)]
            raise RequestError(
                f"The parameter {excerpt(key)} is not supported.{did_you_mean(key, names)}"
            )
    prompt = await generation.prompt_ids(gateway, request.inputs, given.truncate)
    room = gateway.served.max_model_len - len(prompt)
    body = {"max_tokens": min(given.max_new_tokens, room), **extra}
    body["model"] = adapter or given.adapter_id
    if given.do_sample is False:
        body["temperature"] = 0
    if given.stop_sequences:
        body["stop"] = given.stop_sequences
    if given.ignore_eos_token:
        body["ignore_eos"] = True
    if stream or given.details or given.decoder_input_details:
        body |= {"logprobs": 0, "echo": given.decoder_input_details}
    return Generation(prompt, body)


def _token(token: Token) -> dict[str, Any]:
    return token.as_dict() | {"log_prob": token.logprob}


def _error(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = 424 if error.status in (400, 404, 422) else error.status
    return status, {"error": error.message, "code": status}
