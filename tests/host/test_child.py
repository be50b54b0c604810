"""A forked child's result, error, death and silence each reach the parent."""

import os
import signal

import pytest

from worker.errors import HostError, ModelError, SettingsError
from worker.host import child


def test_messages_go_both_ways_and_the_result_comes_last():
    def work(parent):
        parent.send("ready")
        return parent.recv() * 2

    doubler = child.fork("Doubling", work)
    assert doubler.receive() == "ready"
    doubler.pipe.send(21)
    assert doubler.receive() == 42


@pytest.mark.parametrize(
    ("raised", "received", "text"),
    [
        (SettingsError("Bad.", "Fix it."), SettingsError, "Bad. Fix it."),
        (KeyError("bug"), ModelError, "Working failed: KeyError: 'bug'"),
        (ConnectionError("reset"), HostError, "Working failed: ConnectionError: reset"),
    ],
)
def test_an_error_is_raised_in_the_parent(raised, received, text):
    def work(_):
        raise raised

    with pytest.raises(received, match=text):
        child.fork("Working", work).receive()


def test_a_child_that_dies_or_hangs_ends_the_wait():
    with pytest.raises(EOFError):
        child.fork("Dying", lambda _: os.kill(os.getpid(), signal.SIGKILL)).receive()
    hung = child.fork("Hanging", lambda _: signal.pause())
    with pytest.raises(TimeoutError):
        hung.receive(0)
    hung.stop()
    assert not hung.process.is_alive()
