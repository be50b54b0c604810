"""Read an endpoint file: YAML whose keys are the flags of `deploy`. Also write its JSON schema.

Both are derived from the platforms' argument parsers, so a new flag is a new key.
"""

import argparse
import importlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from worker.config import sources, values
from worker.deploy import variables
from worker.deploy.command import DeployError
from worker.errors import did_you_mean, excerpt

PLATFORMS = ("runpod", "sagemaker")
FORMAT = 1
_MOST_CHARACTERS = 1_000_000
# The keys that are not flags, with their schemas. `env` is a flag, but has a form of its own.
_OWN_KEYS: dict[str, dict[str, Any]] = {
    "format": {"description": "the version of this file's format", "const": FORMAT},
    "platform": {"enum": list(PLATFORMS)},
    "name": {"description": "the endpoint's name", "type": "string"},
    "env": {"description": "the worker's variables", "type": ["object", "array", "null"]},
    "secrets": {
        "description": "the names of secret variables, whose values come from the shell",
        "type": ["array", "string", "null"],
        "items": {"type": "string"},
    },
}
# These flags say what one run of the command does, and nothing about the endpoint.
_NOT_KEYS = ("help", "file", "dry-run", "diff", "json", "yes", "force", "iam-policies")
_SHORT_NAMES = {"e": "env", "environment": "env", "variables": "env"}


@dataclass
class EndpointFile:
    path: Path
    platform: str | None = None
    name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The flags' values, by argparse `dest`.
    # A value of None stands for the value that the variable has in the shell.
    variables: dict[str, str | None] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)  # Those of `variables` that `secrets` names.


def read(path: Path, platform: str | None = None) -> EndpointFile:
    """Read and check the file. `platform` is the one that the command line names, if any."""
    root, file = _compose(path), EndpointFile(path)
    entries = {_key(name): pair for name, pair in _entries(root, "The file").items()}
    if len(entries) < len({key.value for key, _ in root.value}):
        _fail(root, "A key is given twice, in two spellings.")
    given = {key: node for key, (_, node) in entries.items() if not _is_null(node)}
    if "format" in given and _text(given["format"], "format") != str(FORMAT):
        _fail(given["format"], f"This llm-worker reads format {FORMAT}. Upgrade it.")
    file.name = _text(given["name"], "name").strip() if "name" in given else None
    file.platform = _platform(given["platform"], platform) if "platform" in given else platform
    flags = {k: v for one in PLATFORMS if file.platform in (None, one) for k, v in _flags(one)}
    for key, (key_node, node) in entries.items():
        if key not in flags and key not in _OWN_KEYS:
            _fail(key_node, _unknown(str(key_node.value), [*_OWN_KEYS, *flags]))
        if key in flags and key in given:
            file.options[flags[key].dest] = _option(flags[key], key, node)
    if "env_file" in file.options:
        file.options["env_file"] = [path.parent / one for one in file.options["env_file"]]
    if "env" in given:
        file.variables = _variables(given["env"])
    if "secrets" in given:
        file.secrets = _secret_names(given["secrets"])
        file.variables |= dict.fromkeys(file.secrets)
    return file


def schema() -> dict[str, Any]:
    """Return the file's JSON schema, with which an editor completes and checks the keys."""
    flags = {one: {key: _property(flag) for key, flag in _flags(one)} for one in PLATFORMS}
    by_platform = [
        {
            "if": {"properties": {"platform": {"const": platform}}, "required": ["platform"]},
            "then": {"properties": own, "propertyNames": {"enum": [*_OWN_KEYS, *own]}},
        }
        for platform, own in flags.items()
    ]
    every_key = dict.fromkeys(itertools.chain(_OWN_KEYS, *flags.values()))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An endpoint of llm-worker",
        "type": "object",
        "properties": _OWN_KEYS,
        "propertyNames": {"enum": list(every_key)},
        "allOf": by_platform,
    }


def _flags(platform: str) -> Iterable[tuple[str, argparse.Action]]:
    """Yield each key that stands for a flag of `deploy` on this platform, with that flag."""
    parser = argparse.ArgumentParser()
    importlib.import_module(f"worker.deploy.{platform}.create").add_arguments(parser)
    for flag in parser._actions:
        key = flag.option_strings[-1].lstrip("-") if flag.option_strings else flag.dest
        if key not in _OWN_KEYS and key not in _NOT_KEYS:
            yield key, flag


def _property(flag: argparse.Action) -> dict[str, Any]:
    kind: dict[str, Any] = {"type": "string"}
    if flag.nargs == 0:
        kind = {"type": "boolean"}
    elif flag.choices:
        kind = {"enum": list(flag.choices)}
    elif isinstance(flag, argparse._AppendAction):
        kind = {"type": ["string", "number", "array", *["object"] * _takes_pairs(flag)]}
    elif flag.type not in (None, Path):
        kind = {"type": "number" if flag.type is float else "integer"}
    return {"description": flag.help, **kind}


def _compose(path: Path) -> yaml.Node:
    """Parse the file into YAML's nodes, which keep each value as typed and know its line."""
    if path.is_file() and path.stat().st_size > _MOST_CHARACTERS:
        raise DeployError(f"{path} has over a megabyte, so it is not an endpoint file.")
    try:
        loader = yaml.SafeLoader(sources.read_text(path, "-f"))
        loader.name = str(path)
        root = loader.get_single_node()
    except (yaml.YAMLError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise DeployError(f"{path} is not valid YAML{place}. {sources.YAML_REMEDY}") from None
    if not isinstance(root, yaml.MappingNode):
        raise DeployError(
            f"{path} has no `key: value` lines. For NAME=VALUE lines, use --env-file."
        )
    return root


def _entries(node: yaml.Node, what: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's key and value nodes by name. YAML itself would drop a repeated key."""
    seen = set()
    for key, _ in node.value:
        if (name := _text(key, f"A key of {what.lower()}")) in seen:
            _fail(key, f"{what} has {excerpt(name)} twice. Remove one.")
        seen.add(name)
    assert isinstance(node, yaml.MappingNode)
    try:
        yaml.SafeLoader("").flatten_mapping(node)
    except (yaml.YAMLError, RecursionError):
        _fail(node, "`<<` needs a mapping to merge.")
    return {str(key.value).strip(): (key, value) for key, value in node.value}


def _key(name: str) -> str:
    return name.lstrip("-").lower().replace("_", "-")


def _unknown(name: str, known: list[str]) -> str:
    key = _key(name)
    if key in _NOT_KEYS:
        return f"{key} is not a key. Give --{key} on the command line."
    if other := next((one for one in PLATFORMS if key in dict(_flags(one))), None):
        return f"{key} is a key only for {other}."
    hint = did_you_mean(_SHORT_NAMES.get(key, key), known)
    if name.isupper() or variables.setting_of(sources.variable_name(name)):
        hint += f" A variable goes under `env`, indented: {sources.variable_name(name)[:100]}."
    return f"{excerpt(name)} is not a key.{hint or ' The keys are the flags of `deploy`.'}"


def _platform(node: yaml.Node, named: str | None) -> str:
    if (platform := _text(node, "platform").strip().lower()) not in PLATFORMS:
        _fail(node, f"platform is runpod or sagemaker.{did_you_mean(platform, PLATFORMS)}")
    if named not in (None, platform):
        _fail(node, f"The file is for {platform}, and the command for {named}.")
    return platform


def _option(flag: argparse.Action, key: str, node: yaml.Node) -> Any:
    """Return what the command line's parser would make of the value in `node`."""

    def parsed(text: str, where: yaml.Node) -> Any:
        parse = values.boolean if flag.nargs == 0 else flag.type or str
        assert callable(parse)
        try:
            value = parse(text.strip())
        except argparse.ArgumentTypeError as error:
            _fail(where, f"{key} is {excerpt(text)}; {error}.")
        except ValueError:
            number = "a number" if parse is float else "a whole number"
            wanted = "true or false" if flag.nargs == 0 else number
            _fail(where, f"{key} is {excerpt(text)}; give {wanted}.")
        if flag.choices and value not in flag.choices:
            _fail(where, f"{key} is one of {', '.join(map(str, flag.choices))}.")
        if reference := variables.unexpanded(text):
            _fail(where, f"{reference} is not expanded. Give --{key} on the command line.")
        return value

    if not isinstance(flag, argparse._AppendAction):
        return parsed(_text(node, key), node)
    if isinstance(node, yaml.MappingNode) and _takes_pairs(flag):
        pairs = _entries(node, key).items()
        return [parsed(f"{name}={_text(value, name)}", value) for name, (_, value) in pairs]
    return [parsed(_text(item, key), item) for item in _items(node)]


def _takes_pairs(flag: argparse.Action) -> bool:
    return "=" in str(flag.metavar)


def _variables(node: yaml.Node) -> dict[str, str | None]:
    """Read `env`: a mapping, or a list of what -e takes."""
    found: list[tuple[yaml.Node, str, str | None]] = []
    if isinstance(node, yaml.MappingNode):
        entries = _entries(node, "env").items()
        found = [(key, name, _value(value, name)) for name, (key, value) in entries]
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            name, equals, text = _text(item, "An item of env").partition("=")
            found.append((item, name.strip(), text if equals else None))
    else:
        _fail(node, "Under `env`, write one indented `NAME: value` a line.")
    for where, name, value in found:
        if not variables.is_name(name):
            _fail(where, "A variable's name has only letters, digits and underscores.")
        if value and variables.is_secret(name, value) and not variables.is_reference(value):
            _fail(
                where,
                f"{name} is a secret, which this file must not hold. Write `secrets: [{name}]`, "
                "and set it in the shell.",
            )
        if value and not variables.is_template(name) and (reference := variables.unexpanded(value)):
            _fail(where, f"{reference} is not expanded. `{name}:` alone takes the shell's value.")
    return {name: value for _, name, value in found}


def _value(node: yaml.Node, name: str) -> str | None:
    """Return a variable's value as it was typed. A list or a mapping becomes JSON."""
    if isinstance(node, yaml.ScalarNode):
        if _is_null(node) and not node.value:
            return None
        return str(node.value if variables.is_template(name) else node.value.strip())
    sources.keep_as_typed(node, False, set())
    try:
        content = yaml.SafeLoader("").construct_document(node)
        # Anchors can make a small file stand for a huge value.
        parts = json.JSONEncoder(default=str, ensure_ascii=False).iterencode(content)
        text = "".join(itertools.islice(parts, _MOST_CHARACTERS))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        _fail(node, f"Put the value of {name} in quotes.")
    if len(text) >= _MOST_CHARACTERS:
        _fail(node, f"The value of {name} has over a megabyte.")
    return text


def _secret_names(node: yaml.Node) -> list[str]:
    names = []
    for item in _items(node):
        words = item.value.replace(",", " ").split() if isinstance(item.value, str) else [""]
        if not all(variables.is_name(word) and not variables.is_secret("", word) for word in words):
            _fail(item, "`secrets` lists only names, as in `secrets: [HF_TOKEN]`.")
        names += words
    return names


def _items(node: yaml.Node) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        _fail(node, f"{what} must be one value, and not a list or a mapping.")
    return str(node.value)


def _fail(node: yaml.Node, message: str) -> NoReturn:
    raise DeployError(f"Line {node.start_mark.line + 1} of {node.start_mark.name}: {message}")
