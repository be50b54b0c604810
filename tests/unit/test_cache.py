"""What is kept between starts is whole or absent, whatever happens to its writer."""

import errno
import multiprocessing
import os
import signal
from pathlib import Path

import filelock
import pytest

from worker.errors import HostError
from worker.model import cache
from worker.model.resolve import Model
from worker.settings import Settings
from worker.startup.engine_cache import EngineCache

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


def test_vllms_cache_travels_by_the_volume_and_a_damaged_one_is_ignored(settings, tmp_path):
    model = Model("m", Path("/m"), Path("/m"), {}, {}, None, None)

    def on_host(name):
        (tmp_path / name).mkdir()
        host = EngineCache(settings, tmp_path / name, model)
        host.restore()
        return host

    first = on_host("first")
    made = {"modelinfos/llama.json", "inductor/kernel.so"}
    for name in made:
        (first.root / name).parent.mkdir()
        (first.root / name).write_text("content")
    first.publish(before=set())
    assert on_host("second").contents() == made

    (archive,) = settings.base_path.rglob("compiled-*.zip")
    archive.write_bytes(archive.read_bytes().replace(b"content", b"garbage"))
    assert on_host("third").contents() == {"modelinfos/llama.json"}
    first.publish(before=set())
    assert on_host("fourth").contents() == made
