"""Refuse to embed token ids that another model's tokenizer made.

LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is told not to. To our model they spell
other words, and the vector would be wrong without any error. No header names that client, so it is
known by its body: lists of ids, with the `base64` that the openai package asks for by default.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from worker.errors import RequestError

LANGCHAINS_MODEL = "text-embedding-ada-002"
_SAMPLED_INPUTS, _SAMPLED_IDS = 16, 256
Encode = Callable[[str], Awaitable[list[int]]]
Decode = Callable[[Sequence[int]], str]


async def refuse(body: dict[str, Any], encode: Encode, decode: Decode) -> None:
    """What is malformed is left for vLLM."""
    given = body.get("input")
    if body.get("encoding_format") != "base64" or body.get("add_special_tokens") is False:
        return
    for ids in given[:_SAMPLED_INPUTS] if isinstance(given, list) else ():
        if not (isinstance(ids, list) and ids and all(type(one) is int for one in ids)):
            return
        if body.get("model") == LANGCHAINS_MODEL or not await _are_own(ids, encode, decode):
            raise RequestError(
                "`input` holds token ids that this model's tokenizer would not give, so the "
                "vectors would be wrong. Send text; in LangChain, that takes "
                "OpenAIEmbeddings(check_embedding_ctx_length=False). To embed the ids as they "
                'are, send "add_special_tokens": false.',
                param="input",
            )


async def _are_own(ids: list[int], encode: Encode, decode: Decode) -> bool:
    if marks := await encode(""):  # Such as [CLS] and [SEP]. A cut text has lost one of them.
        return ids[0] == marks[0] or ids[-1] == marks[-1]
    try:
        text = decode(sample := ids[:_SAMPLED_IDS])
    except (OverflowError, LookupError, ValueError):  # Beyond the vocabulary.
        return False
    # The sample may end inside a word or a character, which can change its last few ids.
    settled = len(sample) - 8 if len(ids) > len(sample) else None
    return (await encode(text))[:settled] == sample[:settled]
