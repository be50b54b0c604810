"""Refuse to embed token ids that another model's tokenizer made.

By default, LangChain's OpenAIEmbeddings sends token ids from OpenAI's tokenizer. Our model reads
those ids as other words, and would return a wrong vector without any error. No header identifies
LangChain, so we recognize its body: lists of ids, with the `encoding_format` of `base64` that the
openai package sends by default.
"""

from collections.abc import Callable, Sequence
from typing import Any

from worker.api.tokenizer_types import Encode
from worker.errors import RequestError

LANGCHAINS_MODEL = "text-embedding-ada-002"
_SAMPLED_INPUTS, _SAMPLED_IDS = 16, 256
Decode = Callable[[Sequence[int]], str]


async def refuse(body: dict[str, Any], encode: Encode, decode: Decode) -> None:
    """Raise `RequestError` if `input` holds foreign ids. Malformed input is left for vLLM."""
    given = body.get("input")
    if body.get("encoding_format") != "base64" or body.get("add_special_tokens") is False:
        return
    for ids in given[:_SAMPLED_INPUTS] if isinstance(given, list) else ():
        if not (isinstance(ids, list) and ids and all(type(one) is int for one in ids)):
            return
        if body.get("model") == LANGCHAINS_MODEL or not await _are_our_ids(ids, encode, decode):
            raise RequestError(
                "`input` holds token ids that this model's tokenizer would not give, so the "
                "vectors would be wrong. Send text; in LangChain, that takes "
                "OpenAIEmbeddings(check_embedding_ctx_length=False). To embed the ids as they "
                'are, send "add_special_tokens": false.',
                param="input",
            )


async def _are_our_ids(ids: list[int], encode: Encode, decode: Decode) -> bool:
    """Whether our tokenizer could have produced these ids."""
    # Encoding no text gives the special tokens around every input, such as [CLS] and [SEP]. A
    # truncated input may have lost one of the two.
    if special := await encode(""):
        return ids[0] == special[0] or ids[-1] == special[-1]
    try:
        text = decode(sample := ids[:_SAMPLED_IDS])
    except (OverflowError, LookupError, ValueError):  # An id is outside the vocabulary.
        return False
    # The sample may end inside a word or a character, which can change its last few ids.
    stable = len(sample) - 8 if len(ids) > len(sample) else None
    return (await encode(text))[:stable] == sample[:stable]
