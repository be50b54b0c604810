"""Helpers for all endpoint commands: error exits, polling, and the list of created resources."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator

from worker import terminal
from worker.errors import StartupError
from worker.log import mask, one_line


class DeployError(Exception):
    """A failure that the user can act on. The command prints the message without a traceback."""


@contextlib.contextmanager
def ending_in_one_line(*errors: type[Exception]) -> Iterator[None]:
    """Exit with a one-line message on a DeployError, a StartupError or one of `errors`."""
    # Treat these like Ctrl-C, so that a cancelled CI job or a closed terminal also lists what is
    # left. Windows has no SIGHUP, and `nohup` ignores it.
    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    stops = [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    expected: tuple[type[Exception], ...] = (DeployError, StartupError, *errors)
    try:
        yield
    except expected as error:
        sys.exit(f"Error: {one_line(mask(str(error)))}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def polls(seconds: float = float("inf"), longest_pause: float = 10) -> Iterator[None]:
    """Drive a polling loop: yield at once, then after growing pauses until `seconds` are over."""
    deadline, pause = time.monotonic() + seconds, 0.1
    yield
    while (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, remaining))
        pause = min(pause * 1.3, longest_pause)
        yield


@contextlib.contextmanager
def saying_what_is_left(delete_command: str) -> Iterator[list[str]]:
    """Yield a list for the resources that exist in the account, and print it on any exit."""
    left: list[str] = []
    try:
        yield left
    finally:
        if left:
            terminal.say(f"Left in your account: {', '.join(left)}.")
            terminal.say(f"To remove the endpoint and all of it: {delete_command}")


@contextlib.contextmanager
def creating(what: str, left: list[str], refusal: type[Exception]) -> Iterator[None]:
    """Add the resource `what` to `left`, and remove it again if the block raises `refusal`.

    After any other error the entry stays, because an interrupted call may have had effect.
    """
    left.append(what)
    try:
        yield
    except refusal:
        left.remove(what)
        raise


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """Return an argparse `type` that accepts the integers from `least` to `most`."""

    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= (most or int(text)):
            return int(text)
        span = f"from {least} to {most}" if most else f"from {least} up"
        raise argparse.ArgumentTypeError(f"give a whole number {span}")

    return parse
