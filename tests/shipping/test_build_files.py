"""The build's files and the workflows, as far as they can be run without building an image."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.harness.processes import ROOT
from tests.shipping import shipped
from worker.config import table


def jobs(workflow):
    return yaml.safe_load((ROOT / ".github/workflows" / workflow).read_text())["jobs"]


def write_program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(script, folder, programs, **variables):
    env = {"PATH": f"{programs}:{os.environ['PATH']}"} | variables
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=env, check=True)


def test_the_newest_supported_release_is_the_one_in_the_image():
    assert table.SUPPORTED_VLLM[1] == tuple(map(int, shipped.VLLM_VERSION.split(".")[:2]))


def test_a_build_on_any_machine_takes_the_amd64_base():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert re.findall(r"^FROM (\S+)", dockerfile, re.M) == ["--platform=${PLATFORM}"]
    assert "\nARG PLATFORM=linux/amd64\n" in dockerfile
    (service,) = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values()
    assert service["platform"] == "linux/amd64"


@pytest.mark.parametrize(
    ("packages", "downloads"),
    [("python cubin jit_cache", False), ("python cubin", True), ("python", True), ("", False)],
)
def test_flashinfers_kernels_are_downloaded_only_if_missing(tmp_path, packages, downloads):
    for name in packages.split():
        (folder := tmp_path / f"flashinfer_{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: flashinfer_{name}\nVersion: 1\n")
    write_program(tmp_path / "bin/python3", f'exec {sys.executable} -S "$@"')
    write_program(tmp_path / "bin/vllm", 'touch "$1"')
    script = f"bash {ROOT}/docker/kernels.sh"
    run_script(script, tmp_path, tmp_path / "bin", PYTHONPATH=str(tmp_path))
    assert (tmp_path / "download-kernels").exists() == downloads


def test_an_image_is_pushed_only_after_ci_and_its_own_tests():
    workflow = jobs("image.yml")
    assert workflow[workflow["image"]["needs"]]["uses"].endswith("/ci.yml")
    assert {"run": "bash .ci/run"} in jobs("ci.yml")["ci"]["steps"]
    scripts = "\n".join(step.get("run", "") for step in workflow["image"]["steps"])
    order = ["docker buildx build", "make image-test", "docker push"]
    assert re.findall("|".join([*order, "--push", "push=true"]), scripts) == order


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_ci_covers_every_release_from_the_oldest_to_those_of_the_images(tmp_path):
    script = jobs("ci.yml")["supported"]["steps"][-1]["run"]
    run_script(script, ROOT, tmp_path, GITHUB_OUTPUT=str(tmp_path / "output"))
    matrix = json.loads((tmp_path / "output").read_text().removeprefix("matrix="))
    minors = sorted({int(version.split(".")[1]) for version in matrix["vllm"]})
    assert minors == list(range(32, minors[-1] + 1))
    for image in jobs("image.yml")["image"]["strategy"]["matrix"]["include"]:
        assert (image["vllm"] or shipped.VLLM_VERSION) in matrix["vllm"]
    assert "3.14" in matrix["python"]  # vLLM's image has this Python.


def test_the_weekly_run_takes_a_release_that_is_not_supported_yet(tmp_path):
    write_program(tmp_path / "bin/pip", "printf 'vllm (1.2.3)\\nAvailable versions: 1.2.3, 1.2\\n'")
    write_program(tmp_path / "bin/make", 'echo "$@" >made')
    (tmp_path / "requirements").mkdir()
    script = jobs("newest-vllm.yml")["contract"]["steps"][-1]["run"]
    run_script(script, tmp_path, tmp_path / "bin", GITHUB_STEP_SUMMARY=os.devnull)
    assert (tmp_path / "made").read_text() == "contract VLLM_VERSIONS=1.2.3\n"
    assert (tmp_path / "requirements/overrides.txt").read_text() == "vllm==1.2.3\n"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_finds_no_fault():
    assert subprocess.run(["actionlint"], cwd=ROOT).returncode == 0
