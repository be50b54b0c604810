"""Convert a tokenizer that is built on SentencePiece or tiktoken to a tokenizer.json.

The model's code may do anything on top of those libraries, so the result is only a guess until
`comparison` has checked it.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from worker.tokenization import turns
from worker.tokenization.old_code.vocabulary import Vocabulary, spelled

_SPACE = "▁"


def convert(original: Any, vocabulary: Vocabulary) -> Any:
    """Return an equivalent `tokenizers.Tokenizer`, or None if the vocabulary is not BPE."""
    if vocabulary.tiktoken:
        converted, reserved = _from_tiktoken(original, vocabulary)
    elif vocabulary.sentencepiece:
        converted, reserved = _from_sentencepiece(vocabulary)
    else:
        return None
    if not converted:
        return None
    special = set(vocabulary.special())
    for number in sorted({*reserved, *vocabulary.added}):
        name, added = vocabulary.names[number], vocabulary.added.get(number)
        if added or name in special or _finds_in_text(original, name, number):
            edges = {"lstrip": added.lstrip, "rstrip": added.rstrip} if added else {}
            token = AddedToken(name, normalized=False, special=name in special, **edges)
            converted.add_tokens([token])
    converted.post_processor = _post_processor(original, vocabulary)
    return converted


def _from_tiktoken(original: Any, vocabulary: Vocabulary) -> tuple[Any, Iterable[int]]:
    """Return the converted tokenizer, and the ids of its reserved tokens."""
    ranks = vocabulary.tiktoken._mergeable_ranks
    merges = _merges([spelled(token) for token in sorted(ranks, key=ranks.get)])
    converted = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=True))
    if original.encode("e\N{COMBINING ACUTE ACCENT}") == original.encode("é"):
        converted.normalizer = normalizers.NFC()
    # Remove the `+` from quantifiers such as `{1,3}+`. In tiktoken it makes the quantifier
    # possessive, but in the tokenizers library it means repetition.
    pattern = re.sub(r"(\{\d+,\d+\})\+", r"\1", vocabulary.tiktoken._pat_str)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    converted.decoder = decoders.ByteLevel()
    return converted, vocabulary.tiktoken._special_tokens.values()


def _from_sentencepiece(vocabulary: Vocabulary) -> tuple[Any, Iterable[int]]:
    """Return the converted tokenizer (None unless it is BPE), and the ids of reserved tokens."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    proto.ParseFromString(vocabulary.sentencepiece.serialized_model_proto())
    training, normalization, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if training.model_type != training.BPE:
        return None, ()

    def pieces(kind: int) -> list[str]:
        found = [one for one in proto.pieces if one.type == kind and one.piece in vocabulary.ids]
        return [one.piece for one in sorted(found, key=lambda one: -one.score)]

    normal, symbols = pieces(kinds.NORMAL), pieces(kinds.USER_DEFINED)
    # SentencePiece never splits its user-defined symbols. If they were added tokens, a dummy prefix
    # would follow each of them. So with a dummy prefix, the pre-tokenizer isolates them instead,
    # which runs after the prefix has been added.
    split_symbols = bool(symbols and normalization.add_dummy_prefix)
    unknown = next(iter(pieces(kinds.UNKNOWN)), None)
    options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": training.byte_fallback}
    bpe = models.BPE(vocabulary.ids, _merges(normal), ignore_merges=split_symbols, **options)
    converted = Tokenizer(bpe)
    converted.normalizer = _normalizer(normalization)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalization.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    converted.decoder = decoders.Sequence(steps)
    if split_symbols:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        converted.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    else:
        converted.add_tokens([AddedToken(symbol, normalized=True) for symbol in symbols])
    ordinary = {*normal, *symbols, *pieces(kinds.BYTE), *pieces(kinds.UNUSED)}
    return converted, [number for name, number in vocabulary.ids.items() if name not in ordinary]


def _normalizer(normalization: Any) -> Any:
    steps = []
    if normalization.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalization.precompiled_charsmap))
    if normalization.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if normalization.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _merges(best_first: list[str]) -> list[tuple[str, str]]:
    """Return BPE merges for these tokens.

    SentencePiece and tiktoken both join any two neighbours that make a token, best token first.
    """
    known = set(best_first)
    return [
        (token[:split], token[split:])
        for token in best_first
        for split in range(len(token) - 1, 0, -1)
        if token[:split] in known and token[split:] in known
    ]


def _finds_in_text(original: Any, name: str, number: int) -> bool:
    """Whether the original tokenizer encodes the token's name as that token."""
    try:
        return number in original.encode(name, add_special_tokens=False)
    except ValueError:  # tiktoken refuses special tokens that it was not told to allow.
        return True


def _post_processor(original: Any, vocabulary: Vocabulary) -> Any:
    start, end = ([vocabulary.names[n] for n in ids] for ids in turns.added_around(original))
    return processors.TemplateProcessing(
        single=[*start, "$A", *end],
        special_tokens=[(name, vocabulary.ids[name]) for name in {*start, *end}],
    )
