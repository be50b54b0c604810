"""Turn a RunPod job's input into a request to vLLM.

worker-vllm's three forms are accepted: `openai_route` with `openai_input`, `route` with `body`, and
a plain job with `prompt` or `messages`. Speech and pooling models have plain forms of their own.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worker import ignored
from worker.api import field_aliases, limits, request_rules, routes
from worker.api.dialects import retrieval_job, speech
from worker.api.served import Served
from worker.errors import RequestError, closest, excerpt
from worker.settings import Settings

_BATCH_KEYS = ("min_batch_size", "max_batch_size", "batch_size_growth_factor")
_JOB_KEYS = ("prompt", "messages", "sampling_params", "stream", "apply_chat_template", *_BATCH_KEYS)
# Parameter names from other libraries, and what the error suggests in place of each.
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "stop_sequences": "stop",
    "do_sample": "temperature (0 is greedy)",
    "best_of": "n",
    "num_return_sequences": "n",
    "extra_args": "vllm_xargs",
    "parameters": "sampling_params",
    **dict.fromkeys(("guided_decoding", *request_rules.REMOVED_FIELDS), "structured_outputs"),
}
_TYPE_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


@dataclass(frozen=True)
class Batching:
    """The sizes of worker-vllm's token batches: the first, the largest and the growth factor."""

    first: float
    largest: float
    growth: float


@dataclass(frozen=True)
class Job:
    """The request to send to vLLM, and how to format its response."""

    method: str
    path: str
    body: dict[str, Any] | None
    plain: bool = False  # Whether the job was given as `prompt` or `messages`.
    batching: Batching | None = None  # Set if the stream is to be token batches.
    reshape: Callable[[Any], Any] | None = None  # Converts a response that is not streamed.


def parse(job_input: object, settings: Settings, served: Served) -> Job:
    if not isinstance(job_input, dict):
        raise _wrong_type("input", job_input, dict)
    limits.require_few_keys(job_input)
    limits.require_shallow(job_input, settings)
    given = {key: value for key, value in job_input.items() if value is not None}
    if "openai_route" in given or "openai_input" in given:
        return _routed(given, "openai_route", "openai_input", served)
    if "route" in given:
        return _routed(given, "route", "body", served)
    given = field_aliases.with_extra_body(given)
    if speech.is_request(given, served):
        return Job("POST", *speech.request(given))
    if served.pooling:
        path, body = retrieval_job.request(given, settings, served)
        return Job("POST", path, body, reshape=functools.partial(retrieval_job.output, given))
    if "prompt" in given or "messages" in given:
        return _plain(given, settings, served)
    raise RequestError(
        "The input needs prompt, messages, openai_route with openai_input, or route with body; "
        f"it has {excerpt(list(given))}.",
        param="input",
    )


def named_route(job_input: Any) -> str | None:
    """Return the route that a job's input names, or None for a plain job.

    The input need not be valid.
    """
    named = job_input.get("openai_route") or job_input.get("route")
    if named or job_input.get("openai_input") is not None:
        return named if named and isinstance(named, str) else routes.CHAT
    return None


def _routed(given: dict[str, Any], route_key: str, body_key: str, served: Served) -> Job:
    """Read a job that names its route under `route_key` and has its body under `body_key`."""
    body = _typed(given, body_key, dict) or None
    path = _typed(given, route_key, str) or routes.CHAT
    method = (_typed(given, "method", str) or ("POST" if body else "GET")).upper()
    # A request field outside the body would be ignored, so refuse it unless the body agrees.
    for key in given.keys() & {*_JOB_KEYS, *served.request_fields.get(path, ())}:
        if body and given[key] != body.get(key, False if key == "stream" else None):
            raise RequestError(f"{key} has no effect beside {body_key}; put it inside.", param=key)
    for key, value in given.items():
        agrees = (body or {}).get(key, False if key == "stream" else None) == value
        if key not in (route_key, body_key, "method") and not agrees:
            ignored.report(key, f"has no effect beside `{body_key}`.")
    if body and method != "POST":
        ignored.report(body_key, f"has no effect with the method {method[:10]}.")
    return Job(method, path, (body or {}) if method == "POST" else None)


def _plain(given: dict[str, Any], settings: Settings, served: Served) -> Job:
    """Read a job with `prompt` or `messages`. Parameters may be in or beside `sampling_params`."""
    path, content = _content(given)
    known = served.request_fields[path]
    params = dict(field_aliases.with_extra_body(_typed(given, "sampling_params", dict) or {}))
    all_fields = set(_OTHER_NAMES).union(*served.request_fields.values())
    for key, value in given.items():
        if key in _JOB_KEYS:
            continue
        if key in all_fields:
            if params.setdefault(key, value) != value:
                raise RequestError(f"{key} is given twice, with different values.", param=key)
        # Refuse a likely misspelling. Any other unknown key may be the caller's metadata.
        elif match := closest(key, (*_JOB_KEYS, *known), 0.85):
            raise RequestError(f"Unknown key {excerpt(key)}. Did you mean {match}?", param=match)
        else:
            ignored.report(key)
    # These values of `best_of` have no effect.
    if params.get("best_of") in (None, 1, params.get("n")):
        params.pop("best_of", None)
    for key in params:
        if key not in known or key in ("prompt", "messages"):
            raise _unknown_parameter(key, known, all_fields)
    # `logprobs` is a count in vLLM's SamplingParams, but a boolean on the chat route.
    if path == routes.CHAT and type(params.get("logprobs")) is int:
        params |= {"logprobs": True, "top_logprobs": params["logprobs"]}

    stream = _typed(given, "stream", bool)
    stream = bool(_typed(params, "stream", bool) if stream is None else stream)
    if params.get("stream") not in (None, stream):
        ignored.report("sampling_params.stream", "has no effect beside `stream`.")
    body = params | content | {"stream": stream}
    if not stream or settings.stream_format != "tokens":
        for key in filter(given.get, _BATCH_KEYS):
            ignored.report(key, "has an effect only on a stream, with STREAM_FORMAT=tokens.")
        return Job("POST", path, body, plain=True)
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return Job("POST", path, body, plain=True, batching=_batching(given, settings))


def _content(given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the route for a plain job, and the `prompt` or `messages` field of its body."""
    key = "messages" if "messages" in given else "prompt"
    content = given[key]
    if key == "messages" and given.get("prompt"):
        ignored.report("prompt", "has no effect beside `messages`.")
    templated = _typed(given, "apply_chat_template", bool)
    # The chat route renders and tokenizes in one step, so there is never a second start token.
    if isinstance(content, str) and templated:
        return routes.CHAT, {"messages": [{"role": "user", "content": content}]}
    if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
        return routes.CHAT, {"messages": content}
    if key == "messages":
        raise RequestError(
            f'messages must be a list of {{"role": ..., "content": ...}}, not {excerpt(content)}.',
            param=key,
        )
    if templated or not isinstance(content, str | list):
        raise _wrong_type(key, content, str)
    return routes.COMPLETIONS, {"prompt": content}


def _batching(given: dict[str, Any], settings: Settings) -> Batching:
    first = _batch_size(given, "min_batch_size", settings.min_batch_size)
    largest = _batch_size(given, "max_batch_size", settings.default_batch_size)
    growth = _batch_size(given, "batch_size_growth_factor", settings.batch_size_growth_factor)
    return Batching(min(first, largest) if growth > 1 else largest, largest, growth)


def _batch_size(given: dict[str, Any], key: str, default: float) -> float:
    size: float = given.get(key) or default
    if type(size) not in (int, float) or not 1 <= size < math.inf:
        raise RequestError(f"{key} must be a number from 1 up, not {excerpt(size)}.", param=key)
    return min(size, 1e6)


def _unknown_parameter(key: str, known: frozenset[str], all_fields: set[str]) -> RequestError:
    if key in ("prompt", "messages"):
        hint = " Put it beside sampling_params."
    elif key in all_fields and key not in _OTHER_NAMES:
        hint = f" It needs {'a prompt' if 'messages' in known else 'messages'}."
    else:
        match = _OTHER_NAMES.get(key) or closest(key, known)
        hint = f" Did you mean {match}?" if match else " Remove it."
    return RequestError(f"Unknown sampling parameter {excerpt(key)}.{hint}", param=key[:100])


def _typed(given: dict[str, Any], key: str, kind: type) -> Any:
    """Return `given[key]`, or None if it is missing. Raises if the value is not of type `kind`."""
    value = given.get(key)
    if value is not None and not isinstance(value, kind):
        raise _wrong_type(key, value, kind)
    return value


def _wrong_type(key: str, value: object, kind: type) -> RequestError:
    return RequestError(f"{key} must be {_TYPE_NAMES[kind]}, not {excerpt(value)}.", param=key)
