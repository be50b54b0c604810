"""`make package-test`: install outside the checkout, by the commands in docs/install.md."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.models import CHAT_MODEL, answer_of, greedy_job
from tests.harness.processes import ROOT, Process

pytestmark = pytest.mark.timeout(1800)

PROMPT = "The capital of France is"
UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_answers(source, tmp_path, reference):
    def uv(*arguments):
        subprocess.run([UV, "--quiet", *arguments], cwd=tmp_path, check=True)

    location = f"git+file://{ROOT}"  # This installs what is committed.
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        location = next(tmp_path.glob("*.whl")).as_uri()
    uv("venv", "--python", sys.executable, "env")
    overrides = [f"--override={ROOT}/requirements/overrides{kind}.txt" for kind in ("", "-cpu")]
    uv("pip", "install", "--python", "env", *overrides, f"llm-worker[cpu] @ {location}")

    command = tmp_path / "env/bin/llm-worker"
    for flag, text in (("--version", "llm-worker 0."), ("--help", "prepare")):
        with Process([command, flag], {"PYTHONPROFILEIMPORTTIME": 1}) as process:
            assert process.wait() == 0
            assert text in process.stdout
            assert "pydantic" not in process.log
    job = json.dumps({"input": greedy_job(PROMPT)})
    with Process([command, "runpod", "--test_input", job], {"MODEL_NAME": CHAT_MODEL}) as process:
        assert process.wait() == 0
        assert answer_of(json.loads(process.stdout)["output"]) == reference(PROMPT)
