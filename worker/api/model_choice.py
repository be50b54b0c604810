"""Choose which of a worker's models answers a request, when EXTRA_MODELS is set.

A request goes to the model that it names. If it names none, it goes to the first model that can do
what its route asks. The chosen model then reads the request as if it were the only one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.api import audio, failures, routes
from worker.errors import excerpt

# What a route needs of a model, best first. An embedding model can rerank too, by the similarity of
# its vectors, so it gets such a request only if there is no reranker.
Needs = tuple[str, ...]
GENERATE, EMBED, CLASSIFY = ("generate",), ("embed",), ("classify", "rerank")
RERANK, SPEECH = ("rerank", "token_embed", "embed"), ("transcription",)
_ONE_TEXT = (*EMBED, *CLASSIFY)
_BY_ROUTE: dict[str, Needs] = {
    **dict.fromkeys(routes.GENERATING, GENERATE),
    **dict.fromkeys(("/v1/messages/count_tokens", "/generate", "/generate_stream"), GENERATE),
    **dict.fromkeys(("/v1/embeddings", "/v2/embed", "/embed", "/similarity"), EMBED),
    **dict.fromkeys(("/classify", "/predict"), CLASSIFY),
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), RERANK),
    **dict.fromkeys(audio.ROUTES, SPEECH),
    "/pooling": (*_ONE_TEXT, "token_embed", "token_classify"),
}
_OF_THE_RESPONSES_API = {"instructions", "max_output_tokens", "stream", "tools"}


@dataclass(frozen=True)
class Offer:
    """The names that one model answers to, and what it can do."""

    names: Sequence[str]  # The model's own. The first is the one that errors list.
    adapters: Sequence[str]
    abilities: Sequence[str]  # vLLM's tasks, with "rerank" for "classify" if there is one label.
    takes_any_name: bool  # Whether it looks an unknown name up itself, as in LORA_SOURCE.


def choose(offers: Sequence[Offer], asked: object, needs: Needs) -> int:
    """Return the index of the model that is to answer. `asked` is the name, or None."""
    for index, offer in enumerate(offers):
        if asked in offer.names or asked in offer.adapters:
            return index
    able = [index for need in needs for index, one in enumerate(offers) if need in one.abilities]
    for index in able or [0]:
        if asked is None or offers[index].takes_any_name:
            return index
    raise failures.not_found(
        f"The model or adapter {excerpt(asked)} does not exist. The models are "
        f"{', '.join(offer.names[0] for offer in offers)}.",
        "model",
    )


def needs_of(path: object, body: Mapping[str, Any]) -> Needs:
    """Return what a request needs. Without a `path`, the keys of its body show that."""
    if path:
        return _BY_ROUTE.get(str(path), ())
    has_documents = "query" in body and body.keys() & {"documents", "docs", "texts"}
    if has_documents or body.keys() & {"queries", "text_1"}:
        return RERANK
    if body.keys() & audio.KEYS:
        return SPEECH
    if body.keys() & {"messages", "prompt"}:
        return GENERATE
    if "input" in body:
        return GENERATE if body.keys() & _OF_THE_RESPONSES_API else _ONE_TEXT
    return (*GENERATE, *_ONE_TEXT) if isinstance(body.get("inputs"), str) else _ONE_TEXT


def of_job(given: object) -> tuple[object, Needs]:
    """Return the `model` of a job's input, which need not be valid, and what the job needs."""
    if not isinstance(given, dict):
        return None, ()
    path = given.get("openai_route") or given.get("route")
    path = path or (routes.CHAT if given.get("openai_input") is not None else None)
    keys = ("openai_input", "body") if path else ("sampling_params", "extra_body")
    places = [given[key] for key in keys if isinstance(given.get(key), dict)]
    asked = next(filter(None, (place.get("model") for place in (*places, given))), None)
    return asked, needs_of(path, {key: value for key, value in given.items() if value is not None})
