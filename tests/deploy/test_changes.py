"""The diff, pins, `update`, `rollback` and `status`, which work alike on both platforms."""

import io
import json
import sys

import boto3
import pytest

from tests.deploy.sites import ALL
from tests.harness.commands import run
from tests.harness.hub import COMMIT

everywhere = pytest.mark.parametrize("site", ALL, indirect=True)
on_both = pytest.mark.parametrize("site", ["runpod", "sagemaker"], indirect=True)
OLD, NEW = "hf_theFirstToken", "hf_theSecondToken"
NEXT_COMMIT = "2" * 40
ADAPTERS = "sql=org/sql,law=hf://org/law@v1"


def push(hub):
    hub.earlier_commits, hub.commit = [COMMIT], NEXT_COMMIT


def revisions(env):
    return {one["name"]: one["revision"] for one in json.loads(env["LORA_MODULES"])}


@everywhere
def test_changes_are_shown_first_and_no_change_writes_nothing(site):
    given = {"HF_TOKEN": OLD, "LORA_MODULES": ADAPTERS, "SEED": 1}
    assert "+ MODEL_NAME: org/3b" in site.deploy("--diff", **given).stdout
    assert site.writes() == []
    assert site.deploy(**given).error is None
    assert site.asked == ["the model", "sql", "law"]
    written = site.writes()
    assert site.deploy(**given).stdout == "Nothing to change.\n"

    shown = site.deploy("--diff", HF_TOKEN=NEW, LORA_MODULES="sql=org/sql", DTYPE="half")
    assert shown.error is None and "hf_the" not in shown.all
    assert sorted(shown.stdout.splitlines()[1:]) == [
        "  + DTYPE: half",
        "  - SEED: 1",
        f"  - adapter law: org/law@{COMMIT}",
        "  ~ HF_TOKEN: another value",
    ]
    assert "would have no model" in site.deploy(MODEL_NAME=None, MAX_NUM_SEQS=64).error
    assert site.writes() == written
    assert site.deploy("--force", **given).error is None
    assert site.asked[3:] == ["the model", "sql", "law"]


@on_both
def test_a_new_commit_is_a_change_and_an_update_keeps_the_pins(site, hub):
    given = {"MODEL_NAME": "hf://org/sql@v1", "LORA_MODULES": None}
    assert f"Pinned org/sql to {COMMIT}." in site.deploy(**given).stderr
    assert site.env()["BASE_MODEL_REVISION"] == site.env()["MODEL_REVISION"] == COMMIT
    site.deploy(LORA_MODULES=ADAPTERS)
    push(hub)
    assert [one["name"] for one in site.json("update", "-e", "SEED=1")["changes"]] == ["SEED"]
    assert site.json("update", "--unset=MODEL_REVISION")["commits"] == {
        "org/3b": NEXT_COMMIT,
        "sql": COMMIT,
        "law": COMMIT,
    }
    result = site.deploy(LORA_MODULES=f"sql=org/sql,law=hf://org/law@{COMMIT}")
    assert f"~ adapter sql: org/sql@{COMMIT} -> org/sql@{NEXT_COMMIT}" in result.stdout
    assert revisions(site.env()) == {"sql": NEXT_COMMIT, "law": COMMIT}
    site.deploy("--no-pin")
    assert "MODEL_REVISION" not in site.env()


@pytest.mark.parametrize("site", ["runpod"], indirect=True)
def test_a_worker_with_the_old_commit_in_its_cache_takes_the_new_one(site, hub, plan):
    """The cache of `plan`, which resolves the model as a worker does, stands for the volume."""
    for commit in (COMMIT, NEXT_COMMIT):
        site.deploy(LORA_MODULES="sql=org/sql")
        found = plan(hub, **site.env())
        assert [source.folder.name for source in (found.base, *found.adapters())] == [commit] * 2
        push(hub)


@on_both
def test_new_files_in_s3_are_a_change(site, aws, hub):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="adapters")
    for content, applied in ((b"1", True), (b"1", False), (b"2", True)):
        s3.put_object(Bucket="adapters", Key="a.tar.gz", Body=content)
        result = site.deploy("--json", LORA_MODULES="a=s3://adapters/a.tar.gz")
        assert json.loads(result.stdout)["applied"] == applied


@everywhere
def test_update_changes_only_what_it_names_and_rollback_restores_the_secrets(site):
    site.deploy(site.small, f"{site.most}=4", HF_TOKEN=OLD, A="old", B=1)
    assert "no previous version" in site.run("rollback").error
    first = site.env()
    result = site.json("update", "-e", "A=new", "-e", f"HF_TOKEN={NEW}", "--unset", "B")
    assert (result["applied"], result["answers"]["Answer"]) == (True, "Paris")
    assert sorted(map(list, map(dict.values, result["changes"]))) == [
        ["variable", "A", "old", "new"],
        ["variable", "B", "1", None],
        ["variable", "HF_TOKEN", "***", "***"],
    ]
    second, asked = site.env(), len(site.asked)
    assert (second["HF_TOKEN"], second["MODEL_NAME"], "B" in second) == (NEW, "org/3b", False)

    assert site.run("update", f"{site.most}=6").error is None  # This is not a version.
    assert (site.env(), site.limit(), len(site.asked)) == (second, 6, asked)
    for expected in (first, second):
        assert site.json("rollback")["applied"]
        assert site.env() | {"LLM_WORKER_PREVIOUS": 0} == expected | {"LLM_WORKER_PREVIOUS": 0}
    assert site.limit() == 6
    assert "Did you mean HF_TOKEN?" in site.run("update", "--unset=HF_TOKN").stderr
    assert "would have no model" in site.run("update", "--unset=HF_MODEL_ID").error
    assert site.run("delete").error is None
    assert not any(site.state())


@on_both
def test_another_model_drops_the_old_ones_pin_and_name_and_must_fit(site, hub):
    site.deploy(site.small, MODEL_REVISION="v1")
    push(hub)
    assert "would not fit safely" in site.run("update", "-e", "MODEL_NAME=org/70b").error
    assert site.run("update", "-e", "HF_MODEL_ID=org/8b").error is None
    env = site.env()
    assert (env["MODEL_REVISION"], env["SERVED_MODEL_NAME"]) == (NEXT_COMMIT, '["org/8b", "chat"]')
    assert "MODEL_NAME" not in env


@pytest.mark.parametrize("broken", ["all", "law"])
@everywhere
def test_a_version_that_does_not_answer_for_every_adapter_is_undone(site, broken):
    for seed in (1, 2):
        site.deploy(site.small, f"{site.most}=4", HF_TOKEN=OLD, SEED=seed)
    before, counts = site.env(), list(map(len, site.state()))
    flags = site.large, f"{site.most}=7"
    result = site.deploy(*flags, HF_TOKEN=NEW, LORA_MODULES=ADAPTERS, BROKEN=broken)
    assert "back at its previous version" in result.error
    assert ("The adapter law does not answer" in result.error) == (broken == "law")
    assert (site.env(), site.limit(), list(map(len, site.state()))) == (before, 4, counts)
    assert site.deploy(HF_TOKEN=OLD, SEED=2).stdout == "Nothing to change.\n"
    site.run("rollback")
    assert site.env()["SEED"] == "1"


@on_both
def test_a_new_endpoint_that_never_answered_is_tried_again(site):
    for _ in range(2):
        assert site.deploy(BROKEN="all").error
    assert "has not answered yet" in site.run("status").stdout
    assert site.deploy().error is None
    assert site.json("status")["can_roll_back"] is False


@on_both
def test_a_terminal_is_asked_before_something_is_removed(site, monkeypatch):
    def at_a_terminal(typed, *flags):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO(typed))
            patch.setattr("worker.deploy.changes._is_at_a_terminal", lambda: True)
            return site.deploy(*flags) if "--unset" not in flags else site.run("update", *flags)

    site.deploy(LORA_MODULES=ADAPTERS, A=1, B=2, C=3)
    assert at_a_terminal("", "--unset", "C").error is None
    written = site.writes()
    for typed in ("", "\n", "no\n"):
        result = at_a_terminal(typed)
        assert "Remove sql, law, A, B? [y/N]" in result.stderr and "Nothing was" in result.error
    assert site.writes() == written
    assert at_a_terminal("Y\n").error is None
    assert "A" not in site.env()


@on_both
def test_a_secret_that_the_shell_lacks_is_kept(site, tmp_path, monkeypatch):
    (file := tmp_path / "endpoint.yaml").write_text("secrets: HF_TOKEN")
    assert "Set HF_TOKEN in this shell" in site.deploy("-f", file).error
    site.deploy(HF_TOKEN=OLD)
    assert site.deploy("-f", file, SEED=1).error is None
    assert site.env()["HF_TOKEN"] == OLD


@on_both
def test_status_shows_what_is_deployed_and_what_it_costs(site):
    assert run("status", site.platform).stdout == "There are no endpoints.\n"
    site.deploy(site.small, f"{site.most}=4", HF_TOKEN=OLD, LORA_MODULES="sql=org/sql")
    written, found = site.writes(), site.json("status")
    price = 0.69 if site.platform == "runpod" else 1.127
    assert (found["usd_per_hour"], found["price_date"], found["workers"]["max"]) == (
        price,
        "live",
        4,
    )
    assert found["commits"] == {"org/3b": COMMIT, "sql": COMMIT}
    assert (found["variables"]["HF_TOKEN"], found["image"][-12:]) == ("***", "llm-worker:1")
    text = site.run("status").stdout
    assert f"${price:.2f} an hour" in text and COMMIT in text and OLD not in text
    assert json.loads(run("status", "--json").stdout)["endpoints"] == [found]
    assert max(map(len, run("status").stdout.splitlines())) <= 80
    assert "There is no endpoint other" in run("status", site.platform, "other").error
    assert site.writes() == written


@on_both
def test_a_model_in_the_shell_alone_is_pointed_out(site, monkeypatch):
    assert "-e MODEL_NAME=owner/name" in site.deploy(MODEL_NAME=None).error
    monkeypatch.setenv("MODEL_NAME", "org/3b")
    assert "Add `-e MODEL_NAME`" in site.deploy(site.small, MODEL_NAME=None).error
    assert site.writes() == []
    assert site.deploy(site.small, "--baked-model", MODEL_NAME=None).error is None


@on_both
def test_extra_models_are_sized_pinned_and_tried(site, hub):
    entries = [{"MODEL_NAME": "hf://org/sql@v1", "SERVED_MODEL_NAME": "sql", "MAX_MODEL_LEN": "8K"}]
    assert "EXTRA_MODELS take" in site.deploy(site.small, EXTRA_MODELS="org/8b").error
    assert "org/none (EXTRA_MODELS)" in site.deploy(EXTRA_MODELS="org/none").error
    assert site.deploy(EXTRA_MODELS=json.dumps(entries)).error is None
    assert site.asked == ["the model", "sql"]
    pins = {"MODEL_NAME": "org/sql", "MODEL_REVISION": COMMIT, "BASE_MODEL_REVISION": COMMIT}
    assert json.loads(site.env()["EXTRA_MODELS"]) == [entries[0] | pins]
    assert site.deploy(EXTRA_MODELS=json.dumps(entries)).stdout == "Nothing to change.\n"
    working = site.env()
    assert "sql does not answer" in site.run("update", "-e", "BROKEN=sql").error
    site.settle()
    assert site.env() == working
