"""Run a command as a person does, on a terminal."""

import contextlib
import os
import re
import subprocess

from tests.harness.processes import environment


def on_terminal(command, env=None, typed=()):
    """Returns the exit status, and all that was drawn, without colours and cursor moves.

    Each text of `typed` is entered at a prompt that ends in "> ".
    """
    ours, theirs = os.openpty()
    env = environment({"TERM": "xterm", "COLUMNS": 120, "LANG": "C.UTF-8"} | (env or {}))
    drawn, typed = b"", list(typed)
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed.
            while part := os.read(ours, 65536):
                drawn += part
                if typed and drawn.endswith(b"> "):
                    os.write(ours, typed.pop(0).encode())
    os.close(ours)
    return process.returncode, re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", drawn.decode())
