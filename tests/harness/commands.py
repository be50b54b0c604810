"""Run the commands that manage endpoints."""

import contextlib
import io
import re
import runpy
import sys
from typing import NamedTuple

import pytest

from tests.harness.processes import ROOT

ECR_IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/llm-worker:1"
IMAGE_AND_ROLE = ["--image", ECR_IMAGE, "--role", "arn:aws:iam::123456789012:role/sagemaker"]
# `llm-worker`, as the base install has it.
BASE_INSTALL = [
    sys.executable,
    "-c",
    "import sys; sys.modules.update(dict.fromkeys('torch vllm transformers peft numpy'.split()))\n"
    "from worker.cli import main; main()",
]


class Result(NamedTuple):
    error: object
    stdout: str
    stderr: str

    @property
    def all(self):
        return f"{self.stdout}{self.stderr}{self.error or ''}"


def run(*arguments):
    """`llm-worker`, or a script of `sagemaker/`, in this process."""
    from worker import cli

    arguments, error = list(map(str, arguments)), None
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            if arguments[0].endswith(".py"):
                patch.syspath_prepend(ROOT / "sagemaker")
                patch.setattr(sys, "argv", arguments)
                runpy.run_path(str(ROOT / "sagemaker" / arguments[0]), run_name="__main__")
            else:
                cli.main(arguments)
        except SystemExit as exit:
            error = exit.code or None
    return Result(error, stdout.getvalue(), stderr.getvalue())


def run_snippet(printed):
    """Run the client code that `deploy` ended with. Returns what that prints."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        exec(re.search(r"^import .*", printed, re.S | re.M)[0], {})
    return stdout.getvalue()
