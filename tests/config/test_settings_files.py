"""Settings in files as people write them, and what a model's serving.properties may set."""

import json

import pytest

from tests.config.test_settings import load, refusal
from worker.config import inferred, table
from worker.errors import SettingsError
from worker.settings import variable_fields


@pytest.fixture
def model_data(tmp_path):
    """Makes a model's folder with these lines in its serving.properties."""

    def make(*lines, below="."):
        (folder := tmp_path / below).mkdir(exist_ok=True)
        (folder / "config.json").write_text("{}")
        (folder / "serving.properties").write_text("\n".join(lines))
        return tmp_path

    return make


@pytest.fixture
def from_yaml(tmp_path):
    def read(text):
        (tmp_path / "vllm.yaml").write_text(text)
        return load(VLLM_CONFIG_FILE=tmp_path / "vllm.yaml")

    return read


def effective(settings):
    return settings.model_dump(exclude={"warnings", "origins"})


_WIDENS = """allowed_local_media_path=/ allowed_media_networks=169.254.0.0/16
    allow_adapter_routes=true allowed_origins=["*"] trust_request_chat_template=true
    enable_prompt_embeds=true enable_log_requests=true otlp_traces_endpoint=http://a.test
    tool_server=a.test:1 host=:: port=81 cache_dir=/etc baked_dir=. download_dir=/etc
    hf_config_path=/etc max_body_bytes=9T tokenizer_checks=warn log_config_file=/etc/passwd"""
_NEEDS_TRUST = """trust_remote_code=true worker_cls=a.B mm_processor_kwargs={"a":1}
    chat_template=/etc/passwd model_id=s3://private/model tokenizer=.. lora_modules=a=/etc"""


@pytest.mark.parametrize("below", [".", "lone"])
@pytest.mark.parametrize(
    ("line", "trusted"),
    [(line, trusted) for line in _WIDENS.split() for trusted in (0, 1)]
    + [(line, 0) for line in _NEEDS_TRUST.split()],
)
def test_a_models_own_file_widens_nothing(model_data, line, trusted, below):
    env = {"TRUST_REMOTE_CODE": 1} if trusted else {}
    without = load(MODEL_DIR=model_data("option.seed=1", below=below), **env)
    settings = load(MODEL_DIR=model_data("option.seed=1", f"option.{line}", below=below), **env)
    assert effective(settings) == effective(without)
    (warning,) = settings.warnings
    assert warning.startswith(f"option.{line.partition('=')[0]} in ")
    assert "has no effect" in warning


def test_the_file_is_the_models_also_when_the_weights_lie_below_it(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    lines = "option.model_id=a/b\noption.trust_remote_code=true"
    (tmp_path / "serving.properties").write_text(lines)
    settings = load(MODEL_DIR=tmp_path)
    assert (settings.model, settings.trust_remote_code) == ("a/b", False)


def test_what_the_file_may_set(model_data):
    lines = """tensor_parallel_degree=2 max_rolling_batch_size=8 dtype=fp16 quantize=fp8
        tool_call_parser=hermes chat_template=own.jinja trust_remote_code=false"""
    folder = model_data(*(f"option.{line}" for line in lines.split()))
    (folder / "own.jinja").write_text("{{ messages }}")
    settings = load(MODEL_DIR=folder)
    assert (len(settings.engine), settings.warnings) == (5, ())
    assert settings.chat_template == str(folder / "own.jinja")
    trusted = load(MODEL_DIR=model_data("option.worker_cls=a.B"), TRUST_REMOTE_CODE=1)
    assert trusted.engine == {"worker_cls": "a.B"}


def test_every_listed_option_exists():
    from worker.config import model_data

    listed = model_data._ALLOWED | model_data._NAME_FILES | model_data._RUN_CODE
    assert listed - {*table.load().options, *table.load().removed, *variable_fields()} == set()


@pytest.mark.parametrize(
    "env",
    [
        {"MAMBA_CACHE_MODE": "align"},
        {"SM_VLLM_DISABLE_CASCADE_ATTN": "true"},
        {"VLLM_EXTRA_ARGS": "--mamba-cache-mode align"},
        {"VLLM_EXTRA_ARGS": "--no-disable-cascade-attn"},
    ],
)
def test_an_option_that_the_images_vllm_has_removed_gets_a_warning(env, monkeypatch):
    shipped = json.loads(table.SHIPPED.read_text())["versions"]
    monkeypatch.setattr(table, "versions", lambda: shipped)
    monkeypatch.setattr(table, "vllm_version", lambda: shipped["vllm"])
    monkeypatch.setattr(table, "load", table.load.__wrapped__)
    settings = load(**env)
    assert settings.engine == {}
    (warning,) = settings.warnings
    assert f"has no effect: vLLM {shipped['vllm']} has removed" in warning


def test_without_vllm_the_options_and_models_of_every_supported_release_are_known(monkeypatch):
    monkeypatch.setattr(table, "vllm_version", lambda: None)
    known = table.load.__wrapped__()
    assert {"mamba_cache_mode", "enable_extensible_kv_cache"} <= known.options.keys()
    assert "JambaForCausalLM" in known.architectures


def test_the_file_is_found_inside_a_lone_folder(model_data):
    folder = model_data("option.max_model_len=100", below="sub")
    settings = load(MODEL_DIR=folder)
    assert (settings.engine, settings.inputs_dialect) == ({"max_model_len": 100}, "lmi")
    assert settings.model == str(folder)
    assert load(MODEL_DIR=folder, HF_MODEL_ID="a/b", SM_VLLM_SEED=1).model == str(folder)


def test_properties_are_read_as_java_reads_them(tmp_path):
    lines = "# in C:\\\noption.seed=3\noption.model_id=s3\\://b/m\noption.dtype : fp\\\n   16"
    (tmp_path / "serving.properties").write_text(lines)
    settings = load(MODEL_DIR=tmp_path)
    assert (settings.model, settings.engine) == ("s3://b/m", {"seed": 3, "dtype": "float16"})


@pytest.mark.parametrize(
    ("line", "name", "option"),
    [
        ("option.max_model_len=1", "OPTION_MAX_MODEL_LEN", "max_model_len"),
        ("option.tensor_parallel_degree=1", "TENSOR_PARALLEL_DEGREE", "tensor_parallel_size"),
    ],
)
def test_a_variable_that_lmi_would_not_prefer_wins_with_a_warning(model_data, line, name, option):
    settings = load(MODEL_DIR=model_data(line), **{name: 2})
    assert settings.engine == {option: 2}
    (warning,) = settings.warnings
    assert all(part in warning for part in (f"{name}='2'", "='1' in", "LMI would take the file's"))
    assert load(MODEL_DIR=model_data(line), **{name: 1}).warnings == ()


@pytest.mark.parametrize("name", ["TENSOR_PARALLEL_DEGREE", "OPTION_TENSOR_PARALLEL_DEGREE"])
def test_sagemakers_gpu_count_is_the_weaker_name(name):
    settings = load(SM_NUM_GPUS=4, **{name: 2})
    assert settings.engine == {"tensor_parallel_size": 2}
    assert settings.warnings == (f"SM_NUM_GPUS='4' has no effect: {name}='2' wins.",)


def test_lmis_task_chooses_the_runner(model_data):
    pooling = {"runner": "pooling", "convert": "embed"}
    assert load(OPTION_TASK="text-embedding").engine == pooling
    assert load(MODEL_DIR=model_data("option.task=text_embedding")).engine == pooling
    for unknown in (load(OPTION_TASK="fill-mask"), load(TASK="embed")):
        assert (unknown.engine, "use RUNNER" in unknown.warnings[0]) == ({}, True)


@pytest.mark.parametrize("word", ["none", "None", "null"])
def test_a_key_that_reads_as_unset_still_locks(word):
    for settings in (load(API_KEY=word), load(VLLM_API_KEY=word), load("--api-key", word)):
        assert [key.get_secret_value() for key in settings.api_key] == [word]
    assert "requests must send that" in load(API_KEY=word).warnings[0]


def test_an_empty_key_is_never_silent(from_yaml):
    for settings in (load(API_KEY=""), load(API_KEY='""'), from_yaml("api-key: null")):
        assert (settings.api_key, "sets no key" in settings.warnings[0]) == ((), True)
    for nothing in ("[]", '[""]'):
        assert "API_KEY" in refusal(API_KEY=nothing)


@pytest.mark.parametrize("text", ["1.10", "00123456", "1e5", "0x1f", "1_0", "12:30", "no", "False"])
def test_text_that_looks_like_a_number_stays_as_typed(from_yaml, text):
    lines = """revision: @\napi-key: [@]\nserved-model-name: @\nlora-modules: {name: @, path: a/b}
speculative-config: {model: a/b, revision: @, num_speculative_tokens: 3}"""
    settings = from_yaml(lines.replace("@", text))
    drafter = {"model": "a/b", "revision": text, "num_speculative_tokens": 3}
    assert settings.engine["speculative_config"] == drafter
    assert (settings.revision, settings.served_model_name) == (text, (text,))
    assert (settings.api_key[0].get_secret_value(), settings.lora_modules[0].name) == (text, text)
    named = load(SPECULATIVE_MODEL="a/b", SPECULATIVE_MODEL_REVISION=text)
    assert named.engine["speculative_config"]["revision"] == text


def test_yaml_numbers_and_switches(from_yaml):
    settings = from_yaml(
        "max-num-seqs: 010\nmax-model-len: 32_768\nenforce-eager: Yes\nno-enable-lora: on\n"
        "cuda-graphs: [1, 2]\nhf-overrides: {a: 0.90, b: False}\nhf-token: true"
    )
    assert settings.engine == {
        "max_num_seqs": 10,
        "max_model_len": 32768,
        "enforce_eager": True,
        "enable_lora": False,
        "cudagraph_capture_sizes": ("1", "2"),
        "hf_overrides": {"a": 0.9, "b": False},
    }


@pytest.mark.parametrize("template", ["{{ messages }} Answer: ", " {{ messages }}\n\n"])
def test_an_inline_template_keeps_its_spaces(template, from_yaml, model_data):
    escaped = template.replace("\n", "\\n").replace(" ", "\\ ", 1)
    ways = [
        load(CHAT_TEMPLATE=template),
        load(CUSTOM_CHAT_TEMPLATE=f"{template}\r"),
        load(SM_VLLM_CHAT_TEMPLATE=f' "{template}" '),
        load("--chat-template", template),
        load(f"--chat-template={template}"),
        load(VLLM_EXTRA_ARGS=f"--chat-template '{template}'"),
        from_yaml(f"chat-template: {json.dumps(template)}"),
        load(MODEL_DIR=model_data(f"option.chat_template={escaped}")),
    ]
    assert [settings.chat_template for settings in ways] == [template] * len(ways)
    assert load(CHAT_TEMPLATE=" /a/b.jinja ").chat_template == "/a/b.jinja"


@pytest.mark.parametrize(
    "sign", [{"SAGEMAKER_SAFE_PORT_RANGE": "1-2"}, {"SAGEMAKER_BATCH": "true"}]
)
def test_on_sagemaker_the_port_is_sagemakers(sign):
    settings = load(PORT=80, **sign)
    assert settings.port == 8080
    assert settings.warnings == ("PORT='80' has no effect: SageMaker calls port 8080.",)
    assert load("--model-id", "a/b", **sign).port == 8080


def test_where_it_may_be_sagemaker_its_port_is_served_too(tmp_path, monkeypatch):
    def ports(**environ):
        return (settings := load(**environ)).port, settings.port_health, len(settings.warnings)

    monkeypatch.setattr(inferred, "_SAGEMAKER_MOUNT", tmp_path / "ml")
    assert ports(PORT=80, HF_MODEL_ID="a/b") == (80, 8080, 1)
    assert ports(PORT=80, HF_MODEL_ID="a/b", RUNPOD_POD_ID="pod") == (80, None, 0)
    assert ports(PORT=9000, HF_MODEL_ID="a/b") == (9000, None, 0)
    (tmp_path / "ml").mkdir()
    assert ports(PORT=9000) == (9000, 8080, 1)


def test_a_bad_port_is_blamed_on_the_variable_that_gave_it():
    assert refusal(PORT=81, SAGEMAKER_BIND_TO_PORT="http").startswith("SAGEMAKER_BIND_TO_PORT=")


@pytest.mark.parametrize("content", ["", '{"format": 1, "sett', "[]"])
def test_a_damaged_bake_is_named(tmp_path, content):
    (tmp_path / "baked.json").write_text(content)
    assert "baked.json is damaged" in refusal(BAKED_DIR=tmp_path)


@pytest.mark.parametrize("name", ["serving.PROPERTIES", "Serving.properties.txt"])
def test_a_misnamed_properties_file_is_pointed_out(tmp_path, name):
    (tmp_path / name).write_text("option.seed=1")
    assert f"{name} is not read" in load(MODEL_DIR=tmp_path).warnings[0]


@pytest.mark.parametrize("text", ["a:\n\tb: 1", "seed: 1\ndtype:\xa0half\n", "```yaml\nseed: 1"])
def test_pasted_yaml_that_does_not_parse_names_the_usual_causes(from_yaml, text):
    with pytest.raises(SettingsError, match=r"at line \d.*tab, a no-break space, a code fence"):
        from_yaml(text)
