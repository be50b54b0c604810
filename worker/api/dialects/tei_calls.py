"""Get the vectors and logits for a TEI request from vLLM, with TEI's prompts and truncation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from worker import ignored
from worker.api import limits, pooling_requests
from worker.api.dialects import invocations, tgi_request
from worker.api.exchange import Body, Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError

Side = Annotated[Literal["left", "right"], BeforeValidator(lambda side: str(side).lower())]


class Options(tgi_request.Strict):
    read_elsewhere = ("model",)
    truncate: bool | None = None
    truncation_direction: Side = "right"
    prompt_name: str | None = None


class Asker:
    """Makes the calls to vLLM for one TEI request. Raises if the model cannot do `task`."""

    def __init__(self, gateway: Gateway, exchange: Exchange, body: Body, task: str) -> None:
        served = gateway.served
        if task not in served.tasks or not served.pooling:
            route = pooling_requests.route_for_input(served.tasks)
            hint = f" Use {route}." if served.pooling else ""
            raise wrong_model(f"This model ({', '.join(served.tasks)}) cannot {task}.{hint}")
        self.model = served.pooling
        self._gateway = gateway
        self._adapter = invocations.take_adapter(exchange, body)
        if (model := body.get("model")) in served.adapters or gateway.names.is_on_demand(model):
            self._adapter = self._adapter or model
        if task != "embed" and body.get("prompt_name"):
            ignored.report("prompt_name", "has an effect only on embeddings.")

    async def vectors(self, inputs: list[Any], options: Options, *, normalize: bool) -> list[Any]:
        """Return one embedding for each input, which is a text or a list of token ids."""
        require_filled("inputs", inputs)
        body = {"input": inputs, "prompt_name": options.prompt_name, "use_activation": normalize}
        if self._truncation(options) == "left" or len(set(map(type, inputs))) > 1:
            # vLLM cannot truncate text on the left or take texts mixed with ids, so tokenize the
            # texts here. Inputs that are already ids get no prompt.
            prompt = self.model.prompt(body.pop("prompt_name"))
            body["input"] = [
                await self._ids([prompt + one], options) if isinstance(one, str) else one
                for one in self._within_batch_limit(inputs)
            ]
        answer = await self._post(pooling_requests.EMBEDDINGS, body, options)
        return [item["embedding"] for item in answer]

    async def pair_logits(
        self, firsts: list[str], seconds: list[str], options: Options
    ) -> list[float]:
        """Score pairs of texts with a model that has one label, and return one logit per pair.

        `firsts[i]` is paired with `seconds[i]`. If `firsts` has only one text, that text is paired
        with every text in `seconds`.
        """
        body = {"queries": firsts, "documents": seconds, "use_activation": False}
        return [item["score"] for item in await self._post("/v1/score", body, options)]

    async def logits(self, inputs: list[list[str]], options: Options) -> list[list[float]]:
        """Return the logits of all labels for each input, which is one text or a pair."""
        require_filled("inputs", [text for texts in inputs for text in texts])
        sizes = set(map(len, self._within_batch_limit(inputs)))
        if len(self.model.labels) == 1 and 2 in sizes:
            if 1 in sizes:
                raise RequestError("`inputs` mixes single texts and pairs; send them apart.")
            firsts, seconds = map(list, zip(*inputs, strict=True))
            return [[logit] for logit in await self.pair_logits(firsts, seconds, options)]
        if sizes == {1} and self._truncation(options) != "left":
            given: list[Any] = [text for (text,) in inputs]
        else:
            given = [await self._ids(texts, options) for texts in inputs]
        body = {"input": given, "use_activation": False}
        return [one["probs"] for one in await self._post(pooling_requests.CLASSIFY, body, options)]

    def _within_batch_limit(self, inputs: list[Any]) -> list[Any]:
        """Return the inputs if they pass the gateway's batch limit. Call this before tokenizing."""
        settings = self._gateway.settings
        limits.require_small_batch(pooling_requests.EMBEDDINGS, {"input": inputs}, settings)
        return inputs

    def _truncation(self, options: Options) -> str | None:
        """Return the side on which to truncate, "left" or "right", or None for no truncation."""
        default = self._gateway.settings.auto_truncate is not False
        truncates = default if options.truncate is None else options.truncate
        return options.truncation_direction if truncates else None

    async def _ids(self, texts: list[str], options: Options) -> list[int]:
        """Return the token ids of one text or of a pair, truncated as `options` asks.

        We tokenize because vLLM can neither classify a pair nor truncate a text on the left.
        """
        if not (tokenizer := self._gateway.served.tokenizer):
            raise RequestError("Text needs a tokenizer, and SKIP_TOKENIZER_INIT is set.")
        limits.require_tokenizable(sum(map(len, texts)))
        limits.utf8("".join(texts))
        texts = [text.lower() for text in texts] if self.model.lower_case else texts
        ids, types = await tokenizer.fitted(texts, self.model.longest, self._truncation(options))
        if any(types):
            raise wrong_model(
                "This model marks the second text of a pair with token types, which vLLM passes "
                'only to models with one label. For a batch send [["a"], ["b"]].'
            )
        return ids

    async def _post(self, path: str, body: Body, options: Options) -> list[Any]:
        side = self._truncation(options)
        body = self.model.truncating(body) if side == "right" else body
        # The explicit null keeps AUTO_TRUNCATE from applying when the caller wants no truncation.
        body = {"truncate_prompt_tokens": None, "model": self._adapter} | body
        try:
            return list((await self._gateway.json("POST", path, body))["data"])
        except RequestError as error:
            remedy = 'To cut it, send "truncate": true with "truncation_direction": "Right".'
            error.message = error.message.replace(pooling_requests.TOO_LONG_REMEDY, remedy)
            raise


def require_filled(key: str, items: list[Any]) -> None:
    """Raise TEI's `Empty` error if the list, or any item in it, is empty."""
    if not items or not all(items):
        raise RequestError(f"`{key}` cannot be empty, nor hold an empty text.", 400, "Empty", key)


def wrong_model(message: str) -> RequestError:
    """Return TEI's error for a request that this kind of model cannot serve."""
    return RequestError(message, 424, "Backend")
