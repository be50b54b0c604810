"""What only RunPod has of operating an endpoint: stock, hosts, its gateway and its secret store."""

import json
import signal
import sys

import pytest

from tests.harness.commands import BASE_INSTALL, IMAGE_AND_ROLE, run, run_snippet
from tests.harness.hub import COMMIT
from tests.harness.processes import Process
from worker.deploy import answers, snippets, worker_log
from worker.deploy.runpod import secret_store, versions

TOKEN = "hf_loopbackToken"
on_runpod = pytest.mark.parametrize("site", ["runpod"], indirect=True)


@on_runpod
def test_stock_is_asked_for_as_many_gpus_as_the_model_needs(site):
    result = site.deploy("--dry-run", MODEL_NAME="org/70b")
    (request,) = json.loads(result.stdout)
    first = request["body"]["gpu"]
    assert (first["pools"][0], first["count"], request["usd_per_hour"]) == ("AMPERE_80", 2, 5.44)
    assert "$5.44 an hour" in result.stderr and "requests of 2,048 tokens" in result.stderr
    site.stand_in.sold_out.add(("AMPERE_80", 2))
    assert "is sold out" in site.deploy(MODEL_NAME="org/70b").stderr
    assert site.stand_in.named("chat")["gpu"]["pools"][0] != "AMPERE_80"


@on_runpod
def test_a_dry_run_without_a_key_has_the_tables_price(site, monkeypatch):
    monkeypatch.delenv("RUNPOD_API_KEY")
    result = site.deploy("--dry-run", "--gpu=H100,L4", "--gpu-count=2")
    (request,) = json.loads(result.stdout)
    assert request["body"]["gpu"]["pools"] == ["ADA_80_PRO", "AMPERE_24"]
    assert request["usd_per_hour"] == 8.36 and "(as of 20" in result.stderr


@on_runpod
def test_an_update_sends_only_what_it_names(site):
    result = site.deploy("--gpu=L4", "--gpu-count=2", "--startup-timeout=20000")
    assert f"cached model to https://huggingface.co/org/3b:{COMMIT}" in result.stderr
    by_hand = {"timeout": 5000, "cachedModel": "org/3b", "flashboot": "OFF"}
    site.stand_in.named("chat").update(by_hand)
    assert "cached model" not in site.run("update", "-e", "A=1").stderr
    endpoint = site.stand_in.named("chat")
    assert by_hand.items() <= endpoint.items()
    assert (endpoint["workers"]["initTimeout"], site.env()["TENSOR_PARALLEL_SIZE"]) == (14_400, "2")
    assert site.run("update", "--gpu-count=1").error is None
    assert "TENSOR_PARALLEL_SIZE" not in site.env()
    assert "Give new code a new tag" in site.run("update", "--image=me/llm-worker:1").stderr


@on_runpod
def test_an_update_works_without_the_endpoints_token(site, hub):
    hub.gated["org/3b"] = TOKEN
    site.deploy(HF_TOKEN=TOKEN)
    result = site.run("update", "-e", "A=1")
    assert result.error is None and "was not checked" in result.stderr
    assert (site.env()["A"], site.env()["HF_TOKEN"]) == ("1", TOKEN)


@on_runpod
def test_an_endpoint_of_an_earlier_release_is_updated_and_restored(site):
    """17182f6 set no pin and no `initTimeout`, and gave a secret's name no hash."""
    site.deploy("--no-pin", "--skip-request")
    name = "llm-worker.chat.HF_TOKEN.1a2b3c4d"
    site.stand_in.secrets["old"] = {"id": "old", "name": name, "value": TOKEN}
    stored = {"HF_TOKEN": secret_store.reference(name), "API_KEYS": "in-plain-text"}
    site.stand_in.named("chat")["env"] |= stored
    del site.stand_in.named("chat")["workers"]["initTimeout"]
    before = site.env()
    assert [one["name"] for one in site.json("update", "-e", "A=1")["changes"]] == ["A"]
    site.deploy(HF_TOKEN="hf_anotherToken")
    assert "in-plain-text" not in json.dumps(versions.previous_of(site.stand_in.named("chat")))
    site.run("rollback")
    assert before.items() <= site.env().items()


@on_runpod
def test_unused_secrets_go_once_no_deployment_can_need_them(site, monkeypatch):
    for number in range(4):
        site.deploy(HF_TOKEN=f"hf_token{number}")
    stray = site.stand_in.secrets["stray"] = secret_store.new("chat", "A", "stray") | {
        "id": "stray"
    }
    site.run("update", "-e", "A=1")
    assert {one["value"] for one in site.stand_in.secrets.values()} == {"hf_token3", "stray"}
    monkeypatch.setattr(secret_store, "_GRACE_SECONDS", -1)
    site.run("update", "-e", "A=2")
    assert stray not in site.stand_in.secrets.values()
    site.stand_in.secrets.clear()
    assert "which was deleted" in site.run("rollback").error


@on_runpod
@pytest.mark.parametrize("requests_later", [3, 6])
def test_a_creation_that_takes_effect_late_leaves_one_of_each(site, requests_later):
    paths = "/v2/serverless", "/v2/network-volumes"
    site.stand_in.faults += [("POST", path, 504, requests_later) for path in paths]
    assert site.deploy("--new-volume=EU-RO-1").error is None
    assert site.billed() == ["endpoint chat", "volume llm-worker.chat"]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("error pulling image: Head https://ghcr.io/v2/me/manifests/1: unauthorized", "--registry"),
        ("error pulling image: Error response from daemon: manifest unknown", "Push the image"),
        ("exec /entrypoint.sh: exec format error", "linux/amd64"),
        (
            "error starting container: requirement error: unsatisfied condition: cuda>=13.2",
            "--cuda",
        ),
    ],
)
def test_a_hosts_lasting_error_ends_the_wait(line, remedy):
    with pytest.raises(worker_log.FailedStart, match=remedy):
        worker_log.Starts().read([worker_log.Line("w", "0", line)])


def test_an_image_that_cannot_be_pulled_is_reported_at_once(runpod, quick):
    runpod.host_error = "error pulling image: Error response from daemon: denied"
    result = run("deploy", "runpod", "chat", "--image=i", "--gpu=L4", "--skip-model-check")
    assert "daemon: denied. Make the image public" in result.error


def test_neither_a_callers_text_nor_a_pending_pull_counts_as_a_failed_start(capsys):
    failed = json.dumps({"event": "start_failed", "format": 1, "transient": False, "cause": "x"})
    texts = ["[llm-worker] Cannot start: x", failed, "error pulling image: denied"]
    start = "INFO 2026-01-01 00:00:00,000 [llm-worker] Request "
    lines = [start + text for text in texts] + [json.dumps({"id": f"\n{x}"}) for x in texts]
    lines += ["error creating container: container: create: pending; access denied so far"] * 2
    worker_log.Starts().read([worker_log.Line("w", "0", line) for line in lines])
    assert capsys.readouterr().err == f"The host says: {lines[-1]}\n"


def test_the_client_code_outlasts_a_cold_start(runpod, hub):
    flags = "--image=i", "-e", "MODEL_NAME=org/3b"
    printed = run("deploy", "runpod", "chat", *flags).stdout
    runpod.cold_calls = 5
    # The scripted engine answers a chat in a completion's shape.
    assert "token token" in run_snippet(printed.replace("message.content", "text"))
    runpod.cold_calls, urls = 5, runpod.named("chat")["requestUrls"]
    asked = answers.Answered("/tokenize", {"prompt": "Hi"}, ())
    assert "COMPLETED" in run_snippet(snippets.runpod("", urls["runSync"], "chat", asked))


def test_a_closed_terminal_lists_what_is_left(runpod):
    runpod.start_worker = None
    flags = "--image=i", "--gpu=L4", "--skip-model-check"
    default = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with Process([*BASE_INSTALL, "deploy", "runpod", "chat", *flags], runpod.env, **default) as one:
        one.wait_for_log("Waiting for a worker")
        one.popen.send_signal(signal.SIGHUP)
        assert one.wait() == 1
        assert "has not answered yet" in one.log and "account: endpoint chat." in one.log


# The libraries are imported first, as they have their own code for Windows.
AS_ON_WINDOWS = """
import ctypes, os, signal, sys
import boto3, filelock, huggingface_hub.hf_api, multiprocessing.resource_tracker, psutil, requests
import aiohttp, pydantic_settings
sys.modules.update(dict.fromkeys("torch vllm transformers numpy uvloop fcntl resource".split()))
sys.platform, ctypes.CDLL = "win32", None
for name in '''fork register_at_fork getuid geteuid pread pwrite sched_getaffinity fdatasync
    posix_fadvise posix_fallocate O_DIRECTORY O_NOFOLLOW killpg sysconf lockf'''.split():
    delattr(os, name)
del signal.SIGHUP, signal.SIGKILL
from worker.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as end:
        assert not end.code, end.code
"""


@on_runpod
def test_the_commands_use_nothing_that_windows_lacks(site, hub, tmp_path):
    lines = [
        "plan -e MODEL_NAME=org/3b",
        "deploy runpod chat --image i -e MODEL_NAME=org/3b -e LORA_MODULES=sql=org/sql",
        "update runpod chat -e A=1",
        *(f"{command} runpod chat" for command in ("rollback", "status", "delete")),
        f"deploy sagemaker chat --dry-run -e MODEL_NAME=org/3b {' '.join(IMAGE_AND_ROLE)}",
    ]
    env = site.stand_in.env | {"HF_ENDPOINT": hub.url, "HOME": tmp_path}
    with Process([sys.executable, "-c", AS_ON_WINDOWS, *lines], env) as process:
        assert process.wait() == 0
        assert "Deleted endpoint chat" in process.log
