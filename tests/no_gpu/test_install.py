"""The stand-in runs the vLLM that the image ships, and stays out of a process that declines it."""

import re
import sys

import pytest

from tests.harness.processes import ROOT, Process

_SCRIPT = """
import os, sys
early = [name for name in ("torch", "triton", "vllm") if name in sys.modules]
import triton
print(early, os.environ["VLLM_TARGET_DEVICE"], triton.knobs.runtime.interpret)
"""


def test_the_pinned_wheel_is_the_one_that_the_image_ships():
    (shipped,) = re.findall(r"^ARG VLLM_VERSION=(.*)", (ROOT / "Dockerfile").read_text(), re.M)
    pinned = re.findall(r"^vllm==(\S*)", (ROOT / "requirements/official.txt").read_text(), re.M)
    assert pinned == [shipped], "Run `make pins`."


@pytest.mark.skipif("no_gpu" not in sys.modules, reason="Needs ENGINE=official.")
@pytest.mark.parametrize(("device", "expected"), [(None, "[] cpu True"), ("cuda", "[] cuda False")])
def test_a_new_python_has_the_stand_in_unless_it_asks_for_cuda(device, expected):
    with Process([sys.executable, "-c", _SCRIPT], {"VLLM_TARGET_DEVICE": device}) as process:
        assert process.wait() == 0
        assert process.stdout.strip() == expected
