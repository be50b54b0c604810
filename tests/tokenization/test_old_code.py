"""Tokenizer code from 2023 gives its original ids, and no token can crash the engine.

Every test goes through vLLM's own loader and detokenizer.
"""

import asyncio
import functools
import hashlib
import os
import shutil
from unittest import mock

import pytest
from hypothesis import given, strategies

from tests.harness import models, old_tokenizers
from tests.harness.models import edit_json
from tests.harness.old_tokenizers import ASSISTANT, USER, VocabularyHost, tiktoken_file, write_json
from tests.harness.properties import seeded
from tests.harness.server import free_port
from worker.errors import HostError, ModelError
from worker.model.resolve import find_model
from worker.settings import Settings
from worker.tokenizer import Tokenizer, streamed
from worker.vllm_glue import registry

pytestmark = pytest.mark.engine

ADDED = ("<kata>", "<new_word>")
FRAGMENTS = [
    *("Hello", " the object", "isn't", "你好", "龘", "🦜", "e\u0301", "\ufb01", "12345", "x = {1}"),
    *(" ", "  ", " " * 37, "\t", "\t\t\t", "\n", "\r\n", "\u3000", ".", "sop", "<reserved_106>"),
    *("<s>", "</s>", "<|endoftext|>", "<|im_end|>", "<fim_prefix>", *ADDED),
]
# Only Python takes these four control characters for white space, which an added token swallows.
letters = strategies.characters(codec="utf-8", exclude_characters="\x1c\x1d\x1e\x1f")
fragments = strategies.sampled_from(FRAGMENTS) | strategies.text(letters, max_size=4)
texts = strategies.lists(fragments).map("".join)
CONVERTED = ["baichuan", "added-tokens", "dummy-prefix", "xgen", "qwen"]
WRAPPED = ["unigram", "chatglm", "xgen-with-habits"]


def with_habits(folder, host):
    """XGen's code with a step that no tokenizer.json has."""
    encode = old_tokenizers.xgen(folder, host)
    replace_in(folder / "tokenization_xgen.py", "encode(text,", "encode(text.swapcase(),")
    return lambda text: encode(text.swapcase().replace("<|ENDOFTEXT|>", "<|endoftext|>"))


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def as_model(folder):
    folder.mkdir()
    shutil.copyfile(models.snapshot() / "config.json", folder / "config.json")
    (folder / "model.safetensors").symlink_to(models.snapshot() / "model.safetensors")
    return folder


def load(folder, **env):
    given = {"MODEL_NAME": folder, "TRUST_REMOTE_CODE": 1, "CACHE_DIR": folder.parent / "cache"}
    settings = Settings(environ={name: str(value) for name, value in (given | env).items()})
    with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
        registry.inspect_models_here()
        return Tokenizer.from_settings(settings, find_model(settings).model)


def ids_of(tokenizer, text):
    return asyncio.run(tokenizer.encode(text))


@pytest.fixture
def host():
    with VocabularyHost() as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    return as_model(tmp_path / "model")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Gives, by kind, the engine's tokenizer and the encoding of then."""
    with VocabularyHost() as host:
        builders = {
            "baichuan": old_tokenizers.baichuan,
            "added-tokens": functools.partial(old_tokenizers.baichuan, added=ADDED),
            "dummy-prefix": functools.partial(
                old_tokenizers.baichuan, start=True, add_dummy_prefix=True
            ),
            "unigram": functools.partial(old_tokenizers.baichuan, model_type="unigram"),
            "chatglm": old_tokenizers.chatglm,
            "xgen": functools.partial(old_tokenizers.xgen, host=host),
            "xgen-with-habits": functools.partial(with_habits, host=host),
            "qwen": old_tokenizers.qwen,
            "built-in": lambda folder: shutil.copy(models.snapshot() / "tokenizer.json", folder),
        }

        @functools.cache
        def build(kind):
            folder = as_model(tmp_path_factory.mktemp(kind) / "model")
            then = builders[kind](folder)
            return load(folder)._loaded, then

        yield build


@pytest.mark.parametrize("kind", CONVERTED + WRAPPED)
def test_old_code_gives_the_ids_that_it_gave_then(kind, kinds):
    loaded, then = kinds(kind)
    assert loaded.is_fast == (kind in CONVERTED)

    @seeded
    @given(texts)
    def agrees(text):
        assert loaded(text)["input_ids"] == then(text)

    agrees()


@pytest.mark.parametrize("kind", [*CONVERTED, *WRAPPED, "built-in"])
def test_the_stream_of_any_ids_is_their_whole_text(kind, kinds):
    loaded, _ = kinds(kind)
    any_id = strategies.integers(0, len(loaded) + 8) | strategies.integers(0, 460)
    words = texts.map(lambda text: loaded.encode(text, add_special_tokens=False))
    answers = strategies.lists(any_id.map(lambda number: [number]) | words, max_size=12)
    last = loaded.encode("x", add_special_tokens=False)  # vLLM holds back a broken end.
    # The tokenizers library gives up on a whole run of byte tokens if one of them is misplaced.
    drops_runs = loaded.is_fast and "<0x80>" in loaded.get_vocab()

    @seeded
    @given(answers, strategies.booleans())
    def streams(parts, skip):
        ids = [number for part in parts for number in part] + last
        whole = loaded.decode(ids, skip_special_tokens=skip)
        text = streamed(loaded, [], ids, skip_special_tokens=skip)
        assert text == whole or (drops_runs and "\ufffd" in whole)
        streamed(loaded, ids[:-1], ids, skip_special_tokens=skip)  # Any token may end a prompt.
        assert all(isinstance(loaded.decode([number]), str) for number in ids)

    streams()


@pytest.mark.parametrize("kind", CONVERTED + WRAPPED)
def test_structured_outputs_know_the_vocabulary(kind, kinds):
    import xgrammar

    loaded, _ = kinds(kind)
    known = xgrammar.TokenizerInfo.from_huggingface(loaded, stop_token_ids=[2]).decoded_vocab
    ids = loaded.encode("1 龘", add_special_tokens=False)
    assert b"".join(known[number] for number in ids).decode().strip() == "1 龘"


def test_code_that_loads_but_would_kill_the_engine_is_converted_or_refused(folder, host, tmp_path):
    then = old_tokenizers.xgen(folder, host)
    code = folder / "tokenization_xgen.py"
    replace_in(code, "        self.encoder = encoding(address)\n", "")
    start = "super().__init__(eos_token=end, add_special_tokens=add_special_tokens, **options)"
    loads_first = "self.encoder = encoding(address); super().__init__(**options)"
    replace_in(code, start, loads_first)
    converted = load(folder)
    assert ids_of(converted, "Hello 你好") == then("Hello 你好")
    assert asyncio.run(converted.spans("a the")) == [(64, 0, 1), (262, 1, 5)]

    other = models.with_custom_tokenizer(tmp_path / "other", "llama")
    lookup = "return self.inner.id_to_token(index)"
    replace_in(other / "tokenization_harbour.py", lookup, f"1 / (index - 31337); {lookup}")
    with pytest.raises(ModelError, match=r"would kill the engine \(ZeroDivisionError"):
        load(other)


def still_loading(folder):
    """Baichuan's code as it was later corrected."""
    then = old_tokenizers.baichuan(folder, added=ADDED)
    start = "super().__init__(add_bos_token=add_bos_token, add_eos_token=add_eos_token, **options)"
    code = folder / "tokenization_baichuan.py"
    replace_in(code, f"        {start}\n", "")
    replace_in(code, "(model_file=vocab_file)", f"(model_file=vocab_file); {start}")
    return then


def test_code_that_still_loads_is_converted_if_a_spare_row_would_kill_the_engine(folder):
    still_loading(folder)
    assert load(folder).decode([2000]) == ""


def test_code_that_still_loads_keeps_its_old_ids_if_its_files_are_old(folder):
    then = still_loading(folder)
    edit_json(folder / "config.json", transformers_version="4.29.2", vocab_size=1002)
    text = "a</s>b <kata> c"
    assert ids_of(load(folder), text) == then(text) != ids_of(load(folder, REPAIR_MODEL=0), text)


@pytest.mark.parametrize("build", [old_tokenizers.xgen, with_habits])
def test_a_later_start_needs_no_download_and_no_file_changes(build, folder, host, tmp_path):
    then = build(folder, host)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    host.is_up = False
    with pytest.raises(HostError, match=r"503.*llm-worker prepare"):
        load(folder)
    host.is_up = True
    load(folder, CACHE_DIR=tmp_path / "built")
    host.is_up = False
    baked = (tmp_path / "built").rename(tmp_path / "baked")
    assert ids_of(load(folder, BAKED_DIR=baked), "Hi 你") == then("Hi 你")
    assert host.downloads == 1
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_an_unreachable_host_is_named_and_the_users_own_copy_serves(folder, host, tmp_path):
    then = old_tokenizers.xgen(folder, host)
    address = f"http://127.0.0.1:{free_port()}/gpt2.tiktoken"
    edit_json(folder / "tokenizer_config.json", address=address)
    with pytest.raises(HostError, match="TIKTOKEN_CACHE_DIR"):
        load(folder)
    (tmp_path / hashlib.sha1(address.encode()).hexdigest()).write_bytes(tiktoken_file())
    os.environ["TIKTOKEN_CACHE_DIR"] = str(tmp_path)
    assert ids_of(load(folder, TIKTOKEN_CACHE_DIR=tmp_path), "Hi") == then("Hi")


def test_a_fast_class_of_that_time_is_left_alone(tmp_path, caplog):
    folder = models.copy_of(tmp_path / "model", models.PLAIN_MODEL)
    (folder / "own.py").write_text("import transformers as t\nclass Own(t.GPT2Tokenizer): ...")
    code = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    edit_json(folder / "tokenizer_config.json", **code)
    assert load(folder).report.name == "Own"
    assert [record for record in caplog.records if record.name == "llm-worker"] == []


def test_a_conversion_is_not_used_without_trust_nor_after_a_change(folder):
    then = old_tokenizers.baichuan(folder)
    assert ids_of(load(folder), "the") == then("the")
    with pytest.raises(ModelError, match="TRUST_REMOTE_CODE"):
        load(folder, TRUST_REMOTE_CODE=0)
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert ids_of(load(folder), "the") == [1, *then("the")]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_the_template_stays_and_a_closing_token_goes(model_type, folder):
    then = old_tokenizers.baichuan(folder, model_type=model_type)
    edit_json(folder / "tokenizer_config.json", add_eos_token=True)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content + eos_token }}")
    tokenizer = load(folder)
    assert ids_of(tokenizer, "the") == then("the")
    chat = tokenizer._loaded.apply_chat_template([{"role": "user", "content": "the"}])
    assert chat["input_ids"] == then("the</s>")


@pytest.mark.parametrize(
    "options",
    [{}, {"add_dummy_prefix": True}, {"add_dummy_prefix": True, "model_type": "unigram"}],
)
def test_role_tokens_make_the_missing_template(options, folder):
    then = old_tokenizers.baichuan(folder, **options)
    roles = {"user_token_id": USER, "assistant_token_id": ASSISTANT}
    write_json(folder / "generation_config.json", roles)
    tokenizer = load(folder)
    said = {"system": "Be brief.", "user": " 你好 ", "assistant": "Yes\n"}
    messages = [{"role": role, "content": said[role]} for role in (*said, "user")]
    chat = tokenizer._loaded.apply_chat_template(
        messages, chat_template=tokenizer.template, add_generation_prompt=True
    )
    system, question, answer = map(then, said.values())
    turn = [USER, *question, ASSISTANT]
    assert chat["input_ids"] == [*system, *turn, *answer, *turn]
    assert "role tokens" in tokenizer.report.template
    assert load(folder, CHAT_TEMPLATE="{{ messages[0].content }}").template.count("{") == 2


def test_a_damaged_vocabulary_is_named(folder):
    old_tokenizers.baichuan(folder)
    (folder / "tokenizer.model").write_bytes(b"damaged")
    with pytest.raises(ModelError, match=r"tokenizer code of .* fails.*tokenizer\.model"):
        load(folder)
