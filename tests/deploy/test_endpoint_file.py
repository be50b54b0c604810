"""One file describes an endpoint, for `plan`, `check`, `verify` and `deploy`."""

import json
import os
import re

import jsonschema
import pytest
import yaml

from tests.harness.commands import ECR_IMAGE, IMAGE_AND_ROLE, run
from tests.harness.processes import ROOT
from worker import cli
from worker.deploy import endpoint_file
from worker.settings import Settings

pytestmark = pytest.mark.usefixtures("hub")
TOKEN = "hf_loopbackToken"
CHAT = "platform: runpod\nname: chat\nimage: me/llm-worker:1\nenv:\n  MODEL_NAME: org/8b\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="endpoint.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def dry_run(*arguments):
    result = run("deploy", *arguments, "--dry-run", "--plain-secrets")
    assert result.error is None, result.all
    return json.loads(result.stdout)[-1]["body"]


def test_a_file_means_what_its_flags_mean(write):
    text = CHAT + "  SEED: 0012\ngpu: [L4, 4090]\nmax_workers: 5\nLoad-Balancer: yes\ncuda: 13.0\n"
    flags = "runpod chat --image me/llm-worker:1 -e MODEL_NAME=org/8b -e SEED=0012 --gpu L4"
    expected = dry_run(*f"{flags} --gpu 4090 --max-workers 5 --load-balancer --cuda 13".split())
    assert dry_run("-f", write(text)) == expected
    assert dry_run("runpod", "-f", write(text.replace("\n", "\r\n"), encoding="utf-16")) == expected


def test_the_command_line_wins_and_every_env_file_counts(write):
    write("A=first\nB=first\nC=first\n", "first.env")
    file = write(CHAT + "  A: file\n  Z: file\nenv-file: first.env\ngpu: H100\nmax-workers: 5\n")
    second, third = write("B=second\nC=second", "2.env"), write("D=third", "3.env")
    flags = "--env-file", second, "--env-file", third, "-e", "C=flag", "-e", "HF_MODEL_ID=org/3b"
    body = dry_run("runpod", "other", "-f", file, *flags, "--gpu=L4", "--max-workers=2")
    assert (body["name"], body["workers"]["max"]) == ("other", 2)
    assert body["gpu"]["pools"] == ["AMPERE_24"]
    assert [body["env"][name] for name in "ABCDZ"] == ["first", "second", "flag", "third", "file"]
    assert "MODEL_NAME" not in body["env"]


def test_a_named_secret_comes_from_the_shell_and_is_stored(runpod, write, monkeypatch):
    monkeypatch.setenv("LICENCE", "of-no-telling-name")
    result = run("deploy", "-f", write(CHAT + "secrets: [LICENCE]\nskip-request: true"))
    assert result.error is None
    assert [secret["value"] for secret in runpod.secrets.values()] == ["of-no-telling-name"]
    assert "telling" not in result.all + json.dumps(runpod.endpoints)
    assert run("delete", "-f", write(CHAT)).error is None
    assert runpod.inventory() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHAT + "max-worker: 5", "Line 6 of .*'max-worker' is not a key. Did you mean max-workers"),
        (CHAT + "MAX_MODEL_LEN: 5", "goes under `env`"),
        (CHAT + "role: arn", "role is a key only for sagemaker"),
        (CHAT + "max-workers: many", "from 1 up"),
        (CHAT + "load-balancer: maybe", "give true or false"),
        (CHAT + "image: other", "'image' twice"),
        (CHAT + "  MODEL_NAME: org/3b", "Line 6 .*'MODEL_NAME' twice"),
        (CHAT + f"  HF_TOKEN: {TOKEN}", r"must not hold. Write `secrets: \[HF_TOKEN\]`"),
        (CHAT + f"  PROXY: http://me:{TOKEN}@proxy", "PROXY is a secret"),
        (CHAT + f"secrets:\n  HF_TOKEN: {TOKEN}", "lists only names"),
        (CHAT + "  A: ${B}", "not expanded"),
        (CHAT + "  A: {{ RUNPOD_SECRET_a }}", "value of A in quotes"),
        (CHAT + f"\tHF_TOKEN: {TOKEN}", "not valid YAML at line 6"),
        (CHAT.replace("runpod", "runpd"), "Did you mean runpod"),
        (CHAT.replace("platform: runpod", ""), "needs `platform"),
        (CHAT.replace("image", "#"), "required: --image"),
        (CHAT + "format: 2", "reads format 1"),
        (f"HF_TOKEN={TOKEN}", "use --env-file"),
        pytest.param("#" * 2_000_000, "over a megabyte", id="huge"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(runpod, write, text, message):
    result = run("deploy", "-f", write(text))
    assert result.error and re.search(message, result.all), result.all
    assert TOKEN not in result.all and runpod.requests == []


def test_an_unexpanded_variable_in_an_env_file_is_refused(write):
    for line in ("HF_TOKEN=${HF_TOKEN}", 'HF_TOKEN="$HF_TOKEN"', "MODEL_NAME=${ORG}/model"):
        result = run("deploy", "-f", write(CHAT), "--env-file", write(line, "env"), "--dry-run")
        assert "Line 1 of" in result.error and "not expanded" in result.error
    assert dry_run("-f", write(CHAT), "--env-file", write("A='${B}'", "env"))["env"]["A"] == "${B}"


def test_a_dry_run_masks_secrets_of_every_name(write):
    names = "API_KEYS HF_TOKEN_2 HF_TOKEN_PROD OTEL_EXPORTER_OTLP_HEADERS SENTRY_DSN".split()
    plain = {"MAX_NUM_BATCHED_TOKENS": "16384", "HF_TOKEN_PATH": "/run/token", "EOS_TOKEN_ID": "2"}
    given = dict.fromkeys(names, "x1") | {"OTHER": "hf_" + "a" * 34} | plain
    env = dry_run("-f", write(CHAT), *(f"--env={k}={v}" for k, v in given.items()))["env"]
    assert {name: env[name] for name in given} == dict.fromkeys(given, "***") | plain


def test_plan_reads_the_file_and_the_flags(write, monkeypatch):
    monkeypatch.setenv("HF_MODEL_ID", "org/70b")
    planned = json.loads(run("plan", "-f", write(CHAT + "gpu: H100"), "--json").stdout)
    assert planned["model"] == "org/8b"
    assert {option["gpu"] for option in planned["options"]} == {"H100"}
    for flags in (["-e", "MODEL_NAME=org/3b"], ["--env-file", write("MODEL_ID=org/3b", "env")]):
        assert json.loads(run("plan", *flags, "-ep", "--json").stdout)["model"] == "org/3b"
    assert "Did you mean image" in run("plan", "-f", write("imag: i")).error


@pytest.mark.parametrize("command", ["check", "verify"])
def test_check_and_verify_get_the_files_settings(write, command):
    os.environ["HF_TOKEN"] = TOKEN
    text = """platform: sagemaker
model-data: s3://b/model
adapter: {sql: s3://b/sql.tar.gz}
env: {HF_OVERRIDES: {rope_theta: 5}, HF_TOKEN: "{{ RUNPOD_SECRET_a }}"}"""
    *_, rest = cli._parse([command, "-f", str(write(text)), "-e", "DTYPE=float32", "--seed=3"])
    settings = Settings(rest)
    assert (settings.model, settings.token) == ("s3://b/model", TOKEN)
    assert [(one.name, one.path) for one in settings.lora_modules] == [("sql", "s3://b/sql.tar.gz")]
    assert settings.engine == {"dtype": "float32", "hf_overrides": {"rope_theta": 5}, "seed": 3}


def test_the_schema_takes_the_manuals_file_and_refuses_wrong_keys(write):
    schema = json.loads((ROOT / "docs/endpoint.schema.json").read_text())
    is_valid = jsonschema.Draft7Validator(schema).is_valid
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.S)
    on_aws = f"platform: sagemaker\nimage: {ECR_IMAGE}\nrole: {IMAGE_AND_ROLE[-1]}\n"
    for text in (*examples, on_aws + "adapter: {a: s3://b/a}\nmin-instances: 0"):
        assert is_valid(yaml.safe_load(text))
        assert endpoint_file.read(write(text)).options["image"]
    for text in (CHAT + "max-worker: 5", CHAT + "max-workers: many", on_aws + "gpu: L4"):
        assert not is_valid(yaml.safe_load(text))
