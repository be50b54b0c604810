"""Send a request to an endpoint and read the answer, in the same way on every platform."""

import argparse
import base64
import io
import itertools
import json
import re
import sys
import wave
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        super().__init__(json.loads(message[1], strict=False) if message else text[:500])
        self.status = status or (int(code[1]) if code else None)


class NoAnswer(DeployError):
    """The connection failed or broke off. The same request may succeed later."""


class Answered(NamedTuple):
    """A request that the endpoint accepted, with the chunks of the answer."""

    route: str | None
    body: Body
    parts: Iterable[bytes]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "a chat message, a request as JSON, or @FILE; default: stdin, or a conversation"
    add("text", nargs="?", metavar="TEXT", help=text)
    add("--model", metavar="NAME", help="an adapter or a served name; default: the model")
    add("--system", metavar="TEXT", help="a system message to put before the chat")
    add("--stream", action="store_true", help="print the text as it arrives")
    text = "of the answer to a message; default: %(default)s"
    add("--max-tokens", type=whole_number(1), default=256, metavar="N", help=text)
    text = "for a request as JSON, such as /v1/rerank; or alone, /v1/models, /version or /metrics"
    add("--route", help=text)
    add("--json", action="store_true", help="print the answer to a message as JSON")


def invoke(send: Send, options: argparse.Namespace) -> None:
    """Send the message or JSON request in `options.text`, and print the answer."""
    stream = {"stream": True} if options.stream else {}
    model, system = vars(options).get("model"), vars(options).get("system")
    as_json = options.text.lstrip().startswith("{")
    if as_json:
        if system:
            raise DeployError("--system is for a message; put it in the request's `messages`.")
        try:
            body = with_model(json.loads(options.text), model) | stream
        except (ValueError, RecursionError) as error:
            hint = " For a request on each line, use --batch." if "Extra data" in str(error) else ""
            raise DeployError(f"The request is not valid JSON: {error}.{hint}") from None
        answered = Answered(options.route, body, send(options.route, body))
    elif options.route:
        raise DeployError("--route needs the request as JSON.")
    else:
        sampling = with_model({"max_tokens": options.max_tokens}, model) | stream
        answered = ask(send, options.text, sampling, earlier=system_turn(system))
    if (as_json or options.json) and not is_streamed(answered.body):
        print_whole(b"".join(answered.parts))
    else:
        print_answer(answered)


def with_model(body: Body, model: str | None) -> Body:
    """Return the body with `model` set, inside the request that a RunPod job wraps if it is one."""
    if not model:
        return body
    for key in ("input", "openai_input", "body"):
        if isinstance(body.get(key), dict):
            return body | {key: with_model(body[key], model)}
    return body | {"model": model}


def system_turn(text: str | None) -> list[Body]:
    return [{"role": "system", "content": text}] if text else []


def is_route(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"(/[\w.-]+)+", text, re.ASCII))


def is_streamed(body: Body) -> bool:
    """Whether the body asks for a stream, directly or in the request that a RunPod job wraps."""
    inner = (body.get(key) for key in ("input", "openai_input", "body"))
    return bool(body.get("stream")) or any(isinstance(x, dict) and is_streamed(x) for x in inner)


def ask(
    send: Send, text: str, sampling: Body, *others: tuple[str, Body], earlier: Sequence[Body] = ()
) -> Answered:
    """Try the text on one route after another, until the model accepts it.

    `others` are further pairs of route and body, which are tried after the embeddings route.
    `earlier` are the messages before the text in a chat.
    """
    refusals = []
    for route, body in _ways_to_send(text, sampling, others, earlier):
        try:
            parts = iter(send(route, body))
            first = next(parts, b"")
        except Refused as refusal:
            lacks_route = refusal.status == 404 and "does not exist" not in str(refusal)
            if not lacks_route and "has no chat template" not in str(refusal):
                raise
            refusals.append(refusal)
        else:
            if route == COMPLETIONS:
                terminal.say("This model has no chat template, so the text was sent as a prompt.")
            return Answered(route, body, itertools.chain([first], parts))
    raise refusals[0]


def _ways_to_send(
    text: str, sampling: Body, others: Sequence[tuple[str, Body]], earlier: Sequence[Body]
) -> list[tuple[str, Body]]:
    pooled = with_model({"input": text}, sampling.get("model"))
    return [
        (CHAT, {"messages": [*earlier, {"role": "user", "content": text}], **sampling}),
        (COMPLETIONS, {"prompt": text, **sampling}),
        (EMBEDDINGS, pooled),
        *others,
        ("/classify", pooled),
        ("/pooling", pooled),
    ]


def text_requests(send: Send, options: argparse.Namespace) -> Callable[[str], tuple[str, Body]]:
    """Find the model's route for text with one short request.

    Returns a function that gives the route and the body for a text, by the command's options.
    """
    sampling, earlier = with_model({}, options.model), system_turn(options.system)
    route, _, parts = ask(send, "Hello", sampling | {"max_tokens": 1}, earlier=earlier)
    b"".join(parts)
    sampling |= {"max_tokens": options.max_tokens}
    return lambda text: next(
        way for way in _ways_to_send(text, sampling, (), earlier) if way[0] == route
    )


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
            raise NoAnswer("The answer is cut short, or is not JSON.") from None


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


def print_answer(answered: Answered) -> str:
    """Print generated text to stdout and the model's reasoning to stderr, and return the text.

    Any other answer, such as an embedding, is printed as JSON.
    """
    streamed = is_streamed(answered.body)
    if not streamed and "max_tokens" not in answered.body:
        print_whole(b"".join(answered.parts))
        return ""
    truncated, pieces = False, []
    for event in events(answered.parts) if streamed else [parsed(b"".join(answered.parts))]:
        pieces.append(text_of(event))
        print(terminal.as_text(_reasoning_of(event)), end="", file=sys.stderr, flush=True)
        print(terminal.as_text(pieces[-1]), end="", flush=True)
        truncated = truncated or _choice(event).get("finish_reason") == "length"
    print(flush=True)
    if truncated:
        terminal.say("The answer ended at its limit of tokens (--max-tokens).")
    return "".join(pieces)


def print_whole(answer: bytes, route: str | None = None) -> None:
    """Print an answer as it came, but with control characters escaped in the way of JSON."""
    text = answer.decode(errors="replace")
    if route == "/metrics" and text.startswith("{"):  # A job can only return JSON.
        text = json.loads(text).get("metrics", text)
    controls = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
    print(re.sub(controls, lambda found: f"\\u{ord(found[0]):04x}", text.removesuffix("\n")))


def parsed(answer: bytes) -> Any:
    try:
        return json.loads(answer)
    except ValueError:
        raise DeployError(f"The answer is not JSON: {answer[:200]!r}") from None


def _choice(event: Body) -> Body:
    return dict((event.get("choices") or [{}])[0])


def _message(event: Body) -> Body:
    return _choice(event).get("message") or _choice(event).get("delta") or {}


def _reasoning_of(event: Body) -> str:
    return _message(event).get("reasoning") or ""
