"""The client of `invoke`, `verify` and `bench`: one way to call the worker's routes anywhere.

    client.add_arguments(parser, arguments)
    endpoint = client.connect(parser.parse_args(arguments))
    endpoint.json("/tokenize", {"prompt": "Hello"})

This module has the client for a URL. Those for RunPod and SageMaker are in each platform's
`invoke` module. Every expected failure is a `DeployError`; the worker's own refusal is a `Refused`.
"""

import abc
import argparse
import contextlib
import importlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import requests

from worker import log, terminal
from worker.config import values
from worker.deploy import answers
from worker.deploy.answers import Body, Refused
from worker.deploy.answers import NoAnswer as NoAnswer
from worker.deploy.command import DeployError

PLATFORMS = ("runpod", "sagemaker")
MOST_CONNECTIONS = 1024
_CONNECT_SECONDS = 30
COLD_SECONDS = 1  # A request that waits longer than this for a new worker counts as a cold start.
_ANSWER_SECONDS = 3660  # A little over the worker's default REQUEST_TIMEOUT.


class Rent(NamedTuple):
    """What an endpoint costs, in US dollars an hour."""

    usd_per_hour: float  # For the workers that run now, and at least for one.
    most_usd_per_hour: float  # For as many workers as it may have.
    idle_seconds: float = 0  # For how long a worker is billed after its last request.


@dataclass
class Call:
    """What the client learns about one request, besides its answer."""

    # The id in the worker's log. On RunPod's queue, the job's id replaces it.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    cold: bool = False  # Whether the request waited for a worker to start.


class Client(abc.ABC):
    """Calls one endpoint. Several threads may share a client."""

    can_stream = True
    is_shared = False  # Set this before threads share the client.

    @abc.abstractmethod
    def send(
        self, route: str | None, body: Body | None, call: Call | None = None
    ) -> Iterator[bytes]:
        """Post `body` to a route, or get the route if `body` is None. Yield the answer in chunks.

        If `route` is None, the worker chooses one by the body's keys.
        """

    def json(self, route: str | None, body: Body | None = None, call: Call | None = None) -> Any:
        """Like `send`, but return the whole answer as parsed JSON."""
        return answers.parsed(b"".join(self.send(route, body, call)))

    def rent(self) -> Rent | None:
        """Return what the endpoint costs, or None if that cannot be found out."""
        return None

    def close(self) -> None:  # noqa: B027
        """Cancel the requests that would go on running after this program has ended."""

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[Callable[[str], None]]:
        """Like `terminal.waiting`, but show nothing while threads share the client."""
        if not self.is_shared:
            with terminal.waiting(what) as show:
                yield show
        else:
            yield lambda state: None


class UrlClient(Client):
    """Calls a server over HTTP, such as `llm-worker serve` or `vllm serve`."""

    def __init__(self, url: str, session: requests.Session, key_variable: str) -> None:
        """`session` sends the API key, which came from the variable `key_variable`."""
        self._url, self._session, self._key_variable = url, session, key_variable
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=MOST_CONNECTIONS))

    def send(
        self, route: str | None, body: Body | None, call: Call | None = None
    ) -> Iterator[bytes]:
        url = self._url + (route or "/invocations")
        try:
            with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else json.dumps(body),
                headers={"Content-Type": "application/json", "X-Request-Id": (call or Call()).id},
                stream=True,
                timeout=(_CONNECT_SECONDS, _ANSWER_SECONDS),
                allow_redirects=False,  # requests would repeat a POST as a GET.
            ) as response:
                if (status := response.status_code) in (401, 403):
                    raise DeployError(f"{url} answers {status}. Check {self._key_variable}.")
                if response.is_redirect:
                    raise DeployError(f"{url} has moved to {response.headers['location']}.")
                if not response.ok:
                    raise Refused(response.text or f"{url}: {status} {response.reason}", status)
                yield from response.iter_content(None)
        except requests.RequestException as error:
            *_, cause = log.causes(error)
            raise NoAnswer(f"No complete answer from {url}: {cause}.") from None


def add_arguments(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    """Add the arguments that name an endpoint: `runpod NAME`, `sagemaker NAME` or `--url URL`.

    `arguments` is the command line after the command. Its first word decides which of the three is
    added, so a command without a platform keeps its positional arguments for itself.
    """
    if arguments and arguments[0] in PLATFORMS:
        parser.add_argument("platform", choices=PLATFORMS, help=argparse.SUPPRESS)
        _module(arguments[0]).add_endpoint(parser)
        parser.set_defaults(url=None)
        return
    text = "a server, such as http://localhost:8080; for a platform, begin with `runpod NAME` or "
    parser.add_argument("--url", help=text + "`sagemaker NAME`")
    text = "the variable that holds the server's API key; default: %(default)s"
    parser.add_argument("--key-variable", metavar="NAME", default="API_KEY", help=text)
    parser.set_defaults(platform=None)


def names_endpoint(options: argparse.Namespace) -> bool:
    return bool(options.platform or options.url is not None)


def connect(options: argparse.Namespace) -> Client:
    """Return the client for the endpoint that the arguments of `add_arguments` name."""
    if options.platform:
        client: Client = _module(options.platform).connect(options)
        return client
    if options.url is None:
        raise DeployError("Name the endpoint: `runpod NAME`, `sagemaker NAME` or `--url URL`.")
    session = requests.Session()
    if key := values.clean(os.environ.get(options.key_variable, "")):
        log.hide(key)
        if not (key.isascii() and key.isprintable()):
            raise DeployError(f"{options.key_variable} holds characters that no API key has.")
        session.headers["Authorization"] = f"Bearer {key}"
    return UrlClient(_base_url(options.url), session, options.key_variable)


def _base_url(given: str) -> str:
    """Return the part of a URL that comes before the routes, such as before `/v1`."""
    url = given.strip().rstrip("/")
    if re.match(r"(localhost|127\.0\.0\.1)\b(?!\.)", url):
        url = f"http://{url}"
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", url, re.IGNORECASE):
        raise DeployError(f"--url {given}: give an address such as http://localhost:8080.")
    return re.sub(r"/v1(/(chat/completions|completions|embeddings|models))?$", "", url)


def _module(platform: str) -> ModuleType:
    return importlib.import_module(f"worker.deploy.{platform}.invoke")
