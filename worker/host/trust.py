"""Answer transformers' question about custom code from the settings, so it is never asked."""

import functools
import inspect
import sys
from typing import Any

_RESOLVER = "resolve_trust_remote_code"


def forbid_prompts(trusted: bool) -> None:
    """This also applies to loads that do not pass the flag, as in a model's own code."""
    from transformers import dynamic_module_utils as loader

    loader.TIME_OUT_REMOTE_CODE = 0  # Makes it raise where it would ask.
    resolve = getattr(loader, _RESOLVER)
    if not trusted:
        return

    signature = inspect.signature(resolve)

    @functools.wraps(resolve)
    def resolve_trusted(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        if call["trust_remote_code"] is None and not call["has_local_code"]:
            call["trust_remote_code"] = call["has_remote_code"] or None
        return resolve(**call)

    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and vars(module).get(_RESOLVER) is resolve:
            setattr(module, _RESOLVER, resolve_trusted)
