"""How `Settings` reads variables and arguments: names, aliases, values, precedence and errors."""

import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.harness.console import CONSOLE_DEFAULTS, OLDER_CONSOLE_DEFAULTS
from tests.harness.properties import seeded
from worker import log
from worker.config import aliases, table
from worker.config.values import LoraModule
from worker.errors import SettingsError
from worker.settings import Settings, variable_fields


def load(*arguments, **environ):
    return Settings(arguments, {name: str(value) for name, value in environ.items()})


def refusal(*arguments, **environ):
    with pytest.raises(SettingsError) as caught:
        load(*arguments, **environ)
    return str(caught.value)


def test_it_reads_the_environment_and_is_frozen(monkeypatch):
    monkeypatch.setenv("MODEL_NAME", "org/model")
    settings = Settings()
    assert settings.model == "org/model"
    with pytest.raises(ValidationError):
        settings.trust_remote_code = True
    with pytest.raises(TypeError):
        settings.engine["seed"] = 1


def test_keywords_are_the_strongest_source(monkeypatch):
    monkeypatch.setenv("MODEL_NAME", "org/other")
    monkeypatch.setenv("SEED", "7")
    settings = Settings(["--max-n=3"], model="a/b", trust_remote_code=True, max_model_len="4K")
    assert (settings.model, settings.trust_remote_code, settings.max_n) == ("a/b", True, 3)
    assert settings.engine == {"seed": 7, "max_model_len": 4096}
    with pytest.raises(SettingsError, match="port='0' is not valid"):
        Settings(port=0)
    with pytest.raises(SettingsError, match="modle is not an option"):
        Settings(modle="a/b")


def test_it_can_be_copied_pickled_and_dumped_without_its_secrets():
    loader = '{"s3_secret_access_key": "tiny"}'
    settings = load(HF_TOKEN="hf_first", LORA_MODULES="a=b", MODEL_LOADER_EXTRA_CONFIG=loader)
    for other in (copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))):
        assert (other, other.token) == (settings, "hf_first")
    again = Settings.model_validate(settings.model_dump() | {"environ": {}})
    assert again.model_dump(exclude={"origins"}) == settings.model_dump(exclude={"origins"})
    dumped = settings.model_dump_json()
    assert json.loads(dumped)["lora_modules"][0]["path"] == "b"
    assert [text for text in ("hf_first", "tiny") if text in dumped + repr(settings)] == []


def test_a_stronger_layer_replaces_a_dict_unless_it_sets_one_key():
    weaker = {"HF_OVERRIDES": '{"a": {"x": 1}, "b": 2}', "ROPE_SCALING": '{"factor": 2}'}
    whole = load('--hf-overrides={"c": 3}', '--rope-scaling={"type": "yarn"}', **weaker)
    assert (whole.engine["hf_overrides"], whole.rope_scaling) == ({"c": 3}, {"type": "yarn"})
    one_key = load('--hf-overrides.a={"y": 5}', **weaker)
    assert one_key.engine["hf_overrides"] == {"a": {"y": 5}, "b": 2}


def test_the_consoles_defaults_warn_only_of_the_two_dead_names():
    settings = load(**CONSOLE_DEFAULTS)
    assert len(CONSOLE_DEFAULTS) == 44
    assert [line.split()[0] for line in settings.warnings] == ["DEVICE", "SCHEDULER_DELAY_FACTOR"]
    assert settings.engine["max_model_len"] == -1
    assert settings.engine["enable_prefix_caching"] is False
    assert settings.max_concurrency == 30


def test_older_consoles_defaults_leave_the_engine_alone():
    settings = load(**OLDER_CONSOLE_DEFAULTS)
    assert dict(settings.engine) == {"enable_log_requests": False}
    assert len(settings.warnings) == 13


@seeded
@given(
    word=st.sampled_from(["1", "true", "True", "YES", "on", "0", "false", "False", "no", "OFF"]),
    quote=st.sampled_from(["", '"', "'"]),
    before=st.text(" \t", max_size=2),
    after=st.text(" \t\r\n", max_size=3),
)
def test_booleans_as_people_type_them(word, quote, before, after):
    settings = load(TRUST_REMOTE_CODE=f"{before}{quote}{word}{quote}{after}")
    assert settings.trust_remote_code == (word.lower() in ("1", "true", "yes", "on"))


_NAMES = [*table.load().options, *variable_fields(), *aliases.RENAMED, *aliases.CONVERTED]


@seeded
@given(
    name=st.sampled_from([name.upper() for name in _NAMES]),
    raw=st.text(max_size=20) | st.text('0123456789.-k{}[]",:= ', max_size=12),
)
def test_any_value_is_taken_or_refused_by_name(name, raw):
    try:
        assert load(**{name: raw}).trust_remote_code is False or "TRUST" in name
    except SettingsError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("environ", "engine"),
    [
        ({"MAX_MODEL_LEN": "32k"}, {"max_model_len": 32000}),
        ({"MAX_MODEL_LENGTH": '"4K"\r'}, {"max_model_len": 4096}),
        ({"MAX_MODEL_LEN": "4096", "MAX_TOTAL_TOKENS": "4K"}, {"max_model_len": 4096}),
        ({"MAX_MODEL_LEN": " ", "SEED": "0", "CONVERT": "none"}, {"seed": 0, "convert": "none"}),
        ({"OPTION_DTYPE": "BF16"}, {"dtype": "bfloat16"}),
        ({"TENSOR_PARALLEL_DEGREE": "max", "CUDA_MEMORY_FRACTION": "1.0"}, {}),
        ({"SM_NUM_GPUS": "4", "HF_MODEL_QUANTIZE": "awq"}, {"tensor_parallel_size": 4}),
        ({"QUANTIZE": "bitsandbytes-nf4"}, {"quantization": "bitsandbytes"}),
        ({"CUDA_GRAPHS": "0"}, {"enforce_eager": True}),
        ({"SM_VLLM_ENABLE_PREFIX_CACHING": "false"}, {"enable_prefix_caching": False}),
        ({"SM_VLLM_ENFORCE_EAGER": ""}, {"enforce_eager": True}),
        ({"OPTION_MAX_ROLLING_BATCH_SIZE": "8"}, {"max_num_seqs": 8}),
        (
            {"LIMIT_MM_PER_PROMPT": "image=1,video=0"},
            {"limit_mm_per_prompt": {"image": 1, "video": 0}},
        ),
        (
            {"ALLOWED_MEDIA_DOMAINS": "a.test, b.test"},
            {"allowed_media_domains": ("a.test", "b.test")},
        ),
        ({"HF_OVERRIDES": """'{"a": 1}'"""}, {"hf_overrides": {"a": 1}}),
        ({"MIDDLEWARE": "x", "SSL_CERT_FILE": "/etc/ca", "HOSTNAME": "pod"}, {}),
        (
            {"NGRAM_PROMPT_LOOKUP_MAX": "4", "NUM_SPECULATIVE_TOKENS": "3"},
            {
                "speculative_config": {
                    "method": "ngram",
                    "prompt_lookup_max": 4,
                    "num_speculative_tokens": 3,
                }
            },
        ),
        (
            {"VLLM_EXTRA_ARGS": "-tp 2 -O1 --no-enable-lora --max_num_seqs=4 -cc.mode 0"},
            {
                "tensor_parallel_size": 2,
                "optimization_level": "1",
                "enable_lora": False,
                "max_num_seqs": 4,
                "compilation_config": {"mode": 0},
            },
        ),
    ],
)
def test_values_reach_the_engine(environ, engine):
    settings = load(**environ)
    assert dict(settings.engine) == engine
    assert settings.warnings == ()


@pytest.mark.parametrize(
    ("environ", "parts"),
    [
        ({"TRUST_REMOTE_CODE": "ture"}, ["TRUST_REMOTE_CODE='ture'", "true, yes or on"]),
        ({"DTYPE": "fp64"}, ["DTYPE='fp64'", "bfloat16"]),
        ({"MAX_MODEL_LEN": "8,192"}, ["MAX_MODEL_LEN='8,192'", "auto", "32k"]),
        ({"SPECULATIVE_CONFIG": "{'a': 1}"}, ["SPECULATIVE_CONFIG", "double quotes"]),
        ({"PORT": "70000"}, ["PORT='70000'", "65535"]),
        ({"MODEL_NAME": "a/b", "HF_MODEL_ID": "c/d"}, ["MODEL_NAME='a/b'", "HF_MODEL_ID='c/d'"]),
        ({"TRUST_REMOTE_CODE": "0", "OPTION_TRUST_REMOTE_CODE": "1"}, ["disagree"]),
        ({"LORA_MODULES": '[{"name": "a"'}, ["LORA_MODULES", "name=path"]),
        ({"LORA_MODULES": "a=x a=y"}, ["each name used once"]),
        ({"HF_MODEL_QUANTIZE": "eetq"}, ["HF_MODEL_QUANTIZE='eetq'", "fp8"]),
        ({"VLLM_EXTRA_ARGS": "--trust-remote"}, ["Did you mean --trust-remote-code?"]),
        ({"VLLM_EXTRA_ARGS": "--max-model-len"}, ["a value after"]),
        ({"VLLM_EXTRA_ARGS": "--seed '1"}, ["VLLM_EXTRA_ARGS", "quotation"]),
        ({"VLLM_EXTRA_ARGS": "--headless"}, ["--headless", "not supported"]),
        ({"SM_VLLM_MAX_MODEL_LENS": "1"}, ["Did you mean SM_VLLM_MAX_MODEL_LEN?"]),
        ({"VLLM_CONFIG_FILE": "/nowhere.yaml"}, ["VLLM_CONFIG_FILE", "/nowhere.yaml"]),
        ({"ALLOWED_MEDIA_NETWORKS": "intranet"}, ["ALLOWED_MEDIA_NETWORKS='intranet'"]),
    ],
)
def test_a_refusal_names_variable_value_and_accepted_forms(environ, parts):
    message = refusal(**environ)
    assert [part for part in parts if part not in message] == []


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("TRUST_REMOTE_CODES", "Did you mean TRUST_REMOTE_CODE?"),
        ("trust_remote_code", "Did you mean TRUST_REMOTE_CODE?"),
        ("VLLM_MAX_MODEL_LEN", "Did you mean MAX_MODEL_LEN?"),
        ("OPTION_ROLLING_BACK", "Did you mean OPTION_ROLLING_BATCH?"),
        ("PREDICT_TIMEOUT", "after 60 s"),
    ],
)
def test_one_warning_for_a_near_miss_and_no_trust_from_it(name, hint):
    settings = load(**{name: "1", "SM_VLLM_TRUST_REMOTE_CODE": ""})
    (warning,) = settings.warnings
    assert warning.startswith(name)
    assert hint in warning
    assert not settings.trust_remote_code


def test_precedence(tmp_path):
    names = ["seed", "max_logprobs", "max_num_seqs", "max_loras", "block_size", "stream_interval"]
    baked = {"format": 1, "settings": dict.fromkeys(map(str.upper, names), 6)}
    (tmp_path / "baked.json").write_text(json.dumps(baked))
    (tmp_path / "serving.properties").write_text("\n".join(f"option.{n}=5" for n in names[:5]))
    (tmp_path / "vllm.yaml").write_text("\n".join(f"{n.replace('_', '-')}: 4" for n in names[:4]))
    settings = load(
        "--seed=1",
        VLLM_EXTRA_ARGS="--seed 2 --max-logprobs 2",
        **dict.fromkeys(map(str.upper, names[:3]), 3),
        VLLM_CONFIG_FILE=tmp_path / "vllm.yaml",
        MODEL_DIR=tmp_path,
        BAKED_DIR=tmp_path,
    )
    assert [settings.engine[name] for name in names] == [1, 2, 3, 4, 5, 6]
    assert f"max_loras = 4 (max-loras in {tmp_path}/vllm.yaml)" in settings.describe()


def test_a_config_file_sets_what_the_tokenizer_reads(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_bytes(b"\xef\xbb\xbfmodel: a/b\r\ntokenizer: c/d\r\ntrust-remote-code: true\r\n")
    settings = load(VLLM_EXTRA_ARGS=f"--config={file}")
    assert (settings.model, settings.tokenizer, settings.trust_remote_code) == ("a/b", "c/d", True)


def test_baked_values_go_with_the_baked_model_only(tmp_path):
    baked = {"MODEL": "a/b", "REVISION": "v1", "TRUST_REMOTE_CODE": True}
    (tmp_path / "baked.json").write_text(json.dumps({"format": 1, "settings": baked}))
    assert load(BAKED_DIR=tmp_path).revision == "v1"
    (tmp_path / "config.json").write_text("{}")
    for named in ({"MODEL_NAME": "c/d"}, {"MODEL_DIR": tmp_path}):
        other = load(BAKED_DIR=tmp_path, **named)
        assert (other.revision, other.trust_remote_code) == (None, False)


def test_a_model_cannot_trust_itself_through_serving_properties(tmp_path):
    (tmp_path / "serving.properties").write_text("engine=Python\noption.trust_remote_code = true\n")
    assert load(MODEL_DIR=tmp_path).trust_remote_code
    (tmp_path / "config.json").write_text("{}")
    settings = load(MODEL_DIR=tmp_path)
    assert not settings.trust_remote_code
    assert "TRUST_REMOTE_CODE=1" in settings.warnings[-1]
    assert (settings.model, settings.inputs_dialect) == (str(tmp_path), "lmi")


def test_model_data_wins_over_the_hub_id_only_for_aws_vllm_deployments(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert load(MODEL_DIR=tmp_path, HF_MODEL_ID="a/b").model == "a/b"
    assert load(MODEL_DIR=tmp_path, HF_MODEL_ID="a/b", SM_VLLM_SEED=1).model == str(tmp_path)


@pytest.mark.parametrize(
    "environ",
    [
        {"LORA_MODULES": "a=/my adapters/a b=org/b"},
        {"LORA_MODULES": '{"a": "/my adapters/a", "b": "org/b"}'},
        {"LORA_MODULES": '{"name": "a", "path": "/my adapters/a"} {"name": "b", "path": "org/b"}'},
        {
            "SM_VLLM_LORA_MODULES": '[{"name":"a","path":"/my adapters/a",'
            '"base_model_name":"x"},"b=org/b"]'
        },
        {"LORA_ADAPTERS": "a=/my adapters/a,b=org/b"},
        {"VLLM_EXTRA_ARGS": "--lora-modules 'a=/my adapters/a' b=org/b"},
    ],
)
def test_every_way_to_name_adapters(environ):
    assert load(**environ).lora_modules == (
        LoraModule("a", "/my adapters/a"),
        LoraModule("b", "org/b"),
    )


@pytest.mark.parametrize(
    ("arguments", "environ", "port"),
    [
        ((), {}, 8080),
        ((), {"PORT": 81}, 81),
        ((), {"PORT": 81, "SAGEMAKER_BIND_TO_PORT": 82}, 82),
        (("--port", "83"), {"SAGEMAKER_BIND_TO_PORT": 82}, 83),
        (("--model-id", "a/b"), {}, 80),
        ((), {"RUNPOD_ENDPOINT_ID": "x"}, 80),
    ],
)
def test_port(arguments, environ, port):
    assert load(*arguments, **environ).port == port


def test_secrets_are_in_no_description_error_or_log_line(capsys):
    extra = "--api-key second-key --model-loader-extra-config.s3_secret_access_key fifth-key"
    settings = load(HF_TOKEN="hf_first", VLLM_EXTRA_ARGS=extra)
    assert "fifth-key" not in str(settings.describe())
    errors = [
        refusal(HF_TOKEN="hf_first", HUGGING_FACE_HUB_TOKEN="hf_third"),
        refusal(MODEL_LOADER_EXTRA_CONFIG='{"s3_secret_access_key": "fourth"'),
    ]
    log.configure()
    log.logger.error("%s", "hf_first\nINFO forged", exc_info=ValueError("second-key\nforged"))
    logged = capsys.readouterr().err
    assert "***\\nINFO forged\nValueError: ***\\nforged" in logged
    shown = str([settings, settings.describe(), errors, logged])
    assert [s for s in ("hf_first", "second-key", "hf_third", "fourth") if s in shown] == []
