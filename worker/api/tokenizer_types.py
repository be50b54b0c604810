"""What `worker.api` needs from a tokenizer, so that it does not have to import one."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

Encode = Callable[[str], Awaitable[list[int]]]


class Tokenizer(Protocol):
    """The served model's tokenizer.

    `spans` gives each token's id with its start and end in the text, or None if the tokenizer has
    no offsets. `fitted` encodes one text or a pair, truncated on `side` to `longest` tokens, and
    gives the token ids and the token type ids.
    """

    special_ids: frozenset[int]
    max_chars_per_token: int

    async def encode(self, text: str) -> list[int]: ...
    async def spans(self, text: str) -> list[tuple[int, int, int]] | None: ...
    async def fitted(
        self, texts: Sequence[str], longest: int, side: str | None
    ) -> tuple[list[int], list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
