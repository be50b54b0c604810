"""The `inputs` requests and responses of AWS's Large Model Inference (LMI) container.

LMI has two handlers whose formats differ in details. Where possible, a response has the fields of
both.
"""

from typing import Any

from pydantic import Field

from worker import ignored
from worker.api import routes, sse
from worker.api.dialects import generation, tgi_request
from worker.api.exchange import JSON_LINES, Exchange, json_line
from worker.api.gateway import Gateway
from worker.errors import RequestError, did_you_mean, excerpt
from worker.settings import Settings

# vLLM accepts these fields, but LMI's single stream of tokens cannot show their results.
_UNSUPPORTED = "n use_beam_search echo prompt prompt_logprobs logprobs model".split()


class Parameters(tgi_request.Strict):
    """LMI's `parameters`. A key that is not declared here is passed to vLLM under the same name."""

    read_elsewhere = None
    max_new_tokens: int = Field(default=30, gt=0)
    do_sample: bool | None = None
    stop_sequences: list[tgi_request.Text] = []
    ignore_eos_token: bool = False
    truncate: int | None = Field(default=None, gt=0)
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    adapter_id: str | None = None
    stream: bool = False


class Request(tgi_request.Strict):
    read_elsewhere = ("model",)
    inputs: tgi_request.Text
    parameters: Parameters = Parameters()
    stream: bool = False


def streams_lines(settings: Settings) -> bool:
    """Whether LMI's streams are sent as JSON Lines. Otherwise they are server-sent events."""
    return not settings.lmi_tgi_compat and settings.lmi_output_formatter != "sse"


def use_errors(exchange: Exchange) -> None:
    """Make the exchange report errors in LMI's format."""
    exchange.error_response = _error


async def generate(
    gateway: Gateway, exchange: Exchange, body: dict[str, Any], *, adapter: str | None = None
) -> None:
    use_errors(exchange)
    request = tgi_request.validated(Request, body)
    given = request.parameters
    stream = request.stream or given.stream
    run = await _new_generation(gateway, request, stream, adapter)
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
        # Begin only at the first token, so that an earlier error keeps its HTTP status.
        if not exchange.begun:
            await exchange.begin(JSON_LINES if frame is json_line else sse.MEDIA_TYPE)
        # `index` is the number of the completion, which is always 0, and not that of the token.
        unfinished: dict[str, Any] = {"index": 0, "generated_text": None, "details": None}
        events = [unfinished | {"token": _token(token)} for token in run.tokens[seen:]]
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


async def _new_generation(
    gateway: Gateway, request: Request, stream: bool, adapter: str | None
) -> generation.Generation:
    """Check the parameters and translate them into a completion that is ready to run."""
    given = request.parameters
    known = gateway.served.request_fields[routes.COMPLETIONS]
    extra = dict(given.model_extra or {})
    for key in ("n", "best_of", "num_beams"):
        if extra.get(key) == 1:
            del extra[key]
    for key in extra:
        if key not in known or key in _UNSUPPORTED:
            names = [*Parameters.model_fields, *known.difference(_UNSUPPORTED)]
            hint = did_you_mean(key, names)
            raise RequestError(f"The parameter {excerpt(key)} is not supported.{hint}")
    prompt = await generation.prompt_ids(gateway, request.inputs, given.truncate)
    room = gateway.served.max_model_len - len(prompt)
    body = {"max_tokens": min(given.max_new_tokens, room), **extra}
    body["model"] = adapter or given.adapter_id
    for loser, winner, cancelled in (
        ("max_new_tokens", "max_tokens", "max_new_tokens" in given.model_fields_set),
        ("temperature", "do_sample", given.do_sample is False and extra.get("temperature")),
        ("stop", "stop_sequences", given.stop_sequences and extra.get("stop")),
    ):
        if cancelled and winner in given.model_fields_set:
            ignored.report(loser, f"has no effect beside `{winner}`.")
    if adapter and given.adapter_id not in (None, adapter):
        ignored.report("adapter_id", "has no effect, because the request names another model.")
    if given.do_sample is False:
        body["temperature"] = 0
    if given.stop_sequences:
        body["stop"] = given.stop_sequences
    if given.ignore_eos_token:
        body["ignore_eos"] = True
    if stream or given.details or given.decoder_input_details:
        body |= {"logprobs": 0, "echo": given.decoder_input_details}
    return generation.Generation(prompt, body)


def _token(token: generation.Token) -> dict[str, Any]:
    return token.as_dict() | {"log_prob": token.logprob}


def _error(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = 424 if error.status in (400, 404, 422) else error.status
    return status, {"error": error.message, "code": status}
