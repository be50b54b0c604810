"""Speech to text: a form, a bare audio file, or JSON with the audio as base64 or a URL."""

import re
from collections.abc import AsyncGenerator

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from worker.api import audio, limits
from worker.api.dialects import invocations, openai
from worker.api.exchange import Body, Exchange
from worker.api.gateway import Gateway
from worker.api.served import Served
from worker.errors import RequestError, excerpt

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


def is_upload(gateway: Gateway, exchange: Exchange) -> bool:
    """Whether the body is a form or a bare audio file.

    Clients send a bare file with any media type or none. So for a speech model, every body that is
    not JSON is taken for an audio file. JSON is never an upload, whatever its media type.
    """
    declared = _media_type(exchange).startswith(("audio/", "multipart/"))
    tasks = gateway.served.tasks, *(extra.offer.abilities for extra in gateway.served.extras)
    transcribes = any("transcription" in of_one_model for of_one_model in tasks)
    return (declared or transcribes) and not _JSON_START.match(exchange.body)


def is_request(given: Body, served: Served) -> bool:
    """Whether a JSON body that names no route is a speech request."""
    has_audio = bool(given.keys() & audio.KEYS)
    return served.tasks == ("transcription",) or ("transcription" in served.tasks and has_audio)


def request(given: Body) -> tuple[str, Body]:
    """Return the route and the form fields for a speech request.

    Also accepts Hugging Face's format, with `inputs`, `parameters` and `generate_kwargs`.
    """
    body = dict(given)
    for nested in ("parameters", "generate_kwargs"):
        if isinstance(body.get(nested), dict):
            body |= body.pop(nested)
    sources = [body.pop(key) for key in (*audio.KEYS, "inputs") if key in body]
    if len(sources) != 1:
        raise RequestError(
            "This model transcribes speech. Give one `audio`, as base64 or a URL; the request has "
            f"{excerpt(list(given))}.",
            param="audio",
        )
    if body.get("return_timestamps"):
        message = 'For times, send "response_format": "verbose_json".'
        raise RequestError(message, param="return_timestamps")
    flag, task = body.pop("translate", None), body.pop("task", None)
    translates = limits.is_on(flag) or task == "translate"
    return audio.TRANSLATIONS if translates else audio.TRANSCRIPTIONS, body | {"file": sources[0]}


async def upload(gateway: Gateway, exchange: Exchange) -> None:
    """Read and answer a request to the two audio routes, or an upload to `/` or `/invocations`."""
    await answer(gateway, exchange, await fields(gateway, exchange))


async def fields(gateway: Gateway, exchange: Exchange) -> Body:
    """Return the fields of a request that is JSON, a form or a bare audio file."""
    if _JSON_START.match(exchange.body):
        given = await limits.read(exchange.body, gateway.settings)
    elif _media_type(exchange).startswith("multipart/"):
        given = await _form(exchange)
    # The body is a bare audio file. SageMaker drops the query string and the caller's other
    # headers, so options can also be given in its custom attributes header.
    else:
        attributes = exchange.headers.get("x-amzn-sagemaker-custom-attributes", "")
        named = dict(re.findall(r"(\w+)=([^,;\s]+)", attributes))
        named.pop("route", None)
        given = exchange.query | named | {"file": exchange.body}
    return given


async def answer(gateway: Gateway, exchange: Exchange, given: Body) -> None:
    """Answer a speech request whose fields have been read into `given`."""
    adapter = invocations.take_adapter(exchange, given)
    path, body = request(given | {"model": adapter} if adapter else given)
    named = exchange.path if exchange.path in audio.ROUTES else invocations.named_route(exchange)
    path = named or path
    if path not in audio.ROUTES:
        raise RequestError(f"Audio goes to {' or '.join(audio.ROUTES)}, not {excerpt(path)}.")
    streams = limits.is_on(body.get("stream"))
    # vLLM answers with JSON even when it is asked for text.
    if body.get("response_format") == "text" and not streams:
        text = (await gateway.json("POST", path, body))["text"]
        await exchange.reply_bytes(text.encode(), "text/plain; charset=utf-8")
    else:
        await openai.forward(gateway, exchange, path, body)


async def _form(exchange: Exchange) -> Body:
    async def chunks() -> AsyncGenerator[bytes, None]:
        yield exchange.body

    try:
        form = await MultiPartParser(Headers(exchange.headers), chunks(), max_files=1).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form cannot be read: {error}") from None
    fields: Body = {}
    for key, value in form.multi_items():
        if key.endswith("[]"):
            fields.setdefault(key, []).append(str(value))
        elif isinstance(value, UploadFile) and key in audio.KEYS:
            fields[key] = await value.read()
        else:
            fields[key] = str(value)
    await form.close()
    return fields


def _media_type(exchange: Exchange) -> str:
    return exchange.headers.get("content-type", "").lower()
