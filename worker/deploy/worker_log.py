"""Print the workers' logs from either platform, and find in them why a start failed."""

import argparse
import collections
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from worker import terminal
from worker.deploy.command import DeployError, polls, whole_number
from worker.log import mask, one_line

LAST_LINES = 30
_FAILED_START = re.compile(r"\[llm-worker\] Cannot start: (.*)")
# The worker logs this text when the next start may succeed. Released images do, so it must stay.
_TRANSIENT_FAULT = "[llm-worker] This fault may pass"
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

    def read(self, lines: Sequence[Line]) -> None:
        """Raise FailedStart with the worker's message if these lines show a failed start.

        A failure that the worker calls transient is only printed, until three starts have failed.
        """
        transient = {line.source for line in lines if _TRANSIENT_FAULT in line.text}
        for line in lines:
            if (found := _FAILED_START.search(line.text)) and line not in self._failed:
                self._failed.add(line)
                if line.source not in transient or len(self._failed) >= _MOST_FAILED_STARTS:
                    raise FailedStart(f"The worker cannot start: {found[1]}")
                terminal.say(f"A start failed, and the next may succeed: {found[1]}")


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
