"""Readers that turn arguments and config files into named values, not yet validated."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from worker.config import aliases, table, values
from worker.errors import SettingsError

YAML_REMEDY = "Look for a tab, a no-break space, a code fence or a value that needs quotes."


@dataclass(frozen=True)
class Given:
    """One value as the user gave it."""

    name: str  # In upper snake case, followed by `.key` for one key of a JSON setting.
    raw: object
    origin: str  # The name for messages, such as "--dtype in VLLM_EXTRA_ARGS".


def variable_name(option: str) -> str:
    """Return an option's name as a variable: `--max-model-len` gives `MAX_MODEL_LEN`."""
    name, dot, keys = option.lstrip("-").partition(".")
    return name.replace("-", "_").upper() + dot + keys


def split_arguments(line: str, where: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        cause = f"{where} cannot be split into arguments: {error}."
        raise SettingsError(cause, "Quote it as in a shell.") from None


def from_arguments(arguments: Sequence[str], where: str) -> list[Given]:
    """Read `vllm serve`'s and TGI's flags. A first argument that is not a flag names the model."""
    groups: list[list[str]] = []
    # Strip each argument, except a chat template, whose outer spaces are part of the prompt.
    for argument in filter(None, (word if "{" in word else word.strip() for word in arguments)):
        if level := re.fullmatch(r"-O=?([0-9])?", argument):
            groups.append(["--optimization-level", *filter(None, [level[1]])])
        elif re.match(r"\s*--?[A-Za-z]", argument):
            groups.append(argument.lstrip().split("=", 1))
        elif groups:
            groups[-1].append(argument)
        else:
            groups.append(["--model", argument])

    options = table.load().options
    short = aliases.FLAGS | {
        flag: name.upper() for name, option in options.items() for flag in option.spellings
    }
    given: dict[str, Given] = {}
    for flag, *words in groups:
        head, dot, keys = flag.partition(".")
        name = short.get(head, variable_name(head))
        raw: object = words[0] if len(words) == 1 else words or True
        positive = re.sub("^DISABLE_", "ENABLE_", name.removeprefix("NO_"))
        if not words and name.lower() not in options and positive.lower() in options:
            name, raw = positive, False
        if keys.endswith("+"):
            keys, raw = keys[:-1], ",".join(words).split(",")
        key = name + dot + keys
        kind = options[name.lower()].kind if name.lower() in options else None
        if kind == "repeated":
            raw = [*(given[key].raw if key in given else []), *words]  # type: ignore[misc]
        elif kind == "items" and len(words) == 1 and not re.match(r"\[|None$", words[0]):
            raw = words
        given[key] = Given(key, raw, f"{flag} in {where}")  # As in argparse, the last one wins.
    return list(given.values())


class _OptionLoader(yaml.SafeLoader):
    """A YAML loader that keeps values as text, since YAML reads 1.10 as a float and 0012 as octal.

    Only values inside JSON settings get YAML's types, because we do not know their types ourselves.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        options = table.load().options
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            for key, value in node.value:
                name = variable_name(str(key.value)).partition(".")[0].lower()
                is_json = name in options and options[name].kind.startswith("json")
                is_text = not is_json and name != "rope_scaling"
                keep_as_typed(value, is_text or _is_text_key(key), set())
        return super().construct_document(node)


def _is_text_key(key: yaml.Node) -> bool:
    return bool(values.TEXT_KEY.search(str(key.value)))


def keep_as_typed(node: yaml.Node, is_text: bool, seen: set[yaml.Node]) -> None:
    """Tag the scalars under `node` as strings if `is_text`, or if their key always holds text."""
    if node in seen:  # An anchor can be used many times, and inside itself.
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            keep_as_typed(value, is_text or _is_text_key(key), seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            keep_as_typed(item, is_text, seen)
    elif is_text and node.value.lower() != "true" and not node.tag.endswith(":null"):
        # `true` is left as a boolean, because vLLM reads it as a flag without a value.
        node.tag = "tag:yaml.org,2002:str"


def from_yaml(path: Path, origin: str) -> list[Given]:
    """Read the file that `vllm serve --config` takes."""
    try:
        content = yaml.load(_read(path, origin), _OptionLoader)
    except yaml.reader.ReaderError:
        raise SettingsError(f"{origin}: {path} is not UTF-8.", "Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise SettingsError(f"{origin}: {path} is not valid YAML{place}.", YAML_REMEDY) from None
    if not isinstance(content, dict | None):
        remedy = "Write one `option: value` a line."
        raise SettingsError(f"{origin}: {path} is not a mapping.", remedy)
    given = []
    for key, value in (content or {}).items():
        name = variable_name(str(key))
        if name.startswith("NO_") and str(value).lower() in values.BOOLEAN_WORDS:
            name, value = name.removeprefix("NO_"), not values.boolean(value)
        given.append(Given(name, value, f"{key} in {path}"))
    return given


def from_properties(path: Path) -> list[Given]:
    """Read LMI's serving.properties: `option.x` is `OPTION_X`, any other key `SERVING_X`."""
    import javaproperties

    try:
        pairs = javaproperties.loads(read_text(path, "serving.properties"))
    except javaproperties.InvalidUEscapeError as error:
        raise SettingsError(f"{path}: {error}.", "Write a backslash as two.") from None
    given = {}
    for key, value in pairs.items():
        name = re.sub(r"[.-]", "_", key).upper()
        name = name if name.startswith("OPTION_") else f"SERVING_{name}"
        given[name] = Given(name, value, f"{key} in {path}")
    return list(given.values())


def read_text(path: Path, origin: str) -> str:
    """Read a text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    data = _read(path, origin)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise SettingsError(f"{origin}: {path} is not UTF-8.", "Save it as UTF-8.") from None


def _read(path: Path, origin: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        cause = f"{origin}: cannot read {path} ({error.strerror})."
        raise SettingsError(cause, "Give the path of a readable file.") from None
