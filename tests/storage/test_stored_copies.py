"""A truncated, stale or half-updated copy is never served, and never blocks a later start."""

import gzip
import io
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import threading

import pytest

from tests.harness.hub import COMMIT
from tests.harness.proxy import Fault
from tests.harness.stores import KINDS, contents, leftovers, packed, weights, write_model
from tests.storage.test_locations import cached_by_another_tool
from worker.errors import HostError, ModelError
from worker.model.resolve import find_model

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

DAMAGES = {
    "cut weights": lambda folder: os.truncate(folder / "model.safetensors", 1000),
    "emptied template": lambda folder: os.truncate(folder / "chat_template.jinja", 0),
    "cut config": lambda folder: os.truncate(folder / "config.json", 9),
    "lost template": lambda folder: (folder / "chat_template.jinja").resolve().unlink(),
}


def retrain(store, seed):
    (store.folder / "model.safetensors").write_bytes(weights(seed))
    (store.folder / "chat_template.jinja").write_text(f"{{{{ messages }}}} {seed}")
    store.publish()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_fetched_again_and_until_then_not_served(store, kind, damage):
    store = store(kind)
    DAMAGES[damage](store.plan().fetch().folder)
    store.proxy.fail("", Fault(503))
    with pytest.raises(HostError):
        store.plan().fetch()
    store.proxy.heal()
    assert contents(store.plan().fetch().folder) == contents(store.folder)


@pytest.mark.parametrize("damage", [*DAMAGES][:3])
def test_so_is_one_that_another_tool_downloaded(store, tmp_path, damage):
    store = store("hub")
    DAMAGES[damage](cached_by_another_tool(tmp_path / "cache", store.folder))
    model = store.plan(HF_HUB_CACHE=tmp_path / "cache").fetch()
    assert contents(model.folder) == contents(store.folder)
    assert len(store.hub.downloads) == 1


def test_another_tools_blobs_are_checked_by_their_names(store, tmp_path):
    store = store("hub")
    (store.folder / "results.json").write_text("{}\n{}")  # Not JSON, and of no concern.
    template = cached_by_another_tool(tmp_path / "cache", store.folder) / "chat_template.jinja"
    name = subprocess.check_output(["git", "hash-object", template], text=True).strip()
    template.symlink_to(template.rename(tmp_path / name))
    store.plan(HF_HUB_CACHE=tmp_path / "cache").fetch()
    assert store.proxy.requests == []
    os.truncate(template, 10)
    model = store.plan(HF_HUB_CACHE=tmp_path / "cache").fetch()
    assert contents(model.folder) == contents(store.folder)


@pytest.mark.parametrize("garbage", [b"", b'{"fil', b"[]", b'{"files": 1}', b"\xff"])
@pytest.mark.parametrize("kind", KINDS)
def test_damaged_records_block_nothing(store, tmp_path, kind, garbage):
    store = store(kind)
    store.plan().fetch()
    for pattern in ("llm-worker/*.json", "objects.json", ".complete.json", "refs/main"):
        for record in (tmp_path / "home").rglob(pattern):
            record.write_bytes(garbage)
            assert contents(store.plan().fetch().folder) == contents(store.folder)


@pytest.mark.parametrize("kind", ["s3", "archive"])
def test_an_object_replaced_in_mid_download_is_never_kept_as_the_old_one(store, kind):
    store = store(kind)
    first = shutil.copytree(store.folder, store.folder.with_name("first"))

    def replace_before_the_second_half(line):
        if store.proxy.seen(store.weights)[1:] == [line]:
            retrain(store, 1)

    store.proxy.fail(store.weights, Fault("close"), times=1)
    store.proxy.on_request = replace_before_the_second_half
    try:
        folder = store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch().folder
    except HostError as error:
        assert "changed in S3" in str(error)
        folder = store.plan().fetch().folder
    assert contents(folder) == contents(store.folder) != contents(first)
    shutil.copytree(first, store.folder, dirs_exist_ok=True)
    store.proxy.on_request = lambda line: None
    store.publish()
    assert contents(store.plan().fetch().folder) == contents(first)


def test_an_object_replaced_after_the_listing_is_refused(store):
    store = store("s3")
    planned = store.plan()
    retrain(store, 1)
    with pytest.raises(HostError, match=r"model\.safetensors changed in S3"):
        planned.fetch()


def test_a_new_readme_costs_no_download_and_no_copy(store):
    store = store("s3")
    whole = contents(store.plan().fetch().folder)
    store.s3.put_object(Bucket="models", Key="m/README.md", Body=b"new")
    store.plan()
    store.proxy.fail("", Fault(503))
    assert contents(store.plan().fetch().folder) == whole
    assert len(store.proxy.seen(store.weights)) == 1


@pytest.mark.parametrize("kind", ["hub", "s3"])
def test_a_whole_copy_serves_until_the_newer_one_is_whole(store, kind):
    store = store(kind)
    planned = store.plan()
    old = contents(planned.fetch().folder)
    retrain(store, 1)
    newer = find_model(planned.settings, refresh=True)
    store.proxy.fail("", Fault(503))
    assert contents(store.plan().fetch().folder) == old
    store.proxy.heal()
    newer.fetch()
    store.proxy.fail("", Fault(503))
    assert contents(store.plan().fetch().folder) == contents(store.folder)


@pytest.mark.parametrize("kind", ["hub", "s3"])
def test_an_adapter_with_a_models_config_is_complete_only_with_its_weights(store, tmp_path, kind):
    store = store(kind)
    config = {"base_model_name_or_path": str(write_model(tmp_path / "base")), "peft_type": "LORA"}
    (store.folder / "adapter_config.json").write_text(json.dumps(config))
    (store.folder / "model.safetensors").unlink()
    if kind == "s3":
        store.s3.delete_object(Bucket="models", Key="m/model.safetensors")

    def publish(seed):
        (store.folder / "adapter_model.safetensors").write_bytes(weights(seed))
        store.publish()

    def served():
        adapter = store.plan().adapter
        adapter.fetch(["adapter_model.safetensors"])
        return (adapter.folder / "adapter_model.safetensors").read_bytes()

    publish(1)
    assert served() == weights(1)
    publish(2)
    find_model(store.plan().settings, refresh=True)  # Downloads only the small files.
    store.proxy.fail("", Fault(503))
    assert served() == weights(1)


def test_a_model_with_an_adapter_beside_it_is_complete_only_with_the_models_weights(
    store, tmp_path
):
    store = store("hub")
    (store.folder / "adapter_config.json").write_text("{}")
    (store.folder / "adapter_model.safetensors").write_bytes(weights(1))
    DAMAGES["cut weights"](cached_by_another_tool(tmp_path / "cache", store.folder))
    model = store.plan(HF_HUB_CACHE=tmp_path / "cache").fetch()
    assert contents(model.folder) == contents(store.folder)


def test_a_commit_that_the_hub_has_dropped_blocks_no_later_start(store):
    store = store("hub")
    store.plan()
    retrain(store, 1)
    with pytest.raises(HostError, match="no longer has the commit"):
        store.plan().fetch()
    assert contents(store.plan().fetch().folder) == contents(store.folder)


def test_a_lone_snapshot_without_refs_stands_for_the_main_branch(store, tmp_path, caplog):
    caplog.set_level("INFO")
    store, cache = store("hub"), tmp_path / "cache"
    snapshot = cached_by_another_tool(cache, store.folder)
    refs = snapshot.parents[1] / "refs"
    store.proxy.fail("", Fault(503))
    (refs / "main").rename(refs / "v1")
    with pytest.raises(HostError):
        store.plan(HF_HUB_CACHE=cache)
    shutil.rmtree(refs)
    assert store.plan(HF_HUB_CACHE=cache).fetch().folder == snapshot
    assert COMMIT in caplog.text
    with pytest.raises(HostError):
        store.plan(HF_HUB_CACHE=cache, MODEL_REVISION="v1")
    shutil.copytree(snapshot, snapshot.with_name("2" * 40))
    with pytest.raises(HostError):
        store.plan(HF_HUB_CACHE=cache)


def test_a_pinned_commit_does_not_stand_for_the_main_branch(store):
    store = store("hub")
    store.plan(MODEL_REVISION=COMMIT).fetch()
    retrain(store, 1)
    assert contents(store.plan().fetch().folder) == contents(store.folder)


def _flipped(data):
    return data[:150_000] + bytes([data[150_000] ^ 1]) + data[150_001:]


def _last_header(tar):
    return tarfile.open(fileobj=io.BytesIO(tar)).getmembers()[-1].offset


@pytest.mark.parametrize(
    "damage",
    [
        lambda tar: _flipped(gzip.compress(tar)),
        lambda tar: gzip.compress(tar)[:-4],
        lambda tar: gzip.compress(tar, 0)[: _last_header(tar) + 100],
        lambda tar: gzip.compress(tar[: _last_header(tar)]),
        lambda tar: gzip.compress(tar[: _last_header(tar) + 100]),
        lambda tar: gzip.compress(tar.replace(b"./tokenizer.json", b"./tokenizer.jsom")),
        lambda tar: tar,
        lambda tar: b"",
    ],
)
def test_a_damaged_archive_is_refused_and_not_kept(store, tmp_path, damage):
    store = store("archive")
    (file := tmp_path / "m.tar.gz").write_bytes(damage(packed(store.folder, "w")))
    store.s3.upload_file(str(file), "models", "m.tar.gz")
    for name in (file, "s3://models/m.tar.gz"):
        with pytest.raises(ModelError, match=r"cannot be unpacked.*Pack it again"):
            store.plan(MODEL_NAME=name)
    assert list((tmp_path / "home").rglob("config.json")) == []


@pytest.mark.parametrize("volume_has_links", [True, False])
def test_an_archive_with_hard_links(plan, tmp_path, monkeypatch, volume_has_links):
    folder = write_model(tmp_path / "model")
    (folder / "special_tokens_map.json").symlink_to("tokenizer.json")
    (folder / "added_tokens.json").hardlink_to(folder / "tokenizer.json")
    subprocess.run(["tar", "-czhf", tmp_path / "m.tar.gz", "-C", folder, "."], check=True)
    if not volume_has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    assert contents(plan(MODEL_NAME=tmp_path / "m.tar.gz").fetch().folder) == contents(folder)


def test_an_archive_replaced_by_one_of_the_same_size_and_time(plan, tmp_path):
    folder, file, revisions = write_model(tmp_path / "model"), tmp_path / "m.tar.gz", set()
    for seed in (1, 2):
        (folder / "model.safetensors").write_bytes(weights(seed))
        file.write_bytes(gzip.compress(packed(folder, "w"), 0))
        os.utime(file, (1, 1))
        model = plan(MODEL_NAME=file).fetch()
        assert contents(model.folder) == contents(folder)
        revisions.add(model.revision)
    assert len(revisions) == 2


def _prepare_and_die(settings, steps, taken):
    """SIGKILL after so many lines of the code that stores things, on whichever thread."""

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if "worker/storage" in name and not name.endswith(("/files.py", "/json_types.py")):
            taken.value += event == "line"
            if taken.value >= steps:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
        return None

    threading.settrace(trace)
    sys.settrace(trace)
    find_model(settings, refresh=True).fetch()


@pytest.mark.parametrize("kind", KINDS)
def test_killed_at_any_point_it_leaves_a_cache_that_starts(store, tmp_path, kind):
    """Each round prepares a new version of the model, over the last or in an empty cache."""
    store, chance = store(kind), random.Random(13)
    settings = store.plan().settings

    def prepare(steps):
        taken = fork.RawValue("i")
        (child := fork.Process(target=_prepare_and_die, args=(settings, steps, taken))).start()
        child.join()
        return child.exitcode, taken.value

    shutil.rmtree(tmp_path / "home")
    status, steps = prepare(10**9)
    assert (status, steps > 100) == (0, True)
    kills, served = 0, contents(store.folder)
    for seed in range(1, int(os.environ.get("KILL_ROUNDS", 16))):
        if is_empty := chance.random() < 0.5:
            shutil.rmtree(tmp_path / "home")
        retrain(store, seed)
        kills += prepare(chance.randrange(steps))[0] == -signal.SIGKILL
        if not is_empty:  # With the store down, the last version or this one serves, whole.
            store.proxy.fail("", Fault(503))
            assert contents(store.plan().fetch().folder) in (served, contents(store.folder))
            store.proxy.heal()
        started = contents(store.plan().fetch().folder)
        assert started == contents(store.folder) or (kind, started) == ("hub", served)
        assert leftovers(tmp_path) == []
        served = contents(find_model(settings, refresh=True).fetch().folder)
        assert served == contents(store.folder)
    assert kills >= 10


def test_what_boto3_left_in_an_earlier_releases_copy_is_removed(store):
    store = store("s3")
    folder = store.plan().fetch().folder
    (left := folder / "model.safetensors.1a2B3c4D").write_text("half")
    os.utime(left, (0, 0))
    assert contents(store.plan().fetch().folder) == contents(store.folder)
