"""An adapter whose folder disappears after it was loaded does not end the engine."""

import shutil

import pytest

from tests.harness import models

pytestmark = [pytest.mark.contract, pytest.mark.engine]

PROMPT = "The capital of France is"


def test_an_adapter_that_vllm_has_to_read_again(workers, tmp_path):
    models.tiny_llama(base := tmp_path / "base")
    expected = {}
    for seed, name in enumerate(("first", "a", "b")):
        adapted = models.adapter(tmp_path / name, base=base, seed=seed, r=8, lora_alpha=512)
        expected[name] = models.greedy(*adapted, PROMPT)[2]
    assert expected["a"] != expected["b"]
    env = {"MODEL_NAME": base, "MAX_LORAS": 1, "MAX_CPU_LORAS": 1, "ALLOW_ADAPTER_ROUTES": 1}
    with workers.http(env | {"LORA_MODULES": f"first={tmp_path / 'first'}"}) as server:

        def ask(name):
            body = {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 12}
            return server.http.post("/v1/completions", json=body)

        for name in "ab":
            given = {"name": name, "src": str(tmp_path / name)}
            assert server.http.post("/adapters", json=given).is_success
        for name in expected:
            shutil.rmtree(tmp_path / name)
        assert (ask("first").status_code, "are gone" in ask("first").text) == (404, True)
        for name in "ab":
            assert ask(name).json()["choices"][0]["text"] == expected[name]
