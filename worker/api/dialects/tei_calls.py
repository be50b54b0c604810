"""Ask vLLM for the vectors and logits of a TEI request, with its prompt and its truncation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from worker.api import limits, pooling_requests
from worker.api.dialects import invocations
from worker.api.dialects.tgi_request import Strict
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError

Body = dict[str, Any]
Side = Annotated[Literal["left", "right"], BeforeValidator(lambda side: str(side).lower())]


class Options(Strict):
    truncate: bool | None = None
    truncation_direction: Side = "right"
    prompt_name: str | None = None


class Asker:
    def __init__(self, gateway: Gateway, exchange: Exchange, body: Body, task: str) -> None:
        served = gateway.served
        if task not in served.tasks or not served.pooling:
            tasks = ", ".join(served.tasks)
            hint = (
                f" Use {pooling_requests.route_for_input(served.tasks)}." if served.pooling else ""
            )
            raise wrong_model(f"This model ({tasks}) cannot {task}.{hint}")
        self.model = served.pooling
        self._gateway = gateway
        self._adapter = invocations.take_adapter(exchange, body)

    async def vectors(self, inputs: list[Any], options: Options, *, normalize: bool) -> list[Any]:
        require_filled("inputs", inputs)
        body = {"input": inputs, "prompt_name": options.prompt_name, "use_activation": normalize}
        if self._cuts(options) == "left" or len(set(map(type, inputs))) > 1:
            prompt = self.model.prompt(body.pop("prompt_name"))  # Ids are taken as they are.
            ids = [
                await self._ids([prompt + one], options) if isinstance(one, str) else one
                for one in self._small(inputs)
            ]
            body["input"] = ids
        answer = await self._ask(pooling_requests.EMBEDDINGS, body, options)
        return [item["embedding"] for item in answer]

    async def pair_logits(
        self, firsts: list[str], seconds: list[str], options: Options
    ) -> list[float]:
        body = {"queries": firsts, "documents": seconds, "use_activation": False}
        return [item["score"] for item in await self._ask("/v1/score", body, options)]

    async def logits(self, inputs: list[list[str]], options: Options) -> list[list[float]]:
        require_filled("inputs", [text for texts in inputs for text in texts])
        sizes = set(map(len, self._small(inputs)))
        if len(self.model.labels) == 1 and 2 in sizes:
            if 1 in sizes:
                raise RequestError("`inputs` mixes single texts and pairs; send them apart.")
            firsts, seconds = map(list, zip(*inputs, strict=True))
            return [[logit] for logit in await self.pair_logits(firsts, seconds, options)]
        if sizes == {1} and self._cuts(options) != "left":
            given: list[Any] = [text for (text,) in inputs]
        else:
            given = [await self._ids(texts, options) for texts in inputs]
        body = {"input": given, "use_activation": False}
        return [item["probs"] for item in await self._ask(pooling_requests.CLASSIFY, body, options)]

    def _small(self, inputs: list[Any]) -> list[Any]:
        """The gateway's check of a batch, before we tokenize it."""
        limits.require_small_batch(
            pooling_requests.EMBEDDINGS, {"input": inputs}, self._gateway.settings
        )
        return inputs

    def _cuts(self, options: Options) -> str | None:
        default = self._gateway.settings.auto_truncate is not False
        cuts = default if options.truncate is None else options.truncate
        return options.truncation_direction if cuts else None

    async def _ids(self, texts: list[str], options: Options) -> list[int]:
        """For what vLLM cannot take as text: a cut on the left, or a pair to classify."""
        if not (tokenizer := self._gateway.served.tokenizer):
            raise RequestError("Text needs a tokenizer, and SKIP_TOKENIZER_INIT is set.")
        limits.require_tokenizable(sum(map(len, texts)))
        texts = [text.lower() for text in texts] if self.model.lower_case else texts
        ids, segments = await tokenizer.fitted(texts, self.model.longest, self._cuts(options))
        if any(segments):
            raise wrong_model(
                "This model marks the second text of a pair with token types, which vLLM passes "
                'only to models with one label. For a batch send [["a"], ["b"]].'
            )
        return ids

    async def _ask(self, path: str, body: Body, options: Options) -> list[Any]:
        side = self._cuts(options)
        body = self.model.truncating(body) if side == "right" else body
        # A null of our own keeps AUTO_TRUNCATE from cutting what the caller wants whole.
        body = {"truncate_prompt_tokens": None, "model": self._adapter} | body
        try:
            return list((await self._gateway.json("POST", path, body))["data"])
        except RequestError as error:
            remedy = 'To cut it, send "truncate": true with "truncation_direction": "Right".'
            error.message = error.message.replace(pooling_requests.TOO_LONG_REMEDY, remedy)
            raise


def require_filled(key: str, items: list[Any]) -> None:
    if not items or not all(items):
        raise RequestError(f"`{key}` cannot be empty, nor hold an empty text.", 400, "Empty", key)


def wrong_model(message: str) -> RequestError:
    return RequestError(message, 424, "Backend")
