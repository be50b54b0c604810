"""Print the workers' logs from either platform, and find in them why a start failed."""

import argparse
import collections
import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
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
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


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
    add, text = parser.add_argument, "of each worker; default: 100, or all with --since or --id"
    add("-n", "--lines", type=whole_number(1, 5000), metavar="N", help=text)
    text = "how long ago, such as 30m, 2h or 7d; or a time, such as 2026-12-01T09:00Z"
    add("--since", type=_unix_time, metavar="TIME", help=text)
    add("--id", help="only the lines of this request: a job's id, the caller's, or an answer's")
    add("-f", "--follow", action="store_true", help="go on until Ctrl-C")


def _unix_time(text: str) -> float:
    """Read a span back from now, or a time in ISO 8601, which is local unless it names a zone."""
    spans = r"(\d{1,9}(?:\.\d+)?) ?([smhdw])(?:ec(?:ond)?|in(?:ute)?|our|ay|eek)?s? ?"
    if re.fullmatch(f"(?:{spans})+", ago := text.strip().lower()) and not ago.endswith("ms"):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(spans, ago))
        return max(time.time() - seconds, 1)
    try:
        return max(datetime.fromisoformat(text.strip().upper()).timestamp(), 1)
    except (ValueError, OverflowError, OSError):
        raise argparse.ArgumentTypeError("give 30m, 2h, 7d or 2026-12-01T09:00Z") from None


def show(
    last: Callable[[int], list[Line]],
    options: argparse.Namespace,
    nothing: str,
    search: Callable[[float, str], list[Line]] = lambda since, word: [],
    gone: str = "",
) -> None:
    """Print the logs, and with --follow keep printing new lines.

    `last(n)` returns the last n lines of each worker. `search(since, word)` returns the lines after
    a Unix time, at least those that hold the word. `nothing` is the message for an empty log,
    and `gone` says which lines the platform does not give.
    """
    since, id = vars(options).get("since"), (vars(options).get("id") or "").strip()
    # The request log writes an id as JSON does. vLLM's id for a sequence adds "-0" to an answer's.
    spellings = "|".join(map(re.escape, (id, json.dumps(id)[1:-1].replace("[", "\\u005b"))))
    wanted = re.compile(rf"(?<!\w)({spellings})(?!\w)" if id else "")
    if since or id:
        newest = {line.source: line for line in (last(1) if options.follow else ())}
        word = max(re.findall(r"[\w.-]*", id, re.ASCII), key=len)
        lines = [line for line in search(since or 1, word) if wanted.search(line.text)]
        groups = itertools.groupby(lines, lambda line: line.source)
        lines = [line for _, group in groups for line in collections.deque(group, options.lines)]
        which = f"with the id {id}" if id else "from that time"
        nothing = f"The log has no line {which}. {gone}".strip()
    else:
        lines = last(options.lines or 100)
        newest = {line.source: line for line in lines}
    if not lines and id and not options.follow:
        raise DeployError(nothing)
    if not lines:
        terminal.say(nothing)
    _print(lines)
    if not options.follow:
        return
    for _ in polls(longest_pause=3):
        for source, group in itertools.groupby(
            last(_LINES_WHILE_FOLLOWING), lambda one: one.source
        ):
            lines = list(group)
            shown = [number for number, line in enumerate(lines, 1) if line == newest.get(source)]
            _print([line for line in lines[max(shown, default=0) :] if wanted.search(line.text)])
            newest[source] = lines[-1]


def _print(lines: Sequence[Line]) -> None:
    for line in lines:
        print(one_line(mask(f"{line.source}  {line.text}")), flush=True)
