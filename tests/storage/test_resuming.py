"""A download that was killed, or that failed, goes on where it stopped."""

import multiprocessing
import os
import re
import socket
from pathlib import Path

import pytest

from tests.harness.processes import eventually
from tests.harness.proxy import Fault, flipped
from tests.harness.stores import KINDS, contents, leftovers
from tests.storage.test_hashes import MIB, publish_weights
from worker.errors import HostError
from worker.model.resolve import find_model
from worker.storage import partial_file, staging

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
LAST_PARTS = f"bytes=({8 * MIB}|{9 * MIB})-"


def asked_for(store):
    """The bytes of the ranges that were requested since the last call."""
    ranges = re.findall(r"bytes=(\d+)-(\d+)", " ".join(store.proxy.seen(store.weights)))
    store.proxy.requests.clear()
    return sum(int(end) + 1 - int(start) for start, end in ranges)


def kill_after_8_mib(store, home, hostname=None):
    """Returns the folder of the unfinished file."""
    settings = store.plan(MODEL_NAME=store.folder, DOWNLOAD_RETRY_WINDOW=60).settings
    settings = settings.model_copy(update={"model": store.env["MODEL_NAME"]})

    def download():
        if hostname:
            socket.gethostname = lambda: hostname
        find_model(settings).fetch()

    def unfinished():
        folders = (Path(top) for top, _, _ in os.walk(home) if ".unfinished-" in top)
        return next((one for one in folders if partial_file.bytes_in(one) >= 8 * MIB), None)

    store.proxy.fail(LAST_PARTS, Fault(503))
    (child := fork.Process(target=download)).start()
    try:
        assert eventually(unfinished, 60)
    finally:
        child.kill()
        child.join()
    store.proxy.heal()
    asked_for(store)
    return unfinished()


def nothing_is_left(root):
    return [*leftovers(root), *root.rglob(".unfinished-*"), *root.rglob("archive.tar.gz")] == []


@pytest.mark.parametrize(("kind", "hostname"), [*((k, None) for k in KINDS), ("hub", "elsewhere")])
def test_a_killed_download_resumes(store, tmp_path, monkeypatch, kind, hostname):
    monkeypatch.setattr(staging, "_STALLED_SECONDS", 2)
    publish_weights(store := store(kind), 9 * MIB)
    kill_after_8_mib(store, tmp_path / "home", hostname)
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert MIB < asked_for(store) < 1.2 * MIB
    assert nothing_is_left(tmp_path)


@pytest.mark.parametrize("harm", ["a flipped bit", "lost data", "a cut journal", "a new version"])
def test_what_a_kill_left_is_not_trusted(store, tmp_path, harm):
    data = publish_weights(store := store("s3"), 9 * MIB)
    folder = kill_after_8_mib(store, tmp_path / "home")
    if harm == "a flipped bit":
        (folder / "data").write_bytes(flipped((folder / "data").read_bytes()))
    elif harm == "lost data":
        os.truncate(folder / "data", MIB)
    elif harm == "a cut journal":
        os.truncate(folder / "journal", (folder / "journal").stat().st_size - 3)
    else:
        (store.folder / "model.safetensors").write_bytes(flipped(data, 1000))
        store.publish()
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert nothing_is_left(tmp_path)


@pytest.mark.parametrize(("checks", "resumes"), [("downloads", True), ("off", False)])
def test_after_a_reboot_only_a_file_with_a_hash_resumes(store, monkeypatch, checks, resumes):
    publish_weights(store := store("hub"), 9 * MIB)
    store.proxy.fail(f"bytes={9 * MIB}-", Fault(503))
    with pytest.raises(HostError):
        store.plan(DOWNLOAD_RETRY_WINDOW=1, HASH_CHECKS=checks).fetch()
    store.proxy.heal()
    asked_for(store)
    monkeypatch.setattr(staging, "boot_id", lambda: "another")
    assert contents(store.plan(HASH_CHECKS=checks).fetch().folder) == contents(store.folder)
    assert (asked_for(store) < 9 * MIB) == resumes


def test_a_download_that_nobody_resumes_goes_after_a_week(tmp_path):
    for name in (".unfinished-old", ".unfinished-new"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / ".unfinished-old", (0, 0))
    staging.sweep(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".unfinished-new"]
