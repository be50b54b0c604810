"""No byte is stored that does not have its hash, and `prepare` replaces those that have lost it."""

import hashlib
import threading

import pytest

from tests.harness import stores
from tests.harness.hub import COMMIT
from tests.harness.proxy import Fault, flipped
from tests.harness.stores import KINDS, contents, leftovers, weights
from tests.storage.test_locations import cached_by_another_tool
from worker.errors import HostError, ModelError
from worker.model.resolve import find_model
from worker.storage import cache, checksums

MIB = 2**20


def publish_weights(store, size):
    (store.folder / "model.safetensors").write_bytes(data := weights(1, size))
    store.publish()
    return data


def stored_bytes(root):
    return [path.read_bytes() for path in root.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        *((kind, file) for kind in ("hub", "mirror", "s3") for file in ("safetensors", "jinja")),
        ("archive", "gz"),
    ],
)
def test_a_flipped_bit_is_fetched_again_or_refused(store, tmp_path, kind, file):
    store = store(kind.replace("mirror", "hub"))
    if kind == "hub":
        store.hub.lists_hashes = True
    store.proxy.fail(f"GET .*{file}", Fault("flip"))
    with pytest.raises(ModelError, match=rf"{file}.* arrived damaged.*same bytes came twice"):
        store.plan().fetch()
    wrong = [flipped(path.read_bytes()) for path in store.folder.iterdir()]
    assert not set(wrong) & set(stored_bytes(tmp_path / "home"))
    assert leftovers(tmp_path) == []

    store.proxy.heal()
    store.proxy.fail(f"GET .*{file}", Fault("flip"), times=1)
    assert contents(store.plan().fetch().folder) == contents(store.folder)


def test_damage_that_differs_each_time_is_the_hosts_fault(store):
    store = store("hub")
    for at in (-1, -2, -3):
        store.proxy.fail(store.weights, Fault("flip", at=at), times=1)
    with pytest.raises(HostError, match="arrived damaged"):
        store.plan().fetch()


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_in_one_part_of_a_large_file(store, kind):
    publish_weights(store := store(kind), 9 * MIB)
    store.proxy.fail(f"bytes={3 * MIB}-", Fault("flip"), times=1)
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert len(store.proxy.seen(f"bytes={3 * MIB}-")) == 2


def test_the_listing_counts_where_a_mirror_hashes_its_own_damaged_copy(store):
    store = store("hub")
    store.hub.lists_hashes = True
    planned, file = store.plan(), store.folder / "model.safetensors"
    file.write_bytes(flipped(file.read_bytes()))
    with pytest.raises(ModelError, match="arrived damaged"):
        planned.fetch()


@pytest.mark.parametrize("etag", ["opaque-7", "f" * 64])
def test_a_server_whose_etags_are_no_hashes_can_be_used(store, caplog, etag):
    store = store("hub")
    size = str((store.folder / "model.safetensors").stat().st_size)
    store.proxy.fail("HEAD .*safetensors", Fault(200, {"etag": etag, "x-linked-size": size}))
    env = {}
    if len(etag) == 64:
        with pytest.raises(ModelError, match="HASH_CHECKS=off"):
            store.plan().fetch()
        env = {"HASH_CHECKS": "off"}
    assert contents(store.plan(**env).fetch().folder) == contents(store.folder)
    assert ("only its size is checked" in caplog.text) == (not env)


def upload_in_parts(store, data, sizes, **options):
    where = {"Bucket": "models", "Key": "m/model.safetensors"}
    where["UploadId"] = store.s3.create_multipart_upload(**where, **options)["UploadId"]
    parts, start = [], 0
    for number, size in enumerate([*sizes, len(data)], 1):
        part = store.s3.upload_part(**where, PartNumber=number, Body=data[start : start + size])
        parts.append({"PartNumber": number, "ETag": part["ETag"]})
        start += size
    store.s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})


@pytest.mark.parametrize("sizes", [[], [3000] * 4, [3000, 2000, 4000, 3000]])
def test_an_object_that_was_uploaded_in_parts(store, monkeypatch, sizes):
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)
    upload_in_parts(store := store("s3"), publish_weights(store, 14_000), sizes)
    store.proxy.fail(store.weights, Fault("flip"), times=1)
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert len(store.proxy.seen(store.weights)) == 2


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA1", "SHA256", None])
def test_the_etag_of_an_object_under_kms_is_no_hash(store, caplog, algorithm):
    """moto gives such an object its MD5 all the same."""
    store = store("s3")
    data = publish_weights(store, 1000)
    options = {"ServerSideEncryption": "aws:kms", "ChecksumAlgorithm": algorithm or "CRC32"}
    store.s3.put_object(Bucket="models", Key="m/model.safetensors", Body=data, **options)
    if not algorithm:  # S3's own default, which Python cannot compute.
        stated = {"x-amz-server-side-encryption": "aws:kms"}
        stated["x-amz-checksum-crc64nvme"] = "AAAAAAAAAAA="
        store.proxy.fail("HEAD .*safetensors", Fault(200, stated))
    store.proxy.fail(store.weights, Fault("flip"), times=1 if algorithm else 0)
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert ("only its size is checked" in caplog.text) == (not algorithm)


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of the blocks that are hashed."""
    sizes, update = [], checksums.Hasher.update
    monkeypatch.setattr(
        checksums.Hasher,
        "update",
        lambda self, block: (update(self, block), sizes.append(len(block))),
    )
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_start_hashes_nothing(store, hashed, kind):
    (store := store(kind)).plan().fetch()
    assert sum(hashed) > 300_000
    hashed.clear()
    store.plan().fetch()
    assert hashed == []


def test_a_file_is_hashed_while_its_last_part_is_still_to_come(store, hashed):
    publish_weights(store := store("hub"), 9 * MIB)
    planned, failing = store.plan(DOWNLOAD_RETRY_WINDOW=60), []
    hashed.clear()

    def hold_back_the_last_part(line):
        if f"bytes={9 * MIB}-" in line and sum(hashed) >= 9 * MIB:
            store.proxy.heal()
            failing.append(False)

    store.proxy.fail(f"bytes={9 * MIB}-", Fault(503))
    store.proxy.on_request = hold_back_the_last_part
    assert contents(planned.fetch().folder) == contents(store.folder)
    assert (failing, sum(hashed)) == ([False], (store.folder / "model.safetensors").stat().st_size)


def prepared(store, **env):
    settings = store.plan(**env).settings.model_copy(update={"hash_checks": "all"})
    return find_model(settings, refresh=True)


def flip_in_place(path):
    path.write_bytes(flipped(path.read_bytes()))


@pytest.mark.parametrize("file", ["model.safetensors", "chat_template.jinja"])
@pytest.mark.parametrize("kind", [*KINDS, "another tool's"])
def test_prepare_replaces_a_damaged_file_and_whatever_was_made_from_it(store, tmp_path, kind, file):
    store, env = store(kind if kind in KINDS else "hub"), {"HF_HUB_CACHE": tmp_path / "cache"}
    if kind not in KINDS:
        cached_by_another_tool(tmp_path / "cache", store.folder)
    before = store.plan(**env)
    folder = before.fetch().folder
    store.proxy.requests.clear()
    assert (intact := prepared(store, **env)).fetch().folder == folder
    assert (intact.base.identity, store.proxy.seen(store.weights)) == (before.base.identity, [])

    flip_in_place(folder / file)
    (healed := prepared(store, **env)).fetch()
    assert contents((later := store.plan(**env)).fetch().folder) == contents(store.folder)
    assert later.base.identity == healed.base.identity != before.base.identity


def test_prepare_without_the_hub_does_not_pass_a_damaged_copy(store):
    store = store("hub")
    folder = store.plan().fetch().folder
    store.proxy.fail("", Fault(503))
    assert prepared(store).fetch().folder == folder
    flip_in_place(folder / "model.safetensors")
    with pytest.raises(HostError, match="503"):
        prepared(store)


def test_a_damaged_file_does_not_come_back_from_an_older_version(store):
    store = store("s3")
    flip_in_place(store.plan().fetch().folder / "model.safetensors")
    store.s3.put_object(Bucket="models", Key="m/README.md", Body=b"new")
    prepared(store)  # It is stopped before the weights.
    assert contents(store.plan().fetch().folder) == contents(store.folder)


def test_a_damaged_entry_that_the_worker_built_is_built_again(plan, tmp_path):
    settings = plan(MODEL_NAME=stores.write_model(tmp_path / "model"), HASH_CHECKS="all").settings
    flip_in_place(cache.overlay(settings, {"a": b"right"}) / "a")
    assert (cache.overlay(settings, {"a": b"right"}) / "a").read_bytes() == b"right"


@pytest.mark.parametrize("how", ["in order", "backwards", "damaged", "breaks off"])
def test_what_xet_writes_is_checked_and_continued(store, monkeypatch, hashed, how):
    """Xet's servers cannot be stood in for, so the library's one call to them is."""
    data = publish_weights(store := store("hub"), 9 * MIB)
    half = 4 * MIB

    def xet_get(*, incomplete_path, **_):
        with incomplete_path.open("r+b", buffering=0) as file:
            file.seek(half if how == "backwards" else 0)
            file.write(data[half:] if how == "backwards" else data[:half])
            while sum(hashed) < half:
                threading.Event().wait(0.01)
            if how == "breaks off":
                raise RuntimeError("CAS service error")
            file.seek(0)
            file.write(flipped(data) if how == "damaged" else data)

    monkeypatch.setattr("huggingface_hub.file_download.xet_get", xet_get)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    headers = {"x-xet-hash": "a" * 64, "x-xet-refresh-route": f"{store.proxy.url}/xet"}
    headers |= {"x-linked-etag": hashlib.sha256(data).hexdigest(), "x-linked-size": str(len(data))}
    store.proxy.fail("HEAD .*safetensors", Fault(200, headers | {"x-repo-commit": COMMIT}))
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    parts = {"damaged": 10, "breaks off": 6}.get(how, 0)
    assert len(store.proxy.seen(r"safetensors bytes=\d+-\d\d")) == parts
