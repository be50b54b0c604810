"""Make vLLM's engine compile each request's grammar with the back end that was chosen for it.

Up to 0.34, the engine keeps the back end of its first constrained request for all later ones.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from worker.vllm_glue import patches

_vllms_entry: list[Callable[..., Any]] = []  # Empty in a spawned engine, where it is not replaced.


@contextlib.contextmanager
def with_a_backend_per_request() -> Iterator[None]:
    """Patch the engines that are started in this block, whether they are forked or spawned."""
    from vllm.v1.structured_output import StructuredOutputManager

    if hasattr(StructuredOutputManager, "_get_backend"):
        yield
        return

    def replace_entry(_: str, original: Any) -> Any:
        _vllms_entry[:] = [original.__func__]
        return staticmethod(_run_engine)

    with (
        patches.applied(patches.GRAMMAR_BACKENDS, _by_backend),
        patches.applied(patches.ENGINE_ENTRY, replace_entry),
    ):
        yield


def _run_engine(*args: Any, **kwargs: Any) -> Any:
    from vllm.v1.engine.core import EngineCoreProc

    if _vllms_entry:
        return _vllms_entry[0](*args, **kwargs)
    patches.apply(patches.GRAMMAR_BACKENDS, _by_backend)
    return EngineCoreProc.run_engine_core(*args, **kwargs)


def _by_backend(_: str, original: Any) -> Any:
    def grammar_init(manager: Any, request: Any) -> None:
        if request.structured_output_request is None:
            return
        # Each back end gets a copy of the manager, which shares the manager's threads.
        copies = vars(manager).setdefault("by_backend", {})
        if (name := request.sampling_params.structured_outputs._backend) not in copies:
            copies[name] = copy.copy(manager)
            copies[name].backend = None
        original(copies[name], request)
        manager.backend = manager.backend or copies[name].backend  # It allocates the mask.

    return grammar_init
