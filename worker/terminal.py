"""Output for people: progress bars and tables on a terminal, and plain lines in a pipe or a log.

Progress goes to stderr, so that stdout holds a command's result alone. Secrets are masked.
"""

import contextlib
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TextIO

from worker.errors import gib
from worker.log import logger, mask, one_line

if TYPE_CHECKING:
    from rich.progress import ProgressColumn

_SECONDS_BETWEEN_LINES = 5


def say(text: str) -> None:
    print(_shown(text), file=sys.stderr, flush=True)


def as_text(text: str) -> str:
    """Escape the control characters of text from elsewhere, except line feeds and tabs."""
    return "\n".join(map(one_line, text.replace("\r\n", "\n").split("\n")))


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Run a command that may print any text. It ends quietly if a pipe's reader leaves early."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


def table(
    rows: Sequence[Sequence[object]], header: Sequence[str] = (), *, file: TextIO | None = None
) -> None:
    """Print a table, to stdout unless `file` is given. Long rows wrap only on a terminal."""
    file = file or sys.stdout
    if not file.isatty():
        print(columns([header, *rows] if header else rows), file=file, flush=True)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for number, title in enumerate(header or [""] * max(map(len, rows), default=0)):
        grid.add_column(Text(title), overflow="fold", style="" if number else "bold")
    for row in rows:
        grid.add_row(*(Text(_shown(cell)) for cell in row))
    Console(file=file).print(grid)


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Format rows as plain text in aligned columns. All rows need the same number of cells."""
    cells = [[_shown(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextlib.contextmanager
def progress(what: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Show progress towards `total`. Yields a thread-safe function that adds to the amount done."""
    if sys.stderr.isatty():
        from rich import progress as parts

        in_bytes = parts.DownloadColumn(binary_units=True)
        count = in_bytes if unit == "bytes" else parts.MofNCompleteColumn()
        with _bar(what, total, count, parts.TimeRemainingColumn()) as (advance, _):
            yield advance
        return
    amount: Callable[[int], str] = gib if unit == "bytes" else lambda count: f"{count} {unit}"
    lock = threading.Lock()
    reported, done = time.monotonic(), 0

    def log_now_and_then(count: int) -> None:
        nonlocal done, reported
        with lock:
            done += count
            if time.monotonic() - reported >= _SECONDS_BETWEEN_LINES:
                reported = time.monotonic()
                logger.info("%s: %s of %s.", what, amount(done), amount(total))

    yield log_now_and_then


@contextlib.contextmanager
def waiting(what: str) -> Iterator[Callable[[str], None]]:
    """Show a wait of unknown length. Yields a function that sets the state to show."""
    if sys.stderr.isatty():
        from rich.progress import TimeElapsedColumn

        with _bar(what, None, TimeElapsedColumn()) as (_, show_state):
            yield show_state
        return
    began, last = time.monotonic(), None

    def say_if_new(state: str) -> None:
        nonlocal last
        if state != last:
            last = state
            say(f"{what}: {state} ({time.monotonic() - began:.0f} s)")

    yield say_if_new


@contextlib.contextmanager
def _bar(
    what: str, total: int | None, *figures: "ProgressColumn"
) -> Iterator[tuple[Callable[[int], None], Callable[[str], None]]]:
    """Draw a bar. Yields two functions: one advances it, the other sets the text after it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        *figures,
        TextColumn("{task.fields[state]}", markup=False, table_column=Column(overflow="fold")),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(_shown(what), total=total, state="")
    handlers = [one for one in logger.handlers if type(one) is logging.StreamHandler]
    streams = [handler.stream for handler in handlers]
    try:
        with bar:
            # rich hides the cursor. Show it now, because a killed process could not restore it.
            bar.console.show_cursor(True)
            # Log to the sys.stderr that rich has installed, which prints above the bar.
            for handler in handlers:
                handler.setStream(sys.stderr)
            yield partial(bar.advance, task), lambda state: bar.update(task, state=_shown(state))
    finally:
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream)


def _shown(value: object) -> str:
    return one_line(mask(str(value)))
