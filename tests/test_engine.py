"""The worker's parts, used from Python as the manual shows."""

import re
import sys

import pytest

from tests.harness import models
from tests.harness.processes import ROOT, SMALL_ENGINE, Process
from worker.config import table

pytestmark = pytest.mark.engine


def test_the_manuals_lines(reference):
    models.snapshot()
    (lines,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    prompt_ids, _, text = reference("The capital of France is", 8)
    env = SMALL_ENGINE | {"PYTHONPATH": ROOT, "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with Process([sys.executable, "-c", lines], env) as script:
        assert script.wait() == 0
        assert script.stdout == f"{prompt_ids}\n{text}\n"


def test_the_option_table_is_written_under_its_released_name(tmp_path):
    command = [sys.executable, "-m", "worker.survey", tmp_path / "table.json"]
    with Process(command, {}, cwd=ROOT) as survey:
        assert survey.wait() == 0
    assert f'"transformers": "{table.versions()["transformers"]}"' in command[-1].read_text()
