"""Send a training record's probes to a worker, and collect its answers. Needs no torch."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from worker import record
from worker.errors import RequestError
from worker.model.records import Probe

# Posts a body to one of the worker's routes and returns the answer, or raises `RequestError`.
Post = Callable[[str, dict[str, Any]], Any]

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_DECODED_TOKENS = 16


@dataclass(frozen=True)
class Target:
    """The model that a record is replayed on."""

    post: Post
    name: str
    context: int
    base: str | None = None  # The name under which the worker serves this adapter's base.
    scores_prompts: bool = True

    def send(self, route: str, body: dict[str, Any]) -> Any:
        return self.post(route, {"model": self.name} | body)

    def decode(self, token: int) -> str:
        with contextlib.suppress(RequestError):
            return str(self.send("/detokenize", {"tokens": [token]})["prompt"])
        return "?"


@dataclass
class Answer:
    """What the worker made of one probe. `values` are log-probabilities, a vector or logits."""

    ids: list[int] | None = None
    values: list[float] = field(default_factory=list)
    base_values: list[float] = field(default_factory=list)
    error: RequestError | None = None


def ask(target: Target, task: str, probe: Probe) -> Answer:
    """Ask for a probe's ids and for its numbers apart, so that a fault shows in only one."""
    answer = Answer()
    fits = len(probe.ids or ()) < target.context - _DECODED_TOKENS
    try:
        if task != "generate" and fits:
            if probe.prompt is not None:
                answer.ids = target.send("/tokenize", {"prompt": probe.prompt})["tokens"]
            answer.values = _pooled(target, task, probe)
        elif task == "generate":
            answer.ids = _prompt_ids(target, probe) if probe.ids and fits else None
            if target.scores_prompts and len(ids := probe.scored[: target.context - 1]) > 1:
                answer.values = logprobs(target, ids)
                answer.base_values = logprobs(target, ids, target.base) if target.base else []
    except RequestError as error:
        answer.error = error
    return answer


def logprobs(target: Target, ids: list[int], model: str | None = None) -> list[float]:
    """Return the worker's log-probability of each id but the first, given those before it."""
    body = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
    (choice,) = target.send(_COMPLETIONS, body | {"model": model or target.name})["choices"]
    values = choice["logprobs"]["token_logprobs"][1 : len(ids)]
    return [math.nan if value is None else value for value in values]


def decoded_and_scored(target: Target, prompt: list[int]) -> tuple[list[float], list[float]]:
    """Generate some tokens. Return their log-probabilities, and those that they get as a prompt.

    An engine generates with other kernels than it reads a prompt with, and the probes try only
    the latter.
    """
    prompt = prompt[: target.context - _DECODED_TOKENS - 1]
    body = {"prompt": prompt, "logprobs": 0, "max_tokens": _DECODED_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    (choice,) = target.send(_COMPLETIONS, body)["choices"]
    scored = logprobs(target, prompt + choice["token_ids"])[len(prompt) - 1 :]
    return choice["logprobs"]["token_logprobs"], scored


def greedy_text(target: Target, prompt: str | list[Any], max_tokens: int) -> str:
    """Return the worker's likeliest answer to a text or to messages."""
    body = {"max_tokens": max_tokens, "temperature": 0}
    if isinstance(prompt, str):
        return str(target.send(_COMPLETIONS, body | {"prompt": prompt})["choices"][0]["text"])
    return target.send(_CHAT, body | {"messages": prompt})["choices"][0]["message"]["content"] or ""


def _prompt_ids(target: Target, probe: Probe) -> list[int]:
    body: dict[str, Any] = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    if probe.messages:
        body |= {"messages": probe.messages, "add_generation_prompt": probe.add_generation_prompt}
        # With this choice the template shows the tools, and no parser is needed for them.
        body |= {"tools": probe.tools, "tool_choice": "none"} if probe.tools else {}
        return list(target.send(_CHAT, body)["prompt_token_ids"])
    (choice,) = target.send(_COMPLETIONS, body | {"prompt": probe.prompt})["choices"]
    return list(choice["prompt_token_ids"])


def _pooled(target: Target, task: str, probe: Probe) -> list[float]:
    raw = {"use_activation": False}
    if task == "embed":
        answer = target.send("/v1/embeddings", {"input": probe.prompt})
        vector = answer["data"][0]["embedding"][: min(len(probe.vector), record.VECTOR_VALUES)]
        length = math.hypot(*vector) or 1.0
        return [value / length for value in vector]
    if probe.pair:
        body = raw | {"text_1": probe.pair[0], "text_2": probe.pair[1]}
        return [target.send("/score", body)["data"][0]["score"]]
    given = {"messages": probe.messages} if probe.messages else {"input": probe.prompt}
    return list(target.send("/classify", raw | given)["data"][0]["probs"])
