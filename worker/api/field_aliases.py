"""Translate the fields that other servers and older clients use into vLLM's own.

A field is translated only on a route that lacks it and has its counterpart. If the request also
gives the counterpart, that wins and the caller is told.
"""

from collections.abc import Container, Iterator
from typing import Any

from worker import ignored
from worker.api.schema_check import at

Body = dict[str, Any]
_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens")
_OTHER_LIMITS = ("max_new_tokens", "n_predict", "num_predict", "max_tokens_to_sample")
# The names that mean the same, by the names that vLLM's routes have for them.
_SYNONYMS = {
    _LIMITS: (*_LIMITS, *_OTHER_LIMITS),
    ("stop", "stop_sequences"): ("stop", "stop_sequences"),
    ("repetition_penalty",): ("repeat_penalty",),
    ("seed",): ("random_seed",),
    ("n",): ("num_return_sequences",),
    ("min_tokens",): ("min_new_tokens",),
    ("ignore_eos",): ("ignore_eos_token",),
    ("top_n",): ("top_k",),
    ("dimensions", "output_dimension"): ("dimensions", "output_dimension"),
    ("timestamp_granularities[]",): ("timestamp_granularities",),
    ("prompt",): ("initial_prompt",),
}
# From vLLM before 0.12, SGLang and llama.cpp.
_CONSTRAINTS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}


def with_extra_body(body: Body) -> Body:
    """Merge `extra_body` into the body, as the openai package does before it sends a request."""
    if not isinstance(extra := body.get("extra_body"), dict):
        return body
    merged = {key: value for key, value in body.items() if key != "extra_body"}
    for key, value in extra.items():
        if merged.get(key) is None:
            merged[key] = value
        elif value not in (None, merged[key]):
            ignored.report(f"extra_body.{key}", "has no effect, because it is given twice.")
    return merged


def translated(body: Body, known: Container[str]) -> Body:
    """Return the body in vLLM's terms, or the same object if there is nothing to translate.

    `known` has the fields of the route.
    """
    result = with_extra_body(body)
    for key, value in list(result.items()):
        if value is None or key in known:
            continue
        for place, converted in _counterparts(key, value):
            if place.split()[0] in known:
                result = {name: one for name, one in result.items() if name != key}
                if at(result, place) is None:
                    result = _with(result, place.split(), converted)
                elif at(result, place) != converted:
                    ignored.report(key, f"has no effect beside `{place.replace(' ', '.')}`.")
                break
    # llama.cpp, Together and Fireworks take the schema beside the type.
    if isinstance(schema := at(result, "response_format schema"), dict):
        wrapped = at(result, "response_format json_schema") or {"name": "answer", "schema": schema}
        result = result | {"response_format": {"type": "json_schema", "json_schema": wrapped}}
    return result


def _counterparts(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each place that could take this field, as keys between spaces, with the new value."""
    for names, synonyms in _SYNONYMS.items():
        if key in synonyms:
            for name in names:
                listed = name == "stop_sequences" and isinstance(value, str)
                yield name, [value] if listed else value
    if key in _CONSTRAINTS and value:
        yield f"structured_outputs {_CONSTRAINTS[key]}", value
    elif key == "do_sample" and value is False:
        yield "temperature", 0
    elif key in ("enable_thinking", "think") and isinstance(value, bool):
        yield "chat_template_kwargs enable_thinking", value
    elif key == "reasoning" and isinstance(value, dict) and value.keys() == {"effort"}:
        yield "reasoning_effort", value["effort"]
    elif key == "reasoning_effort":
        yield "reasoning effort", value
    elif key == "response_format" and isinstance(details := at(value, "json_schema") or {}, dict):
        yield "text format", {"type": at(value, "type")} | details


def _with(body: Any, keys: list[str], value: object) -> Any:
    """Return a copy of nested objects with `value` put at the place that the keys lead to."""
    if not keys:
        return value
    outer = body if isinstance(body, dict) else {}
    return outer | {keys[0]: _with(outer.get(keys[0]), keys[1:], value)}
