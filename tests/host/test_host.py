"""What differs between hosts: the driver, the container's limits, and the Python build."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.harness.processes import ROOT
from worker.config import table
from worker.errors import HostError
from worker.host import hardware, memory
from worker.settings import Settings

GIB = 2**30


@pytest.mark.parametrize(
    ("driver", "card", "asked", "used"),
    [
        ("535.183.01", "NVIDIA A10G", "", True),
        ("535.183.01", None, "", True),
        ("570.86.15", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "", True),
        ("570.86.15", "NVIDIA GeForce RTX 4090", "", False),
        ("570.86.15", "NVIDIA RTX A5000", "", False),
        ("580.65.06", "NVIDIA H100 80GB HBM3", "", True),  # As on SageMaker's newest AMI.
        ("580.65.06", "NVIDIA GeForce RTX 4090", "", False),
        ("595.45.04", "NVIDIA H100 80GB HBM3", "", False),  # Older, but of the same branch.
        ("595.91.07", "NVIDIA L4", "", False),
        ("610.43.02", "NVIDIA L4", "", False),
        ("535.183.01", "NVIDIA A10G", "0", False),
        ("570.86.15", "NVIDIA RTX A5000", "True", True),
    ],
)
def test_the_entry_point_uses_cuda_compatibility_only_where_it_helps(
    tmp_path, driver, card, asked, used
):
    (tmp_path / "libcuda.so.595.58.03").touch()
    (tmp_path / "libcuda.so.1").symlink_to("libcuda.so.595.58.03")
    (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}\n")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{f'echo {card}' if card else 'exit 9'}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "VLLM_CUDA_COMPATIBILITY_PATH": str(tmp_path),
        "VLLM_ENABLE_CUDA_COMPATIBILITY": asked,
        "NVIDIA_DRIVER_VERSION_FILE": str(tmp_path / "version"),
    }
    command = ["bash", ROOT / "docker/entrypoint.sh", "sh", "-c", 'echo "$LD_LIBRARY_PATH"']
    path = subprocess.check_output(command, env=env, text=True)
    assert path.strip() == (str(tmp_path) if used else "")


@pytest.mark.parametrize(
    ("required", "named"), [("cuda>=13.2 brand=tesla,driver>=570,driver<571", "13.2"), ("", "13")]
)
def test_an_old_driver_is_told_the_cuda_version_of_the_image(monkeypatch, required, named):
    settings = Settings(environ={"NVIDIA_REQUIRE_CUDA": required})
    cards = [hardware.Gpu("NVIDIA RTX A5000", "GPU-0", 24 * GIB)]
    monkeypatch.setattr(table, "vllm_version", lambda: "0.36.0")
    monkeypatch.setattr(hardware, "_torch_cuda_major", lambda: 13)
    monkeypatch.setattr(hardware, "_query_driver", lambda: (cards, 12))
    with pytest.raises(HostError) as refusal:
        hardware.require_device(settings)
    assert refusal.value.cause.endswith(f"the engine needs CUDA {named}.")
    monkeypatch.setattr(hardware, "_query_driver", lambda: (cards, 13))
    hardware.require_device(settings)  # Any driver for CUDA 13 runs most of the engine.


V2 = {"memory.max": GIB, "memory.current": GIB - 100, "memory.stat": "active_file 5\nshmem 70"}
V1 = {
    "memory.limit_in_bytes": GIB,
    "memory.usage_in_bytes": GIB - 100,
    "memory.stat": "inactive_file 1\ntotal_inactive_file 5",
}


@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/", ".", V2),
        ("0::/pod/container", "pod", V2),
        ("4:memory:/docker/abc\n0::/", "memory", V1),  # Docker mounts the group as the root.
        ("4:memory:/a/b", "memory/a/b", V1),
    ],
)
def test_free_memory_is_the_containers(tmp_path, monkeypatch, own, folder, files):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(own)
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (tmp_path / folder / name).write_text(f"{content}\n")
    assert memory.available() == 105
    (tmp_path / folder / next(iter(files))).write_text("max\n")
    assert memory.available() > 2**20


def test_a_childs_error_is_reported_by_a_python_without_memfd_create():
    script = """import logging, os
del os.memfd_create
from worker.host import process
process.enter()
if not os.fork():
    logging.getLogger("vllm").error("Failed.", exc_info=ValueError("the cause"))
    os._exit(0)
os.wait()
print(process.first_child_error(0))"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "the cause" in printed


def test_the_image_takes_no_cuda_12_package_through_ray():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "ray" in project["optional-dependencies"]["image"]  # Its extra `cgraph` brings one.
