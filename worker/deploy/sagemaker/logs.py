"""Print the logs of an endpoint's instances."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import worker_log
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.spec import Options
from worker.deploy.worker_log import Line

_STREAMS_TO_READ = 5
_STREAMS_TO_LIST = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    worker_log.add_arguments(parser)


def execute(options: argparse.Namespace) -> None:
    logs = resources.client("logs", options)
    worker_log.show(
        lambda count: last_lines(logs, options.name, count),
        options,
        _no_log(options.name),
        lambda since, word: _search(logs, options.name, since, word),
    )


def groups(name: str) -> tuple[str, str]:
    """Return the CloudWatch log groups of the endpoint and of its model's component."""
    return f"/aws/sagemaker/Endpoints/{name}", f"/aws/sagemaker/InferenceComponents/{name}"


def say_last(options: Options, since: float) -> None:
    """Print each instance's last log lines after the Unix time `since`, or why there are none."""
    try:
        lines = last_lines(resources.client("logs", options), options.name, since=since)
    except ClientError as error:
        terminal.say(f"The log cannot be read: {error}")
        return
    worker_log.say_last(lines)
    if not lines:
        terminal.say(_no_log(options.name))


def watcher(options: Options, since: float) -> Callable[[], None]:
    """Return a function that reads the log, and raises FailedStart if the worker cannot start."""
    logs, starts = resources.client("logs", options), worker_log.Starts()

    def watch() -> None:
        try:
            lines = last_lines(logs, options.name, since=since)
        except ClientError:  # A deployment works without its log. `say_last` reports the error.
            return
        starts.read(lines)

    return watch


def last_lines(
    logs: Any, name: str, count: int = worker_log.LAST_LINES, since: float = 0
) -> list[Line]:
    """Return up to `count` last lines from each of the endpoint's newest log streams."""
    lines = []
    for group in groups(name):
        try:
            for stream in _newest_streams(logs, group, since):
                lines += _last_of(logs, group, stream, count, since)
        except ClientError as error:
            if resources.error_code(error) != "ResourceNotFoundException":
                raise
    return lines


def _search(logs: Any, name: str, since: float, word: str) -> list[Line]:
    """Return the lines after the Unix time `since` that hold `word`, from every log stream."""
    wanted = {"startTime": int(since * 1000)} | ({"filterPattern": f'"{word}"'} if word else {})
    events = []
    for group in groups(name):
        with contextlib.suppress(logs.exceptions.ResourceNotFoundException):
            pages = logs.get_paginator("filter_log_events").paginate(logGroupName=group, **wanted)
            events += [event for page in pages for event in page["events"]]
    events.sort(key=lambda event: (event["logStreamName"], event["timestamp"]))
    return [
        Line(event["logStreamName"], str(event["timestamp"]), event["message"].rstrip())
        for event in events
    ]


def _newest_streams(logs: Any, group: str, since: float) -> list[str]:
    """Return the names of the newest streams, preferring those that were created after `since`.

    CloudWatch's order by last event is not enough: that time can lag by an hour, and during an
    update the old instances keep writing.
    """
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
    """Return the last `count` lines of a CloudWatch log stream, reading it from its end.

    CloudWatch can return an empty page before the start. It marks the start by repeating its token.
    """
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
