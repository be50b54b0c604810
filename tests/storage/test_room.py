"""A full volume is freed of what the worker stored and nobody uses, and of nothing else."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.processes import eventually
from tests.harness.stores import KINDS, contents, weights
from tests.storage.test_locations import cached_by_another_tool
from worker.errors import HostError, ModelError, StartupError
from worker.model.resolve import find_model
from worker.settings import Settings
from worker.startup import preparation
from worker.storage import cache, partial_file, room, staging, usage
from worker.storage.compile_cache import EngineCache

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SIZE = 1_200_000  # Of one model.


class Volume:
    """A folder that claims to be a disk with room for two and a half models."""

    def __init__(self, path):
        self.path, self.total = path, int(2.5 * SIZE)

    def used(self):
        stats = []
        for parent, _, names in os.walk(self.path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    stats.append(Path(parent, name).lstat())
        return sum({stat.st_ino: stat.st_size for stat in stats}.values())

    def usage(self, _):
        return SimpleNamespace(total=self.total, free=self.total - self.used())


@pytest.fixture
def volume(tmp_path, monkeypatch):
    (volume := Volume(tmp_path / "volume")).path.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(shutil, "disk_usage", volume.usage)
    return volume


@pytest.fixture
def settings(volume):
    return Settings(environ={"BASE_PATH": str(volume.path)})


@contextlib.contextmanager
def running(work, hostname=None):
    """Runs `work` as another worker, which lives until the block ends. Gives its result."""
    ours, theirs = fork.Pipe()

    def run():
        if hostname:
            socket.gethostname = lambda: hostname
        try:
            theirs.send(work())
        except StartupError as error:
            theirs.send(error)
        time.sleep(600)

    (process := fork.Process(target=run)).start()
    theirs.close()
    try:
        if isinstance(result := ours.recv(), Exception):
            raise result
        yield result
    finally:
        process.kill()
        process.join()


def run(work, hostname=None):
    with running(work, hostname) as result:
        return result


def new_version(store, volume, seed):
    """Publishes new weights, and returns a function that fetches them onto the volume."""
    (store.folder / "model.safetensors").write_bytes(weights(seed, SIZE))
    store.publish()
    settings = store.plan(MODEL_NAME=store.folder, BASE_PATH=volume.path).settings
    settings = settings.model_copy(update={"model": store.env["MODEL_NAME"]})
    return lambda: find_model(settings, refresh=True).fetch().folder


def builder(settings, name, size=SIZE):
    def build(folder):
        room.require(settings, folder, size, name)
        (folder / "weights").write_bytes(bytes(size))

    return lambda: cache.build_once(settings, f"merged/{name}", build)


@pytest.mark.parametrize("kind", KINDS)
def test_new_versions_replace_old_ones_but_not_one_that_is_served(store, volume, kind):
    store = store(kind)
    with running(new_version(store, volume, 0)) as served:
        first, folders = contents(store.folder), []
        for seed in (1, 2, 3):
            folders.append(run(new_version(store, volume, seed)))
            assert contents(folders[-1]) == contents(store.folder)
            assert volume.used() <= volume.total
        assert contents(served) == first
    assert [folder.exists() for folder in folders] == [False, False, True]


@pytest.mark.parametrize("kind", KINDS)
def test_a_volume_for_one_copy_can_be_updated(store, volume, kind):
    store, volume.total = store(kind), int(1.5 * SIZE)
    for seed in (1, 2):
        assert contents(run(new_version(store, volume, seed))) == contents(store.folder)


@pytest.mark.parametrize("kind", ["hub", "s3"])
def test_a_quota_that_the_volume_does_not_report(store, volume, monkeypatch, kind):
    store, write = store(kind), partial_file.PartialFile.write

    def write_within_quota(file, *arguments):
        if volume.used() + file.size > volume.total:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write(file, *arguments)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**50, free=2**50))
    monkeypatch.setattr(partial_file.PartialFile, "write", write_within_quota)
    folders = [run(new_version(store, volume, seed)) for seed in (1, 2, 3)]
    assert [folder.exists() for folder in folders] == [False, True, True]


def test_the_entry_that_was_used_longest_ago_goes_first(settings):
    a, b = run(builder(settings, "a")), run(builder(settings, "b"))
    run(lambda: cache.find(settings, "merged/a"))
    c = run(builder(settings, "c"))
    assert [folder.exists() for folder in (a, b, c)] == [True, False, True]


def test_nothing_is_removed_if_that_would_not_be_enough(settings):
    unused = run(builder(settings, "a"))
    with running(builder(settings, "b")), pytest.raises(HostError, match="Too little disk"):
        run(builder(settings, "c", 2 * SIZE))
    assert unused.exists()


def test_what_others_put_there_stays(store, volume, settings):
    store, volume.total = store("hub"), 10 * SIZE
    added_to = run(new_version(store, volume, 1))
    (added_to / "notes.txt").write_text("mine")
    theirs = cached_by_another_tool(
        volume.path / "huggingface-cache/hub", store.folder, "models--o--m"
    )
    store.hub.repos["o/m"] = store.folder
    (theirs / "tokenizer.json").unlink()  # The worker completes this snapshot.
    store.hub.commit = theirs.name
    run(lambda: store.plan(MODEL_NAME="o/m", BASE_PATH=volume.path).fetch())
    shares_a_blob = added_to.with_name("2" * 40)
    ours = run(new_version(store, volume, 2))
    shutil.copytree(ours, shares_a_blob, symlinks=True)
    (by_hand := volume.path / "llm-worker/v1/merged/by-hand").mkdir(parents=True)
    (by_hand / "weights").write_bytes(bytes(SIZE))
    kept = {folder: contents(folder) for folder in (added_to, theirs, shares_a_blob, by_hand)}

    def always_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(HostError, match="disk filled up"):
        cache.build_once(settings, "merged/a", always_full)
    assert not ours.exists()
    assert {folder: contents(folder) for folder in kept} == kept


@pytest.mark.parametrize("kind", ["hub", "s3"])
def test_weights_that_two_versions_share_stay_with_the_one_that_is_served(
    store, volume, settings, kind
):
    store = store(kind)
    old = run(new_version(store, volume, 1))
    (store.folder / "chat_template.jinja").write_text("{{ messages }}")
    with running(new_version(store, volume, 1)) as served:
        run(builder(settings, "a"))
        run(builder(settings, "b"))
        assert (old.exists(), contents(served)) == (False, contents(store.folder))


def test_a_worker_on_another_host_is_known_by_its_renewed_lease(settings, volume, monkeypatch):
    monkeypatch.setattr(usage, "_RENEW_SECONDS", 0.05)

    def age_leases():
        for lease in (leases := list(volume.path.rglob("using-*"))):
            os.utime(lease, (0, 0))
        return leases

    with running(builder(settings, "a"), "elsewhere") as served:
        (lease,) = age_leases()
        assert eventually(lambda: lease.stat().st_mtime > 0, 30)
        with pytest.raises(HostError, match="Too little disk"):
            run(builder(settings, "b", 2 * SIZE))
    age_leases()
    run(builder(settings, "b", 2 * SIZE))
    assert not served.exists()


def test_a_model_stays_after_the_process_that_fetched_it_has_ended(store, volume, settings):
    store = store("hub")
    new_version(store, volume, 1)
    for_model = store.plan(MODEL_NAME=store.folder, BASE_PATH=volume.path).settings

    def start():
        child = preparation.fork(for_model.model_copy(update={"model": "org/model"}), volume.path)
        folder = preparation.receive_model(child).folder
        child.stop()
        return folder

    snapshot = run(lambda: store.plan(BASE_PATH=volume.path).fetch().folder)
    for work in (start, lambda: store.plan(MODEL_NAME=snapshot).model.folder):
        with running(work) as served, pytest.raises(HostError, match="Too little disk"):
            assert served == snapshot
            run(builder(settings, "a", 2 * SIZE))
    run(builder(settings, "a", 2 * SIZE))
    assert not snapshot.exists()


def test_a_worker_waits_while_its_entry_is_removed_and_then_builds_it_again(settings):
    folder = run(builder(settings, "a"))
    (entry,) = usage.entries(folder.parents[1])
    user = fork.Process(target=builder(settings, "a"))
    with entry.removing() as removable:
        before = set(entry.root.rglob("using-*"))
        user.start()
        assert removable and eventually(lambda: set(entry.root.rglob("using-*")) - before, 30)
        shutil.rmtree(folder)
    user.join()
    assert (user.exitcode, (folder / "weights").stat().st_size) == (0, SIZE)


def test_an_unfinished_download_goes_before_any_entry(settings, volume):
    kept = run(builder(settings, "a"))
    (unfinished := volume.path / "llm-worker/v1/s3/x" / f"{staging.UNFINISHED}1").mkdir(
        parents=True
    )
    (unfinished / "data").write_bytes(os.urandom(SIZE))
    run(builder(settings, "b"))
    assert (kept.exists(), unfinished.exists()) == (True, False)


def test_compile_archives_are_removed_too(settings, volume, tmp_path):
    def compile_for(name):
        (root := tmp_path / name).mkdir()
        (root / "kernel.so").write_bytes(os.urandom(SIZE))
        EngineCache(settings, root, SimpleNamespace(folder=Path(name), adapters=())).publish(set())

    for name in "ab":
        run(lambda name=name: compile_for(name))
    run(builder(settings, "a"))
    assert len(list(volume.path.glob("*/v1/engine/*.zip"))) == 1


def test_a_baked_model_is_never_removed(volume):
    settings = Settings(environ=dict.fromkeys(("BAKED_DIR", "CACHE_DIR"), str(volume.path)))
    run(builder(settings, "a"))
    with pytest.raises(HostError, match="Too little disk"):
        run(builder(settings, "b", 2 * SIZE))


def test_a_read_only_repository_folder_on_refresh(store, volume, monkeypatch, caplog):
    store = store("hub")
    refresh = new_version(store, volume, 1)
    snapshot, mkdir, write_text = refresh(), Path.mkdir, Path.write_text

    def refusing(call):  # Permissions would not stop root.
        def refuse(path, *arguments, **options):
            if path.is_relative_to(snapshot.parents[1]) and not path.is_dir():
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return call(path, *arguments, **options)

        return refuse

    monkeypatch.setattr(Path, "mkdir", refusing(mkdir))
    monkeypatch.setattr(Path, "write_text", refusing(write_text))
    assert refresh() == snapshot
    with pytest.raises(ModelError, match=r"models--org--model.*Read-only.*DOWNLOAD_DIR"):
        new_version(store, volume, 2)()
    elsewhere = store.plan(BASE_PATH=volume.path, DOWNLOAD_DIR=volume.path / "other").settings
    assert contents(find_model(elsewhere, refresh=True).fetch().folder) == contents(store.folder)


def test_an_s3_key_that_is_also_a_folder(store):
    store = store("s3")
    store.s3.put_object(Bucket="models", Key="m/a/b.json", Body=b"{}")
    store.s3.put_object(Bucket="models", Key="m/a", Body=b"")  # Some tools mark a folder so.
    assert (store.plan().fetch().folder / "a/b.json").is_file()
    store.s3.put_object(Bucket="models", Key="m/a", Body=b"text")
    with pytest.raises(ModelError, match=r"both an object and.*remove s3://models/m/a\."):
        store.plan()
    store.s3.delete_object(Bucket="models", Key="m/a")
    store.s3.put_object(Bucket="models", Key=f"m/{'x' * 300}.json", Body=b"{}")
    with pytest.raises(ModelError, match=r"File name too long.*Rename"):
        store.plan()
