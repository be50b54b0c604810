"""Print the workers' logs from either platform, and find in them why a start failed."""

import argparse
import collections
import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from worker import terminal
from worker.deploy.command import DeployError, polls, whole_number
from worker.log import mask, one_line

LAST_LINES = 30
# Each pattern must match from a line's start. A caller's text, such as a request's id, can stand in
# the middle of a line, but never at its start.
_FAILED_START = re.compile(r'\{"event": "start_failed", "format": \d+, .*\}')
# Images of earlier releases log a failed start only as text, in one or two lines.
_OUR_LINE = r"(?:[A-Z]+ [\d-]+ [\d:,]+ )?\[llm-worker\] "
_FAILED_START_AS_TEXT = re.compile(_OUR_LINE + "Cannot start: (.*)")
_TRANSIENT_FAULT = re.compile(_OUR_LINE + "This fault may pass")
# RunPod's lines about a container that does not run. The worker's status stays "initializing".
_HOST_ERROR = re.compile(
    r"(?i)(error|failed to) (pull|creat|start)\w* (image|container)|exec \S+: "
)
_HOST_REMEDIES = {
    "unauthorized|denied": "Make the image public, or give --registry.",
    "exec format|no matching manifest": "Build the image with --platform linux/amd64.",
    "manifest unknown|manifest for .* not found": "Push the image, or correct --image.",
    "unsatisfied condition": "The host's driver is too old for the image; check --cuda.",
}
_MOST_FAILED_STARTS = 3
_LINES_WHILE_FOLLOWING = 2000


class Line(NamedTuple):
    source: str  # A worker, or a log stream.
    time: str
    text: str


class FailedStart(DeployError):
    """The workers' logs or states show that the worker cannot start."""


class Starts:
    """Finds failed starts in the logs.

    The platforms restart a failed worker and keep reporting that the endpoint is starting, so the
    log shows a failure much earlier than the status does.
    """

    def __init__(self) -> None:
        self._failed: set[Line] = set()
        self._host_errors: set[str] = set()

    def read(self, lines: Sequence[Line]) -> None:
        """Raise FailedStart with the cause if these lines show a failed start.

        A failure that the worker calls transient is only printed, until three starts have failed.
        """
        for line, cause, transient in _failed_starts(lines):
            if line not in self._failed:
                self._failed.add(line)
                if not transient or len(self._failed) >= _MOST_FAILED_STARTS:
                    raise FailedStart(f"The worker cannot start: {cause}")
                terminal.say(f"A start failed, and the next may succeed: {cause}")
        for text in (line.text for line in lines if _HOST_ERROR.match(line.text)):
            for pattern, remedy in _HOST_REMEDIES.items():
                if re.search(pattern, text, re.IGNORECASE) and "pending" not in text:
                    raise FailedStart(f"The container cannot start: {text.rstrip('.')}. {remedy}")
            if text not in self._host_errors:
                self._host_errors.add(text)
                terminal.say(f"The host says: {text}")


def _failed_starts(lines: Sequence[Line]) -> Iterator[tuple[Line, str, bool]]:
    """Yield each line that reports a failed start, with the cause and whether it is transient."""
    structured = set()
    transient = {line.source for line in lines if _TRANSIENT_FAULT.match(line.text)}
    for line in lines:
        if _FAILED_START.fullmatch(line.text):
            with contextlib.suppress(ValueError, KeyError):
                event = json.loads(line.text)
                yield line, event["cause"], event["transient"]
                structured.add(line.source)
        elif line.source not in structured and (found := _FAILED_START_AS_TEXT.match(line.text)):
            yield line, found[1], line.source in transient


def say_last(lines: Sequence[Line]) -> None:
    """Print the last lines of each worker to stderr."""
    for source, group in itertools.groupby(lines, lambda line: line.source):
        terminal.say(f"The last lines of {source}:")
        for line in collections.deque(group, LAST_LINES):
            terminal.say(f"  {line.text}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, text = parser.add_argument, "of each worker; default: %(default)s"
    add("-n", "--lines", type=whole_number(1, 5000), default=100, help=text)
    add("-f", "--follow", action="store_true", help="go on until Ctrl-C")


def show(last: Callable[[int], list[Line]], options: argparse.Namespace, nothing: str) -> None:
    """Print the logs, and with --follow keep printing new lines.

    `last(n)` returns the last n lines of each worker. `nothing` is the message for an empty log.
    """
    if not (lines := last(options.lines)):
        terminal.say(nothing)
    _print(lines)
    if not options.follow:
        return
    newest = {line.source: line for line in lines}
    for _ in polls(longest_pause=3):
        for source, group in itertools.groupby(
            last(_LINES_WHILE_FOLLOWING), lambda one: one.source
        ):
            lines = list(group)
            shown = [number for number, line in enumerate(lines, 1) if line == newest.get(source)]
            _print(lines[max(shown, default=0) :])
            newest[source] = lines[-1]


def _print(lines: Sequence[Line]) -> None:
    for line in lines:
        print(one_line(mask(f"{line.source}  {line.text}")), flush=True)
