"""Resolve a request's `model`: to the model, one of its adapters, or one of EXTRA_MODELS."""

from typing import Any

from worker import request_log
from worker.api import (
    failures,
    model_choice,
    routes,
)
from worker.api.extras import Extra
from worker.api.foreign_ids import LANGCHAINS_MODEL
from worker.api.on_demand import KEY_PREFIX, Key
from worker.api.served import Served
from worker.errors import excerpt
from worker.settings import Settings

# The defaults that client libraries send as `model` when their user has set only a URL.
_OPENAI_MODELS = ("gpt-3.5-turbo", "gpt-3.5-turbo-instruct", "whisper-1", LANGCHAINS_MODEL)
_PLACEHOLDERS = (None, "", "tgi", "dummy", *_OPENAI_MODELS)


class ModelNames:
    """The names that a gateway answers to. They follow `served`, whose adapters can change."""

    def __init__(self, served: Served, settings: Settings) -> None:
        self.served = served
        skips = settings.environ.get("VLLM_SKIP_MODEL_NAME_VALIDATION")
        self._skips_name_validation = skips in ("1", "true")

    def resolve(self, asked: object) -> str:
        """Return the name under which vLLM serves the model or adapter that a caller asked for."""
        if isinstance(asked, Key):
            return asked
        request_log.note_model(name := self._served_name(asked))
        return name

    def offer(self) -> model_choice.Offer:
        served = self.served
        reranks = served.pooling and len(served.pooling.labels) == 1
        return model_choice.Offer(
            served.names,
            [*served.adapters, *filter(None, [served.base_name])],
            ["rerank" if task == "classify" and reranks else task for task in served.tasks],
            takes_any_name=bool(served.on_demand) or self._skips_name_validation,
        )

    def extra_for(self, asked: object, needs: model_choice.Needs) -> Extra | None:
        """Return the extra model that is to answer a request, or None if the main model is."""
        extras = self.served.extras
        offers = [self.offer(), *(extra.offer for extra in extras)]
        is_default = is_placeholder(asked) and not any(asked in one.names for one in offers)
        index = model_choice.choose(offers, None if is_default else asked, needs)
        return extras[index - 1] if index else None

    def is_on_demand(self, asked: object) -> bool:
        """Whether a request's `model` is to be looked up in LORA_SOURCE."""
        served = self.served
        if not (served.on_demand and type(asked) is str):
            return False
        return not (is_placeholder(asked) or asked in served.names or asked in served.adapters)

    def _served_name(self, asked: object) -> str:
        served = self.served
        if self.is_on_demand(asked):
            return str(asked)
        if asked in served.adapters or (asked and asked == served.base_name):
            return str(asked)
        if asked in served.names and not served.base_name:
            return str(asked)
        if is_placeholder(asked) or asked in served.names or self._skips_name_validation:
            return served.names[0]
        # This error names no adapters, since each may belong to another customer.
        raise failures.not_found(
            f"The model or adapter {excerpt(asked)} does not exist. The model is "
            f"{', '.join(served.names)}. GET {routes.MODELS} lists its adapters.",
            "model",
        )

    def amend_listing(self, listing: dict[str, Any]) -> None:
        """Turn vLLM's answer on /v1/models into the worker's, in place."""
        served = self.served
        if served.on_demand:
            listing["data"] = [
                one for one in listing["data"] if not one["id"].startswith(KEY_PREFIX)
            ]
        # Clients use the first entry as the model, so list the served adapter before its base.
        if served.base_name:
            listing["data"].sort(key=lambda model: model["id"] not in served.names)
        for extra in served.extras:
            listing["data"] += extra.listed


def is_placeholder(model: object) -> bool:
    """Whether a request's `model` names no model, but is a client's default or the server's URL."""
    is_url = isinstance(model, str) and model.startswith(("http://", "https://"))
    return is_url or model in _PLACEHOLDERS
