"""Tuning that makes vLLM start faster or use less memory, on both GPUs and CPUs."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from worker.host import memory
from worker.vllm_glue import patches


class TokenizerCopies:
    """Postpones vLLM's copying of the tokenizer for its threads until the engine is forked."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def postponed(self, may_wait: bool) -> Iterator[None]:
        """Postpone the tokenizer copies that vLLM makes within this block, if `may_wait`.

        The copies are made when the block ends, unless another thread has called `make` by then.
        """

        def wait(copy: Callable[..., object], tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._waiting.append(partial(copy, tokenizer, *args, **kwargs))
            return tokenizer

        patch = patches.applied(patches.TOKENIZER_COPIES, lambda _, copy: partial(wait, copy))
        with patch if may_wait else contextlib.nullcontext():
            yield
        self.make()

    def make(self) -> None:
        while True:
            try:
                copy = self._waiting.pop()  # Atomic, so two threads never make the same copy.
            except IndexError:
                return
            copy()


def trimming_the_engines_heap() -> contextlib.AbstractContextManager[None]:
    """Have an engine that is forked in this block return its freed memory once it has loaded."""

    def with_trim(last_step_of_the_load: Callable[[], object]) -> None:
        last_step_of_the_load()
        memory.trim_heap()

    return patches.applied(patches.ENGINE_HEAP, lambda _, step: partial(with_trim, step))
