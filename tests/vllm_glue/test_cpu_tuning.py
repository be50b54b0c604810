"""Touching a CPU engine's memory ahead of it."""

import dataclasses
import os

import psutil
import pytest

from tests.harness import models
from tests.harness.processes import eventually
from worker.vllm_glue import cpu_tuning

MIB = 2**20


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_the_size_follows_the_weights_as_they_will_be_held(plan):
    def size(**env):
        made = plan(MODEL_NAME=models.snapshot(), VLLM_TARGET_DEVICE="cpu", **env)
        return cpu_tuning.engine_bytes(made.settings, made.model)

    stored = (models.snapshot() / "model.safetensors").stat().st_size
    small = size(DTYPE="bfloat16", KV_CACHE_MEMORY_BYTES=MIB)
    assert size(DTYPE="float32", KV_CACHE_MEMORY_BYTES=MIB) == small + stored
    assert size(DTYPE="bfloat16", KV_CACHE_MEMORY_BYTES=9 * MIB) == small + 8 * MIB
    assert size(KV_CACHE_MEMORY_BYTES=2**50) <= psutil.virtual_memory().total / 2


def test_nothing_is_touched_beside_a_merge_or_for_a_gpu(plan, monkeypatch):
    made = plan(MODEL_NAME=models.snapshot(), VLLM_TARGET_DEVICE="cpu")
    merged = dataclasses.replace(made.model, merged_for=("use_dora",))
    assert cpu_tuning.engine_bytes(made.settings, merged) == 0
    monkeypatch.setattr("worker.host.hardware.on_cpu", lambda _: False)
    assert cpu_tuning.engine_bytes(made.settings, made.model) == 0


def test_the_memory_is_held_until_it_is_released():
    before = set(psutil.Process().children())
    release = cpu_tuning.start(64 * MIB)
    (child,) = set(psutil.Process().children()) - before
    assert eventually(lambda: child.memory_full_info().uss >= 64 * MIB, 30)
    release()
    assert not child.is_running()
    release()  # A second attempt to start the engine does so.
