"""Send a chat message, or a request as JSON, to an endpoint."""

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import requests

from worker.deploy import answers, client, invocation, live_prices, worker_log
from worker.deploy.answers import Body, NoAnswer, Refused
from worker.deploy.client import Call, Rent
from worker.deploy.command import DeployError, polls
from worker.deploy.runpod import logs, resources
from worker.deploy.runpod.api import GPUS, Api, Json, Rejected, Unanswered

START_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
DEFAULT_START_SECONDS = 420  # RunPod's limit for a start if RUNPOD_INIT_TIMEOUT is not set.
# Time to find a host and pull the image, which happens before the limit for the start applies.
_PLACEMENT_SECONDS = 1200
_LONGEST_TTL_MS = 7 * 24 * 3600 * 1000
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT")
_SECONDS_BETWEEN_CHECKS = 5
# Under load a wait is normal, and reading the workers' logs would add seconds to a request.
_SECONDS_BEFORE_A_SHARED_CHECK = 60


def add_endpoint(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)


def connect(options: argparse.Namespace) -> "Client":
    api = Api()
    return Client(api, resources.require(api, options.name))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_endpoint(parser)
    invocation.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    invocation.run(connect(options), options)


class Client(client.Client):
    """Calls a queue or load-balancer endpoint, and watches its workers' logs while they start."""

    def __init__(self, api: Api, endpoint: Json) -> None:
        self._api = api
        self._endpoint = endpoint
        self._urls = endpoint["requestUrls"]
        self._starts, self._made_at = worker_log.Starts(), time.time()
        self._http = client.UrlClient(self._urls.get("base", ""), api.session, "RUNPOD_API_KEY")
        self._idle_seconds = endpoint["workers"].get("idleTimeout", 1)
        self._ready_until = self._next_check = 0.0
        self._known_workers: set[str | None] = set()  # Those that have taken one of our jobs.
        self._cancel_urls: set[str] = set()  # One for each job that has not ended.
        given = (endpoint.get("env") or {}).get(START_TIMEOUT, "")
        start = int(given) if given.isdecimal() else DEFAULT_START_SECONDS
        self._wait_seconds = start + _PLACEMENT_SECONDS
        if not endpoint["workers"]["max"]:
            raise DeployError(
                f"{endpoint['name']} may have no workers; RunPod sets that after a week without "
                "requests. Deploy it again with --max-workers."
            )

    def send(
        self, route: str | None, body: Body | None, call: Call | None = None
    ) -> Iterator[bytes]:
        call = call or Call()
        try:
            if "base" in self._urls:
                yield from self._through_load_balancer(route, body, call)
            else:
                yield from self._as_job(_job(route, body), call)
        except Unanswered as error:
            raise NoAnswer(str(error)) from None
        except Rejected as error:
            if error.status in (400, 413, 429):  # These are about this one request.
                raise Refused(str(error), error.status) from None
            raise

    def rent(self) -> Rent | None:
        try:
            catalogue = self._api.listed(GPUS)
            workers = logs.workers_of(self._api, self._endpoint)
        except (Rejected, Unanswered):  # The key may only be allowed to run jobs.
            return None
        prices, gpu = live_prices.of_runpod(catalogue), self._endpoint.get("gpu") or {}
        if not (dearest := max((prices.get(pool, 0) for pool in gpu.get("pools", ())), default=0)):
            return None
        by_card = {card["id"]: prices.get(card["pool"]) for card in catalogue}
        running = [one for one in workers if one["status"] == "RUNNING"]
        now = sum(by_card.get(one.get("gpuTypeId")) or dearest for one in running) or dearest
        most = dearest * self._endpoint["workers"]["max"]
        return Rent(now * gpu["count"], most * gpu["count"], self._idle_seconds)

    def close(self) -> None:
        for url in list(self._cancel_urls):
            self._cancel(url)

    def wait_for_release(self) -> None:
        """Wait until no worker of an earlier version is left, so that the new version answers."""
        self._wait(
            "Replacing the old workers",
            lambda: not any(one["isStale"] for one in logs.workers_of(self._api, self._endpoint)),
        )

    def _as_job(self, job: Body, call: Call) -> Iterator[bytes]:
        """Queue the job and yield its output. A job that has not ended on exit is cancelled."""
        # Limit the job's lifetime. If this program is killed, the job would otherwise keep starting
        # workers for a day.
        ttl = min(self._wait_seconds * 1000 + self._endpoint["timeout"], _LONGEST_TTL_MS)
        state = self._api.call("POST", self._urls["run"], {"policy": {"ttl": ttl}} | job)
        call.id = state["id"]
        urls = {key: url.replace("{job_id}", state["id"]) for key, url in self._urls.items()}
        self._cancel_urls.add(urls["cancel"])

        def has_begun() -> bool:
            state.update(self._api.call("GET", urls["status"]))
            return bool(state["status"] != "IN_QUEUE")

        try:
            known = set(self._known_workers)
            waited = self._wait("Waiting for a worker", has_begun)
            call.cold |= waited > client.COLD_SECONDS and state.get("workerId") not in known
            self._known_workers.add(state.get("workerId"))
            streamed = answers.is_streamed(job)
            for _ in polls(longest_pause=0.25 if streamed else 1):
                if streamed and state["status"] != "FAILED":
                    update = self._api.call("GET", urls["stream"])
                    chunks = update.get("stream") or ()
                    yield from (_as_text(chunk["output"]) for chunk in chunks)
                    if chunks or update["status"] not in _ENDED:
                        continue
                if state["status"] not in _ENDED:
                    state.update(self._api.call("GET", urls["status"]))
                if state["status"] in _ENDED:
                    break
        finally:
            if state["status"] not in _ENDED:
                self._cancel(urls["cancel"])
            self._cancel_urls.discard(urls["cancel"])
        if state["status"] != "COMPLETED":
            raise Refused(state.get("error") or f"The job ended as {state['status']}.")
        if not streamed:
            if not state.get("output"):
                raise NoAnswer(f"RunPod has no output for the job {call.id}.")
            yield from (json.dumps(output).encode() for output in state["output"])

    def _cancel(self, url: str) -> None:
        with contextlib.suppress(DeployError):
            self._api.call("POST", url)

    def _through_load_balancer(
        self, route: str | None, body: Body | None, call: Call
    ) -> Iterator[bytes]:
        def is_ready() -> bool:
            try:  # The load balancer keeps this request waiting while it starts a worker.
                status = self._api.session.get(self._urls["health"], timeout=20).status_code
            except requests.RequestException:
                return False
            if status in (401, 403):
                raise DeployError(f"The endpoint answers {status}. Check RUNPOD_API_KEY.")
            return status == 200

        if time.monotonic() > self._ready_until:
            call.cold |= self._wait("Waiting for a worker", is_ready) > client.COLD_SECONDS
        for part in self._http.send(route, body, call):
            self._ready_until = time.monotonic() + self._idle_seconds
            yield part

    def _wait(self, what: str, is_done: Callable[[], bool]) -> float:
        """Poll `is_done` while showing the workers' states. Return the seconds that it took.

        Raises FailedStart as soon as the workers' logs or states show that waiting will not help.
        Only lines that were logged since the client was made count.
        """
        began = time.monotonic()
        if is_done():
            return time.monotonic() - began
        lines: list[worker_log.Line] = []
        state = "no worker yet"
        first_check = began + (_SECONDS_BEFORE_A_SHARED_CHECK if self.is_shared else 1)
        with self.waiting(what) as show:
            for _ in polls(self._wait_seconds, longest_pause=0.5 if self.is_shared else 2):
                if is_done():
                    return time.monotonic() - began
                if time.monotonic() < max(first_check, self._next_check):
                    continue
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
                new = []
                try:
                    workers = logs.workers_of(self._api, self._endpoint)
                    show(state := _summary(workers))
                    new = [worker for worker in workers if not worker["isStale"]]
                    count, since = worker_log.LAST_LINES, self._made_at
                    lines = logs.last_lines(self._api, self._endpoint, new, count, since) or lines
                except (Rejected, Unanswered) as error:  # The user's request may still succeed.
                    show(str(error))
                self._starts.read(lines)
                if lines and new and all(worker["status"] == "UNHEALTHY" for worker in new):
                    worker_log.say_last(lines)
                    raise worker_log.FailedStart(
                        "Every worker is unhealthy. If no container ran, check --image, --registry "
                        "and --cuda; if the model was still loading, raise --startup-timeout."
                    )
                self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        worker_log.say_last(lines)
        remedy = " RunPod has no such GPU free; choose another with --gpu."
        raise DeployError(
            f"{what} took more than {self._wait_seconds} s: {state}."
            + (remedy if "throttled" in state else "")
        )


def _job(route: str | None, body: Body | None) -> Body:
    """Return the job that stands for a request. A job without a body gets its route."""
    if body is None:
        return {"input": {"openai_route": route}}
    if route:
        return {"input": {"openai_route": route, "openai_input": body}}
    if isinstance(body.get("input"), dict):  # The body is already a complete job.
        stream = {"stream": True} if body.get("stream") else {}
        job = {key: value for key, value in body.items() if key != "stream"}
        return job | {"input": body["input"] | stream}
    return {"input": body}


def _summary(workers: list[Json]) -> str:
    """Count the workers by state, as in "1 initializing, 2 running (old)"."""
    states = [one["status"].lower() + (" (old)" if one["isStale"] else "") for one in workers]
    counts = [f"{states.count(state)} {state}" for state in sorted({*states})]
    return ", ".join(counts) or "no worker yet"


def _as_text(output: Any) -> bytes:
    """Convert a streamed chunk to SSE or JSON Lines.

    A chunk is SSE text, one object, or a list of objects if RAW_OPENAI_OUTPUT is off.
    """
    if isinstance(output, str):
        return output.encode()
    objects = output if isinstance(output, list) else [output]
    return "".join(f"{json.dumps(one)}\n" for one in objects).encode()
