"""Send a request to an endpoint and read the answer, in the same way on every platform."""

import argparse
import base64
import io
import itertools
import json
import re
import sys
import wave
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from worker import terminal
from worker.deploy.command import DeployError, whole_number

Body = dict[str, Any]
Rows = list[tuple[str, str]]  # The labels and values of a table for the user.
# A platform's function that sends a body to a route and yields the answer in chunks. If the route
# is None, the worker chooses one by the body's keys.
Send = Callable[[str | None, Body], Iterable[bytes]]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
SPEECH = "/v1/audio/transcriptions"
_QUESTION = "What is the capital of France?"


class Refused(DeployError):
    """The worker refused a request. Its message and status are taken from the platform's text."""

    def __init__(self, text: str, status: int | None = None) -> None:
        message = re.search(r'"(?:message|error)":\s*("(?:[^"\\]|\\.)*")', text)
        code = re.search(r'"code":\s*(\d+)', text)
        super().__init__(json.loads(message[1], strict=False) if message else text)
        self.status = status or (int(code[1]) if code else None)


class Answered(NamedTuple):
    """A request that the endpoint accepted, with the chunks of the answer."""

    route: str | None
    body: Body
    parts: Iterable[bytes]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", help="a chat message, or a whole request as JSON")
    add("--stream", action="store_true", help="print the text as it arrives")
    add("--max-tokens", type=whole_number(1), default=256, help="default: %(default)s")
    add("--route", help="for a request as JSON, such as /v1/rerank; default: by its keys")
    add("--json", action="store_true", help="print the answer to a message as JSON")


def invoke(send: Send, options: argparse.Namespace) -> None:
    """Send the message or JSON request from the command line, and print the answer."""
    stream = {"stream": True} if options.stream else {}
    as_json = options.text.lstrip().startswith("{")
    if as_json:
        try:
            body = json.loads(options.text) | stream
        except ValueError as error:
            raise DeployError(f"The request is not valid JSON: {error}") from None
        parts = send(options.route, body)
    elif options.route:
        raise DeployError("--route needs the request as JSON.")
    else:
        _, body, parts = ask(send, options.text, {"max_tokens": options.max_tokens} | stream)
    if is_streamed(body):
        _print_text(events(parts))
    elif as_json or options.json or "max_tokens" not in body:
        print(b"".join(parts).decode())
    else:
        _print_text([json.loads(b"".join(parts))])


def is_streamed(body: Body) -> bool:
    """Whether the body asks for a stream, directly or in the request that a RunPod job wraps."""
    inner = (body.get(key) for key in ("input", "openai_input", "body"))
    return bool(body.get("stream")) or any(isinstance(x, dict) and is_streamed(x) for x in inner)


def ask(send: Send, text: str, sampling: Body, *others: tuple[str, Body]) -> Answered:
    """Try the text on one route after another, until the model accepts it.

    `others` are further pairs of route and body, which are tried after the embeddings route.
    """
    refusals = []
    for route, body in (
        (CHAT, {"messages": [{"role": "user", "content": text}], **sampling}),
        (COMPLETIONS, {"prompt": text, **sampling}),
        (EMBEDDINGS, {"input": text}),
        *others,
        ("/classify", {"input": text}),
        ("/pooling", {"input": text}),
    ):
        try:
            parts = iter(send(route, body))
            first = next(parts, b"")
        except Refused as refusal:
            if refusal.status != 404 and "has no chat template" not in str(refusal):
                raise
            refusals.append(refusal)
        else:
            if route == COMPLETIONS:
                terminal.say("This model has no chat template, so the text was sent as a prompt.")
            return Answered(route, body, itertools.chain([first], parts))
    raise refusals[0]


def first_request(send: Send) -> tuple[Answered, Rows]:
    """Send a test request to a new endpoint. Return the reply, and table rows that show it."""
    rerank = "/v1/rerank", {"query": _QUESTION, "documents": ["Paris", "Rome"]}
    answered = ask(send, _QUESTION, {"max_tokens": 32}, rerank, (SPEECH, {"file": _silence()}))
    raw = b"".join(answered.parts).decode(errors="replace")
    text = "".join(_reasoning_of(one) + text_of(one) for one in events([raw.encode()]))
    shown = " ".join(text.split()) or (f"{raw[:200]}..." if len(raw) > 200 else raw)
    question = "A second of silence" if answered.route == SPEECH else _QUESTION
    return answered, [("Asked", question), ("Answer", shown)]


def _silence() -> str:
    """Return one second of silence as a base64-encoded WAV file."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(32000))
    return base64.b64encode(file.getvalue()).decode()


def events(parts: Iterable[bytes]) -> Iterator[Body]:
    """Yield the objects of an SSE or JSON Lines stream, whose chunks may end at any byte."""
    pending = b""
    for part in itertools.chain(parts, [b"\n"]):
        *lines, pending = (pending + part).split(b"\n")
        try:
            yield from (json.loads(line[line.index(b"{") :]) for line in lines if b"{" in line)
        except ValueError:
            raise DeployError("The answer is cut short, or is not JSON.") from None


def text_of(event: Body) -> str:
    """Return the generated text of an answer or stream event. Raises Refused for an error event."""
    if event.get("error") or event.get("failure"):
        raise Refused(json.dumps(event))
    if token := event.get("token"):
        return "" if token.get("special") else str(token["text"])
    if delta := event.get("delta"):  # Anthropic's events, and those of the Responses API.
        return delta if isinstance(delta, str) else str(delta.get("text", ""))
    choice = _choice(event)
    return choice.get("text") or _message(event).get("content") or "".join(choice.get("tokens", ()))


def _print_text(answer: Iterable[Body]) -> None:
    """Print the text to stdout and the model's reasoning to stderr."""
    truncated = False
    for event in answer:
        print(_reasoning_of(event), end="", file=sys.stderr, flush=True)
        print(text_of(event), end="", flush=True)
        truncated = truncated or _choice(event).get("finish_reason") == "length"
    print(flush=True)
    if truncated:
        terminal.say("The answer ended at its limit of tokens (--max-tokens).")


def _choice(event: Body) -> Body:
    return dict((event.get("choices") or [{}])[0])


def _message(event: Body) -> Body:
    return _choice(event).get("message") or _choice(event).get("delta") or {}


def _reasoning_of(event: Body) -> str:
    return _message(event).get("reasoning") or ""
