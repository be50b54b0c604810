"""Nothing can prompt, and code that comes with a model runs only when it is trusted."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.harness.models import answer_of, greedy_job
from tests.harness.processes import Process, run_job

pytestmark = pytest.mark.engine

PROMPT = "The capital of quay is"


@contextlib.contextmanager
def stdin(kind):
    if kind == "closed":
        yield {"preexec_fn": lambda: os.close(0)}
        return
    ours, theirs = pty.openpty() if kind == "terminal" else os.pipe()[::-1]
    try:
        yield {"stdin": theirs}
    finally:
        os.close(ours)
        os.close(theirs)


def test_plain_transformers_really_asks_about_this_folder(custom_model):
    script = (
        "import builtins, sys, transformers\n"
        "builtins.input = lambda question: sys.exit(f'input() was called: {question}')\n"
        "transformers.AutoTokenizer.from_pretrained(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, custom_model("harbour")]
    with Process(command, {}, stdin=subprocess.DEVNULL) as process:
        process.wait()
        assert "input() was called" in process.log
        assert "[y/N]" in process.log


@pytest.mark.parametrize(
    ("kind", "model_type", "trust"),
    [
        ("closed", "llama", {"TRUST_REMOTE_CODE": "yes"}),
        ("pipe", "mistral", {"TRUST_REMOTE_CODE": "0", "VLLM_EXTRA_ARGS": "--trust-remote-code"}),
        ("terminal", "harbour", {"HF_MODEL_TRUST_REMOTE_CODE": "True"}),
    ],
)
def test_trusted_code_answers_as_transformers(
    kind, model_type, trust, custom_model, custom_reference, reference
):
    # The tokenizer's code also reads stdin, and loads the config without passing the flag.
    env = {"MODEL_NAME": custom_model(model_type), "MODEL_CODE_LOADS_MORE": "1"} | trust
    with stdin(kind) as options:
        result, log = run_job(env, greedy_job(PROMPT), **options)
    assert answer_of(result["output"]) == custom_reference(PROMPT) != reference(PROMPT)
    assert "[y/N]" not in log


@pytest.mark.parametrize("kind", ["closed", "pipe", "terminal"])
@pytest.mark.parametrize("model_type", ["harbour", "llama", "mistral"])
def test_untrusted_code_is_refused_and_never_runs(kind, model_type, custom_model, tmp_path):
    marker = tmp_path / "ran"
    env = {"MODEL_NAME": custom_model(model_type), "MODEL_CODE_MARKER": marker}
    with stdin(kind) as options:
        result, log = run_job(env | {"PYTHONPROFILEIMPORTTIME": 1}, greedy_job(PROMPT), **options)
    assert "TRUST_REMOTE_CODE" in json.loads(result["error"])["message"]
    assert not marker.exists()
    assert " torch\n" not in log  # It was never imported.
