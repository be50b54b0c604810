"""Send the engine its first requests, so that no caller waits for imports or for compilation."""

from typing import Any

from worker.api import asgi, audio, routes
from worker.api.gateway import Gateway
from worker.api.served import Served
from worker.errors import RequestError
from worker.log import logger


async def run(gateway: Gateway, *, has_chat_template: bool) -> None:
    """Send a short request to each of the model's main routes.

    Raises `RequestError` if the engine fails. A request that is merely refused is only logged.
    """

    async def send(path: str, body: dict[str, Any]) -> None:
        begin = gateway.call if path in audio.ROUTES else gateway.own_call
        try:
            async with begin("POST", path, body | {"model": gateway.served.names[0]}) as call:
                await call.read_all()
        except RequestError as error:
            if error.status >= 500:
                raise
            logger.debug("Warming up %s: %s", path, error)

    await asgi.together(send(*one) for one in _samples(gateway.served, has_chat_template).items())


def _samples(served: Served, has_chat_template: bool) -> dict[str, dict[str, Any]]:
    """Return the body of a short request for each route that is to be warmed up."""
    text: Any = "Hello" if served.tokenizer else [0]
    short = {"max_tokens": 2, "ignore_eos": True}
    bodies: dict[str, dict[str, Any]] = {}
    if "generate" in served.tasks:
        bodies[routes.COMPLETIONS] = short | {"prompt": text, "temperature": 0}
        if has_chat_template:
            messages = [{"role": "user", "content": text}]
            bodies[routes.CHAT] = short | {"messages": messages, "stream": True}
    elif "embed" in served.tasks:
        bodies["/v1/embeddings"] = {"input": text}
    elif "classify" in served.tasks:
        bodies["/classify"] = {"input": text}
    if served.fetch_audio:
        bodies[audio.TRANSCRIPTIONS] = {"file": audio.silence(), "max_completion_tokens": 2}
    return bodies
