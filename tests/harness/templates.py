"""Small tokenizers with the chat templates of real families, which the trl package holds."""

import functools
import json
import re

from tests.harness import models, references

FOLDER = references.FOLDER / "trl" / "chat_templates"
_MARKER = re.compile(r"""<[^<>\s'"{}=+~\\]{2,40}>|<\|"\|>|\[/?[A-Z_]{4,}\]""")
_MERGES = 6000


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def _vocabulary():
    """The chat model's commonest tokens, without its special ones."""
    whole = json.loads((models.snapshot() / "tokenizer.json").read_text())
    special = {token["content"] for token in whole["added_tokens"]}
    merges = [m.split(" ") if isinstance(m, str) else m for m in whole["model"]["merges"][:_MERGES]]
    kept = {"".join(merge) for merge in merges}
    tokens = [t for t in whole["model"]["vocab"] if (len(t) == 1 or t in kept) and t not in special]
    return tokens, [tuple(merge) for merge in merges]


def tokenizer(text, *, special):
    """Each marker in the template is one token, either a special one or not."""
    import tokenizers
    import transformers

    tokens, merges = _vocabulary()
    tokens = dict.fromkeys([*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *tokens])
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: n for n, token in enumerate(sorted(tokens))}, merges)
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    result = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=text
    )
    markers = sorted({*_MARKER.findall(text), "<|python_tag|>"} - {"<s>", "</s>"})
    result.add_tokens(markers, special_tokens=special)
    return result
