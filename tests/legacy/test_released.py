"""What the releases f4779f7 and 17182f6 offered and stored keeps working."""

import importlib
import inspect
import operator
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.processes import ROOT, Process

HERE = Path(__file__).parent


def takes(thing, released):
    """Whether every call that the released parameters allowed is still possible."""
    signature = inspect.signature(thing)
    names = [word.rstrip(":=") for word in released if word[0] != "*"]
    positional = [word.rstrip("=") for word in released if ":" not in word and word[0] != "*"]
    required = [word.rstrip(":") for word in released if word[-1] != "=" and word[0] != "*"]
    signature.bind(**dict.fromkeys(required))
    signature.bind(**dict.fromkeys(names))
    return list(signature.parameters)[: len(positional)] == positional


@pytest.mark.parametrize(("release", "at_least"), [("f4779f7", 400), ("17182f6", 1200)])
def test_every_released_name_imports_and_takes_the_same_arguments(monkeypatch, release, at_least):
    lines = (HERE / f"names_{release}.txt").read_text().splitlines()
    monkeypatch.syspath_prepend(ROOT / "sagemaker")
    # RunPod's SDK imports a package with the name of our script. It is put back afterwards.
    monkeypatch.setitem(sys.modules, "invoke", None)
    del sys.modules["invoke"]
    assert len(lines) > at_least
    for line in (line for line in lines if line[0] != "#"):
        address, *parameters = line.split()
        module, _, name = address.partition(":")
        thing = importlib.import_module(module)
        thing = operator.attrgetter(name)(thing) if name else thing
        assert not parameters or takes(thing, parameters), line


def test_an_old_path_is_the_same_module():
    from worker import flags
    from worker.model import engine_options as in_17182f6
    from worker.vllm_glue import engine_options

    assert flags is in_17182f6 is engine_options
    assert flags.__spec__.name == "worker.vllm_glue.engine_options"


def test_importing_the_cli_enters_a_spawned_child():
    command = [
        sys.executable,
        "-c",
        "import worker.cli; print(1)",
        "--multiprocessing-fork",
    ]
    with Process(command, {"LLM_WORKER_REPORTS": "/gone", "PYTHONPATH": ROOT}) as orphan:
        assert (orphan.wait(), orphan.stdout, orphan.log) == (1, "", "")


def test_the_base_install_needs_no_engine():
    script = """import sys
sys.modules.update(dict.fromkeys("torch vllm transformers peft numpy".split()))
import pkgutil, importlib, worker
for module in pkgutil.walk_packages(worker.__path__, "worker."):
    importlib.import_module(module.name)
print(worker.settings.Settings(model="a/b").model)"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "a/b\n"


@pytest.mark.parametrize(("variable", "model"), [("BAKED_DIR", None), ("CACHE_DIR", "org/adapter")])
def test_what_that_release_stored_is_used_as_it_is(plan, tmp_path, variable, model):
    """`stored_by_f4779f7` is what its `prepare --bake` wrote for a DoRA adapter on a tiny base."""
    stored = shutil.copytree(HERE / "stored_by_f4779f7", tmp_path / "stored")
    (merged,) = stored.glob("v1/merged/*/")
    before = {path: path.stat().st_mtime_ns for path in stored.rglob("*") if path.is_file()}
    env = {"MODEL_NAME": model, "DOWNLOAD_DIR": stored / "hub", "DTYPE": "float32"} if model else {}
    assert plan(**env, **{variable: stored}).fetch().folder == merged
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert list(tmp_path.glob("**/merged/*/")) == [merged]
