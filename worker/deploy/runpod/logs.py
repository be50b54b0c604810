"""Print the logs of an endpoint's workers."""

import argparse
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from worker.deploy import worker_log
from worker.deploy.runpod import resources
from worker.deploy.runpod.api import ENDPOINTS, Api, Json, Rejected
from worker.deploy.worker_log import Line

# RunPod streams a log without end, and does not mark where the past lines stop. So a read ends
# after a silence of _QUIET_SECONDS, or after _LONGEST_READ_SECONDS in all.
_QUIET_SECONDS = 2
_LONGEST_READ_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    worker_log.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    api = Api()
    endpoint = resources.require(api, options.name)
    worker_log.show(
        lambda count: last_lines(api, endpoint, workers_of(api, endpoint), count),
        options,
        f"{options.name} has no worker with a log. RunPod lists none that was scaled away.",
    )


def workers_of(api: Api, endpoint: Json) -> list[Json]:
    return list(api.call("GET", f"{ENDPOINTS}/{endpoint['id']}/workers")["workers"])


def last_lines(api: Api, endpoint: Json, workers: list[Json], count: int) -> list[Line]:
    """Return the last `count` log lines of each of these workers that has a host."""

    def read(worker: Json) -> list[Line]:
        path = f"{ENDPOINTS}/{endpoint['id']}/workers/{worker['id']}/logs"
        try:
            return _read(api, path, worker["id"], count)
        except Rejected as error:
            if error.status != 404:  # 404 means that the worker was removed after it was listed.
                raise
            return []

    placed = [worker for worker in workers if worker["status"] != "THROTTLED"]
    with ThreadPoolExecutor(8) as pool:
        return [line for lines in pool.map(read, placed) for line in lines]


def _read(api: Api, path: str, worker: str, count: int) -> list[Line]:
    lines = []
    options = {"params": {"tail": count}, "stream": True, "timeout": (30, _QUIET_SECONDS)}
    with (
        contextlib.suppress(requests.RequestException),
        api.request("GET", path, **options) as response,
    ):
        deadline = time.monotonic() + _LONGEST_READ_SECONDS
        for text in response.iter_lines():
            if text.startswith(b"data:"):
                event = json.loads(text[5:])
                lines.append(Line(worker, event["ts"], event["line"].rstrip()))
            if time.monotonic() > deadline:
                break
    return lines
