"""Changes to vLLM's own start that make it quicker or leave it smaller."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from worker.host import memory

_COPY = "maybe_make_thread_pool"


class TokenizerCopies:
    """vLLM copies the tokenizer for its threads before it forks the engine, which needs no copy."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def postponed(self, may_wait: bool) -> Iterator[None]:
        """The copies are made at the end, unless another thread has called `make` by then."""
        from vllm.renderers import base, hf
        from vllm.tokenizers.hf import maybe_make_thread_pool as copy_in_place

        def postpone(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._waiting.append(functools.partial(copy_in_place, tokenizer, *args, **kwargs))
            return tokenizer

        with contextlib.ExitStack() as patches:
            for module in (base, hf):  # The call is in one or the other, by release.
                if may_wait and hasattr(module, _COPY):
                    patches.enter_context(mock.patch.object(module, _COPY, postpone))
            yield
        self.make()

    def make(self) -> None:
        while True:
            try:
                copy = self._waiting.pop()  # Two threads may be here, and only one gets it.
            except IndexError:
                return
            copy()


@contextlib.contextmanager
def trimming_the_engines_heap() -> Iterator[None]:
    """An engine that is forked meanwhile gives back what it freed while it loaded the weights."""
    from vllm.v1.engine import core

    last_step = core.freeze_gc_heap

    def and_trim() -> None:
        last_step()
        memory.trim_heap()

    with mock.patch.object(core, "freeze_gc_heap", and_trim):
        yield


def reusing_a_cpus_compiled_model(config: Any) -> contextlib.AbstractContextManager[object]:
    """An engine that is forked meanwhile loads the model that an earlier one compiled.

    vLLM ends that load with a method that only its GPU backend has, so on a CPU it fails and
    traces the model again.
    """
    if config.device_config.device_type != "cpu":
        return contextlib.nullcontext()
    import torch._inductor.config as inductor
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Compiled

    options = config.compilation_config.inductor_compile_config
    if inductor.freezing or options.get("freezing") or options.get("max_autotune"):
        return contextlib.nullcontext()  # These put the weights into the code, but not in its key.
    return mock.patch.object(Compiled, "finalize_loading", lambda *_: None, create=True)
