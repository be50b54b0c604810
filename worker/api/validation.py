"""Make the validation of a request body stop at the first bad item of each list.

pydantic reports every error, and tries each item against every shape that the item could have. So
300 kB of bad messages make over a million errors. Even valid token ids for an embedding take 5 kB
of memory each, while pydantic tries to read them as messages.
"""

import functools
import sys
from typing import Any

import pydantic
from pydantic_core import SchemaValidator

from worker.api.asgi import App

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "expected", "metadata")


def quick_validator(adapter: pydantic.TypeAdapter[Any]) -> SchemaValidator:
    """Return a validator like `adapter`'s that stops at the first bad item of each list."""
    return SchemaValidator(_failing_fast(adapter.core_schema), _use_prebuilt=False)


class _BodyValidator:
    """Turns the crashes of vLLM's own checks into validation errors, so they give 400 and not 500.

    vLLM's checks run before pydantic has checked the types, and some crash on a wrong type.
    """

    def __init__(self, validator: SchemaValidator) -> None:
        self._validator = validator
        self.was_called = False

    def validate_python(self, body: object, **options: Any) -> Any:
        self.was_called = True
        try:
            return self._validator.validate_python(body, **options)
        except (AttributeError, LookupError) as error:
            raise ValueError(f"A field has the wrong type or lacks a key: {error!r}") from None


@functools.cache
def use_quick_validator(app: App, path: str) -> _BodyValidator | None:
    """Install a `quick_validator` on a FastAPI app's route, and return the installed validator.

    Returns None if the app is not FastAPI's or has no such route.

    FastAPI has no option for this, so it is a patch: BODY_VALIDATORS in vllm_glue/patches.py.
    """
    if adapter := getattr(body_field(app, path), "_type_adapter", None):
        adapter.validator = validator = _BodyValidator(quick_validator(adapter))
        return validator
    return None


def body_field(app: App, path: str) -> Any:
    """Return FastAPI's description of a route's body, or None if there is none."""
    # Newer releases of FastAPI keep included routers nested, and have this function to walk them.
    flattened = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", list)
    routes = (
        one for one in flattened(getattr(app, "routes", ())) if getattr(one, "path", 0) == path
    )
    return next(filter(None, (getattr(route, "body_field", None) for route in routes)), None)


def _failing_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    # A dict without a string `type` is not a schema; its keys are the names of fields.
    is_schema = isinstance(schema.get("type"), str)
    copy = {
        key: value if is_schema and key in _NOT_SCHEMAS else _failing_fast(value)
        for key, value in schema.items()
    }
    return copy | {"fail_fast": True} if is_schema and schema["type"] in _COLLECTIONS else copy
