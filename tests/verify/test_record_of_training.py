"""From a fine-tune with trl to a live endpoint: the record passes, and catches what is changed.

The base is a tiny Llama here. real_fine_tune.py runs the same tests on a published model.
"""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import architectures, damage, models, references
from tests.harness.commands import BASE_INSTALL
from tests.harness.processes import environment

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

RECORD, STEPS = "training_record.json", 20
BFLOAT16 = {"DTYPE": "bfloat16", "MAX_MODEL_LEN": 512}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return architectures.build(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """Gives the folder of an adapter that was trained under this major release of transformers."""

    @functools.cache
    def train(release):
        folder = tmp_path_factory.mktemp(f"under-{release}") / "adapter"
        references.run(release, Path(__file__).with_name("train.py"), base, folder, STEPS)
        return folder

    return train


def verify_url(server, *arguments):
    """Run `verify --url` on the base install. Returns the rows that are not plainly right."""
    command = [*BASE_INSTALL, "verify", "--url", server.url, "--json", *map(str, arguments)]
    ended = subprocess.run(
        command, env=environment({}), capture_output=True, text=True, check=False
    )
    report = json.loads(ended.stdout or pytest.fail(ended.stderr))
    assert "error" not in report
    assert ended.returncode == (0 if report["ok"] else 1)
    print(
        {
            one["probe"]: one["difference"] and round(one["difference"], 3)
            for one in report["probes"]
        }
    )
    rows = [one for one in report["probes"] if one["first_difference"]]
    return report["ok"], {
        one["probe"]: f"{one['first_difference']}: {one['cause']}" for one in rows
    }


@pytest.mark.parametrize("release", [pytest.param(4, marks=pytest.mark.contract), 5])
def test_a_fine_tune_passes_at_the_start_and_on_the_endpoint(workers, trained, release):
    folder = trained(release)
    record = json.loads((folder / RECORD).read_text())
    assert record["libraries"]["transformers"].startswith(f"{release}.")
    assert (folder / RECORD).stat().st_size < 50_000
    with workers.http({"MODEL_NAME": folder} | BFLOAT16) as server:
        assert "agrees with its training record" in server.log
        assert verify_url(server) == (True, {})


def test_examples_go_in_only_on_request_and_dropout_stays_out(trained):
    final = json.loads((trained(5) / RECORD).read_text())
    again = json.loads((trained(5).with_name("again") / RECORD).read_text())
    assert again["probes"] == [one for one in final["probes"] if "example" not in one["name"]]
    assert len(final["probes"]) == len(again["probes"]) + 2
    checkpoint = json.loads((trained(5) / f"checkpoint-{STEPS}" / RECORD).read_text())
    assert checkpoint["probes"] == final["probes"]


def _template(adapter, base):
    file = adapter / "chat_template.jinja"
    file.write_text(file.read_text().replace("You are a helpful", "You are a kind"))


def _tokenizer(adapter, base):
    steps = json.loads((adapter / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    models.edit_json(adapter / "tokenizer.json", pre_tokenizer=steps[-1])


def _rope_theta(adapter, base):
    config = json.loads((base / "config.json").read_text())
    half = (config.get("rope_parameters") or config)["rope_theta"] / 2
    damage.configure(base, rope_parameters=None, rope_theta=half)


def _lora_alpha(adapter, base):
    damage.configure(adapter, lora_alpha=8)


def _base(adapter, base):
    """Another fine-tune of the same base."""
    import torch

    torch.manual_seed(0)
    damage.edit_tensors(
        base, lambda old: {k: v * (1 + torch.randn_like(v) / 4) for k, v in old.items()}
    )


def _dropped_adapter(adapter, base):
    """The base's weights are saved where the merged model should be."""
    for path in adapter.glob("adapter_*"):
        path.unlink()
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(base / name, adapter / name)


def _checkpoint(adapter, base):
    name = "adapter_model.safetensors"
    shutil.copyfile(adapter / f"checkpoint-{STEPS // 2}" / name, adapter / name)


# Each change, what the start says of it, and a probe that shows it on the endpoint.
CHANGES = {
    _template: ("the chat template has changed since training", "chat"),
    _tokenizer: ("another tokenizer than in training", "digits and white space"),
    _rope_theta: ("rope_theta is", "long"),
    _lora_alpha: ("(lora_alpha / r) is 1, and was 2", "differs from the base"),
    _base: ("the adapter was trained on another base", "all texts and chats"),
    _dropped_adapter: ("the adapter is not applied", "differs from the base"),
    _checkpoint: ("another checkpoint's weights", "differs from the base"),
}


def changed(trained, base, tmp_path, change):
    adapter, base = damage.copy(trained(4), tmp_path / "adapter"), damage.copy(base, tmp_path / "b")
    change(damage.configure(adapter, base_model_name_or_path=str(base)), base)
    return {"MODEL_NAME": adapter} | BFLOAT16


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_recording_is_caught(workers, trained, base, tmp_path, change):
    env, (said, probe) = changed(trained, base, tmp_path, change), CHANGES[change]
    with workers.http(env | {"RECORD_CHECKS": "warn"}) as server:
        assert said in server.log
        is_ok, rows = verify_url(server, "--record", trained(4))
    assert not is_ok
    # A trained model's answers can saturate, so that a weaker adapter shows only in the median.
    assert probe in rows or (change in (_lora_alpha, _checkpoint) and "all texts and chats" in rows)


def test_a_difference_refuses_check_and_the_start(workers, trained, base, tmp_path):
    env = changed(trained, base, tmp_path, _tokenizer)
    first = r"is '\n' (198), and was '\n\n' (1116) in training"
    status, stdout, _ = workers.run(env, "check")
    assert status == 1
    assert first in stdout
    result, _ = workers.job(env, {"prompt": "Hi"})
    assert "RECORD_CHECKS=warn" in str(result["error"])


def test_a_deliberate_setting_warns_and_a_passed_replay_is_not_repeated(workers, trained):
    env = {"MODEL_NAME": trained(5), "CHAT_TEMPLATE": "{{ messages[-1].content }}"} | BFLOAT16
    for is_replayed in (True, False):
        with workers.http(env) as server:
            assert "(CHAT_TEMPLATE is set)" in server.log
            metrics = server.http.get("/metrics").text.splitlines()
            requests = sum(float(m.split()[-1]) for m in metrics if "request_success_total{" in m)
            assert (requests > 10) == is_replayed
            if not is_replayed:
                assert not verify_url(server)[0]
                assert verify_url(server, "--accept", "CHAT_TEMPLATE")[0]
