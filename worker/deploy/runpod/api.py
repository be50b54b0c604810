"""A client for RunPod's REST API, with readable errors and retries that create nothing twice."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import requests

from worker import backoff, log, terminal
from worker.config import values
from worker.deploy.command import DeployError

Json = dict[str, Any]

ENDPOINTS = "/v2/serverless"
SECRETS = "/v2/account/secrets"
VOLUMES = "/v2/network-volumes"
GPUS = "/v2/catalog/gpus"
_LIST_KEYS = {ENDPOINTS: "endpoints", SECRETS: "secrets", VOLUMES: "networkVolumes", GPUS: "gpus"}
_RETRIES = 6
_REPEATED_CREATIONS = 2
_LOOKS_FOR_A_CREATION = 4  # Over 17 s on average.
_TIMEOUT_SECONDS = 60
_REMEDIES = {
    401: " Check RUNPOD_API_KEY.",
    403: " Give the key in RUNPOD_API_KEY read and write access.",
}


class Rejected(DeployError):
    """RunPod answered with a 4xx status, so the request had no effect."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Unanswered(DeployError):
    """A 5xx status, an unreadable answer or a lost connection. The request may have had effect."""


class Api:
    def __init__(self, retries: int = _RETRIES) -> None:
        self._retries = retries
        key = values.clean(os.environ.get("RUNPOD_API_KEY", ""))
        if not (key.isascii() and key.isprintable() and key):
            raise DeployError("Set RUNPOD_API_KEY to a key from the console's Settings, API Keys.")
        log.hide(key)
        self._base = os.environ.get("RUNPOD_API_BASE_URL", "https://api.runpod.io").rstrip("/")
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {key}"

    def call(self, method: str, path: str, body: Json | None = None, **options: Any) -> Json:
        """Send a request with a JSON body, and return the JSON of the answer."""
        with self.request(method, path, json=body, **options) as response:
            try:
                return dict(response.json()) if response.content else {}
            except ValueError:
                raise Unanswered(f"RunPod's answer to {method} {path} is not JSON.") from None

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Send a request to an API path or a full URL, and retry after transient failures.

        A POST is retried only after a 429, because after other failures it may have had effect.
        """
        url = self._base + path if path.startswith("/") else path
        options = {"timeout": _TIMEOUT_SECONDS} | options
        pauses = itertools.islice(_pauses(), self._retries)
        while True:
            failure: DeployError
            try:
                response = self.session.request(method, url, **options)
            except requests.RequestException as error:
                if options.get("stream") and isinstance(error, requests.ReadTimeout):
                    raise  # The stream has no data yet. Its reader handles the timeout.
                failure = Unanswered(f"No answer to {method} {url}: {type(error).__name__}.")
                status, retry_after = 0, 0.0
            else:
                if response.ok:
                    return response
                failure, status = _failure(f"{method} {path}", response), response.status_code
                retry_after = backoff.retry_after(response.headers)
            may_retry = status == 429 or (isinstance(failure, Unanswered) and method != "POST")
            if not may_retry or (pause := next(pauses, None)) is None:
                raise failure
            _pause(failure, retry_after or pause)

    def listed(self, path: str, **query: object) -> list[Json]:
        """Return the items of all pages of a collection."""
        items: list[Json] = []
        while True:
            page = self.call("GET", path, params=query)
            items += page[_LIST_KEYS[path]]
            if not (page.get("pagination") or {}).get("hasNextPage"):
                return items
            query["cursor"] = page["pagination"]["nextCursor"]

    def create(self, path: str, body: Json) -> Json:
        """Create a resource. After an unanswered POST, look for its name before trying again.

        RunPod allows duplicate names and has no idempotency key, so a blind retry could create two.
        """
        for _ in range(_REPEATED_CREATIONS):
            try:
                return self.call("POST", path, body)
            except Unanswered as failure:
                terminal.say(f"{failure} Looking whether it took effect.")
            # A request that timed out at RunPod's gateway can take effect some seconds later.
            for pause in itertools.islice(_pauses(), _LOOKS_FOR_A_CREATION):
                time.sleep(pause)
                if made := [item for item in self.listed(path) if item["name"] == body["name"]]:
                    return made[0]
        return self.call("POST", path, body)

    def delete(self, path: str, item: Json) -> None:
        try:
            self.call("DELETE", f"{path}/{item['id']}")
        except Rejected as error:
            if error.status != 404:  # A retry gets 404 if the first attempt did delete the item.
                raise


def _failure(call: str, response: requests.Response) -> DeployError:
    try:
        problem = response.json()
        detail = "; ".join([problem["detail"], *(problem.get("errors") or ())])
    except (ValueError, KeyError, TypeError):
        detail = response.text[:300] or response.reason
    status = response.status_code
    message = f"RunPod answered {call} with {status}: {detail.rstrip('.')}."
    message += _REMEDIES.get(status, "")
    return Unanswered(message) if status >= 500 else Rejected(message, status)


def _pauses() -> Iterator[float]:
    """Yield the seconds to wait before each retry. With jitter they add up to 59 s on average."""
    return itertools.islice(backoff.pauses(first=1.5, longest=32), _RETRIES)


def _pause(failure: DeployError, seconds: float) -> None:
    terminal.say(f"{failure} Trying again in {seconds:.0f} s.")
    time.sleep(seconds)
