"""What `make demo` runs."""

import re
import sys

import pytest

from tests.harness.processes import ROOT, SMALL_ENGINE, Process

pytestmark = pytest.mark.engine
DEMO = [sys.executable, ROOT / "examples/demo.py"]


def test_it_shows_the_question_the_answer_and_the_start_time_and_no_log():
    with Process(DEMO, SMALL_ENGINE) as demo:
        assert demo.wait() == 0
        rows = r"Model .*\nQuestion +What is the capital of France\?\nAnswer .*Paris.*\n"
        assert re.fullmatch(rows + r"Started in +[\d.]+ s\n", demo.stdout)
        assert all(line.startswith("HuggingFaceTB/") for line in demo.lines)


def test_a_failure_is_its_cause_and_remedy():
    with Process(DEMO, {"MODEL_NAME": "/nowhere"}) as demo:
        assert demo.wait() == 1
        assert demo.lines[-1].startswith("The worker cannot start: /nowhere (MODEL_NAME) is not")
