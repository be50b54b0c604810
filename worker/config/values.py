"""Parsers for values as people type them.

Each parser takes cleaned text, or a value that YAML has already typed. For an invalid value it
raises `ValueError`, whose message lists the accepted forms.
"""

import contextlib
import json
import re
import shlex
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")
BOOLEAN_WORDS = _TRUE + _FALSE
_NUMBER = TypeAdapter[float](FiniteFloat)
# Keys inside a JSON setting whose values are text, even if they look like numbers.
TEXT_KEY = re.compile(r"(\A|[._-])(revision|model|name|key|key_id|secret|password)\Z", re.I)


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str
    revision: str | None = None
    is_3d_lora_weight: bool = False


def clean(text: str) -> str:
    """Drop the spaces, line endings and surrounding quotes that env files and consoles leave."""
    text = text.strip().lstrip("\ufeff")
    if len(text) >= 2 and text[0] + text[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        inner = text[1:-1].strip()
        if text[0] not in inner or inner.startswith(("{", "[")):
            return inner
    return text


def clean_template(text: str) -> str:
    """Like `clean`, but the spaces around an inline template stay: they are part of the prompt."""
    if "{" not in text:  # The text is a path, not an inline template.
        return clean(text)
    text = text.lstrip("\ufeff").removesuffix("\r")
    is_quoted = clean(text) != text.strip()
    return text.strip()[1:-1] if is_quoted else text


def boolean(raw: object) -> bool:
    # pydantic's bool is not used, because it would read a stray `t` or `y` as true.
    word = str(raw).lower()
    if word not in BOOLEAN_WORDS:
        raise ValueError("1, true, yes or on; or 0, false, no or off")
    return word in _TRUE


def integer(raw: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}(\.0)?", digits := _ungrouped(raw)):
        raise ValueError("a whole number, such as 4")
    return int(digits.removesuffix(".0"))


def _ungrouped(raw: object) -> str:
    """Remove underscores between digits, which Python and YAML allow: 32_768 gives 32768."""
    return re.sub(r"(?<=[0-9])_(?=[0-9])", "", str(raw))


def number(raw: object) -> float:
    try:
        return _NUMBER.validate_python(str(raw))
    except ValueError:
        raise ValueError("a number with a decimal point, such as 0.9") from None


def size(raw: object) -> int:
    """Parse a count in vLLM's notation, where 1k is 1,000 and 1K is 1,024."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,9})?)([kmgtKMGT]?)", _ungrouped(raw))
    if not match or (not match[2] and not float(match[1]).is_integer()):
        raise ValueError("a whole number, or one with a suffix: 32k is 32,000 and 32K is 32,768")
    base = 1024 if match[2].isupper() else 1000
    return round(Decimal(match[1]) * Decimal(base) ** " kmgt".index(match[2].lower() or " "))


def size_or_auto(raw: object) -> int:
    """Like `size`, but `auto` gives -1, which is vLLM's value for it."""
    if str(raw).lower() in ("auto", "-1"):
        return -1
    try:
        return size(raw)
    except ValueError as error:
        raise ValueError(f"auto, or {error}") from None


def json_value(raw: object) -> Any:
    if not isinstance(raw, str):
        return raw
    # A shell-style env file escapes the inner quotes, and Docker passes them on as they are.
    for text in (raw, raw.replace('\\"', '"')):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    raise ValueError('JSON with double quotes, such as {"key": "value"}')


def json_or_text(raw: object) -> Any:
    return raw if isinstance(raw, str) and not raw.startswith("{") else json_value(raw)


def text(raw: object) -> str:
    if isinstance(raw, list | dict):
        raise ValueError("one piece of text")
    return str(raw)


def items(raw: object) -> tuple[str, ...]:
    """Parse a list: a JSON array, or items separated by commas or by spaces."""
    try:
        if isinstance(raw, str) and raw.startswith("["):
            raw = json_value(raw)
        elif not isinstance(raw, list):
            raw = str(raw).split(",") if "," in str(raw) else shlex.split(str(raw))
    except ValueError:
        raise ValueError("a JSON array, or items separated by commas or spaces") from None
    assert isinstance(raw, list)
    return tuple(item for item in (str(item).strip() for item in raw) if item)


def whole_items(raw: object) -> tuple[str, ...]:
    """Like `items`, but plain text is one item whatever it contains."""
    return items(raw) if isinstance(raw, list) or str(raw).startswith("[") else (str(raw),)


_LORA_FORMS = (
    'name=path (several separated by spaces or commas), {"name": "...", "path": "..."}, '
    "or a JSON array of those, with each name used once"
)


def lora_modules(raw: object) -> tuple[LoraModule, ...]:
    """Parse a list of adapters, in any of the forms that `_LORA_FORMS` describes."""
    try:
        modules = tuple(_lora_modules(raw))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(_LORA_FORMS) from None
    names = {module.name for module in modules}
    parts = [part for module in modules for part in (module.name, module.path)]
    if len(names) < len(modules) or not all(isinstance(part, str) and part for part in parts):
        raise ValueError(_LORA_FORMS)
    return modules


def _lora_modules(raw: object) -> list[LoraModule]:
    if isinstance(raw, list):
        return [module for item in raw for module in _lora_modules(item)]
    if isinstance(raw, dict):
        if "name" not in raw and "path" not in raw:
            return [LoraModule(name, path) for name, path in raw.items()]
        module = LoraModule(**{key: raw[key] for key in raw if key != "base_model_name"})
        is_3d = boolean(module.is_3d_lora_weight or False)
        return [replace(module, name=text(module.name), is_3d_lora_weight=is_3d)]
    rest = text(raw).strip()
    if rest.startswith(("{", "[")):
        value, end = json.JSONDecoder().raw_decode(rest)
        return _lora_modules([value, rest[end:].lstrip(" ,")])
    # A space only separates adapters when another `name=` follows, so a path may contain one.
    pairs = [pair.partition("=") for pair in re.split(r"\s*,\s*|\s+(?=[^\s=]+=)", rest) if pair]
    return [LoraModule(name.strip(), path.strip()) for name, _, path in pairs]


def extra_models(raw: object) -> tuple[dict[str, str], ...]:
    """Parse a list of models. Returns the variables of each, with every value as text."""
    forms = 'names separated by spaces or commas, or JSON such as [{"MODEL_NAME": "org/name"}]'
    try:
        listed = json_value(raw) if str(raw).startswith(("[", "{")) else items(raw)
    except ValueError:
        raise ValueError(forms) from None
    models = []
    for item in [listed] if isinstance(listed, dict) else listed:
        entry = {"MODEL_NAME": item} if isinstance(item, str) else item
        if not isinstance(entry, dict):
            raise ValueError(forms)
        model = {
            str(name).strip().replace("-", "_").upper(): (
                value if isinstance(value, str) else json.dumps(value)
            )
            for name, value in entry.items()
        }
        if len(model) < len(entry):
            raise ValueError("each variable once in an entry")
        models.append(model)
    return tuple(models)
