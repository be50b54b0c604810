"""Find the fields that vLLM declares but would not act on, often because of another field."""

from collections.abc import Iterator
from typing import Any

from worker.api import audio, limits, routes, tools
from worker.api.schema_check import at

_CONSTRAINTS = ("response_format", "structured_outputs", "text format", "output_config format")
# What beam search does not read, with the values at which that makes no difference.
_NOT_IN_BEAM_SEARCH = {"top_p": 1, "top_k": -1, "repetition_penalty": 1} | dict.fromkeys(
    """stop stop_token_ids min_p min_tokens seed presence_penalty frequency_penalty logit_bias
    bad_words allowed_token_ids structured_outputs response_format""".split()
)
_SERVER_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
# Pairs of fields of which vLLM reads only the first.
_RIVALS = (
    ("max_completion_tokens", "max_tokens"),
    ("response_format json_schema schema", "structured_outputs json"),
)
_POOLING_RIVALS = (("input", "messages"), ("documents", "items"), ("documents", "texts"))
# transformers reads these itself, whatever the template says.
_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "tokenize", "chat_template"}


def find(path: str, body: dict[str, Any], template: str | None) -> Iterator[tuple[str, str]]:
    """Yield each such field with the reason. `template` is the chat template, if it is known."""
    generates = path in routes.GENERATING
    for winner, loser in _RIVALS if generates else _POOLING_RIVALS:
        if at(body, winner) and at(body, loser) not in (None, at(body, winner)):
            yield _dotted(loser), f"has no effect beside `{_dotted(winner)}`."
    if body.get("truncation_side") and body.get("truncate_prompt_tokens") is None:
        yield "truncation_side", "has no effect without `truncate_prompt_tokens`."
    if generates or path in audio.ROUTES:
        yield from _in_beam_search(path, body)
    if generates:
        yield from _constraints(body)
        if isinstance(own := body.get("chat_template") or template, str):
            yield from _unread_by(own, body)
    for key in ("stream", "tools") if path == f"{routes.CHAT}/batch" else ():
        if body.get(key):
            yield key, "is not supported in a batch of chats."
    if body.get("timestamp_granularities[]") and body.get("response_format") != "verbose_json":
        yield "timestamp_granularities", "has no effect unless `response_format` is verbose_json."


def _in_beam_search(path: str, body: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if limits.is_on(body.get("use_beam_search")):
        for key, neutral in _NOT_IN_BEAM_SEARCH.items():
            if body.get(key) and body[key] not in (neutral, {"type": "text"}):
                yield key, "has no effect with `use_beam_search`."
        return
    for key in ("length_penalty", "n") if path in audio.ROUTES else ("length_penalty",):
        if body.get(key) not in (None, 1, "1", "1.0"):
            yield key, "has no effect without `use_beam_search`."


def _constraints(body: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for place in _CONSTRAINTS if tools.forces_a_call(body) else ():
        if at(body, place) and at(body, f"{place} type") != "text":
            yield _dotted(place), "has no effect, because `tool_choice` forces a call."
    for option in _SERVER_OPTIONS:
        if at(body, f"structured_outputs {option}"):
            reason = "has no effect in a request; see vLLM's STRUCTURED_OUTPUTS_CONFIG."
            yield f"structured_outputs.{option}", reason


def _unread_by(template: str, body: dict[str, Any]) -> Iterator[tuple[str, str]]:
    reason = "has no effect, because the model's chat template does not read it."
    options = body.get("chat_template_kwargs")
    for key in list(options)[:100] if isinstance(options, dict) else ():
        if key not in template and key not in _TEMPLATE_OPTIONS:
            yield f"chat_template_kwargs.{key}", reason
    if body.get("documents") and "documents" not in template:
        yield "documents", reason
    if "reasoning_effort" not in template and "enable_thinking" not in template:
        for place in ("reasoning_effort", "reasoning effort", "output_config effort"):
            if at(body, place):
                yield _dotted(place), reason


def _dotted(place: str) -> str:
    return place.replace(" ", ".")
