"""The routes of Hugging Face's Text Embeddings Inference (TEI), and `inputs` on a pooling model."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from worker import ignored
from worker.api.dialects import lmi
from worker.api.dialects.tei_calls import Asker, Options, require_filled, wrong_model
from worker.api.dialects.tgi_request import Strict, validated
from worker.api.exchange import Body, Exchange
from worker.api.gateway import Gateway
from worker.api.pooling_requests import Pooling
from worker.api.served import Served
from worker.errors import RequestError


class Embed(Options):
    inputs: str | list[int] | list[str | list[int]]
    normalize: bool = True
    dimensions: int | None = Field(default=None, gt=0)


class Sentences(Strict):
    source_sentence: str
    sentences: list[str]


class Similarity(Strict):
    read_elsewhere = ("model",)
    inputs: Sentences
    parameters: Options = Options()


class Rerank(Options):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class PipelineParameters(Strict):
    """The `parameters` that huggingface_hub's InferenceClient sends. TEI itself has none."""

    top_k: int | None = Field(default=None, gt=0)
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


Texts = Annotated[list[str], Field(min_length=1, max_length=2)]  # One text, or a pair.


class Predict(Options):
    inputs: str | Texts | list[Texts]
    raw_scores: bool = False
    parameters: PipelineParameters | None = None


def use_errors(exchange: Exchange) -> None:
    """Make the exchange report errors in TEI's format."""
    exchange.error_response = _error


def is_request(body: Body, served: Served) -> bool:
    """Whether a body that names no route is a TEI request."""
    reranks = {"query", "texts"} <= body.keys() and "documents" not in body
    return bool(served.pooling) and (reranks or "inputs" in body)


async def by_task(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    """Answer a TEI request to `/` or `/invocations`. The model and the body decide the route."""
    as_lmi = gateway.settings.inputs_dialect == "lmi"
    (lmi.use_errors if as_lmi else use_errors)(exchange)
    if as_lmi:
        body = _from_lmi(gateway, body)
    if "inputs" not in body:
        await rerank(gateway, exchange, body)
    elif "embed" not in gateway.served.tasks:
        await predict(gateway, exchange, body)
    elif isinstance(body["inputs"], dict):
        await similarity(gateway, exchange, body)
    else:
        await embed(gateway, exchange, body)


def _from_lmi(gateway: Gateway, body: Body) -> Body:
    """LMI does not truncate by default, and has its options under `parameters`."""
    given = body.get("parameters")
    options = {"truncate": bool(gateway.settings.auto_truncate)}
    options |= given if isinstance(given, dict) else {}
    rest = {key: value for key, value in body.items() if key != "parameters"}
    if isinstance(body.get("inputs"), dict):  # A similarity has its options there too.
        return body
    own = {key: options.pop(key) for key in PipelineParameters.model_fields if key in options}
    is_predict = "inputs" in body and "embed" not in gateway.served.tasks and given is not None
    return options | rest | ({"parameters": own} if is_predict else own)


async def embed(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    asker = Asker(gateway, exchange, body, "embed")
    request = validated(Embed, body)
    given: Any = request.inputs
    inputs = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    size = request.dimensions
    vectors = await asker.vectors(inputs, request, normalize=request.normalize and not size)
    if size:  # Shorten the vectors here, because vLLM does that only for Matryoshka models.
        if size > len(vectors[0]):
            raise RequestError(f"`dimensions` is {size}; the model has {len(vectors[0])}.")
        vectors = [_unit(one[:size]) if request.normalize else one[:size] for one in vectors]
    await exchange.reply(vectors)


async def similarity(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    asker = Asker(gateway, exchange, body, "embed")
    request = validated(Similarity, body)
    require_filled("sentences", request.inputs.sentences)
    texts = [request.inputs.source_sentence, *request.inputs.sentences]
    source, *others = await asker.vectors(texts, request.parameters, normalize=True)
    await exchange.reply([sum(map(float.__mul__, source, other)) for other in others])


async def rerank(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    asker = Asker(gateway, exchange, body, "classify")
    if len(asker.model.labels) != 1:
        raise wrong_model("This model is a classifier, not a reranker; use /predict.")
    request = validated(Rerank, body)
    require_filled("texts", request.texts)
    require_filled("query", [request.query])
    logits = await asker.pair_logits([request.query], request.texts, request)
    ranks = [
        {"index": index, "score": logit if request.raw_scores else _sigmoid(logit)}
        | ({"text": request.texts[index]} if request.return_text else {})
        for index, logit in sorted(enumerate(logits), key=lambda rank: -rank[1])
    ]
    await exchange.reply(ranks)


async def predict(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    asker = Asker(gateway, exchange, body, "classify")
    if body.get("inputs") == []:
        require_filled("inputs", [])
    try:
        request = validated(Predict, body)
    except RequestError as error:
        if str(error.param).startswith("inputs"):
            error.message = '`inputs` must be "a", a pair ["a", "b"], or a batch [["a"], ["b"]].'
        raise
    given: Any = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    is_batch = isinstance(given[0], list)
    asked = request.parameters or PipelineParameters()
    function = "none" if request.raw_scores else asked.function_to_apply or _activation(asker.model)
    if request.raw_scores and asked.function_to_apply not in (None, "none"):
        ignored.report("function_to_apply", "has no effect beside `raw_scores`.")
    results = []
    for logits in await asker.logits(given if is_batch else [given], request):
        scores = zip(_activated(logits, function), asker.model.labels, strict=True)
        best = sorted(scores, key=lambda pair: -pair[0])[: asked.top_k]
        results.append([{"score": score, "label": label} for score, label in best])
    # InferenceClient reads the first item of a list of results. We recognize that client by
    # `parameters`, which it always sends.
    nested = is_batch or (request.parameters is not None and exchange.path in ("/", "/predict"))
    await exchange.reply(results if nested else results[0])


def _activation(model: Pooling) -> str:
    """Return the name of the function that the model's training loss applied to its logits."""
    if model.problem_type == "regression":
        return "none"
    independent = len(model.labels) == 1 or model.problem_type == "multi_label_classification"
    return "sigmoid" if independent else "softmax"


def _activated(logits: list[float], function: str) -> list[float]:
    if function == "softmax":
        top = max(logits)
        total = sum(weights := [math.exp(logit - top) for logit in logits])
        return [weight / total for weight in weights]
    return list(map(_sigmoid, logits)) if function == "sigmoid" else logits


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))


def _unit(vector: list[float]) -> list[float]:
    """Return the vector scaled to length 1."""
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def _error(error: RequestError) -> tuple[int, object]:
    status, kind = error.status, "Backend"
    if error.kind == "Empty":
        kind = "Empty"
    elif status in (400, 404, 413, 422):
        status, kind = 413 if status == 413 else 422, "Validation"
    kind = {401: "Unauthorized", 429: "Overloaded", 503: "Unhealthy"}.get(status, kind)
    return status, {"error": error.message, "error_type": kind}
