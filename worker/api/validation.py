"""Have request models stop at the first bad item of each list.

pydantic reports every error, and tries each item against every shape that it could have. So 300 kB
of bad messages make over a million errors, and even valid token ids for an embedding take 5 kB each
while they are tried as messages.
"""

import functools
from typing import Any

import pydantic
from pydantic_core import SchemaValidator

from worker.api.asgi import App

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "expected", "metadata")


def quick_validator(adapter: pydantic.TypeAdapter[Any]) -> SchemaValidator:
    """It accepts what the adapter accepts, with the same result."""
    return SchemaValidator(_failing_fast(adapter.core_schema), _use_prebuilt=False)


@functools.cache
def use_quick_validator(app: App, path: str) -> None:
    """If FastAPI serves this route. It has no option for this."""
    for route in getattr(app, "routes", ()):
        if getattr(route, "path", None) == path and (field := getattr(route, "body_field", None)):
            field._type_adapter.validator = _BlamesTheBody(quick_validator(field._type_adapter))


class _BlamesTheBody:
    """vLLM's own checks run before those of the types, and some then fail with a 500."""

    def __init__(self, validator: SchemaValidator) -> None:
        self._validator = validator

    def validate_python(self, body: object, **options: Any) -> Any:
        try:
            return self._validator.validate_python(body, **options)
        except (AttributeError, LookupError) as error:
            raise ValueError(f"A field has the wrong type or lacks a key: {error!r}") from None


def _failing_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    is_schema = isinstance(schema.get("type"), str)  # Else its keys are the names of fields.
    copy = {
        key: value if is_schema and key in _NOT_SCHEMAS else _failing_fast(value)
        for key, value in schema.items()
    }
    return copy | {"fail_fast": True} if is_schema and schema["type"] in _COLLECTIONS else copy
