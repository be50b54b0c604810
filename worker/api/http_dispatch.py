"""Choose the dialect that answers an HTTP request. `TABLE`, at the end, lists the routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.routing import Match, Route

from worker.api import asgi, audio, limits, pooling_requests, routes
from worker.api.dialects import adapters, invocations, lmi, openai, speech, tei, tgi
from worker.api.exchange import Body, Exchange
from worker.api.extras import Extra
from worker.api.gateway import Gateway
from worker.errors import RequestError, excerpt
from worker.settings import Settings

_INPUTS_DIALECTS = {"tgi": tgi, "lmi": lmi}
_ERROR_SHAPES = _INPUTS_DIALECTS | {"tei": tei}


@dataclass(frozen=True)
class Row:
    """One route of the worker's HTTP server."""

    method: str
    path: str
    # Called with the gateway, the exchange and, if `takes_json`, the parsed body.
    answer: Callable[..., Awaitable[None]]
    takes_json: bool = False
    # The format of this route's errors: "tgi", "tei", "inputs" (whichever INPUTS_DIALECT names), or
    # "" (vLLM's format).
    errors: str = ""


def row_for(scope: asgi.Message) -> Row:
    """Return the row of `TABLE` that answers this request."""
    # Starlette's `Router` is not used, because no client can read its 404 and 405 responses.
    matching = (row for route, row in _ROUTES if route.matches(scope)[0] is Match.FULL)
    return next(matching, VLLM_API)


def use_errors(row: Row, settings: Settings, exchange: Exchange) -> None:
    """Make the exchange report errors in the format of the route that `row` describes."""
    if name := settings.inputs_dialect if row.errors == "inputs" else row.errors:
        _ERROR_SHAPES[name].use_errors(exchange)


async def answer(row: Row, gateway: Gateway, exchange: Exchange) -> None:
    if gateway.served.extras and (extra := await _extra_for(row, gateway, exchange)):
        await extra.answer(exchange)
        return
    body = [await limits.read(exchange.body, gateway.settings)] if row.takes_json else []
    await row.answer(gateway, exchange, *body)


async def _extra_for(row: Row, gateway: Gateway, exchange: Exchange) -> Extra | None:
    """Return the model of EXTRA_MODELS that is to answer the whole request, if one is."""
    is_generic = row.path in ("/", "/invocations")
    path = invocations.named_route(exchange) if is_generic else exchange.path
    has_no_model = exchange.method != "POST" or row.answer is adapters.manage
    if has_no_model or (row is VLLM_API and path not in routes.ALLOWED):
        return None
    if row.answer is invoke and invocations.is_batch(gateway, exchange):
        return None  # Each record is passed on by itself.
    if row.path in audio.ROUTES or (is_generic and speech.is_upload(gateway, exchange)):
        body, path = await speech.fields(gateway, exchange), audio.TRANSCRIPTIONS
    else:
        body = await limits.read(exchange.body, gateway.settings)
    if routes.ALLOWED.get(path or "") == "GET":
        return None
    return invocations.extra_for(gateway, exchange, path, body)


async def invoke(gateway: Gateway, exchange: Exchange) -> None:
    """Answer SageMaker's `/invocations`, which gets a batch of records or one request."""
    if invocations.is_batch(gateway, exchange):
        await invocations.transform(gateway, exchange, dispatch)
    else:
        await _one_request(gateway, exchange)


async def _one_request(gateway: Gateway, exchange: Exchange) -> None:
    if speech.is_upload(gateway, exchange):
        await speech.upload(gateway, exchange)
    else:
        await dispatch(gateway, exchange, await limits.read(exchange.body, gateway.settings))


async def dispatch(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    """Answer a JSON request to `/` or `/invocations`, where the body's keys choose the dialect.

    A `route=` in SageMaker's custom attributes header wins over the keys.
    """
    settings, path = gateway.settings, invocations.named_route(exchange)
    if exchange.path != "/" and invocations.names_the_endpoint(gateway, body):
        del body["model"]
    if path and routes.ALLOWED.get(path) == "GET":  # SageMaker can only post.
        await invocations.get(gateway, exchange, path)
    elif path in audio.ROUTES or (not path and speech.is_request(body, gateway.served)):
        await speech.answer(gateway, exchange, body)
    elif not path and tei.is_request(body, gateway.served):
        await tei.by_task(gateway, exchange, body)
    elif "inputs" in body and not path:
        dialect = _INPUTS_DIALECTS[settings.inputs_dialect]
        dialect.use_errors(exchange)
        adapter = invocations.take_adapter(exchange, body) or body.get("model")
        await dialect.generate(gateway, exchange, body, adapter=adapter)
    else:
        as_lines = settings.inputs_dialect == "lmi" and lmi.streams_lines(settings)
        path = path or _path_by_keys(body, gateway.served.tasks)
        body = _with_adapter(exchange, body)
        await openai.forward(gateway, exchange, path, body, as_lines=as_lines)


def _path_by_keys(body: Body, tasks: tuple[str, ...]) -> str:
    """Return the route of vLLM that takes a body with these keys."""
    pooling_route = pooling_requests.route_for_input(tasks)
    for keys, path in (
        ({"query", "documents"}, "/v1/rerank"),
        ({"text_1"}, "/v1/score"),
        ({"queries"}, "/v1/score"),
        ({"messages"}, routes.CHAT if "generate" in tasks else pooling_route),
        ({"prompt"}, routes.COMPLETIONS),
        ({"input"}, "/v1/responses" if "generate" in tasks else pooling_route),
    ):
        if keys <= body.keys():
            return path
    raise RequestError(
        "The body needs messages, prompt, inputs, input, or query with documents; it has "
        f"{excerpt(list(body))}."
    )


def _with_adapter(exchange: Exchange, body: Body) -> Body:
    """Return the body with `model` set to the adapter that the request names, if any."""
    adapter = invocations.take_adapter(exchange, body)
    return body | {"model": adapter} if adapter else body


async def _generate(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    stream, adapter = exchange.path.endswith("_stream"), invocations.take_adapter(exchange, body)
    if gateway.names.is_on_demand(body.get("model")):
        adapter = adapter or body["model"]
    await tgi.generate(gateway, exchange, body, stream=stream, adapter=adapter)


async def _tokenize(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    if "inputs" in body:
        await tgi.tokenize(gateway, exchange, body)
    else:  # vLLM has a route of the same name.
        await openai.forward(gateway, exchange, "/tokenize", body)


async def _rerank(gateway: Gateway, exchange: Exchange, body: Body) -> None:
    if "texts" in body and "documents" not in body:
        tei.use_errors(exchange)
        await tei.rerank(gateway, exchange, body)
    else:  # vLLM has a route of the same name.
        await openai.forward(gateway, exchange, "/rerank", _with_adapter(exchange, body))


async def _forward_to_vllm(gateway: Gateway, exchange: Exchange) -> None:
    routes.require_allowed(exchange.method, exchange.path)
    body = await limits.read(exchange.body, gateway.settings) if exchange.method == "POST" else None
    await openai.forward(gateway, exchange, exchange.path, body and _with_adapter(exchange, body))


def _reply_with(content: Callable[[Gateway], object]) -> Callable[..., Awaitable[None]]:
    return lambda gateway, exchange: exchange.reply(content(gateway))


# The main route: vLLM's own API, such as /v1/chat/completions. It gets every request that no other
# row matches, and refuses a method or path that is not in `routes.ALLOWED`.
VLLM_API = Row("*", "*", _forward_to_vllm)

TABLE = (
    Row("POST", "/invocations", invoke),
    Row("POST", "/", _one_request, errors="inputs"),
    Row("POST", "/generate", _generate, takes_json=True, errors="tgi"),
    Row("POST", "/generate_stream", _generate, takes_json=True, errors="tgi"),
    Row("POST", "/tokenize", _tokenize, takes_json=True),
    Row("POST", "/embed", tei.embed, takes_json=True, errors="tei"),
    Row("POST", "/similarity", tei.similarity, takes_json=True, errors="tei"),
    Row("POST", "/predict", tei.predict, takes_json=True, errors="tei"),
    Row("POST", "/rerank", _rerank, takes_json=True),
    *(Row("POST", path, speech.upload) for path in audio.ROUTES),
    Row("GET", "/info", _reply_with(tgi.info)),
    Row("GET", "/execution-parameters", _reply_with(invocations.execution_parameters)),
    *(
        Row(method, f"{prefix}/adapters{{rest:path}}", adapters.manage)
        for method in ("GET", "POST", "DELETE")
        for prefix in ("", "/models/{model:path}")
    ),
    VLLM_API,
)
# A Starlette `Route` for matching each row of `TABLE`, except the catch-all VLLM_API.
_ROUTES = [(Route(row.path, row.answer, methods=[row.method]), row) for row in TABLE[:-1]]
