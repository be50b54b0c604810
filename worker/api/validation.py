"""Try a body against the app's own request model, stopping at the first bad item of each list.

The app reports every error, and tries each item against every shape that it could have: 300 kB of
bad messages make over a million errors.
"""

import functools
from typing import Any

import pydantic
from pydantic_core import SchemaValidator

from worker.api.asgi import App
from worker.errors import RequestError, excerpt

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "expected", "metadata")


def require_valid(app: App, path: str, body: dict[str, Any]) -> None:
    """The model's validators may change `body`."""
    if not (validator := _validator(app, path)):
        return
    try:
        validator.validate_python(body)
    except pydantic.ValidationError as error:
        # Of the shapes that were tried, the one that got furthest is most likely what was meant.
        problem = max(error.errors(include_url=False), key=lambda one: _progress(one["loc"]))
        place = _place(body, problem["loc"], missing=problem["type"] == "missing")
        given = "" if problem["type"] == "missing" else f". Given: {excerpt(problem['input'])}"
        message = f"{place or 'The body'}: {problem['msg'][:1000]}{given}"
        raise RequestError(message, param=place or None) from None
    except Exception:
        return  # A validator's own error comes alone, and the app words it better.


def quick_validator(shape: Any) -> SchemaValidator:
    schema = pydantic.TypeAdapter[Any](shape).core_schema
    return SchemaValidator(_failing_fast(schema), _use_prebuilt=False)


@functools.cache
def _validator(app: App, path: str) -> SchemaValidator | None:
    for route in getattr(app, "routes", ()):
        if getattr(route, "path", None) == path and (field := getattr(route, "body_field", None)):
            return quick_validator(field.field_info.rebuild_annotation())
    return None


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
    if is_schema and schema["type"] == "generator":  # Its items would be checked only on use.
        return copy | {"type": "list", "fail_fast": True}
    return copy | {"fail_fast": True} if is_schema and schema["type"] in _COLLECTIONS else copy


def _progress(location: tuple[int | str, ...]) -> list[int]:
    return [step for step in location if isinstance(step, int)]


def _place(body: Any, location: tuple[int | str, ...], *, missing: bool) -> str:
    """A location without the names of the shapes that were tried."""
    steps = []
    for step in location[:-1] if missing else location:
        in_list = isinstance(body, list) and isinstance(step, int) and step < len(body)
        if in_list or (isinstance(body, dict) and step in body):
            body = body[step]
            steps.append(step)
    return ".".join(map(str, [*steps, *location[-1:]] if missing else steps))[:200]
