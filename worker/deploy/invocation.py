"""Send an endpoint a message, a JSON request or a file of requests, or hold a conversation."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from worker import terminal
from worker.deploy import answers, batch, request_file
from worker.deploy.answers import Body, NoAnswer, Refused
from worker.deploy.client import MOST_CONNECTIONS, Client
from worker.deploy.command import DeployError, whole_number

_GET_ROUTES = ("/v1/models", "/version", "/metrics", "/health")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    answers.add_arguments(parser)
    add = parser.add_argument_group("a file of requests").add_argument
    text = "JSON Lines: requests, OpenAI's batch lines or messages; run it again to resume"
    add("--batch", type=Path, metavar="FILE", help=text)
    add("--output", type=Path, metavar="FILE", help="default: NAME.answers.jsonl beside the file")
    number, text = whole_number(1, MOST_CONNECTIONS), "requests at once; default: %(default)s"
    add("--concurrency", type=number, default=16, metavar="N", help=text)
    text = "of each request, after a failure that may pass; default: %(default)s"
    add("--retries", type=whole_number(0), default=5, metavar="N", help=text)


def run(client: Client, options: argparse.Namespace) -> None:
    # Programs written for earlier releases pass a namespace without the newer options.
    add_arguments(parser := argparse.ArgumentParser())
    options = argparse.Namespace(**vars(parser.parse_args([])) | vars(options))
    if options.route and not answers.is_route(options.route):
        raise DeployError(f"--route {options.route}: give a path such as /v1/rerank.")
    if options.batch:
        if options.text is not None or options.stream:
            raise DeployError("--batch takes neither a message nor --stream.")
        batch.run(client, options)
    elif options.output:
        raise DeployError("--output needs --batch.")
    elif options.text is None and options.route in _GET_ROUTES:
        answer = b"".join(client.send(options.route, None))
        answers.print_whole(answer, options.route)
    elif options.text is None and sys.stdin.isatty() and not (options.route or options.json):
        _converse(client, options)
    else:
        options.text = _text(options.text)
        answers.invoke(client.send, options)


def _text(given: str | None) -> str:
    """Return the message or request: the argument itself, the file of `@FILE`, or stdin."""
    if given in (None, "-"):
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            raise DeployError("The input is not UTF-8 text.") from None
    elif given.startswith("@") and (len(given.split()) == 1 or os.path.isfile(given[1:])):
        text = request_file.read_text(Path(given[1:]).expanduser())
    else:
        return given
    if not text.strip():
        raise DeployError("The message is empty. Give it as an argument, as @FILE or on stdin.")
    return text.removesuffix("\n")


def _converse(client: Client, options: argparse.Namespace) -> None:
    """Read messages from the terminal, and send each with the conversation before it."""
    with contextlib.suppress(ImportError):  # It gives `input` line editing. Windows lacks it.
        import readline  # noqa: F401
    terminal.say("Type a message. /clear forgets the conversation; Ctrl-D or /exit ends it.")
    sampling = answers.with_model({"max_tokens": options.max_tokens}, options.model)
    sampling |= {"stream": True} if client.can_stream else {}
    start = answers.system_turn(options.system)
    turns: list[Body] = start
    while (text := _read_line()) != "/exit":
        if text == "/clear":
            turns = start
        elif text:
            try:
                asked = answers.ask(client.send, text, sampling, earlier=turns)
                reply = answers.print_answer(asked)
            except (Refused, NoAnswer) as error:  # The conversation so far stays as it was.
                terminal.say(f"Error: {error}")
            else:
                if asked.route == answers.CHAT:
                    turns = [*asked.body["messages"], {"role": "assistant", "content": reply}]


def _read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        print()
        return "/exit"
