"""`make image-test`: build the Dockerfile, and run the image in each of its ways, without a GPU.

The base is base.Dockerfile, which holds vLLM's official wheel. tests/no_gpu stands in for the
wheel's kernels, and is mounted into each container that serves a model.

To test an image that is built already, give its name in TEST_IMAGE. If that image has another vLLM
than the Dockerfile names, give the version in TEST_IMAGE_VLLM.
"""

import json
import os
import re
import shutil
import subprocess

import httpx
import pytest

from tests.harness import models
from tests.harness.hub import Hub
from tests.harness.models import answer_of, greedy_job
from tests.harness.processes import ROOT
from tests.harness.queue import Queue
from tests.harness.server import free_port
from tests.shipping import containers, shipped

pytestmark = pytest.mark.timeout(3600)

PROMPT = "The capital of France is"
BASE, BAKED = "localhost/llm-worker-test-base", "localhost/llm-worker-test-baked"
GIVEN_IMAGE = os.environ.get("TEST_IMAGE")
IMAGE = GIVEN_IMAGE or "localhost/llm-worker-test"
VLLM_VERSION = os.environ.get("TEST_IMAGE_VLLM") or shipped.VLLM_VERSION
TOKEN = "hf_a_build_secret"


@pytest.fixture(scope="module")
def tool():
    tool = containers.available()
    if not GIVEN_IMAGE:
        here = ROOT / "tests/shipping"
        arguments = {"ROOT": tool.root_image, "VLLM_VERSION": VLLM_VERSION}
        tool.build(BASE, here / "base.Dockerfile", here, arguments)
        tool.build(IMAGE, ROOT / "Dockerfile", ROOT, {"BASE_IMAGE": BASE})
    yield tool
    tool.close()


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(models.snapshot(), folder, dirs_exist_ok=True)
    return f"{folder}:/opt/ml/model:ro"


@pytest.fixture(scope="module")
def run(tool, volume, tmp_path_factory):
    """Starts a container that has the stand-in, and by default the chat model."""
    folder = tmp_path_factory.mktemp("stand-in")
    shutil.copytree(ROOT / "tests/no_gpu", folder / "no_gpu")
    (folder / "sitecustomize.py").write_text("import no_gpu.startup\nno_gpu.startup.install()\n")

    def start(env, arguments, *, image=IMAGE, volume=volume, network=True):
        env, volumes = env | {"PYTHONPATH": "/stand-in"}, [volume, f"{folder}:/stand-in:ro"]
        return tool.run(image, env, arguments, volumes=volumes, network=network)

    return start


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint is not installed")
def test_hadolint_is_content():
    assert subprocess.run(["hadolint", ROOT / "Dockerfile"]).returncode == 0


def test_what_the_image_holds(tool):
    assert tool.architecture(IMAGE) == "amd64"
    labels = tool.config(IMAGE)["Labels"]
    assert labels["com.amazonaws.sagemaker.capabilities.accept-bind-to-port"] == "true"
    script = """
import glob, os, accelerate, peft, ray, runpod, vllm
from importlib.metadata import requires, version
version("vllm-bnb-plugin")
assert os.path.exists(vllm.__cached__)
assert len(glob.glob(os.path.expanduser("~/.cache/vllm/modelinfos/*"))) > 200
assert not glob.glob(os.path.expanduser("~/.cache/vllm/modelinfos/*vllm-models-*"))
assert f"torch=={version('torch').partition('+')[0]}" in requires("vllm")
print(*map(version, ("runpod", "vllm")))"""
    with tool.run(IMAGE, {}, ["python", "-c", script]) as container:
        assert container.wait() == 0, container.log
        runpod, vllm = container.stdout.split()[-2:]
    assert (runpod, vllm.partition("+")[0]) == ("1.12.0", VLLM_VERSION)


@pytest.mark.skipif(not GIVEN_IMAGE, reason="Only NVIDIA's base image states what it needs.")
def test_deploy_asks_for_the_cuda_version_that_the_image_requires(tool):
    variables = "\n".join(tool.config(IMAGE)["Env"])
    (required,) = re.findall(r"^NVIDIA_REQUIRE_CUDA=cuda>=([\d.]+)(.*)", variables, re.M)
    assert required[0] == shipped.cuda_that_deploy_asks_for(IMAGE)
    # SageMaker's newest AMI has driver 580, which is that of CUDA 13.0.
    assert required[0] == "13.0" or "brand=tesla,driver>=580,driver<581" in required[1]


def test_the_image_does_not_hold_the_stand_in(tool, volume):
    search = ["sh", "-c", "find / -xdev -name 'no_gpu*' -not -path '/proc/*'"]
    with tool.run(IMAGE, {}, search) as container:
        assert (container.wait(), container.stdout) == (0, "")
    job = ["--test_input", json.dumps({"input": greedy_job(PROMPT)})]
    with tool.run(IMAGE, {}, job, volumes=[volume], network=False) as container:
        assert container.wait() == 1
        assert "needs an NVIDIA GPU, and none is visible" in container.log


@pytest.mark.parametrize("prefix", [[], ["python", "handler.py"]])
def test_one_job(run, reference, prefix):
    arguments = [*prefix, "--test_input", json.dumps({"input": greedy_job(PROMPT)})]
    with run({}, arguments, network=False) as container:
        assert container.wait() == 0, container.log
        assert answer_of(json.loads(container.stdout)["output"]) == reference(PROMPT)


def test_no_argument_is_the_queue_worker(run, reference):
    with Queue() as queue, run(queue.env, []):
        assert answer_of(queue.submit(greedy_job(PROMPT)).output()) == reference(PROMPT)


@pytest.mark.parametrize("arguments", [["serve"], ["--model-id", "/opt/ml/model"]])
def test_the_http_server_until_sigterm(tool, run, reference, arguments):
    port = free_port()
    with run({"PORT": port}, arguments) as container:
        container.wait_for_log("Listening on")
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12}
        answer = httpx.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60).json()
        assert answer["choices"][0]["text"] == reference(PROMPT)[2]
        tool.terminate(container)
        container.wait_for_log("Stopping on SIGTERM", 30)
        assert container.wait(30) == 0


@pytest.mark.skipif(bool(GIVEN_IMAGE), reason="This test builds an image of its own.")
def test_a_baked_merged_adapter_starts_without_a_network(tool, run, adapters, tmp_path):
    folder, expected = adapters("added-tokens")
    (tmp_path / "token").write_text(TOKEN)
    with Hub({"org/komodo": folder, models.CHAT_MODEL: models.snapshot()}) as hub:
        hub.gated["org/komodo"] = TOKEN
        arguments = {"BASE_IMAGE": BASE, "MODEL_NAME": "org/komodo", "HF_ENDPOINT": hub.url}
        # The build merges for a GPU. On the stand-in the worker would merge again, in float32.
        arguments |= {"DTYPE": "float32"}
        secret = ["--secret", f"id=HF_TOKEN,src={tmp_path}/token"]
        tool.build(BAKED, ROOT / "Dockerfile", ROOT, arguments, *secret)
    assert TOKEN not in str(tool.config(BAKED))
    prompt = "<kata1> Paris is"
    job = ["--test_input", json.dumps({"input": greedy_job(prompt)})]
    with run({}, job, image=BAKED, volume=f"{tmp_path}:/runpod-volume", network=False) as container:
        assert container.wait() == 0, container.log
        assert answer_of(json.loads(container.stdout)["output"]) == expected(prompt)
        assert "Merging" not in container.log
