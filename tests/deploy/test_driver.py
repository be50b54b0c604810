"""`deploy` asks each platform for the GPU driver that the image needs."""

import pytest

from tests.deploy import test_runpod, test_sagemaker
from tests.harness.commands import IMAGE_AND_ROLE
from worker.deploy.sagemaker.options import AMI_BY_CUDA

pytestmark = pytest.mark.usefixtures("hub")
DRIVER_550, DRIVER_580 = AMI_BY_CUDA[12], "al2023-ami-sagemaker-inference-gpu-4-1"


def asked_of(runpod):
    """Return the endpoint's lowest CUDA version, which the search for free GPUs must use too."""
    lowest = runpod.named("chat")["gpu"]["minCudaVersion"] or ""
    search = [path for _, path, _ in runpod.requests if "include=AVAILABILITY" in path][-1]
    assert f"minCudaVersion={lowest}" in search if lowest else "minCudaVersion" not in search
    return lowest


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "13.2"),
        ("--cuda 13.2", "13.2"),
        ("--cuda 13", "13.0"),
        ("--cuda 13.0", "13.0"),
        ("--cuda 12", "12.9"),
        ("--image me/llm-worker:1-cuda13.0", "13.0"),
        ("--image me/llm-worker:1-cuda13.0 --cuda 13.2", "13.2"),
    ],
)
def test_a_new_runpod_endpoint(runpod, arguments, expected):
    assert test_runpod.deploy(*arguments.split()).error is None
    assert asked_of(runpod) == expected


@pytest.mark.parametrize(
    ("lowest", "allowed", "arguments", "expected"),
    [
        ("13.0", [], "", "13.0"),
        ("12.9", [], "", "12.9"),
        (None, ["12.10", "12.9", "13.0"], "", "12.9"),
        (None, [], "", ""),
        ("13.0", [], "--cuda 13.2", "13.2"),
        ("13.0", [], "--image me/llm-worker:2", "13.2"),
    ],
)
def test_a_runpod_endpoint_keeps_its_hosts_while_it_keeps_its_image(
    runpod, lowest, allowed, arguments, expected
):
    test_runpod.deploy()
    runpod.named("chat")["gpu"] |= {"minCudaVersion": lowest, "allowedCudaVersions": allowed}
    assert test_runpod.deploy(*arguments.split()).error is None
    assert asked_of(runpod) == expected


@pytest.mark.parametrize("kind", [[], ["--components"]])
def test_a_sagemaker_endpoint_keeps_its_ami_while_it_keeps_its_image(sagemaker, kind):
    def ami(*arguments):
        assert test_sagemaker.deploy(*kind, *arguments).error is None
        return test_sagemaker.variant(sagemaker)["InferenceAmiVersion"]

    assert ami("--cuda=12") == DRIVER_550
    assert ami() == DRIVER_550
    assert ami("--cuda=13.2") == DRIVER_580
    assert ami("--cuda=12") == DRIVER_550
    assert ami(f"--image={IMAGE_AND_ROLE[1]}2") == DRIVER_580


@pytest.mark.parametrize("deploy", [test_runpod.deploy, test_sagemaker.deploy])
def test_a_cuda_version_that_no_image_has_is_refused(deploy):
    result = deploy("--cuda=13.1", "--dry-run")
    assert result.error
    assert "13.2, 13, 12" in result.all.replace("'", "")
