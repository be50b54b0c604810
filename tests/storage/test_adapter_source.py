"""Finding an adapter by name in a folder, on S3 and on the Hub, and telling half an upload."""

import json
import time
from types import SimpleNamespace

import boto3
import pytest

from tests.harness import stores
from tests.harness.hub import Hub
from worker.errors import HostError, ModelError, SettingsError
from worker.settings import Settings
from worker.storage import adapter_source, adapter_uploads
from worker.storage.adapter_source import CONFIG, File, NoSuchAdapter, Version
from worker.storage.adapter_uploads import Unfinished

WEIGHTS = "adapter_model.safetensors"


def adapter(seed):
    return {CONFIG: json.dumps({"r": seed}).encode(), WEIGHTS: stores.weights(seed, 1000)}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def source_at(place):
    return adapter_source.of(Settings(environ={"LORA_SOURCE": str(place)}))


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "tenants").mkdir()
    return SimpleNamespace(source=source_at(root), put=lambda at, files: write(root / at, files))


@pytest.fixture
def bucket(aws):
    (s3 := boto3.client("s3")).create_bucket(Bucket="adapters")

    def put(at, files):
        for name, data in files.items():
            key = f"{at[3:]}/{name}" if at.startswith("../") else f"tenants/{at}/{name}"
            s3.put_object(Bucket="adapters", Key=key, Body=data)

    return SimpleNamespace(source=source_at("s3://adapters/tenants"), put=put)


@pytest.fixture
def owner(tmp_path, monkeypatch):
    import huggingface_hub.constants

    def put(at, files):
        repo = f"other/{at[3:]}" if at.startswith("../") else f"org/{at}"
        write(hub.repos.setdefault(repo, tmp_path / repo), files)
        hub.earlier_commits.append(hub.commit)
        hub.commit = f"{len(hub.earlier_commits):040}"

    with Hub({}) as hub:
        hub.lists_hashes = True
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield SimpleNamespace(source=source_at("hf://org"), put=put, hub=hub)


@pytest.fixture(params=["folder", "bucket", "owner"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", "bucket"])
def tree(request):
    return request.getfixturevalue(request.param)


def copied(version, folder):
    version.download(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_the_adapters_own_files_are_copied(store, tmp_path):
    store.put("acme", adapter(1) | {"optimizer.pt": b"x", "training_args.bin": b"x"})
    store.put("acme-2", adapter(2))
    assert copied(store.source.find("acme"), tmp_path / "copy") == adapter(1)


def test_a_new_upload_is_a_new_version_and_its_id_pins_it(store):
    store.put("acme", adapter(1))
    first = store.source.find("acme")
    assert store.source.find("acme").key == store.source.find(f"acme@{first.id}").key == first.key
    store.put("acme", adapter(22))
    assert store.source.find("acme").id != first.id
    assert store.source.find(f"acme@{first.id}", first).key == first.key
    with pytest.raises(NoSuchAdapter):
        store.source.find("acme@unknown")


def test_a_subfolder_is_a_version(tree, tmp_path):
    tree.put("acme", adapter(2))
    tree.put("acme/v1", adapter(1))
    assert copied(tree.source.find("acme@v1"), tmp_path / "old") == adapter(1)
    assert copied(tree.source.find("acme"), tmp_path / "new") == adapter(2)


def test_no_name_leads_outside_the_source(store, tmp_path):
    store.put("acme", adapter(1))
    store.put("../secret", adapter(2))
    names = ["../secret", "other/secret", "acme/../../secret", "..", ".", "acme@..", "acme/"]
    names += ["acme@../../secret", "%2e%2e%2fsecret", "..\\secret", str(tmp_path / "secret")]
    for name in [*names, "secret", "acm", "acme\n", "acme\0", "é" * 96, "a" * 300, "\ud800"]:
        with pytest.raises(NoSuchAdapter):
            store.source.find(name)


def test_a_link_out_of_the_folder_counts_as_missing(folder, tmp_path):
    folder.put("../secret", adapter(1))
    folder.put("acme", adapter(2))
    (tmp_path / "tenants/out").symlink_to(tmp_path / "secret")
    (tmp_path / "tenants/alias").symlink_to("acme")
    with pytest.raises(NoSuchAdapter):
        folder.source.find("out")
    assert copied(folder.source.find("alias"), tmp_path / "copy") == adapter(2)


def test_an_outage_of_the_hub_is_no_miss(owner, monkeypatch):
    monkeypatch.setattr(adapter_source, "_RETRY_SECONDS", 0)
    owner.hub.outage = 503
    with pytest.raises(HostError):
        owner.source.find("acme")


def test_a_source_that_is_wrong_says_so(tree, tmp_path):
    with pytest.raises(SettingsError, match="not a folder"):
        source_at(tmp_path / "unmounted")
    tree.put("../tenants", adapter(1))
    with pytest.raises(SettingsError, match="itself an adapter"):
        tree.source.check()


def version(config=None, weights=None):
    """Each file is given as its content and its age in seconds."""
    given = {CONFIG: config, WEIGHTS: weights}
    files = {name: File(1, one[0], NOW - one[1]) for name, one in given.items() if one}
    return Version("acme", "id", files, print)


NOW = 1e9
OLD = version(("a", 9000), ("a", 9000))


@pytest.mark.parametrize(
    ("new", "previous", "lacks"),
    [
        (version(config=("a", 1)), None, WEIGHTS),
        (version(weights=("a", 1)), None, CONFIG),
        (version(("b", 1), ("a", 9000)), OLD, "no new weights"),
        (version(("b", 1), ("a", 9000)), None, "no new weights"),
        (version(("a", 9000), ("b", 1)), OLD, "no new adapter_config"),
        (version(("b", 1), ("b", 5)), OLD, None),
        (version(("a", 5), ("b", 1)), OLD, None),
        (version(("a", 1), ("a", 2)), None, None),
        (version(("a", 9000), ("b", 31)), OLD, None),  # `aws s3 sync` skips an unchanged config.
        (version(("b", 301), ("a", 9000)), OLD, None),  # The config was edited by hand.
    ],
)
def test_half_an_upload_is_waited_for(monkeypatch, new, previous, lacks):
    monkeypatch.setattr(adapter_source, "time", SimpleNamespace(time=lambda: NOW))
    if lacks:
        with pytest.raises(Unfinished, match=lacks):
            adapter_uploads.require_both_files(new, previous, 30)
    else:
        assert adapter_uploads.require_both_files(new, previous, 30) is None


def test_files_that_change_during_the_copy_are_not_used(tree, tmp_path):
    tree.put("acme", adapter(1))

    def look_again():
        tree.put("acme", {CONFIG: adapter(22)[CONFIG]})
        return tree.source.find("acme")

    with pytest.raises(Unfinished, match="changed"):
        adapter_uploads.download(tree.source.find("acme"), tmp_path / "copy", look_again)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_that_is_cut_short_is_waited_for_and_then_refused(
    folder, tmp_path, monkeypatch, name
):
    folder.put("acme", adapter(1) | {name: adapter(1)[name][:-3]})
    (found := folder.source.find("acme")).download(tmp_path / "copy")
    with pytest.raises(Unfinished):
        adapter_uploads.require_whole(found, tmp_path / "copy")
    monkeypatch.setattr(adapter_source, "time", SimpleNamespace(time=lambda: time.time() + 400))
    with pytest.raises(ModelError, match="Upload it again"):
        adapter_uploads.require_whole(found, tmp_path / "copy")
