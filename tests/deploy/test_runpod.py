"""`deploy`, `invoke`, `logs` and `delete` against a stand-in for RunPod, with a scripted engine."""

import argparse
import copy
import json
import signal
import types

import pytest

from tests.harness import checkpoints
from tests.harness.commands import BASE_INSTALL, run
from tests.harness.processes import Process, eventually, worker
from worker.deploy.runpod import api, create

pytestmark = pytest.mark.usefixtures("hub")
TOKEN = "hf_loopbackToken"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Shortens every wait, and lists the seconds that the API client wanted to sleep."""
    seconds = []
    monkeypatch.setattr(api, "time", types.SimpleNamespace(sleep=seconds.append))
    monkeypatch.setattr("worker.deploy.runpod.invoke._SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr("worker.deploy.runpod.logs._QUIET_SECONDS", 0.5)
    return seconds


def deploy(*arguments, model="org/8b", name="chat", request=False):
    given = ["--image", "me/llm-worker:1", "-e", f"MODEL_NAME={model}", *arguments]
    return run("deploy", "runpod", name, *given, *([] if request else ["--skip-request"]))


def changes(runpod):
    return [request for request in runpod.requests if request[0] != "GET"]


def test_a_large_model_gets_the_gpus_the_disk_and_the_time_that_it_needs(runpod):
    assert deploy(model="org/70b").error is None
    endpoint = runpod.named("chat")
    memory = {"AMPERE_24": 24, "ADA_24": 24, "AMPERE_48": 48, "AMPERE_80": 80, "ADA_80_PRO": 80}
    gpu, env = endpoint["gpu"], endpoint["env"]
    assert 141 < memory[gpu["pools"][0]] * gpu["count"] <= 192
    assert (
        int(env["TENSOR_PARALLEL_SIZE"]) * int(env.get("PIPELINE_PARALLEL_SIZE", 1)) == gpu["count"]
    )
    assert (gpu["minCudaVersion"], gpu["allowedCudaVersions"]) == ("13.2", [])
    assert 160 < endpoint["disk"] < 200
    assert int(env["STARTUP_TIMEOUT"]) == int(env["RUNPOD_INIT_TIMEOUT"]) > 141e9 / 50e6
    assert (endpoint["timeout"], endpoint["flashboot"]) == (3_660_000, "FLASHBOOT")
    assert (env["REASONING_PARSER"], env["SERVED_MODEL_NAME"]) == ("auto", '["org/70b", "chat"]')


def test_what_is_given_wins(runpod):
    options = "--gpu 4090,H100 --gpu-count 2 --disk 77 --cuda 12 --startup-timeout 999 --registry r"
    settings = "REQUEST_TIMEOUT=100 REASONING_PARSER=none SM_NUM_GPUS=2 SM_VLLM_SERVED_MODEL_NAME=a"
    assert deploy(*options.split(), *(f"--env={one}" for one in settings.split())).error is None
    endpoint = runpod.named("chat")
    assert (endpoint["gpu"]["pools"], endpoint["gpu"]["count"]) == (["ADA_24", "ADA_80_PRO"], 2)
    assert (endpoint["disk"], endpoint["timeout"], endpoint["registry"]) == (77, 160_000, "r")
    assert endpoint["gpu"]["minCudaVersion"] == "12.9"
    assert endpoint["env"] == {
        "MODEL_NAME": "org/8b",
        "MODEL_REVISION": "1" * 40,
        "REQUEST_TIMEOUT": "100",
        "REASONING_PARSER": "none",
        "SM_NUM_GPUS": "2",
        "SERVED_MODEL_NAME": '["a", "chat"]',
        "RUNPOD_INIT_TIMEOUT": "999",
        "LLM_WORKER_ENDPOINT": "chat",
    }


def test_a_card_leaves_out_the_rest_of_its_pool_and_a_sold_out_pool_is_passed_over(runpod):
    deploy("--gpu", "L4", model="org/3b", name="card")
    assert runpod.named("card")["gpu"]["excludedTypes"] == ["NVIDIA RTX A5000"]
    deploy(model="org/3b", name="smallest")
    assert runpod.named("smallest")["gpu"]["pools"] == ["AMPERE_16", "AMPERE_24", "ADA_24"]
    runpod.sold_out.add("AMPERE_16")
    deploy(model="org/3b", name="next")
    assert runpod.named("next")["gpu"]["pools"] == ["AMPERE_24", "ADA_24", "AMPERE_48"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-e TRUST_REMOTE_CODE=maybe", "TRUST_REMOTE_CODE='maybe'"),
        ("-e MODEL_NAME=org/typo", "was not found on the Hub"),
        ("-e MODEL_NAME=tests", "is on this machine"),
        ("-e CHAT_TEMPLATE=README.md", "is on this machine"),
        ("-e MODEL_NAME=/runpod-volume/mine", "Give --gpu"),
        ("-e NOT_IN_THIS_SHELL", "not NAME=value"),
        (f"-e HF_TOKEN {TOKEN}", "use NAME=VALUE"),
        ("--gpu A4000 --gpu-count 1", "does not fit safely on 1 x RTX A4000"),
        ("--gpu H1000", "Did you mean H100?"),
        ("--gpu T4", "RunPod has no serverless T4"),
        ("--disk 10", "--disk has 10 GB"),
        ("--min-workers 4", "Raise --max-workers"),
        ("--max-workers 0", "from 1 up"),
        ("--volume nowhere", "0 volumes are named nowhere"),
        ("--volume-size 50", "--new-volume"),
        ("--new-volume EU-RO-1 --volume-size 10", "--volume-size has 10 GB"),
        ("--load-balancer -e API_KEY=my-own-key", "Remove API_KEY"),
    ],
)
def test_nothing_is_created_from_bad_input(runpod, arguments, message):
    result = deploy("-e", f"HF_TOKEN={TOKEN}", *arguments.split())
    assert result.error
    assert message in result.all and TOKEN not in result.all
    assert changes(runpod) == []


def test_a_token_that_only_this_machine_has_opens_no_model(runpod, hub, monkeypatch):
    hub.gated["org/8b"] = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert deploy("-e", "HF_TOKEN", name="with").error is None
    assert "is gated, and HF_TOKEN is not set" in deploy().error  # Even though it is cached.
    stored = "{{ RUNPOD_SECRET_mine }}"
    assert deploy("-e", f"HF_TOKEN={stored}").error is None
    assert runpod.named("chat")["env"]["HF_TOKEN"] == stored


def test_a_dry_run_calls_no_platform_and_shows_no_secret(runpod, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    secrets = "-e", f"HF_TOKEN={TOKEN}", "-e", "HTTPS_PROXY=http://me:my-password@proxy"
    for more in ([], ["--plain-secrets"]):
        result = deploy(*secrets, "--new-volume", "EU-RO-1", "--dry-run", *more)
        paths = [request["path"].rpartition("/")[2] for request in json.loads(result.stdout)]
        assert paths == ["secrets"] * (0 if more else 2) + ["network-volumes", "serverless"]
        assert TOKEN not in result.all and "my-password" not in result.all
    assert runpod.requests == []
    assert "Set RUNPOD_API_KEY" in deploy().error


@pytest.mark.parametrize("kind", [[], ["--load-balancer"]])
def test_deploy_invoke_logs_and_delete(runpod, kind):
    template = "{{ messages[0].content }} A: "
    given = "-e", f"HF_TOKEN={TOKEN}", "-e", f"CHAT_TEMPLATE={template}", "--new-volume", "EU-RO-1"
    result = deploy(*given, *kind, request=True)
    assert result.error is None
    assert "token token" in result.stdout
    assert TOKEN not in result.all + json.dumps(runpod.endpoints)
    (process,) = runpod.workers.values()
    assert (process.env["HF_TOKEN"], process.env["CHAT_TEMPLATE"]) == (TOKEN, template)

    for stream in ([], ["--stream"]):
        assert (
            run("invoke", "runpod", "chat", "Hi", "--max-tokens=3", *stream).stdout
            == " token" * 3 + "\n"
        )
    as_json = run("invoke", "runpod", "chat", '{"prompt": "Hi", "max_tokens": 2}')
    assert json.loads(as_json.stdout)["choices"][0]["text"] == " token token"
    for stream in ([], ["--stream"]):
        refused = run("invoke", "runpod", "chat", '{"prompt": "Hi", "n": 999}', *stream)
        assert "MAX_N" in refused.error and "{" not in refused.error
    assert "Generating 3 tokens" in run("logs", "runpod", "chat").stdout
    assert len(runpod.inventory()) == 3
    assert run("delete", "runpod", "chat").error is None
    assert runpod.inventory() == []


def test_an_update_keeps_the_scale_the_gpus_and_the_volume(runpod):
    first = "--gpu H100 --min-workers 1 --max-workers 7 --idle-timeout 9 --new-volume EU-RO-1"
    deploy(*first.split(), "-e", "HF_TOKEN=hf_theFirstToken", request=True)
    runpod.named("chat")["gpu"] |= {"minCudaVersion": "", "allowedCudaVersions": ["13.0"]}
    before = runpod.named("chat")
    assert (
        deploy("-e", f"HF_TOKEN={TOKEN}", "--max-workers=8", model="org/3b", request=True).error
        is None
    )
    after = runpod.named("chat")
    assert after["workers"] == {"min": 1, "max": 8, "idleTimeout": 9, "initTimeout": 1800}
    assert [after[key] for key in ("id", "networkVolumes")] == [
        before["id"],
        before["networkVolumes"],
    ]
    assert after["gpu"]["pools"] == ["ADA_80_PRO"]
    assert runpod.workers[after["id"]].env["MODEL_NAME"] == "org/3b"
    assert [secret["value"] for secret in runpod.secrets.values()] == ["hf_theFirstToken", TOKEN]

    assert deploy(model="org/70b").error is None  # This model does not fit on one H100.
    assert runpod.named("chat")["gpu"]["count"] > 1
    assert next(iter(runpod.networkVolumes.values()))["size"] > 141
    assert "cannot change" in deploy("--load-balancer").error


@pytest.mark.parametrize("kind", [[], ["--load-balancer"]])
def test_a_failed_start_gives_the_workers_cause_and_what_is_left(runpod, kind):
    runpod.start_worker = worker
    result = deploy("--gpu", "L4", *kind, model="/nowhere", request=True)
    assert "The worker cannot start: /nowhere (MODEL_NAME) is not a folder" in result.error
    assert "Give a Hub id" in result.error
    assert "Left in your account: endpoint chat." in result.stderr
    assert "llm-worker delete runpod chat" in result.stderr


def test_workers_that_never_run_or_never_come_end_the_wait(runpod, monkeypatch):
    runpod.start_worker = lambda env: Process(["sh", "-c", "echo manifest unknown >&2"], {})
    result = deploy(request=True)
    assert "check --image" in result.error
    assert "  manifest unknown\n" in result.stderr
    runpod.start_worker = None
    monkeypatch.setattr("worker.deploy.runpod.invoke._PLACEMENT_SECONDS", 0)
    assert "took more than 1 s" in deploy("--startup-timeout=1", name="b", request=True).error
    assert len(runpod.cancelled) == 2


def test_a_models_own_code_needs_trust_but_not_its_packages_on_this_machine(runpod, hub, tmp_path):
    folder = hub.repos["org/custom"] = checkpoints.write(tmp_path / "custom", "llama-3.2-3b")
    (folder / "own.py").write_text("import a_package_of_the_image")
    config = {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert "Set TRUST_REMOTE_CODE=1" in deploy(model="org/custom").error
    assert deploy("-e", "TRUST_REMOTE_CODE=1", model="org/custom").error is None


def test_a_failed_update_is_undone(runpod):
    deploy("-e", "HF_TOKEN=hf_theFirstToken")
    before = runpod.named("chat"), runpod.inventory()
    runpod.start_worker = worker
    result = deploy("--gpu", "H200", "-e", f"HF_TOKEN={TOKEN}", model="/nowhere", request=True)
    assert "is not a folder" in result.error and "previous version" in result.error
    assert (runpod.named("chat"), runpod.inventory()) == before


def test_only_what_was_made_here_is_changed_or_deleted(runpod):
    runpod.page_size = 1
    deploy("--new-volume", "EU-RO-1", "-e", f"HF_TOKEN={TOKEN}", name="chat-2")
    deploy("--volume", "llm-worker.chat-2", "-e", f"HF_TOKEN={TOKEN}")
    others = [name for name in runpod.inventory() if "chat-2" in name]
    del runpod.named("chat")["env"]["LLM_WORKER_ENDPOINT"]
    assert "did not make" in run("delete", "runpod", "chat").error
    assert "--take-over" in deploy().error
    assert deploy("--take-over").error is None
    assert run("delete", "runpod", "chat").error is None
    assert runpod.inventory() == others
    assert "This account has: chat-2." in run("invoke", "runpod", "chat", "Hi").error
    run("delete", "runpod", "chat-2", "--keep-volume")
    assert runpod.inventory() == ["llm-worker.chat-2"]


@pytest.mark.parametrize(("status", "done"), [(429, False), (500, False), (502, True), (504, True)])
def test_a_transient_fault_is_retried_and_nothing_is_made_twice(runpod, status, done):
    paths = "/v2/serverless", "/v2/network-volumes", "/v2/account/secrets"
    runpod.faults += [(method, path, status, done) for path in paths for method in ("GET", "POST")]
    assert deploy("--new-volume", "EU-RO-1", "-e", f"HF_TOKEN={TOKEN}").error is None
    assert len(runpod.inventory()) == 3
    runpod.faults += [("DELETE", f"/v2/serverless/{runpod.named('chat')['id']}", status, done)]
    assert run("delete", "runpod", "chat").error is None
    assert (runpod.faults, runpod.inventory()) == ([], [])


def test_a_request_is_retried_six_times_in_about_a_minute(runpod, pauses):
    runpod.faults += [("GET", "/v2/serverless", 503, False)] * 8
    assert "503" in deploy().error
    assert (len(pauses), len(runpod.faults)) == (6, 1)
    assert 39 < sum(pauses) < 79


def test_retry_after_sets_the_pause(runpod, pauses):
    client = api.Api()
    client.session.hooks["response"] = [lambda one, **_: one.headers.update({"Retry-After": "45"})]
    runpod.faults += [("GET", "/v2/serverless", 429, False)]
    assert (client.listed(api.ENDPOINTS), pauses) == ([], [45])


def test_deploy_leaves_its_options_unchanged(runpod):
    parser = argparse.ArgumentParser()
    create.add_arguments(parser)
    arguments = "chat --image i -e MODEL_NAME=org/8b --new-volume EU-RO-1 --skip-request"
    options = parser.parse_args(arguments.split())
    given = copy.deepcopy(options)
    for _ in ("create", "update"):
        create.execute(options)
        assert options == given


def test_a_refusal_is_reported_with_its_details_and_what_is_left(runpod, monkeypatch):
    runpod.faults += [("POST", "/v2/serverless", 422, False)]
    result = deploy("--new-volume", "EU-RO-1")
    assert "422: injected; $: a detail." in result.error
    assert "Left in your account: billed volume llm-worker.chat.\n" in result.stderr
    run("delete", "runpod", "chat")
    assert runpod.inventory() == []
    runpod.faults += [("GET", "/v2/serverless", 503, False)] * 7
    assert "503" in deploy().error
    monkeypatch.setenv("RUNPOD_API_KEY", "another-key")
    assert deploy().error.endswith("401: invalid token. Check RUNPOD_API_KEY.")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_deployment_cancels_its_job_and_says_what_is_left(
    runpod, hub, tmp_path, stop
):
    runpod.start_worker = None
    command = [*BASE_INSTALL, "deploy", "runpod", "chat", "--image=i", "-e", "MODEL_NAME=org/8b"]
    env = runpod.env | {"HF_ENDPOINT": hub.url, "HOME": tmp_path, "HF_TOKEN": TOKEN}
    with Process([*command, "-e", "HF_TOKEN"], env) as process:
        process.wait_for_log("Waiting for a worker: no worker yet")
        process.popen.send_signal(stop)
        assert process.wait() == 1
        assert "Left in your account: secret llm-worker.chat.HF_TOKEN." in process.log
        assert process.log.endswith("llm-worker delete runpod chat\nInterrupted.\n")
    assert len(runpod.cancelled) == 1
    run("delete", "runpod", "chat")
    assert runpod.inventory() == []


def test_logs_can_be_followed(runpod):
    deploy(request=True)
    with Process([*BASE_INSTALL, "logs", "runpod", "chat", "-f", "-n1"], runpod.env) as process:
        assert eventually(lambda: process.stdout, 60)
        run("invoke", "runpod", "chat", "Hi", "--max-tokens=7")
        assert eventually(lambda: "Generating 7 tokens" in process.stdout, 60)
        assert "Ready in" not in process.stdout
