"""Print the logs of an endpoint's instances."""

import argparse
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import worker_log
from worker.deploy.sagemaker import resources
from worker.deploy.worker_log import Line

_STREAMS_TO_READ = 5
_STREAMS_TO_LIST = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    worker_log.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    logs = resources.client("logs", options)
    worker_log.show(
        lambda count: last_lines(logs, options.name, count), options, _no_log(options.name)
    )


def groups(name: str) -> tuple[str, str]:
    return f"/aws/sagemaker/Endpoints/{name}", f"/aws/sagemaker/InferenceComponents/{name}"


def say_last(options: argparse.Namespace, since: float) -> None:
    try:
        lines = last_lines(resources.client("logs", options), options.name, since=since)
    except ClientError as error:
        terminal.say(f"The log cannot be read: {error}")
        return
    worker_log.say_last(lines)
    if not lines:
        terminal.say(_no_log(options.name))


def watcher(options: argparse.Namespace, since: float) -> Callable[[], None]:
    """Gives a function that raises once the log says that the worker cannot start."""
    logs, starts = resources.client("logs", options), worker_log.Starts()

    def watch() -> None:
        try:
            lines = last_lines(logs, options.name, since=since)
        except ClientError:  # The deployment can do without; `say_last` reports it.
            return
        starts.read(lines)

    return watch


def last_lines(
    logs: Any, name: str, count: int = worker_log.LAST_LINES, since: float = 0
) -> list[Line]:
    lines = []
    for group in groups(name):
        try:
            for stream in _newest_streams(logs, group, since):
                lines += _last_of(logs, group, stream, count, since)
        except ClientError as error:
            if resources.error_code(error) != "ResourceNotFoundException":
                raise
    return lines


def _newest_streams(logs: Any, group: str, since: float) -> list[str]:
    """The time of a stream's last event can lag by an hour, and old instances write on."""
    pages = logs.get_paginator("describe_log_streams").paginate(
        logGroupName=group,
        orderBy="LastEventTime",
        descending=True,
        PaginationConfig={"MaxItems": _STREAMS_TO_LIST},
    )
    streams = [stream for page in pages for stream in page["logStreams"]]
    streams = [one for one in streams if one["creationTime"] >= since * 1000] or streams
    streams.sort(key=lambda one: max(one["creationTime"], one.get("lastEventTimestamp", 0)))
    return [stream["logStreamName"] for stream in streams[-_STREAMS_TO_READ:]]


def _last_of(logs: Any, group: str, stream: str, count: int, since: float) -> list[Line]:
    """A page may be empty with more to come. The end is a token that repeats."""
    request = {"logGroupName": group, "logStreamName": stream, "startTime": int(since * 1000)}
    events: list[dict[str, Any]] = []
    while len(events) < count:
        page = logs.get_log_events(**request, limit=count - len(events))
        events = page["events"] + events
        if page["nextBackwardToken"] == request.get("nextToken"):
            break
        request["nextToken"] = page["nextBackwardToken"]
    return [Line(stream, str(event["timestamp"]), event["message"].rstrip()) for event in events]


def _no_log(name: str) -> str:
    return (
        f"{name} has no log in CloudWatch. If the container never ran, check --cuda and the image."
    )
