"""vLLM's caches reach a new container by the volume, the image or S3, and never harm a start."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from tests.harness.proxy import Fault, Proxy
from worker.config import table
from worker.host import environment, hardware
from worker.model.resolve import Model
from worker.settings import Settings
from worker.storage import cache
from worker.storage.compile_cache import EngineCache

MODEL = Model("m", Path("/m"), Path("/m"), {}, {}, None, None)
MADE = {"modelinfos/llama.json", "inductor/kernel.so"}
TIME = 1_700_000_001_234_567_891


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Starts a new container's cache, restores it, and publishes the files that it `makes`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def start(env, makes=(), model=MODEL):
        (root := tmp_path / os.urandom(4).hex()).mkdir()
        settings = Settings(environ={name: str(value) for name, value in env.items()})
        (host := EngineCache(settings, root, model)).restore()
        before = host.contents()
        for name in makes:
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("content")
            os.utime(root / name, ns=(TIME, TIME))
        host.publish(before)
        return host

    return start


@pytest.fixture(params=["volume", "folder", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("aws")
        boto3.client("s3").create_bucket(Bucket="caches")
        return {"COMPILE_CACHE": "s3://caches/llm/"}
    (tmp_path / "volume").mkdir()
    return {"BASE_PATH" if request.param == "volume" else "COMPILE_CACHE": tmp_path / "volume"}


def test_a_new_container_gets_the_files_with_their_times(container, store):
    container(store, MADE)
    second = container(store | {"ENABLE_LOG_REQUESTS": 1, "SEED": 3}, ["triton/other.cubin"])
    assert second.contents() == container(store).contents() == {*MADE, "triton/other.cubin"}
    assert (second.root / "inductor/kernel.so").stat().st_mtime_ns == TIME
    other = Model("n", Path("/n"), Path("/n"), {}, {}, None, None)
    assert container(store, model=other).contents() == {"modelinfos/llama.json"}


def test_workers_that_publish_at_once_leave_one_whole_set(container, store):
    container(store)  # boto3's first client cannot be made on several threads.
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: container(store, [f"{n}/a.so", f"{n}/b.so"]), range(4)))
    found = container(store).contents()
    assert found
    assert {name.replace("a.so", "b.so") for name in found} <= found


@pytest.mark.parametrize("damage", ["flipped", "cut", "foreign"])
def test_a_damaged_or_foreign_archive_costs_only_a_compile(container, tmp_path, damage, caplog):
    store = {"COMPILE_CACHE": tmp_path / "store"}
    container(store, MADE)
    (archive,) = tmp_path.glob("store/compiled-*.zip")
    data = bytearray(archive.read_bytes())
    data[data.index(b"kernel.so") + 11] ^= 1
    archive.write_bytes(data if damage == "flipped" else data[:-30])
    if damage == "foreign":
        shutil.copyfile(*tmp_path.glob("store/registry-*.zip"), archive)
    assert container(store).contents() == {"modelinfos/llama.json"}
    assert "Ignoring the cache" in caplog.text
    container(store, MADE)
    assert container(store).contents() == MADE


def test_no_damaged_byte_of_an_archive_stops_a_start(container, tmp_path):
    env = {"COMPILE_CACHE": tmp_path / "store"}
    host = container(env, ["inductor/kernel.so"])
    (archive,) = tmp_path.glob("store/compiled-*.zip")
    data = archive.read_bytes()
    for position in range(len(data)):
        archive.write_bytes(data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :])
        shutil.rmtree(host.root)
        host.root.mkdir()
        host.restore()
        assert {(host.root / name).read_text() for name in host.contents()} <= {"content"}


def test_a_bug_in_the_worker_is_not_taken_for_a_damaged_archive(container, tmp_path, monkeypatch):
    env = {"COMPILE_CACHE": tmp_path / "store"}
    host = container(env, MADE)
    monkeypatch.setattr("worker.storage.compile_cache_stores.Folder.open", None)
    with pytest.raises(TypeError):
        host.restore()
    with pytest.raises(TypeError):
        host.publish(set())


def test_a_warm_start_writes_nothing_to_s3_and_an_outage_stops_none(container, aws, monkeypatch):
    boto3.client("s3").create_bucket(Bucket="caches")
    store = {"COMPILE_CACHE": "s3://caches"}
    container(store, MADE)
    with Proxy(aws["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        assert container(store).contents() == MADE
        assert [line.split()[0] for line in proxy.requests] == ["HEAD", "GET"] * 2
        proxy.fail("", Fault(503))
        assert container(store, ["a/b.so"]).contents() == {"a/b.so"}


def test_code_is_loaded_only_from_where_the_operator_said(container, tmp_path):
    data = tmp_path / "data"
    container({"COMPILE_CACHE": data / "cache"}, MADE)
    (data / "config.json").write_text("{}")
    (data / "serving.properties").write_text(f"option.compile_cache={data}/cache")
    shutil.copytree(data / "cache", tmp_path / "home/.cache/llm-worker/v1/engine")
    assert container({"MODEL_DIR": data}).contents() == set()
    assert container({"MODEL_DIR": data, "COMPILE_CACHE": data / "cache"}).contents() == MADE
    shutil.copytree(data / "cache", tmp_path / "image/v1/engine")
    assert container({"BAKED_DIR": tmp_path / "image"}).contents() == MADE


def test_the_first_releases_archive_is_restored(container, tmp_path):
    settings, versions = Settings(environ={}), (table.versions(), table.vllm_version())
    key = cache.digest(versions, hardware.processor_name(settings), "/m", (), {"seed": 3})
    (tmp_path / "v1/engine").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / f"v1/engine/compiled-{key}.zip", "w") as archive:
        archive.writestr("inductor/kernel.so", "content")
    assert container({"CACHE_DIR": tmp_path, "SEED": 3}).contents() == {"inductor/kernel.so"}


@pytest.mark.parametrize(
    "name",
    ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"],
)
def test_each_compiler_works_in_the_folder_that_is_kept(tmp_path, monkeypatch, name):
    monkeypatch.delenv(name, raising=False)
    environment.export(Settings(environ={"VLLM_CACHE_ROOT": str(tmp_path)}))
    assert Path(os.environ[name]).is_relative_to(tmp_path)
