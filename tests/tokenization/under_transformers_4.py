"""Save tokenizers with transformers 4, and write down the ids that it gives for each.

Usage: under_transformers_4.py FOLDER. FOLDER has texts.json, pieces.model, and a subfolder for each
published tokenizer. This script adds a subfolder for each made one, and writes ids.json.
"""

import json
import shutil
import sys
from pathlib import Path

import transformers as tf
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

assert tf.__version__.startswith("4.")
ROOT = Path(sys.argv[1])
PIECES = str(ROOT / "pieces.model")
BYTE_PAIRS = [str(ROOT / "distilgpt2" / name) for name in ("vocab.json", "merges.txt")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}"
)


def save(name, model_type, tokenizer, without=(), file=None, **edits):
    """`edits` change tokenizer_config.json afterwards, as the authors of published models do."""
    if not tokenizer.chat_template:
        tokenizer.add_tokens([AddedToken("<|turn|>", special=True, normalized=False), "<think>"])
        tokenizer.add_tokens([AddedToken("<tool>", lstrip=True, rstrip=True)])
        tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := ROOT / name)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if file:
        raw = Tokenizer.from_file(str(folder / "tokenizer.json"))
        file(raw)
        raw.save(str(folder / "tokenizer.json"))
    for one in without:
        (folder / one).unlink()


def llama(**options):
    return tf.LlamaTokenizerFast(PIECES, **options)


def split_digits(raw):
    raw.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), raw.pre_tokenizer])


def fold_forms(raw):
    raw.normalizer = normalizers.NFKC()


old, new = llama(legacy=True), llama(legacy=False)
save("llama", "llama", old)
save("llama-not-legacy", "llama", new)
save("llama-legacy-flag-edited", "llama", old, legacy=False)
save("llama-start-edited", "llama", old, add_bos_token=False)
save("llama-end-edited", "llama", old, add_eos_token=True)
save("llama-prefix-edited", "llama", old, add_prefix_space=False)
save("llama-only-pieces", "llama", old, without=["tokenizer.json"])
save("llama-only-pieces-prefix", "llama", old, without=["tokenizer.json"], add_prefix_space=True)
save("llama-only-pieces-not-legacy", "llama", new, without=["tokenizer.json"])
save("llama-slow", "llama", tf.LlamaTokenizer(PIECES, legacy=True, add_prefix_space=False))
save("code-llama", "llama", tf.CodeLlamaTokenizerFast(PIECES))
save("mistral", "mistral", old)
save("mistral-prefix", "mistral", llama(legacy=False, add_prefix_space=True))
save("mistral-prefix-edited", "mistral", old, legacy=False, add_prefix_space=True)
save("mistral-only-pieces", "mistral", old, without=["tokenizer.json"])
save("phi3", "phi3", old, add_bos_token=False)
names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
gemma = tf.GemmaTokenizerFast(PIECES, **names)
save("gemma", "gemma", gemma)
save("gemma-end-edited", "gemma2", gemma, add_eos_token=True)
qwen = tf.Qwen2TokenizerFast(*BYTE_PAIRS, bos_token="<s>")
save("qwen", "qwen2", qwen)
save("qwen-other-normalizer", "qwen3", qwen, file=fold_forms)
save("qwen-only-vocabulary", "qwen2", qwen, without=["tokenizer.json"])
gpt2 = tf.GPT2TokenizerFast(*BYTE_PAIRS)
save("gpt2", "gpt2", gpt2)
save("gpt2-digits", "llama", gpt2, file=split_digits)
save("gpt2-prefix-edited", "gpt2", gpt2, add_prefix_space=True)
save("gpt2-only-vocabulary", "gpt2", gpt2, without=["tokenizer.json"])
save("neox-start-edited", "gpt_neox", gpt2, tokenizer_class="GPTNeoXTokenizer", add_bos_token=True)
generic = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}
save("generic-on-qwen", "qwen2", gpt2, file=split_digits, **generic)
# DeepSeek labels a byte-level vocabulary as Llama's, and only the config adds a start token.
labelled = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "legacy": True}
save("deepseek", "llama", gpt2, add_prefix_space=None, **labelled)
save("deepseek-on-qwen", "qwen2", gpt2, add_prefix_space=None, **labelled)
shutil.copytree(ROOT / "all-MiniLM-L6-v2", cased := ROOT / "bert-case-edited")
save(cased.name, "bert", tf.AutoTokenizer.from_pretrained(cased), do_lower_case=False)

texts, found = json.loads((ROOT / "texts.json").read_text()), {}
for folder in filter(Path.is_dir, ROOT.iterdir()):
    loaded = tf.AutoTokenizer.from_pretrained(folder)
    added = [*sorted(loaded.get_added_vocab(), key=loaded.convert_tokens_to_ids)[-3:], "", ""]
    own = [text.format(*added, end=loaded.eos_token or loaded.sep_token) for text in texts]
    found[folder.name] = [(text, loaded.encode(text)) for text in own]
(ROOT / "ids.json").write_text(json.dumps(found))
