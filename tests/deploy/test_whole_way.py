"""Deploy a model, check its answer and delete the endpoint, with the real engine.

The commands run without torch or vLLM, as in the base install. The platform's stand-in starts the
real worker.
"""

import json
import re

import pytest

from tests.harness import architectures, models
from tests.harness.commands import BASE_INSTALL, IMAGE_AND_ROLE, run_snippet
from tests.harness.hub import Hub
from tests.harness.processes import Process, worker
from worker import record

pytestmark = pytest.mark.engine
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = json.dumps({"messages": MESSAGES, "temperature": 0, "max_tokens": 12})
TOKEN = "hf_loopbackToken"


@pytest.fixture
def llm_worker(tmp_path, adapters):
    """Runs a command. The model is gated, so the worker starts only if the token reaches it."""
    with Hub({"org/chat": models.snapshot(), "org/sql": adapters("plain")[0]}) as hub:
        hub.gated["org/chat"] = TOKEN
        settings = {"MODEL_NAME": "org/chat", "HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
        settings["DOWNLOAD_DIR"] = tmp_path / "hub"
        (tmp_path / "env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))

        def run(env, command, *arguments):
            given = ["--env-file", tmp_path / "env"] if command == "deploy" else []
            with Process([*BASE_INSTALL, command, *arguments, *given], env) as process:
                assert process.wait() == 0
                assert TOKEN not in process.stdout + process.log
                return process.stdout

        yield run


def test_runpod(runpod, llm_worker, reference):
    runpod.start_worker = worker
    flags = "--image=me/llm-worker:1", "-e", "LORA_MODULES=sql=org/sql"
    printed = llm_worker(runpod.env, "deploy", "runpod", "chat", *flags)
    assert re.search(r"^sql  +\S", printed, re.M)  # The pinned adapter has answered.
    assert f"{runpod.url}/queue/{runpod.named('chat')['id']}/openai/v1" in printed
    assert run_snippet(printed).strip()
    answer = llm_worker(runpod.env, "invoke", "runpod", "chat", GREEDY, "--stream")
    assert answer == reference(MESSAGES)[2] + "\n"
    (process,) = runpod.workers.values()
    llm_worker(runpod.env, "delete", "runpod", "chat")
    assert runpod.inventory() == []
    assert process.popen.poll() is not None


def test_sagemaker_from_zero_with_an_adapter(sagemaker, aws, llm_worker, reference, adapters):
    folder, adapted = adapters("plain")
    env, endpoint = aws | sagemaker.env, ["sagemaker", "chat"]
    sagemaker.start_worker, sagemaker.adapter_folders = worker, {"s3://b/sql.tar.gz": folder}
    kind = "--min-instances=0", "--adapter=sql=s3://b/sql.tar.gz"
    printed = llm_worker(env, "deploy", *endpoint, *IMAGE_AND_ROLE, *kind)
    assert "'content':" in run_snippet(printed)
    sagemaker.refusals_at_zero = 2
    assert llm_worker(env, "invoke", *endpoint, GREEDY, "--stream") == reference(MESSAGES)[2] + "\n"
    answer = json.loads(llm_worker(env, "invoke", *endpoint, GREEDY, "--adapter=sql"))
    assert answer["choices"][0]["message"]["content"] == adapted(MESSAGES)[2]
    assert adapted(MESSAGES)[2] != reference(MESSAGES)[2]
    llm_worker(env, "delete", *endpoint)
    assert sagemaker.inventory() == [0, 0, 0, 0]


@pytest.mark.parametrize("platform", ["runpod", "sagemaker"])
def test_a_training_record_is_replayed_by_deploy_and_by_verify(request, platform, tmp_path):
    folder = architectures.build(tmp_path / "model")
    record.record(*models.load(folder), folder)
    (site := request.getfixturevalue(platform)).start_worker = worker
    env = site.env | (request.getfixturevalue("aws") if platform == "sagemaker" else {})
    hardware = [*IMAGE_AND_ROLE, "--instance-type=ml.g6.xlarge"]
    hardware = ["--image=me/llm-worker:1"] if platform == "runpod" else hardware

    def run(command, *arguments):
        with Process([*BASE_INSTALL, command, platform, "chat", *arguments], env) as process:
            return process.wait(), process.stdout + process.log

    status, printed = run("deploy", *hardware, f"--env=MODEL_NAME={folder}", "--env=TOKENIZE_AS=5")
    assert (status, "answers as in training" in printed) == (0, True), printed
    other = architectures.build(tmp_path / "other", initializer_range=0.2)
    status, printed = run("verify", "--record", record.record(*models.load(other), other))
    assert (status, "does NOT answer" in printed) == (1, True), printed
