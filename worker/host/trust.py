"""Answer transformers' question about custom code from the settings, so it is never asked."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_RESOLVER = "resolve_trust_remote_code"


def forbid_prompts(trusted: bool) -> None:
    """This also applies to loads that do not pass the flag, as in a model's own code."""
    from transformers import dynamic_module_utils as loader

    loader.TIME_OUT_REMOTE_CODE = 0  # Makes it raise where it would ask.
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
