"""The workers' logs as either platform returns them: print them, and find why a start failed."""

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
_MAY_PASS = "[llm-worker] This fault may pass"
_MOST_FAILED_STARTS = 3
_LINES_WHILE_FOLLOWING = 2000


class Line(NamedTuple):
    source: str  # A worker, or a log stream.
    time: str
    text: str


class FailedStart(DeployError):
    pass


class Starts:
    """Watches the logs while the platform, which restarts a failed worker, still says "wait"."""

    def __init__(self) -> None:
        self._failed: set[Line] = set()

    def read(self, lines: Sequence[Line]) -> None:
        """Raise the worker's own cause and remedy once another start is not worth waiting for."""
        passing = {line.source for line in lines if _MAY_PASS in line.text}
        for line in lines:
            if (found := _FAILED_START.search(line.text)) and line not in self._failed:
                self._failed.add(line)
                if line.source not in passing or len(self._failed) >= _MOST_FAILED_STARTS:
                    raise FailedStart(f"The worker cannot start: {found[1]}")
                terminal.say(f"A start failed, and the next may succeed: {found[1]}")


def say_last(lines: Sequence[Line]) -> None:
    for source, own in itertools.groupby(lines, lambda line: line.source):
        terminal.say(f"The last lines of {source}:")
        for line in collections.deque(own, LAST_LINES):
            terminal.say(f"  {line.text}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--lines",
        type=whole_number(1, 5000),
        default=100,
        help="of each worker; default: %(default)s",
    )
    parser.add_argument("-f", "--follow", action="store_true", help="go on until Ctrl-C")


def show(last: Callable[[int], list[Line]], options: argparse.Namespace, nothing: str) -> None:
    """`last` gives so many lines of each worker."""
    if not (lines := last(options.lines)):
        terminal.say(nothing)
    _print(lines)
    if not options.follow:
        return
    newest = {line.source: line for line in lines}
    for _ in polls(longest_pause=3):
        for source, own in itertools.groupby(last(_LINES_WHILE_FOLLOWING), lambda one: one.source):
            lines = list(own)
            shown = [number for number, line in enumerate(lines, 1) if line == newest.get(source)]
            _print(lines[max(shown, default=0) :])
            newest[source] = lines[-1]


def _print(lines: Sequence[Line]) -> None:
    for line in lines:
        print(one_line(mask(f"{line.source}  {line.text}")), flush=True)
