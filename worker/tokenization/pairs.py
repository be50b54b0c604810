"""Keep the truncation of a pair of texts from taking memory by the product of their lengths.

The tokenizers package also builds every combination of the two texts' overflowing windows.
"""

from collections.abc import Sequence
from typing import Any

_SPARE_TOKENS = 16


def shortened(tokenizer: Any, texts: Sequence[str], longest: int) -> Sequence[str]:
    """Return the pair without the middle of each long text.

    Truncated to `longest` tokens on either side, the result gives the same ids as the whole pair.
    """
    sizes = sorted(map(len, texts))
    if len(texts) != 2 or sizes[0] < longest / 4 or sizes[1] < 16 * longest:
        return texts
    if not getattr(tokenizer, "is_fast", False):  # The others build no overflowing windows.
        return texts
    options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    offsets = [tokenizer(text, **options)["offset_mapping"] for text in texts]
    result = []
    for text, spans in zip(texts, offsets, strict=True):
        # The longer text must stay the longer, because truncation gives it an odd last token.
        kept = longest + _SPARE_TOKENS * (2 if len(spans) > min(map(len, offsets)) else 1)
        is_long = len(spans) > 2 * kept
        result.append(text[: spans[kept][0]] + text[spans[-kept][0] :] if is_long else text)
    return result
