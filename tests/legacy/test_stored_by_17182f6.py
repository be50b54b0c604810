"""A cache that the release 17182f6 filled is used as it is: no entry is made again.

`stored_by_17182f6` is the CACHE_DIR of that release after `prepare` had run for the tiny random
models below. Lock files were deleted, and the Hub's links were replaced by the files themselves.

    org/base     Tensor names that need a repair, and a tokenizer that ends every prompt.
    org/dora     An adapter on org/base that is merged.
    org/lora     An adapter on org/base that vLLM's LoRA serves.
    org/old      Tokenizer code for transformers 4.33, which is wrapped.
    s3://models/m and s3://models/m.tar.gz

The key of a compile archive holds the model's folder and the processor. So that release's
`EngineCache` packed one made-up file for the folder /model on an NVIDIA L4.
"""

import asyncio
import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.harness.hub import Hub
from tests.harness.proxy import Fault, Proxy
from worker import tokenizer
from worker.config import table
from worker.host import hardware
from worker.settings import Settings
from worker.storage.compile_cache import EngineCache
from worker.vllm_glue import engine_options, vllm_config
from worker.vllm_glue.parsers import selection
from worker.weights import check_result

# Some keys hold library versions, and the name that vLLM gives to the tokenizer's class.
VERSIONS = {"vllm": "0.32.0", "transformers": "5.19.0"}
TOKENIZER_CLASS = "CachedTokenizersBackend"


@pytest.fixture(autouse=True)
def _versions_that_made_the_cache(monkeypatch):
    table.load()  # It is cached, and has to be the table of the installed vLLM.
    monkeypatch.setattr(table, "versions", lambda: VERSIONS)
    monkeypatch.setattr(table, "vllm_version", lambda: VERSIONS["vllm"] + "+cpu")
    monkeypatch.setattr(check_result, "metadata", SimpleNamespace(version=VERSIONS.get))
    monkeypatch.setattr(check_result, "_versions", check_result._versions.__wrapped__)


@pytest.fixture
def stored(tmp_path):
    """A copy of the cache. The test fails if it adds, removes or rewrites a file there."""
    copy = shutil.copytree(Path(__file__).with_name("stored_by_17182f6"), tmp_path / "stored")

    def modification_times():
        return {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.is_file()}

    before = modification_times()
    yield copy
    assert modification_times() == before


@pytest.fixture
def find(plan, stored):
    """Calls `find_model` on the stored cache. The test fails if that sends the Hub a request."""
    env = {"CACHE_DIR": stored, "DOWNLOAD_DIR": stored / "hub", "DTYPE": "float32"}
    with Hub({}) as hub:
        yield functools.partial(plan, hub, TRUST_REMOTE_CODE=1, **env)
        assert hub.requests == []


@pytest.mark.parametrize(("name", "kind"), [("org/dora", "merged"), ("org/lora", "repaired")])
def test_merges_repairs_and_tensor_checks_are_reused(find, stored, name, kind):
    model = find(MODEL_NAME=name).check_tensors()
    assert model.folder.parent == stored / "v1" / kind
    assert (model.folder / "model.safetensors").is_file()
    assert model.question is None  # The result of the dry load in vLLM is stored too.


@pytest.mark.parametrize(("key", "kind"), [("m", "s3"), ("m.tar.gz", "archives")])
def test_copies_from_s3_are_reused(find, stored, aws, monkeypatch, key, kind):
    with Proxy(aws["AWS_ENDPOINT_URL"]) as proxy:
        proxy.fail("", Fault(503))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        model = find(MODEL_NAME=f"s3://models/{key}").check_tensors()
    assert model.folder.is_relative_to(stored / "v1" / kind)
    assert (model.folder / "model.safetensors").is_file()


def test_compile_archives_are_restored_and_not_packed_again(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "processor_name", lambda settings: "NVIDIA L4")
    (root := tmp_path / "vllm").mkdir()
    model = SimpleNamespace(folder=Path("/model"), adapters=())
    cache = EngineCache(Settings(environ={"CACHE_DIR": str(stored)}), root, model)
    cache.restore()
    assert {Path(name).parts[0] for name in cache.contents()} == {"modelinfos", "inductor"}
    assert (root / "inductor/kernel.so").stat().st_mtime_ns == 1_700_000_001_234_567_891
    cache.publish(set())


@pytest.fixture
def load(find, stored, monkeypatch):
    """Loads a model's tokenizer from the cache. Returns it, the settings and vLLM's config."""
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    vllm_config.inspect_models_here()

    def run(name):
        found = find(MODEL_NAME=name)
        settings, model = found.settings, found.check_tensors()
        arguments = engine_options.arguments(engine_options.options(settings, model))
        config = vllm_config.parse(arguments)[1].create_model_config()
        loaded = tokenizer.Tokenizer.from_settings(settings, model, config)
        assert Path(config.tokenizer).parent == stored / "v1" / "tokenizers"
        return loaded, settings, config

    return run


@pytest.mark.engine
def test_an_edited_tokenizer_and_the_choice_of_parsers_are_reused(load, stored, request):
    loaded, settings, config = load("org/dora")
    assert loaded.decode(asyncio.run(loaded.encode("Hi"))) == "<s>Hi"
    kind = type(loaded._loaded)
    request.addfinalizer(functools.partial(setattr, kind, "__name__", kind.__name__))
    kind.__name__ = TOKENIZER_CLASS
    selection.select(settings, config, None)
    assert len(list(stored.glob("v1/parsers/*"))) == 1


@pytest.mark.engine
def test_a_wrapped_tokenizer_still_imports_its_base_class(load):
    loaded, _, config = load("org/old")
    code = Path(config.tokenizer, "llm_worker_wrapper.py").read_text()
    assert "from worker.model.old_tokenizers.wrapper import Wrapper" in code
    ids = asyncio.run(loaded.encode("the object"))
    assert (ids[:2], loaded.decode(ids[2:])) == ([1000, 1001], "the object")
