"""Compare a replacement with the model's own tokenizer, on texts that reveal differences."""

from collections.abc import Iterator
from typing import Any

from worker.tokenization.old_code.vocabulary import Vocabulary

_TEXTS = (
    "",
    "The quick brown fox isn't here; I'LL say it's 1234567 or 3.14159 , won't I ?",
    " Hello 你好,世界。今天天气很好!「引号」 龘靐齉 𠀀",
    "こんにちは、カタカナ 한국어 Привет, мир! مرحبا بالعالم नमस्ते สวัสดี",
    "😀 🦜🦜 👩‍👩‍👧 🇫🇷 ❤️!",
    "café cafe\u0301 \ufb01n \uff21\uff11 x² ½ İß",
    "\u00a0a\u3000b\u200bc\ufeffd\u2028e ▁f \ufffd \x00\x1b",
    'def f(x):\n    if x <= 0:\r\n\t\treturn {"a": [1, 2]}  # <b>why</b>\n\n\n        pass \n',
    "https://example.com/a_b?c=d&e=%20 <0x41> ======== -------- ........ !!!!!!! aaaaaaa 0000000",
)
_LONGEST_RUN = 70
_TRIED_ALONE = 500
_TOKENS_IN_A_TEXT = 50


def difference(original: Any, replacement: Any, vocabulary: Vocabulary) -> str | None:
    """Return the first text that the replacement encodes or decodes differently, or None."""
    special = {*vocabulary.added, *(vocabulary.ids[name] for name in vocabulary.special())}
    for number, token in vocabulary.added.items():
        if replacement.decode([number]).strip() != token.content.strip():
            return str(token.content)
    for text in _probe(vocabulary, special):
        try:
            with_special = original(text)["input_ids"]
            ids = original(text, add_special_tokens=False)["input_ids"]
        except ValueError:  # tiktoken refuses special tokens that it was not told to allow.
            continue
        if replacement.encode(text) != with_special:
            return text
        if replacement.encode(text, add_special_tokens=False) != ids:
            return text
        # Old code decodes special tokens with spaces around them, so the decoded text is compared
        # only if it has no special tokens.
        decoded = replacement.decode(ids)
        if decoded != text and special.isdisjoint(ids) and decoded != original.decode(ids):
            return text
    return None


def _probe(vocabulary: Vocabulary, special: set[int]) -> Iterator[str]:
    yield from _TEXTS
    for length in range(1, _LONGEST_RUN):
        for run in (" " * length, "\t" * length, "\n" * length):
            yield from (run, f"a{run}b\n{run}c{run}")
    numbers = sorted(vocabulary.names)
    texts = [vocabulary.names[n] if n in special else vocabulary.decode([n]) for n in numbers]
    special_texts = [vocabulary.names[n] for n in sorted(special)]
    # Besides the samples, try every token near the start and the end of the vocabulary, where the
    # reserved tokens are.
    ends = texts[:_TRIED_ALONE] + texts[-_TRIED_ALONE:]
    for text in _sample(special_texts) + _sample(texts) + ends:
        yield from (text, f"a{text}b {text} c\n{text}{text}\n你{text}")
    for start in range(0, len(texts), _TOKENS_IN_A_TEXT):
        yield from (gap.join(texts[start : start + _TOKENS_IN_A_TEXT]) for gap in ("", " "))


def _sample(texts: list[str]) -> list[str]:
    """Return at most `_TRIED_ALONE` of the texts, evenly spaced."""
    return texts[:: len(texts) // _TRIED_ALONE + 1]
