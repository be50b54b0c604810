"""Try a tokenizer in vLLM's incremental detokenizer, where any exception kills the engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from worker.errors import excerpt

# From a tokenizer, a prompt's ids and an answer's ids, the text that vLLM streams.
Stream = Callable[[Any, Sequence[int], Sequence[int]], str]

# Few vocabularies have a whole token for the rare characters.
_PROBE = "Hello, two words 你好 龘靐 🦜 é\n    x = 1"
_TOKENS_TRIED_ALONE = 300


class Problem(NamedTuple):
    text: str
    is_fatal: bool


@functools.lru_cache(1)
def problem(loaded: Any, stream: Stream) -> Problem | None:
    try:
        ids = list(loaded.encode(_PROBE, add_special_tokens=False))
        # Any token may end a prompt or be generated, even one in the matrix's spare rows.
        for number in [*ids, len(loaded) - 1, len(loaded), *_doubtful_ids(loaded)]:
            stream(loaded, [number] if number < len(loaded) else [], [number, *ids[:1]])
        streamed = stream(loaded, [], ids)
        whole = loaded.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    except Exception as error:
        cause = f"{type(error).__name__}: {excerpt(str(error))}"
        return Problem(f"some of its tokens would kill the engine ({cause})", is_fatal=True)
    if streamed != whole:
        return Problem(f"it streams {whole!r} as {streamed!r}", is_fatal=False)
    return None


def _doubtful_ids(loaded: Any) -> list[int]:
    """Python code can fail on any one token, so all of them go through it once."""
    if loaded.is_fast:
        return []
    ids = range(len(loaded))
    loaded.convert_tokens_to_string([t or "" for t in loaded.convert_ids_to_tokens(list(ids))])
    # Single bytes come first in a vocabulary.
    return [*ids[:_TOKENS_TRIED_ALONE], *loaded.all_special_ids[:_TOKENS_TRIED_ALONE]]
