"""The layers of settings, each a pydantic-settings source, and where each value came from.

`ORDER` lists them from strongest to weakest. Only two names in the same layer can conflict.
"""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from worker.config import aliases, sources, values
from worker.config.names import Names, Value
from worker.config.sources import Given
from worker.errors import SettingsError

BAKED_FILE = "baked.json"
BAKED_FORMAT = 1
# Options that make vLLM import code. A file that came with the weights may not set them.
_RUNS_CODE = frozenset(
    """trust_remote_code middleware tool_parser_plugin reasoning_parser_plugin logits_processors
    worker_cls worker_extension_cls scheduler_cls io_processor_plugin model_class_overrides
    distributed_executor_backend log_config_file logging_config compilation_config
    speculative_config kv_transfer_config ec_transfer_config""".split()
)


@dataclass
class Stack:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Value] = field(default_factory=dict)  # By path.
    names: set[str] = field(default_factory=set)  # Every name given, with an effect or without.
    flags: set[str] = field(default_factory=set)  # Those of them given as container arguments.
    model_dir: Path = Path()


@dataclass
class Reading:
    """What one `Settings` is read from, and the layers that have been read so far."""

    names: Names
    arguments: Sequence[str]
    environ: Mapping[str, str]
    defaults: Mapping[str, Any]  # Of the worker's own settings; any other goes to vLLM.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    stack: Stack = field(default_factory=Stack)
    layers: list[list[Value]] = field(default_factory=list)

    def parse(self, given: list[Given], *, ambient: bool = False) -> list[Value]:
        self.stack.names.update(item.name for item in given if item.raw != "")
        return [value for item in given for value in self.names.read(item, ambient=ambient)]

    def so_far(self, setting: str) -> Any:
        return self.stack.values.get(setting, self.defaults.get(setting))


class Layer(PydanticBaseSettingsSource):
    def __init__(self, settings_cls: type[BaseSettings], reading: Reading) -> None:
        super().__init__(settings_cls)
        self.reading = reading

    def read(self, reading: Reading) -> list[Value]:
        raise NotImplementedError

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self.reading.so_far(field_name), field_name, False

    def __call__(self) -> dict[str, Any]:
        """pydantic-settings would merge two layers' dicts, where our stronger layer replaces.

        So this layer gives, for each setting that it names, the value that wins.
        """
        reading, stack = self.reading, self.reading.stack
        reading.layers.append(layer := self.read(reading))
        stack.values, stack.origins = {}, {}
        for weakest_first in reversed(reading.layers):
            _apply(weakest_first, stack)
        won = {one.setting: stack.values[one.setting] for one in layer if one.setting != "config"}
        own = {name: won.pop(name) for name in reading.defaults if name in won}
        return own | {"engine": won}


class Keywords(Layer):
    def read(self, reading: Reading) -> list[Value]:
        layer = []
        for name, raw in reading.keywords.items():
            raw = raw.get_secret_value() if isinstance(raw, SecretStr) else raw
            given = Given(name.upper(), list(raw) if type(raw) is tuple else raw, name)
            typed = name in reading.defaults and not isinstance(raw, str)  # pydantic checks these.
            layer += [Value(name, raw, given)] if typed else reading.parse([given])
        return layer


class Arguments(Layer):
    def read(self, reading: Reading) -> list[Value]:
        flags = sources.from_arguments(reading.arguments, "the container's arguments")
        reading.stack.flags = {flag.name for flag in flags}
        return reading.parse(flags)


class ExtraArguments(Layer):
    def read(self, reading: Reading) -> list[Value]:
        name = "VLLM_EXTRA_ARGS"
        words = sources.split_arguments(values.clean(reading.environ.get(name, "")), name)
        return reading.parse(sources.from_arguments(words, name))


class Environment(Layer):
    def read(self, reading: Reading) -> list[Value]:
        variables = {name: Given(name, raw, name) for name, raw in sorted(reading.environ.items())}
        variables.pop("VLLM_EXTRA_ARGS", None)
        file = variables.pop("VLLM_CONFIG_FILE", None)
        layer = reading.parse(list(variables.values()), ambient=True)
        return layer + reading.parse([Given("CONFIG", file.raw, file.origin)] if file else [])


class ConfigFile(Layer):
    def read(self, reading: Reading) -> list[Value]:
        path = reading.so_far("config")
        return reading.parse(sources.from_yaml(Path(path), "VLLM_CONFIG_FILE")) if path else []


class ServingProperties(Layer):
    def read(self, reading: Reading) -> list[Value]:
        folder = reading.stack.model_dir = Path(reading.so_far("model_dir"))
        if not (file := folder / "serving.properties").is_file():
            return []
        layer = reading.parse(sources.from_properties(file))
        untrusted = holds_model(folder) and not reading.so_far("trust_remote_code")
        return _without_code(layer, reading.names.warnings) if untrusted else layer


class Baked(Layer):
    """What `prepare --bake` stored. It applies only to the baked model."""

    def read(self, reading: Reading) -> list[Value]:
        layer = reading.parse(_baked(Path(reading.so_far("baked_dir")) / BAKED_FILE))
        baked = next((value.value for value in layer if value.path == "model"), None)
        folder = reading.stack.model_dir
        named = reading.so_far("model") or (str(folder) if holds_model(folder) else baked)
        return layer if named == baked else []


ORDER = (Keywords, Arguments, ExtraArguments, Environment, ConfigFile, ServingProperties, Baked)


def stack(
    names: Names, arguments: Sequence[str], environ: Mapping[str, str], defaults: Mapping[str, Any]
) -> Stack:
    """Read every layer, without making a `Settings`."""
    reading = Reading(names, arguments, environ, defaults)
    for layer in ORDER:
        layer(BaseSettings, reading)()
    reading.stack.values.pop("config", None)
    return reading.stack


def holds_model(folder: Path) -> bool:
    marks = ("config.json", "adapter_config.json", "params.json")
    return any((folder / name).is_file() for name in marks)


def _without_code(layer: Iterable[Value], warnings: list[str]) -> list[Value]:
    kept = []
    for value in layer:
        if value.setting in _RUNS_CODE and value.value:
            warnings.append(
                f"{value.given.origin} has no effect: a file that comes with the weights cannot "
                "allow code to run. Set TRUST_REMOTE_CODE=1 on the endpoint."
            )
        else:
            kept.append(value)
    return kept


def _baked(path: Path) -> list[Given]:
    if not path.is_file():
        return []
    content = json.loads(path.read_text())
    if content["format"] != BAKED_FORMAT:
        raise SettingsError(f"{path} was written by a newer llm-worker.", "Rebuild the image.")
    return [Given(name, raw, f"{name} in {path}") for name, raw in content["settings"].items()]


def _apply(layer: list[Value], result: Stack) -> None:
    seen: dict[str, Value] = {}
    for value in sorted(layer, key=lambda value: value.path.count(".")):
        if value.setting in aliases.UNSUPPORTED and value.value:
            raise SettingsError(f"{value} is not supported.", aliases.UNSUPPORTED[value.setting])
        setting, *keys = value.path.split(".")
        holder, key = result.values, setting
        for inner in keys:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder, key = holder[key], inner
        rival = seen.get(value.path) or seen.get(setting)
        if rival and holder.get(key, value.value) != value.value:
            raise SettingsError(
                f"{rival} and {value} are the same setting, and they disagree.",
                "Remove one of them.",
            )
        if not keys:
            result.origins = {p: v for p, v in result.origins.items() if v.setting != setting}
        holder[key] = copy.deepcopy(value.value)
        seen[value.path] = result.origins[value.path] = value
