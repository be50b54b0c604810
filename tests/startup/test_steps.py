"""The start's two retries. vLLM's config is real; only the load of the weights is scripted."""

from unittest import mock

import pytest

from tests.harness import architectures, models
from worker.errors import HostError, StartupError
from worker.settings import Settings
from worker.startup import loading, steps
from worker.startup.deadline import Deadline

pytestmark = pytest.mark.engine

BROKEN_FORK = "Cannot re-initialize CUDA in forked subprocess."
NO_LORA = "LlamaForCausalLM does not support LoRA yet."


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    models.adapter(folder / "adapter", base=architectures.build(folder / "base"))
    return {"MODEL_NAME": str(folder / "adapter"), "CACHE_DIR": str(folder / "cache")}


@pytest.fixture
def start(files, monkeypatch):
    """Starts a worker whose loads fail with these errors in turn. `start.loads` lists each load."""
    import torch

    def run(errors, **env):
        def load_engine(engine, deadline, *_):
            torch.ones(
                2**22
            ).exp()  # Starts OpenMP's threads, as an image processor's warm-up does.
            run.loads.append((engine.forks, bool(engine.made_from[1].merged_for), deadline))
            if errors:
                raise RuntimeError(errors.pop(0))

        monkeypatch.setattr(loading, "load_engine", load_engine)
        monkeypatch.setattr(loading, "build_app", lambda *_: None)
        # This hook fits a config to a CPU, with libraries that the CUDA wheels do not bring.
        with mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config"):
            env |= {"VLLM_TARGET_DEVICE": "cpu", "DISTRIBUTED_EXECUTOR_BACKEND": "uni"}
            return steps.boot(Settings(environ=files | env))

    run.loads = []
    torch.set_num_threads(2)
    yield run
    torch.set_num_threads(1)


def test_both_retries_share_one_deadline_and_keep_what_the_other_changed(start):
    booted = start([BROKEN_FORK, NO_LORA], VLLM_WORKER_MULTIPROC_METHOD="fork")
    forked, merged, deadlines = zip(*start.loads, strict=True)
    assert (forked, merged) == ((True, False, False), (False, False, True))
    assert all(deadline is deadlines[0] for deadline in deadlines)
    assert booted.model.merged_for


@pytest.mark.parametrize("error", [BROKEN_FORK, NO_LORA])
def test_a_failure_that_returns_is_retried_once(start, error):
    with pytest.raises(StartupError, match=error):
        start([error] * 5, VLLM_WORKER_MULTIPROC_METHOD="fork")
    assert len(start.loads) == 2


def test_a_start_that_spawns_already_is_not_retried(start):
    with pytest.raises(StartupError, match=BROKEN_FORK):
        start([BROKEN_FORK], VLLM_WORKER_MULTIPROC_METHOD="spawn")
    assert len(start.loads) == 1


def test_the_deadline_also_ends_the_wait_for_a_merge(start, monkeypatch):
    monkeypatch.setattr(Deadline, "left", lambda _: 0)
    with pytest.raises(HostError, match=r"still being prepared.*Raise STARTUP_TIMEOUT"):
        start([NO_LORA])
