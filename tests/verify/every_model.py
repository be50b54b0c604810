"""Each model of the tests that `check` passes starts and answers as in transformers.

It starts an engine for each, so it runs only by name:
`make test ARGS=tests/verify/every_model.py`.
"""

import json

import pytest

from tests.harness import architectures, models
from tests.harness.preloaded import Preloaded
from tests.weights.test_tensor_checks import ADAPTERS, BAD_ADAPTERS, REFUSED, REPAIRABLE

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(scope="module")
def checked():
    """Runs `check` and then `verify`, which must agree. Returns whether the model was served."""

    def run(folder, **env):
        env = {"MODEL_NAME": folder} | env
        status, _, log = commands.run(env, "check")
        assert log == ""
        _, stdout, log = commands.run(env, "verify", "--json")
        report = json.loads(stdout)
        assert ("Ready in" in log) == (status == 0), log[-3000:]
        assert bool(report["probes"]) == (status == 0), stdout
        assert report["ok"] == (status == 0), stdout
        print(folder, max((one["difference"] or 0 for one in report["probes"][:4]), default=None))
        return status == 0

    with Preloaded() as commands:
        yield run


# vLLM formats gpt-oss's chats itself, with a vocabulary that the tiny model lacks.
@pytest.mark.parametrize("architecture", [name for name in architectures.TEXT if "Oss" not in name])
def test_architectures(checked, tmp_path, architecture):
    assert checked(architectures.build(tmp_path / "model", architecture))


@pytest.mark.parametrize("architecture", architectures.VISION)
def test_a_vision_model_without_its_processor(checked, tmp_path, architecture):
    assert not checked(architectures.build(tmp_path / "model", architecture))


def test_a_vision_model(checked, tmp_path):
    assert checked(models.tiny_llava(tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "name", [models.CHAT_MODEL, models.PLAIN_MODEL, models.EMBEDDING_MODEL, models.RERANK_MODEL]
)
def test_published_models(checked, name, dtype):
    assert checked(models.snapshot(name), DTYPE=dtype)


@pytest.mark.parametrize("kind", ["plain", "added-tokens"])
def test_adapters(checked, adapters, kind):
    assert checked(adapters(kind)[0], BASE_MODEL=models.snapshot())


@pytest.mark.parametrize("kind", ["llama", "mistral", "harbour"])
def test_custom_tokenizers(checked, custom_model, kind):
    assert checked(custom_model(kind), TRUST_REMOTE_CODE=1)


@pytest.mark.parametrize("case", REPAIRABLE)
def test_repaired_models(checked, tmp_path, case):
    config, spoil, _ = REPAIRABLE[case]
    assert checked(spoil(architectures.build(tmp_path / "model", **config)))


@pytest.mark.parametrize("case", REFUSED)
def test_refused_models(checked, tmp_path, case):
    assert not checked(REFUSED[case][0](architectures.build(tmp_path / "model")))


@pytest.mark.parametrize("case", [*ADAPTERS, *BAD_ADAPTERS])
def test_spoilt_adapters(checked, tmp_path, case):
    models.adapter(tmp_path / "adapter", base=architectures.build(tmp_path / "base"))
    spoil = ADAPTERS.get(case) or BAD_ADAPTERS[case][0]
    assert checked(spoil(tmp_path / "adapter")) == (case in ADAPTERS)
