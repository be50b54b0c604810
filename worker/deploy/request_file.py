"""Read a file of requests, one on each line, for `invoke --batch` and `bench --prompts`.

A line is a line of OpenAI's batch format, a request's body, or a chat message as a JSON string. In
a file that does not begin like JSON, or that is named .txt, each line is a chat message.
"""

import json
from pathlib import Path
from typing import NamedTuple

from worker.deploy import answers
from worker.deploy.answers import Body
from worker.deploy.command import DeployError
from worker.errors import excerpt

_ROUTES_BY_KEY = {"messages": answers.CHAT, "prompt": answers.COMPLETIONS}


class Request(NamedTuple):
    line: int
    custom_id: str
    route: str | None  # None if the body's keys have to choose the route.
    body: Body | str  # Text is a message, whose route and body depend on the model.


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DeployError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise DeployError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read(path: Path, route: str | None = None) -> list[Request]:
    """Return every request of the file, or raise for its first bad line. `route` is the default."""
    text = read_text(path)
    is_json = path.suffix.lower() != ".txt" and text.lstrip()[:1] in ("{", "[", '"')
    is_json = is_json or path.suffix.lower() in (".jsonl", ".json", ".ndjson")
    found: dict[str, Request] = {}
    # `splitlines` would also split at characters that may stand inside a JSON string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            request = _request(json.loads(line) if is_json else line, number, route)
        except json.JSONDecodeError as error:
            raise DeployError(
                f"{path}, line {number}, column {error.colno}: {error.msg}. Write one whole JSON "
                "request on each line, or plain messages in a .txt file."
            ) from None
        except (ValueError, RecursionError) as error:
            raise DeployError(f"{path}, line {number}: {error}") from None
        if (first := found.setdefault(request.custom_id, request)) is not request:
            raise DeployError(
                f"{path}: lines {first.line} and {number} have the same custom_id, "
                f"{excerpt(request.custom_id)}."
            )
    if not found:
        raise DeployError(f"{path} has no request.")
    return list(found.values())


def _request(content: object, number: int, route: str | None) -> Request:
    if isinstance(content, str):
        return Request(number, f"line-{number}", None, content)
    if not isinstance(content, dict):
        raise ValueError("Write one JSON object or string on each line, without a list.")
    body = dict(content)
    custom_id = body.pop("custom_id", f"line-{number}")
    if not isinstance(custom_id, str | int):
        raise ValueError("custom_id must be a string.")
    if "body" in body:
        if str(body.get("method", "POST")).upper() != "POST":
            raise ValueError("method must be POST.")
        route, body = body.get("url") or route, body["body"]
        if not isinstance(body, dict) or not (route is None or answers.is_route(route)):
            raise ValueError("body must be an object, and url a route such as /v1/embeddings.")
    if not body:
        raise ValueError("The request is empty.")
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    if answers.is_streamed(body):
        raise ValueError("A request in a file cannot be streamed; remove `stream`.")
    # Only a plain job has `sampling_params`, which OpenAI's routes would not read.
    if not route and "sampling_params" not in body:
        route = next((path for key, path in _ROUTES_BY_KEY.items() if key in body), None)
    return Request(number, str(custom_id), route, body)
