"""The same events on a terminal and in a pipe."""

import re
import subprocess
import sys

from tests.harness.pseudo_terminal import on_terminal

SCRIPT = """
from worker import log
from worker.host import terminal
log.configure()
log.hide("hf_secret")
terminal._SECONDS_BETWEEN_LINES = 0
with terminal.progress("Downloading [a]", 2**31) as advance:
    advance(2**30)
    log.logger.warning("Meanwhile")
    advance(2**30)
with terminal.waiting("Waiting") as show:
    for state in ("Creating", "Creating", "Failed: hf_secret"):
        show(state)
log.logger.warning("Afterwards")
terminal.table([("L4", "[bold]a\\nb"), ("H100", "hf_secret")], ("GPU", "Note"))
"""
COMMAND = [sys.executable, "-c", SCRIPT]


def test_a_pipe_gets_one_line_for_each_event():
    done = subprocess.run(COMMAND, capture_output=True, text=True, check=True)
    assert done.stdout == "GPU   Note\nL4    [bold]a\\nb\nH100  ***\n"
    assert [re.sub(r".*\[llm-worker\] | \(\d+ s\)", "", x) for x in done.stderr.splitlines()] == [
        "Downloading [a]: 1.00 GiB of 2.00 GiB.",
        "Meanwhile",
        "Downloading [a]: 2.00 GiB of 2.00 GiB.",
        "Waiting: Creating",
        "Waiting: Failed: ***",
        "Afterwards",
    ]


def test_a_terminal_gets_bars_and_a_table():
    status, screen = on_terminal(COMMAND)
    assert status == 0
    assert re.search(r"Downloading \[a\] ━+ 2.0/2.0 GiB", screen)
    assert re.search(r"Waiting ━+ \d:\d\d:\d\d Failed: \*\*\*", screen)
    assert re.search(r"[\r\n]WARNING [^━]* Meanwhile\r\n", screen)
    assert "Afterwards" in screen
    assert re.search(r"GPU +Note\s+─+\s+L4 +\[bold\]a\\nb", screen)
    assert "hf_secret" not in screen
