"""Find the setting that a given name stands for, and parse the value by that setting's kind."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from worker import log
from worker.config import aliases, table, values
from worker.config.sources import Given
from worker.errors import SettingsError, closest, excerpt

SECRETS = ("hf_token", "api_key")
_PREFIXES = ("SM_VLLM_", "OPTION_")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "boolean": values.boolean,
    "switch": values.boolean,
    "integer": values.integer,
    "number": values.number,
    "size": values.size,
    "size_or_auto": values.size_or_auto,
    "json": values.json_value,
    "json_or_text": values.json_or_text,
    "text": values.text,
    "items": values.items,
    "repeated": values.items,
    "whole_items": values.whole_items,
    "lora_modules": values.lora_modules,
    "extra_models": values.extra_models,
}


@dataclass(frozen=True)
class Value:
    """A parsed value for a setting, or for one key (`setting.key`) of a JSON setting."""

    path: str
    value: Any
    given: Given

    @property
    def setting(self) -> str:
        return self.path.partition(".")[0]

    def __str__(self) -> str:
        return _show(self.given, self.setting)


class Names:
    """Every name that the worker reads: its own, vLLM's options and the aliases."""

    def __init__(self, own: Mapping[str, table.Option]) -> None:
        self.options = {**table.load().options, **own}
        self.warnings: list[str] = []
        self._known = [
            *(name.upper() for name in self.options if name.upper() not in aliases.NOT_READ_BARE),
            *aliases.RENAMED,
            *aliases.CONVERTED,
            "VLLM_EXTRA_ARGS",
            "VLLM_CONFIG_FILE",
        ]

    def read(self, given: Given, *, ambient: bool = False) -> list[Value]:
        """Return the setting values that one given name stands for: none, one or several.

        `ambient` is true for environment variables. An unknown variable may belong to another
        program, so it is an error only if it has the prefix `SM_VLLM_`.
        """
        if ambient and given.name in aliases.NOT_READ_BARE:
            return []
        prefix = next((prefix for prefix in _PREFIXES if given.name.startswith(prefix)), "")
        name = given.name.removeprefix(prefix)
        target = self._target(name, prefix)
        clean = values.clean_template if target == "chat_template" else values.clean
        raw = clean(given.raw) if isinstance(given.raw, str) else given.raw
        if raw == "" and prefix == "SM_VLLM_" and self._is_bare_flag(target):
            raw = True
        if target == "api_key":
            self._warn_if_key_looks_unset(given, raw)
        if raw is None or raw == "":
            return []
        reason = aliases.NO_EFFECT.get(given.name) or aliases.NO_EFFECT.get(name)
        if name.removeprefix("NO_").lower() in table.load().removed:
            reason = f"vLLM {table.vllm_version()} has removed this option"
        if reason and (given.name != "OPTION_TASK" or not aliases.is_known_task(str(raw))):
            self.warnings.append(f"{given.origin} has no effect: {reason}.")
            return []
        convert = aliases.CONVERTED.get(given.name) or aliases.CONVERTED.get(name)
        if convert and _is_none(raw):
            return []
        if not convert and not target:
            self._report_unknown(given, prefix, ambient)
            return []
        try:
            text = json.dumps(raw, default=str) if isinstance(raw, list) else str(raw)
            found = convert(text) if convert else {str(target): raw}
            parsed = {path: self._parse(path, value) for path, value in found.items()}
        except ValueError as error:
            cause = f"{_show(given, target)} is not valid."
            raise SettingsError(cause, f"Accepted: {error}.") from None
        return [Value(path, value, given) for path, value in parsed.items() if value is not None]

    def _target(self, name: str, prefix: str) -> str | None:
        """Return the setting, or `setting.key`, that a name without its prefix refers to."""
        if prefix == "OPTION_" and name in aliases.LMI_OPTIONS:
            return aliases.LMI_OPTIONS[name]
        head, dot, keys = name.partition(".")
        if head.isupper() and head.lower() in self.options:
            return head.lower() + dot + keys
        return aliases.RENAMED.get(name)

    def _is_bare_flag(self, target: str | None) -> bool:
        # AWS's vLLM image reads an empty `SM_VLLM_*` variable as a flag without a value, which
        # means true. We make an exception for trust_remote_code, which must be explicit.
        option = self.options.get(target or "")
        is_flag = option is not None and option.kind in ("boolean", "switch")
        return is_flag and target != "trust_remote_code"

    def _warn_if_key_looks_unset(self, given: Given, raw: object) -> None:
        if raw is None or raw == "":
            self.warnings.append(f"{given.origin} is empty, so it sets no key.")
        elif _is_none(raw):
            self.warnings.append(
                f"{given.origin} is the word {raw}, and requests must send that as their key. "
                "Remove it to serve without a key."
            )

    def _parse(self, path: str, raw: Any) -> Any:
        """Parse a raw value for the setting at `path`. Returns None if the value means unset."""
        setting, _, keys = path.partition(".")
        option = self.options[setting]
        if path in aliases.ZERO_IS_UNSET and str(raw) == "0":
            return None
        if _is_none(raw) and str(raw).lower() not in option.choices and setting != "api_key":
            return None
        if keys:
            if not option.kind.startswith("json"):
                raise ValueError("a plain value; only JSON options have keys")
            if log.SECRET_NAME.search(keys):
                log.hide(str(raw))
            return raw if values.TEXT_KEY.search(keys) else _json_key_value(raw)
        if raw is True and option.kind not in ("boolean", "switch"):
            # In vLLM, a bare --hf-token means to use the stored token, which is our default.
            if setting == "hf_token":
                return None
            raise ValueError("a value after the option's name")
        if isinstance(raw, str) and (raw := _respell(setting, raw)) is None:
            return None
        value = _PARSERS[option.kind](raw)
        if setting == "hf_overrides" and not isinstance(value, dict):
            raise ValueError('a JSON object, such as {"key": "value"}')
        if setting == "api_key" and not value:
            raise ValueError("one key or more; remove it to serve without a key")
        if setting in SECRETS:
            for secret in [value] if isinstance(value, str) else value:
                log.hide(secret)
        if option.choices and not isinstance(value, tuple):
            choice = {_fold(choice): choice for choice in option.choices}.get(_fold(str(value)))
            if choice is None:
                raise ValueError(f"one of {', '.join(option.choices)}")
            return choice if isinstance(value, str) else value
        return value

    def _report_unknown(self, given: Given, prefix: str, ambient: bool) -> None:
        """Raise, warn or do nothing about an unknown name, depending on where it was given."""
        if given.name.startswith("SERVING_"):
            self.warnings.append(f"{given.origin} has no effect: it configures LMI's own server.")
        elif prefix == "OPTION_":
            lmi = [*aliases.LMI_OPTIONS, *self._known]
            known = [*(prefix + name for name in lmi), *aliases.NO_EFFECT]
            self._warn_unknown(given, closest(given.name, known, 0.85))
        elif prefix or not ambient:
            if match := closest(given.name.removeprefix(prefix), self._known):
                match = prefix + match if prefix else "--" + match.lower().replace("_", "-")
            cause = f"{given.origin} is not an option of this worker or of vLLM."
            raise SettingsError(cause, f"Did you mean {match}?" if match else "Remove it.")
        elif given.name not in table.load().variables and len(given.name) >= 8:
            name = given.name.upper().replace("-", "_").strip()
            if match := closest(name.removeprefix("VLLM_"), self._known, 0.9):
                self._warn_unknown(given, match)

    def _warn_unknown(self, given: Given, match: str | None) -> None:
        hint = f" Did you mean {match}?" if match else ""
        self.warnings.append(f"{given.origin} is not a setting and has no effect.{hint}")


def _respell(setting: str, raw: str) -> Any:
    """Translate another server's spelling of a value into ours. Returns None for unset."""
    if setting == "log_level":  # TGI takes a list of filters, the general level first.
        raw = raw.partition(",")[0]
    if setting == "limit_mm_per_prompt" and re.fullmatch(r"(\s*\w+=[0-9]+\s*,?)+", raw):
        return {kind: int(count) for kind, count in re.findall(r"(\w+)=([0-9]+)", raw)}
    return aliases.SYNONYMS.get(setting, {}).get(raw.lower(), raw)


def _json_key_value(raw: Any) -> Any:
    """Parse the value of one key of a JSON setting as JSON or as a size, else keep it as text."""
    if isinstance(raw, str):
        for parse in (json.loads, values.size):
            with contextlib.suppress(ValueError):
                return parse(raw)
    return raw


def _is_none(raw: object) -> bool:
    return isinstance(raw, str) and raw.lower() in ("none", "null")


def _fold(choice: str) -> str:
    return choice.lower().replace("-", "_")


def _show(given: Given, setting: str | None) -> str:
    """Format a given value as `NAME=value` for a message, with secrets masked."""
    raw = values.clean(given.raw) if isinstance(given.raw, str) else given.raw
    shown = log.MASK if setting in SECRETS else excerpt(log.mask(str(raw)))
    name, separator, where = given.origin.partition(" in ")
    return f"{name}={shown}{separator}{where}"
