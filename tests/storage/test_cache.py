"""A cache entry is complete or absent, whatever happens to the process that writes it."""

import errno
import multiprocessing
import os
import re
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import filelock
import pytest

from tests.harness.stores import leftovers
from worker.errors import HostError
from worker.host import environment
from worker.model.resolve import Model
from worker.settings import Settings
from worker.startup import preparation
from worker.storage import cache

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "volume").mkdir()
    return Settings(environ={"BASE_PATH": str(tmp_path / "volume")})


def write(folder):
    (folder / "weights").write_text("whole")


def test_a_killed_builder_leaves_nothing_to_trust_and_is_cleaned_up(settings):
    def die(folder):
        (folder / "weights").write_text("ha")
        os.kill(os.getpid(), signal.SIGKILL)

    child = fork.Process(target=cache.build_once, args=(settings, "merged/a", die))
    child.start()
    child.join()
    assert cache.find(settings, "merged/a") is None
    folder = cache.build_once(settings, "merged/a", write)
    assert (folder / "weights").read_text() == "whole"
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def test_a_full_disk_is_the_hosts_fault_and_leaves_nothing(settings):
    def fill(folder):
        write(folder)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(HostError, match="disk filled up"):
        cache.build_once(settings, "merged/a", fill)
    assert list(settings.base_path.rglob("weights")) == []


def test_racing_builders_agree_even_where_locks_do_not_work(settings, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(filelock, "FileLock", no_locks)
    both_building = fork.Barrier(2, timeout=30)

    def build(folder):
        for name in ("first", "second"):
            (folder / name).write_text(str(os.getpid()))
            both_building.wait()

    racers = [fork.Process(target=cache.build_once, args=(settings, "m/a", build)) for _ in "ab"]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0]
    folder = cache.find(settings, "m/a")
    assert (folder / "first").read_text() == (folder / "second").read_text()


def test_an_entry_is_reused_until_it_is_damaged(settings):
    folder = cache.build_once(settings, "merged/a", write)
    assert cache.build_once(settings, "merged/a", pytest.fail) == folder
    (folder / "weights").write_text("cut")
    assert (cache.build_once(settings, "merged/a", write) / "weights").read_text() == "whole"


def test_reading_ahead_reads_each_byte_once(tmp_path, monkeypatch):
    sizes, counts, send = {"a": 2500, "b": 1000, "absent": 1}, [], os.sendfile
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(sizes[name]))
    monkeypatch.setattr(preparation, "_READ_PART_BYTES", 1000)
    monkeypatch.setattr(os, "sendfile", lambda *args: counts.append(n := send(*args)) or n)
    preparation._read_ahead(Model("m", tmp_path, tmp_path, {}, sizes, None, None))
    assert sorted(filter(None, counts)) == [500, 1000, 1000, 1000]


def _stop_halfway(number):
    def build(folder):
        (folder / "first").write_text("theirs")
        os.kill(os.getpid(), number)
        folder.mkdir(exist_ok=True)  # As libraries do before they save.
        (folder / "second").write_text("theirs")

    return build


def test_a_killed_builder_that_nobody_has_collected_is_cleaned_up(settings):
    cache.build_once(settings, "merged/other", write)
    build = _stop_halfway(signal.SIGKILL)
    (child := fork.Process(target=cache.build_once, args=(settings, "merged/a", build))).start()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert leftovers(settings.base_path)
    cache.build_once(settings, "merged/other", pytest.fail)
    assert leftovers(settings.base_path) == []
    child.join()


def test_a_frozen_builder_holds_up_nobody_and_publishes_no_half(settings, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr("worker.storage.staging._STALLED_SECONDS", 0)
    build = _stop_halfway(signal.SIGSTOP)
    frozen = fork.Process(target=cache.build_once, args=(settings, "merged/a", build), daemon=True)
    frozen.start()
    try:
        os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
        for path in leftovers(settings.base_path):
            os.utime(path, (0, 0))
        folder = cache.build_once(settings, "merged/a", write)
        assert (folder / "weights").read_text() == "whole"
        assert re.search(r"Waiting for another process(.|\n)*has stalled", caplog.text)
        assert leftovers(settings.base_path) == []
        shutil.rmtree(folder)
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    frozen.join()
    assert (cache.find(settings, "merged/a"), leftovers(settings.base_path)) == (None, [])


def test_a_builder_that_is_alive_is_waited_for(settings, monkeypatch):
    monkeypatch.setattr("worker.storage.staging._STALLED_SECONDS", 3)
    inside = fork.Event()

    def slowly(folder):
        inside.set()
        time.sleep(5.5)
        write(folder)

    (builder := fork.Process(target=cache.build_once, args=(settings, "m/a", slowly))).start()
    assert inside.wait(60)
    assert (cache.build_once(settings, "m/a", pytest.fail) / "weights").read_text() == "whole"
    builder.join()


@pytest.mark.parametrize("reverse", [False, True])
def test_another_hosts_leftovers_go_once_their_pulse_has_stopped(settings, monkeypatch, reverse):
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: iter(sorted(glob(*args), reverse=reverse)))
    (parent := settings.base_path / "llm-worker/v1/archives").mkdir(parents=True)
    for name, age in ((".partial-far-1-dead", 200), (".partial-far-1-busy", 0)):
        (parent / name).mkdir()
        (parent / f"{name}.alive").touch()
        os.utime(parent / f"{name}.alive", (time.time() - age,) * 2)
    cache.build_once(settings, "merged/a", write)
    assert {path.name for path in parent.iterdir()} == {name, f"{name}.alive"}


@pytest.mark.parametrize("sign", ["SAGEMAKER_SAFE_PORT_RANGE", "SM_NUM_GPUS"])
def test_on_sagemaker_caches_go_to_the_large_volume_unless_named(settings, tmp_path, sign):
    (registry := tmp_path / "home/.cache/vllm/modelinfos").mkdir(parents=True)
    (registry / "baked.json").touch()
    (large := tmp_path / "large").mkdir()

    def folders(**environ):
        os.environ.pop("VLLM_CACHE_ROOT", None)
        settings = Settings(environ={name: str(value) for name, value in environ.items()})
        with mock.patch("tempfile.tempdir", str(large)):
            engine = environment.export(settings)
            return cache.writable_place(settings, "a"), Path(os.environ["HF_HUB_CACHE"]), engine

    assert all(folder.is_relative_to(tmp_path / "home") for folder in folders())
    assert all(folder.is_relative_to(large) for folder in folders(**{sign: 1}))
    assert (folders(**{sign: 1})[2] / "modelinfos/baked.json").exists()
    named = {
        "CACHE_DIR": tmp_path / "a",
        "HF_HOME": tmp_path / "a",
        "VLLM_CACHE_ROOT": tmp_path / "a",
    }
    assert all(folder.is_relative_to(tmp_path / "a") for folder in folders(**named, **{sign: 1}))
