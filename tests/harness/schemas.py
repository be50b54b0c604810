"""Seeded JSON schemas that mix what each of vLLM's grammar back ends can and cannot enforce."""

import random

SHORT_WORD = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}  # Only guidance has both.
_VALUES = [
    {"type": "boolean"},
    SHORT_WORD,
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 3},
    {"type": "integer", "enum": ["no", 4]},
    {"enum": ["red", None, 2]},
    {"allOf": [{"type": "string"}, {"enum": ["yes", "no", 1]}]},
    {"type": "string", "maxLength": 1, "anyOf": [{"const": "a"}, {"const": "long"}]},
    {"oneOf": [{"const": 1}, {"type": "null"}]},
]


def seeded(count, seed=0):
    """`count` schemas whose every instance is short, in shuffled order."""
    chance = random.Random(seed)

    def draw(depth):
        kind = chance.choice(["value", "array", "object"] if depth else ["value"])
        if kind == "array":
            return {"type": "array", "items": draw(depth - 1), "minItems": 1, "maxItems": 2}
        if kind == "object":
            named = {name: draw(depth - 1) for name in chance.sample("abcd", 2)}
            closed = {"required": list(named), "additionalProperties": False}
            return {"type": "object", "properties": named, **closed}
        return chance.choice(_VALUES)

    schemas = [*_VALUES, *(draw(2) for _ in range(count - len(_VALUES)))]
    chance.shuffle(schemas)
    return schemas
