"""RunPod's REST API: its errors as messages, and repeats that create nothing twice."""

import os
import time
from typing import Any

import requests

from worker import log, terminal
from worker.config import values
from worker.deploy.command import DeployError

Json = dict[str, Any]

ENDPOINTS = "/v2/serverless"
SECRETS = "/v2/account/secrets"
VOLUMES = "/v2/network-volumes"
GPUS = "/v2/catalog/gpus"
_LIST_KEYS = {ENDPOINTS: "endpoints", SECRETS: "secrets", VOLUMES: "networkVolumes", GPUS: "gpus"}
_PAUSES = (1, 2, 4, 8, 15, 30)
_TIMEOUT_SECONDS = 60
_REMEDIES = {
    401: " Check RUNPOD_API_KEY.",
    403: " Give the key in RUNPOD_API_KEY read and write access.",
}


class Rejected(DeployError):
    """RunPod did not do it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Unanswered(DeployError):
    """A 5xx or a lost connection: RunPod may have done it."""


class Api:
    def __init__(self) -> None:
        key = values.clean(os.environ.get("RUNPOD_API_KEY", ""))
        if not (key.isascii() and key.isprintable() and key):
            raise DeployError("Set RUNPOD_API_KEY to a key from the console's Settings, API Keys.")
        log.hide(key)
        self._base = os.environ.get("RUNPOD_API_BASE_URL", "https://api.runpod.io").rstrip("/")
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {key}"

    def call(self, method: str, path: str, body: Json | None = None, **options: Any) -> Json:
        with self.request(method, path, json=body, **options) as response:
            try:
                return dict(response.json()) if response.content else {}
            except ValueError:
                raise Unanswered(f"RunPod's answer to {method} {path} is not JSON.") from None

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """`path` may be a whole URL. A POST is repeated only after a 429."""
        url = self._base + path if path.startswith("/") else path
        options.setdefault("timeout", _TIMEOUT_SECONDS)
        pauses = iter(_PAUSES)
        while True:
            failure: DeployError
            try:
                response = self.session.request(method, url, **options)
            except requests.RequestException as error:
                if options.get("stream") and isinstance(error, requests.ReadTimeout):
                    raise  # A stream with nothing to say yet.
                failure = Unanswered(f"No answer to {method} {url}: {type(error).__name__}.")
                status, asked_pause = 0, ""
            else:
                if response.ok:
                    return response
                failure, status = _failure(f"{method} {path}", response), response.status_code
                asked_pause = response.headers.get("Retry-After", "")
            may_repeat = status == 429 or (isinstance(failure, Unanswered) and method != "POST")
            if not may_repeat or (pause := next(pauses, None)) is None:
                raise failure
            _pause(failure, int(asked_pause) if asked_pause.isdecimal() else pause)

    def listed(self, path: str, **query: object) -> list[Json]:
        items: list[Json] = []
        while True:
            page = self.call("GET", path, params=query)
            items += page[_LIST_KEYS[path]]
            if not (page.get("pagination") or {}).get("hasNextPage"):
                return items
            query["cursor"] = page["pagination"]["nextCursor"]

    def create(self, path: str, body: Json) -> Json:
        """Names may repeat and there is no idempotency key, so look before trying again."""
        for pause in _PAUSES:
            try:
                return self.call("POST", path, body)
            except Unanswered as failure:
                _pause(failure, pause)
            if made := [item for item in self.listed(path) if item["name"] == body["name"]]:
                return made[0]
        return self.call("POST", path, body)

    def delete(self, path: str, item: Json) -> None:
        try:
            self.call("DELETE", f"{path}/{item['id']}")
        except Rejected as error:
            if error.status != 404:  # A repeated call finds it gone.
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


def _pause(failure: DeployError, seconds: int) -> None:
    terminal.say(f"{failure} Trying again in {seconds} s.")
    time.sleep(seconds)
