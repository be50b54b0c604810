"""Folders with tokenizer code of 2023. Each builder returns how that code encoded a text then,
computed by sentencepiece or tiktoken alone."""

import base64
import functools
import io
import json
import re
import shutil
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from aiohttp import web

from tests.harness import models
from tests.harness.server import LoopbackServer

CODE = Path(__file__).with_name("old_code")
USER, ASSISTANT = 195, 196
_CHINESE = "你好,世界。今天天气很好。登鹳雀楼,王之涣。夜雨寄北,李商隐。"


@functools.cache
def sentencepiece_model(**options):
    import sentencepiece

    written = io.BytesIO()
    like_baichuan2 = {
        "model_type": "bpe",
        "byte_fallback": True,
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "normalization_rule_name": "identity",
        "user_defined_symbols": [f"<reserved_{number - 89}>" for number in range(3, 200)],
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*topics["specialnames"].splitlines(), *[_CHINESE] * 50]),
        model_writer=written,
        vocab_size=1000,
        minloglevel=2,
        num_threads=1,
        **like_baichuan2 | options,
    )
    return written.getvalue()


@functools.cache
def tiktoken_file():
    """The first tokens of GPT-2, among which are some that hold part of a character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    values = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = json.loads((models.snapshot(models.PLAIN_MODEL) / "vocab.json").read_text())
    return b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(map(values.get, token))), rank)
        for token, rank in ranks.items()
        if rank < 2000
    )


class VocabularyHost(LoopbackServer):
    """Stands for the host that tiktoken downloads from."""

    is_up = True
    downloads = 0

    async def handle(self, request):
        self.downloads += self.is_up
        return web.Response(body=tiktoken_file(), status=200 if self.is_up else 503)


def write_json(path, content):
    path.write_text(json.dumps(content))


def _with_code(folder, name, **config):
    module = f"tokenization_{name.removesuffix('Tokenizer').lower()}"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(CODE / f"{module}.py", folder / f"{module}.py")
    code = {"auto_map": {"AutoTokenizer": [f"{module}.{name}", None]}, "tokenizer_class": name}
    write_json(folder / "tokenizer_config.json", code | config)


def _pieces(folder, **options):
    import sentencepiece

    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    return sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(**options))


def baichuan(folder, added=(), start=False, **options):
    """`added` are plain tokens, which then swallowed the spaces around them."""
    flags = {"lstrip": False, "rstrip": False, "normalized": True, "single_word": True}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    special = {role: {"content": name} | flags for role, name in names.items()}
    typed = {role: token | {"__type": "AddedToken"} for role, token in special.items()}
    _with_code(folder, "BaichuanTokenizer", add_bos_token=start, model_max_length=4096, **typed)
    write_json(folder / "special_tokens_map.json", special)
    pieces = _pieces(folder, **options)
    new = {token: number for number, token in enumerate(added, len(pieces))}
    if new:
        write_json(folder / "added_tokens.json", new)
    whole = {"<unk>": 0, "<s>": 1, "</s>": 2} | new
    pattern = "|".join(rf"\s*{token}\s*" if token in new else token for token in whole)

    def encode(text):
        ids = [1] * start
        for position, part in enumerate(re.split(f"({pattern})", text)):
            ids += [whole[part.strip()]] if position % 2 else pieces.encode(part)
        return ids

    return encode


def chatglm(folder):
    _with_code(folder, "ChatGLMTokenizer")
    pieces = _pieces(folder, add_dummy_prefix=True)
    return lambda text: [len(pieces), len(pieces) + 1, *pieces.encode(text)]


def xgen(folder, host):
    from tests.harness.old_code import tokenization_xgen

    address = f"{host.url}/gpt2.tiktoken"
    _with_code(folder, "XgenTokenizer", address=address, eos_token="<|endoftext|>")
    return functools.partial(_read(tokenization_xgen).encode, allowed_special="all")


def qwen(folder):
    from tests.harness.old_code import tokenization_qwen

    _with_code(folder, "QWenTokenizer")
    (folder / "qwen.tiktoken").write_bytes(tiktoken_file())
    encoding = _read(tokenization_qwen)
    return lambda text: encoding.encode(unicodedata.normalize("NFC", text), allowed_special="all")


def _read(module):
    """A module's encoding, without a download and without filling tiktoken's cache."""
    from unittest import mock

    with mock.patch("tiktoken.load.read_file_cached", return_value=tiktoken_file()):
        return module.encoding("")
