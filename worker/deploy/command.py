"""What every command here shares: how it fails, waits, and says what it has made."""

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
    pass


@contextlib.contextmanager
def ending_in_one_line(*errors: type[Exception]) -> Iterator[None]:
    """End the program with the message of our own errors and of these, not with a traceback."""
    # A CI runner cancels with SIGTERM, and its log should also say what is left.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    expected: tuple[type[Exception], ...] = (DeployError, StartupError, *errors)
    try:
        yield
    except expected as error:
        sys.exit(f"Error: {one_line(mask(str(error)))}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    finally:
        signal.signal(signal.SIGTERM, previous)


def polls(seconds: float = float("inf"), longest_pause: float = 10) -> Iterator[None]:
    """Yields at once, and then ever more slowly until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.1
    yield
    while (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, remaining))
        pause = min(pause * 1.3, longest_pause)
        yield


@contextlib.contextmanager
def saying_what_is_left(delete_command: str) -> Iterator[list[str]]:
    """Gives the list of what stands in the account, and prints it however the command ends."""
    left: list[str] = []
    try:
        yield left
    finally:
        if left:
            terminal.say(f"Left in your account: {', '.join(left)}.")
            terminal.say(f"To remove the endpoint and all of it: {delete_command}")


@contextlib.contextmanager
def creating(what: str, left: list[str], refusal: type[Exception]) -> Iterator[None]:
    """A call that was interrupted may have taken effect, so only a refusal leaves nothing."""
    left.append(what)
    try:
        yield
    except refusal:
        left.remove(what)
        raise


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """A `type` for argparse."""

    def parse(text: str) -> int:
        if text.isdecimal() and least <= int(text) <= (most or int(text)):
            return int(text)
        span = f"from {least} to {most}" if most else f"from {least} up"
        raise argparse.ArgumentTypeError(f"give a whole number {span}")

    return parse
