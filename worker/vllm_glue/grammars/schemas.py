"""What xgrammar makes of a JSON schema, and whether an answer fits one."""

import decimal
import json
from collections.abc import Iterator
from typing import Any

_TYPE_NAMES: dict[type, str] = {str: "string", bool: "boolean", list: "array", dict: "object"}
_TYPE_NAMES |= {int: "integer number", float: "number"}
UNJUDGED = "unjudged"
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = "items prefixItems additionalProperties propertyNames anyOf oneOf allOf".split()
# The keywords that restrict the values of one type.
_TYPED = set(
    """properties required additionalProperties items prefixItems minItems maxItems pattern format
    minimum maximum exclusiveMinimum exclusiveMaximum""".split()
)
# xgrammar follows one of these keywords alone, and skips the keywords beside it.
_ALONE = {"$ref", "anyOf", "allOf", "enum", "const"}
# xgrammar lets control characters into a string of bounded length, which is then not JSON.
LENGTHS = {"minLength", "maxLength"}
_LOOSE = LENGTHS | set(
    """oneOf not if multipleOf uniqueItems contains dependencies dependentRequired dependentSchemas
    minProperties propertyNames unevaluatedProperties unevaluatedItems additionalItems
    $dynamicRef""".split()
)


def loose_keywords(schema: object) -> set[str]:
    """Return the keywords of a schema that xgrammar would accept but might not enforce."""
    found: set[str] = set()
    for part in _parts(schema):
        typed, alone = part.keys() & _TYPED, part.keys() & _ALONE
        found |= part.keys() & _LOOSE
        if alone or "type" not in part:
            found |= typed
        if len(alone) > 1 or ("type" in part and alone - {"enum", "const"}):
            found |= alone
        if isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1:
            found.add("allOf")
        if "type" in part and not all(_has_type(one, part["type"]) for one in _listed(part)):
            found.add("type")
        required, named = part.get("required"), part.get("properties")
        named = named if isinstance(named, dict) else {}
        if isinstance(required, list) and any(str(key) not in named for key in required):
            found.add("required")
    return found


def _listed(part: dict[str, Any]) -> list[Any]:
    values = [part["const"]] if "const" in part else part.get("enum")
    return values if isinstance(values, list) else []


def _has_type(value: object, names: object) -> bool:
    return any(name in str(names) for name in _TYPE_NAMES.get(type(value), "null").split())


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += (part.get(key) for key in _NESTED if key in part)
            pending += (list(part[key].values()) for key in _MAPS if type(part.get(key)) is dict)


def misfit(schema: str, answer: str) -> str | None:
    """Return how the JSON `answer` breaks the JSON `schema`, or None if it does not.

    Returns UNJUDGED for a schema that the jsonschema package cannot follow.
    """
    import jsonschema
    import referencing.exceptions

    # In binary floats, 0.07 is no multiple of 0.01. As a decimal, 1.0 is no integer.
    for number in (float, decimal.Decimal):
        rules, value = (json.loads(text, parse_float=number) for text in (schema, answer))
        try:
            kind = jsonschema.validators.validator_for(rules, jsonschema.Draft202012Validator)
            # With an empty registry, a `$ref` to an address is never fetched.
            errors = kind(rules, registry=referencing.Registry()).iter_errors(value)
            if (error := next(errors, None)) is None:
                return None
            kind.check_schema(json.loads(schema))
            problem = f"`{error.validator}` does not hold at {error.json_path[:200]}"
            problem += f": {error.message[:300]}"
        except referencing.exceptions.Unresolvable as error:
            return f"the `$ref` {str(error.ref)[:200]} is not within the schema"
        except Exception:  # jsonschema raises any type of error on a schema that is not valid.
            return UNJUDGED
    return problem
