import json

import pytest

from worker import extra_models
from worker.errors import SettingsError
from worker.settings import Settings


def extras(listing, **env):
    text = listing if isinstance(listing, str) else json.dumps(listing)
    return extra_models.of(Settings(environ={"MODEL_NAME": "org/chat", "EXTRA_MODELS": text} | env))


@pytest.mark.parametrize(
    "text",
    [
        "org/a org/b",
        '\ufeff"org/a,  org/b,"\r\n',
        "org/a\norg/b",
        '["org/a", {"model_name": "org/b"}]',
        """'[{"model": "org/a"}, {"HF_MODEL_ID": " org/b "}]'""",
        '[{\\"MODEL_NAME\\": \\"org/a\\"}, \\"org/b\\"]',
    ],
)
def test_the_forms_that_people_type(text):
    assert [one.model for one in extras(text)] == ["org/a", "org/b"]


def test_nothing_that_describes_the_main_model_carries_over(tmp_path):
    (tmp_path / "serving.properties").write_text("option.quantization=awq\n")
    (tmp_path / "baked.json").write_text(
        json.dumps({"format": 1, "settings": {"MODEL": "org/a", "TRUST_REMOTE_CODE": True}})
    )
    main = {
        "TRUST_REMOTE_CODE": "1",
        "OPTION_DTYPE": "half",
        "MODEL_REVISION": "v1",
        "TOKENIZER": "org/other",
        "CHAT_TEMPLATE": "{{ messages }}",
        "SERVED_MODEL_NAME": "chat",
        "LORA_MODULES": "sql=org/sql",
        "LORA_SOURCE": "hf://org",
        "TENSOR_CHECKS": "warn",
        "DEFAULT_PROMPT": "query: ",
        "VLLM_EXTRA_ARGS": "--max-model-len 99 --tensor-parallel-size 2",
        "MODEL_DIR": str(tmp_path),
        "BAKED_DIR": str(tmp_path),
    }
    (beside,), (alone,) = extras("org/a", **main), extras("org/a")
    differs = {name for name, value in beside.model_dump().items() if value != dict(alone)[name]}
    assert differs == {"model_dir", "baked_dir", "inputs_dialect", "origins"}


def test_an_entry_sets_its_own_model_and_inherits_the_workers_settings():
    own = {"MODEL_NAME": "org/a", "trust_remote_code": True, "max-model-len": "1K", "MAX_N": 3}
    first, second = extras([own, "org/b"], MAX_N="7", HF_TOKEN="hf_secret", CACHE_DIR="/c")
    assert (first.trust_remote_code, first.engine["max_model_len"], first.max_n) == (True, 1024, 3)
    assert (second.trust_remote_code, second.engine.get("max_model_len")) == (False, None)
    assert (second.max_n, second.token, str(second.cache_dir)) == (7, "hf_secret", "/c")


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ('[{"MODEL_NAME": "org/a"', "EXTRA_MODELS=.* is not valid"),
        ([1], "EXTRA_MODELS=.* is not valid"),
        ([{"DTYPE": "half"}], "names no model"),
        ([{"MODEL_NAME": "a", "model_name": "b"}], "once"),
        ([{"MODEL_NAME": "a", "MAX_MODEL_LENN": 1}], "Did you mean MAX_MODEL_LEN"),
        ([{"MODEL_NAME": "a", "DTYPE": "tiny"}], "In EXTRA_MODELS: DTYPE"),
        ([{"MODEL_NAME": "a", "HF_TOKEN": "hf_secret"}], "HF_TOKEN .* the whole worker"),
        ([{"MODEL_NAME": "a", "TENSOR_PARALLEL_SIZE": 2}], "model of MODEL_NAME"),
        ("org/a org/a", "named org/a"),
        ("org/chat", "named org/chat"),
    ],
)
def test_a_mistake_is_named(listing, message):
    with pytest.raises(SettingsError, match=message) as raised:
        extras(listing)
    assert "hf_secret" not in str(raised.value)
