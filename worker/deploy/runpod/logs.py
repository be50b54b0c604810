"""Print the logs of an endpoint's workers."""

import argparse
import collections
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import requests

from worker.deploy import worker_log
from worker.deploy.runpod import resources
from worker.deploy.runpod.api import ENDPOINTS, Api, Json, Rejected
from worker.deploy.worker_log import Line

# RunPod streams a log without end, and does not mark where the past lines stop. So a read ends
# after a silence of _QUIET_SECONDS or at a line from after its start. A read of the last lines also
# ends after _LONGEST_READ_SECONDS in all.
_QUIET_SECONDS = 2
_LONGEST_READ_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    worker_log.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    api = Api()
    endpoint = resources.require(api, options.name)

    def read(count: int | None, since: float = 0) -> list[Line]:
        return last_lines(api, endpoint, workers_of(api, endpoint), count, since)

    gone = "RunPod lists no worker that was scaled away; its console has their logs."
    nothing = f"{options.name} has no worker with a log. {gone}"
    worker_log.show(read, options, nothing, lambda since, _: read(None, since), gone)


def workers_of(api: Api, endpoint: Json) -> list[Json]:
    return list(api.call("GET", f"{ENDPOINTS}/{endpoint['id']}/workers")["workers"])


def last_lines(
    api: Api, endpoint: Json, workers: list[Json], count: int | None, since: float = 0
) -> list[Line]:
    """Return the last `count` lines, or all, of each worker after the Unix time `since`."""

    def read(worker: Json) -> list[Line]:
        path = f"{ENDPOINTS}/{endpoint['id']}/workers/{worker['id']}/logs"
        try:
            return _read(api, path, worker["id"], count, since)
        except Rejected as error:
            if error.status != 404:  # 404 means that the worker was removed after it was listed.
                raise
            return []

    placed = [worker for worker in workers if worker["status"] != "THROTTLED"]
    with ThreadPoolExecutor(8) as pool:
        return [line for lines in pool.map(read, placed) for line in lines]


def _read(api: Api, path: str, worker: str, count: int | None, since: float) -> list[Line]:
    # With `since`, RunPod ignores `tail`.
    query: Json = {"tail": count or 5000}
    query |= {"since": datetime.fromtimestamp(since, UTC).isoformat()} if since else {}
    lines = collections.deque[Line](maxlen=count if since else None)
    began, deadline = time.time(), time.monotonic() + _LONGEST_READ_SECONDS
    with (
        contextlib.suppress(requests.RequestException),
        api.request("GET", path, params=query, stream=True, timeout=(30, _QUIET_SECONDS)) as events,
    ):
        for text in events.iter_lines():
            if line := _line(worker, text):
                lines.append(line)
                if not count and _is_after(line, began + 1):
                    break
            if count and time.monotonic() > deadline:
                break
    return list(lines)


def _line(worker: str, text: bytes) -> Line | None:
    """Read one line of the event stream. Returns None unless it holds a whole event's data."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if text.startswith(b"data:"):
            event = json.loads(text[5:])
            return Line(worker, str(event["ts"]), str(event["line"]).rstrip())
    return None


def _is_after(line: Line, unix_time: float) -> bool:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(line.time).timestamp() > unix_time
    return False
