"""Try a tokenizer in vLLM's incremental detokenizer, where any exception kills the engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from worker.errors import excerpt
from worker.tokenization import model_code

# Takes a tokenizer, a prompt's ids and an answer's ids. Returns the text that vLLM streams.
Stream = Callable[[Any, Sequence[int], Sequence[int]], str]

# Most vocabularies split the rare characters here into several tokens.
_PROBE = "Hello, two words 你好 龘靐 🦜 é\n    x = 1"
_TOKENS_TRIED_ALONE = 300


class Problem(NamedTuple):
    text: str
    is_fatal: bool


@functools.lru_cache(1)
def problem(loaded: Any, rows: int, stream: Stream) -> Problem | None:
    """Stream sample tokens, and return what went wrong, or None.

    `rows` is the size of the embedding matrix, which often has more rows than there are tokens.
    """
    try:
        ids = list(loaded.encode(_PROBE, add_special_tokens=False))
        for number in [*ids, len(loaded) - 1, rows - 1, *_risky_ids(loaded)]:
            # Try the token at the end of a prompt, in an answer, and decoded for log-probabilities.
            stream(loaded, [number] if number < len(loaded) else [], [number, *ids[:1]])
            loaded.decode([number])
        streamed = stream(loaded, [], ids)
        decoded = loaded.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    except Exception as error:
        model_code.reraise_worker_bug(loaded, error)
        cause = f"{type(error).__name__}: {excerpt(str(error))}"
        return Problem(f"some of its tokens would kill the engine ({cause})", is_fatal=True)
    if streamed != decoded:
        return Problem(f"it streams {decoded!r} as {streamed!r}", is_fatal=False)
    return None


def _risky_ids(loaded: Any) -> list[int]:
    """Return further ids to stream one by one, if the tokenizer is written in Python.

    Python code can fail on any single token, so the entire vocabulary is also decoded once here.
    """
    if loaded.is_fast:
        return []
    ids = range(len(loaded))
    loaded.convert_tokens_to_string([t or "" for t in loaded.convert_ids_to_tokens(list(ids))])
    # Try the first ids, where a vocabulary has its single bytes, and the special tokens.
    return [*ids[:_TOKENS_TRIED_ALONE], *loaded.all_special_ids[:_TOKENS_TRIED_ALONE]]
