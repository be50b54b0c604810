"""A cached merge is used only for the exact files that it was made from. peft is faked here."""

import json
import shutil

import pytest

from tests.harness.stores import contents, weights, write_model
from worker.errors import HostError
from worker.storage import cache
from worker.weights import merge


@pytest.fixture
def base(tmp_path):
    (write_model(tmp_path / "base") / "generation_config.json").write_text('{"top_k": 1}')
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path, base):
    (folder := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "use_dora": True, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(weights(1))
    return folder


@pytest.fixture
def before_peft(monkeypatch):
    """What to do between the key and the merge, whose result is the adapter's own weights."""

    def copy(settings, adapter, base, dtype, folder, advance):
        while actions:
            actions.pop()()
        shutil.copyfile(adapter.folder / "adapter_model.safetensors", folder / "model.safetensors")

    actions = []
    monkeypatch.setattr(merge, "_merge", copy)
    return actions


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generation_config.json", '{"top_k": 2}'),
        ("generation_config.json", None),
        ("chat_template.jinja", None),
        ("preprocessor_config.json", "{}"),
    ],
)
def test_the_key_covers_all_that_is_copied(
    plan, base, adapter, before_peft, name, text, first_release
):
    planned = plan(MODEL_NAME=adapter, DTYPE="float32")
    folder = planned.fetch().folder
    if first_release:  # Its key, written out, so that no change here can move it.
        stats = {name: (base / name).stat() for name in ("config.json", "model.safetensors")}
        sizes = {name: (stat.st_size, int(stat.st_mtime)) for name, stat in stats.items()}
        hashes = contents(adapter)
        folder = folder.rename(folder.with_name(cache.digest((base, sizes), hashes, "float32")))
    before_peft.append(pytest.fail)
    assert plan(MODEL_NAME=adapter, DTYPE="float32").fetch().folder == folder
    before_peft.clear()
    (base / name).write_text(text) if text else (base / name).unlink()
    served = plan(MODEL_NAME=adapter, DTYPE="float32").fetch().folder / name
    assert (served.read_text() if served.exists() else None) == text


def test_an_adapter_saved_during_the_merge_is_never_kept_as_the_old_one(plan, adapter, before_peft):
    file = adapter / "adapter_model.safetensors"
    before_peft.append(lambda: file.write_bytes(weights(2)))
    with pytest.raises(HostError, match="saved again during the merge"):
        plan(MODEL_NAME=adapter).fetch()
    file.write_bytes(weights(1))
    assert (plan(MODEL_NAME=adapter).fetch().folder / "model.safetensors").read_bytes() == weights(
        1
    )
