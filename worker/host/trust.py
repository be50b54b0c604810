"""Keep transformers from asking on the terminal whether a model's own code may run."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_RESOLVER = "resolve_trust_remote_code"


def forbid_prompts(trusted: bool) -> None:
    """Answer transformers' question whether to run a model's code with `trusted`, without asking.

    The answer applies to every later load in this process that does not pass `trust_remote_code`,
    such as a load in a model's own code. This is the patch TRUST_PROMPT in vllm_glue/patches.py.
    """
    from transformers import dynamic_module_utils as loader

    loader.TIME_OUT_REMOTE_CODE = 0  # With 0, transformers raises instead of asking.
    current = getattr(loader, _RESOLVER)
    original = inspect.unwrap(current)  # An earlier model in this process may have been trusted.
    wanted = _trusting(original) if trusted else original
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get(_RESOLVER) is current:
            setattr(module, _RESOLVER, wanted)


def _trusting(resolve: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(resolve)

    @functools.wraps(resolve)
    def resolve_trusted(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        if call["trust_remote_code"] is None and not call["has_local_code"]:
            call["trust_remote_code"] = call["has_remote_code"] or None
        return resolve(**call)

    return resolve_trusted
