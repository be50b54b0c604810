"""A patch that did not take effect fails the start, or is skipped with a line in the log.

The real starts in the other tests apply every patch; here the libraries are changed under them.
"""

import asyncio
import sys
from types import SimpleNamespace

import fastapi
import pydantic
import pytest

from tests.harness.hub import Hub
from tests.harness.tiny_app import gateway
from worker.engine import Engine
from worker.errors import StartupError
from worker.platforms import queue_posts, runpod, served_model
from worker.settings import Settings
from worker.vllm_glue import cpu_tuning, media_connector, patches, start_tuning, vllm_config
from worker.vllm_glue.parsers import serving
from worker.vllm_glue.parsers.selection import Parsers

pytestmark = [pytest.mark.contract, pytest.mark.engine]

LIBRARY = """
def helper(): return "theirs"
def unused(): return "theirs"
def run(): return helper()
"""


@pytest.fixture(autouse=True)
def _vllm():
    vllm_config.import_libraries(Settings(environ={}), use_gpu=False)


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "small_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("small_library")
    del sys.modules["small_library"]


def patch_of(name, **fields):
    fields = {"reason": "it is wrong", "required": True, "check": patches._is_used} | fields
    return patches.Patch(f"small_library:{name}", **fields)


def ours(*_):
    return lambda: "ours"


def test_a_patch_lasts_for_its_block_or_for_good(library):
    with patches.applied(patch_of("helper"), ours):
        assert library.run() == "ours"
    assert library.run() == "theirs"
    patches.apply(patch_of("helper"), ours)
    assert library.run() == "ours"


@pytest.mark.parametrize("name", ["absent", "unused"])
def test_a_target_that_is_gone_or_unused_is_never_silent(library, caplog, name):
    with pytest.raises(StartupError, match=f"small_library:{name} took no effect.*it is wrong"):
        patches.apply(patch_of(name), ours)
    patches.apply(patch_of(name, required=False), ours)
    assert f"small_library:{name} took no effect" in caplog.text
    assert not hasattr(library, "absent")


def test_a_patch_that_adds_a_method_never_replaces_a_real_one(library, caplog):
    with patches.applied(patch_of("helper", adds=True, required=False), ours):
        assert library.run() == "theirs"
    assert "took no effect" in caplog.text


def test_the_tuning_fits_this_vllm(caplog):
    on_cpu = SimpleNamespace(
        device_config=SimpleNamespace(device_type="cpu"),
        compilation_config=SimpleNamespace(inductor_compile_config={}),
    )
    with (
        start_tuning.trimming_the_engines_heap(),
        start_tuning.TokenizerCopies().postponed(True),
        cpu_tuning.reusing_a_cpus_compiled_model(on_cpu),
    ):
        pass
    assert "took no effect" not in caplog.text


def test_tuning_whose_target_is_gone_is_skipped(monkeypatch, caplog):
    monkeypatch.delattr("vllm.v1.engine.core.freeze_gc_heap")
    with start_tuning.trimming_the_engines_heap():
        pass
    assert "freeze_gc_heap took no effect" in caplog.text


def test_cpu_tuning_leaves_a_gpu_alone():
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Compiled

    on_gpu = SimpleNamespace(
        device_config=SimpleNamespace(device_type="cuda"),
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
    )
    with cpu_tuning.reusing_a_cpus_compiled_model(on_gpu):
        assert not hasattr(Compiled, "finalize_loading")
    assert not cpu_tuning.may_keep_forking(on_gpu)


def test_a_media_guard_that_vllm_bypasses_fails_the_start(monkeypatch):
    from vllm.connections import HTTPConnection

    async def without_our_session(self, url, **_):
        return b"what the private address answered"

    monkeypatch.setattr(HTTPConnection, "async_get_bytes", without_our_session)
    with pytest.raises(StartupError, match="can reach the worker's private network"):
        media_connector.guard_media(())


def test_the_media_guard_allows_the_users_networks_after_its_check():
    media_connector.guard_media(("127.0.0.0/8",))
    with Hub({}) as private:
        with pytest.raises(Exception, match="cannot be fetched"):
            asyncio.run(media_connector.fetch_audio(f"{private.url}/absent", None))
        assert private.requests


def test_an_app_without_its_chat_servers_fails_the_start():
    with pytest.raises(StartupError, match="parser_cls took no effect"):
        serving.fit_to_requests(Settings(environ={}), Parsers(tool="hermes"), SimpleNamespace())
    engine = SimpleNamespace(tasks=("generate",), app=SimpleNamespace(state=SimpleNamespace()))
    with pytest.raises(StartupError, match="default_sampling_params took no effect"):
        Engine.extend_chat_defaults(engine, dict)


class Tokens(pydantic.BaseModel):
    tokens: list[int]


@pytest.mark.parametrize("fastapi_changed", [False, True])
def test_validators_that_fastapi_does_not_call_fail_the_start(monkeypatch, fastapi_changed):
    app, router = fastapi.FastAPI(), fastapi.APIRouter()

    @router.post("/detokenize")
    def detokenize(request: Tokens):
        return {}

    app.include_router(router)  # As vLLM adds its routes.
    check = served_model.check_body_validators(gateway(app), app)
    if not fastapi_changed:
        assert asyncio.run(check) is None
        return
    monkeypatch.setattr("fastapi._compat.ModelField.validate", lambda _, v, *a, **k: (v, []))
    with pytest.raises(StartupError, match="many bad list items"):
        asyncio.run(check)


def test_an_sdk_that_posts_otherwise_fails_the_start(monkeypatch):
    runpod.import_sdk()
    from runpod.serverless.modules import rp_job

    monkeypatch.setattr(rp_job, "stream_result", rp_job.stream_result)  # Restored afterwards.
    monkeypatch.delattr(rp_job, "send_result")
    with pytest.raises(StartupError, match="a job without an end"):
        queue_posts.install()
