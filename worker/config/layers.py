"""The layers of settings, each a pydantic-settings source, and where each value came from.

`ORDER` lists them from strongest to weakest. Only two names in the same layer can conflict.
"""

import contextlib
import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from worker.config import aliases, model_data, sources, values
from worker.config.model_data import holds_model
from worker.config.names import Names, Value
from worker.config.sources import Given
from worker.errors import SettingsError

BAKED_FILE = "baked.json"
BAKED_FORMAT = 1


@dataclass
class Stack:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Value] = field(default_factory=dict)  # By path.
    names: set[str] = field(default_factory=set)  # Every name given, with an effect or without.
    flags: set[str] = field(default_factory=set)  # Those of them given as container arguments.
    model_dir: Path = Path()  # Without a lone folder around its files.
    warnings: list[str] = field(default_factory=list)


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

    def __post_init__(self) -> None:
        self.stack.warnings = self.names.warnings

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
        layer = _without_weaker_gpu_count(layer, reading.names.warnings)
        return layer + reading.parse([Given("CONFIG", file.raw, file.origin)] if file else [])


class ConfigFile(Layer):
    def read(self, reading: Reading) -> list[Value]:
        path = reading.so_far("config")
        return reading.parse(sources.from_yaml(Path(path), "VLLM_CONFIG_FILE")) if path else []


class ServingProperties(Layer):
    def read(self, reading: Reading) -> list[Value]:
        folder, warnings = Path(reading.so_far("model_dir")), reading.names.warnings
        with contextlib.suppress(OSError):  # Only SageMaker has one.
            folder = model_data.unwrapped(folder)
        reading.stack.model_dir = folder
        if not (file := folder / "serving.properties").is_file():
            for path in folder.glob("[Ss]erving.*"):  # As editors and Windows rename it.
                if path.name.lower().startswith(file.name):
                    warnings.append(f"{path} is not read. Name it {file.name}.")
            return []
        layer = reading.parse(sources.from_properties(file))
        if model_data.came_with_model(folder, layer):
            trusted = reading.so_far("trust_remote_code")
            layer = model_data.permitted(layer, folder, trusted, warnings)
        for value in layer:
            winner = reading.stack.origins.get(value.path)
            if winner and winner.value != value.value and _is_lmi_default(winner.given.name):
                warnings.append(f"{winner} wins over {value}. LMI would take the file's value.")
        return layer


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


def _is_lmi_default(name: str) -> bool:
    """LMI uses these variables only for what its serving.properties leaves out."""
    return name.startswith("OPTION_") or name in ("TENSOR_PARALLEL_DEGREE", "SM_NUM_GPUS")


def _without_weaker_gpu_count(layer: list[Value], warnings: list[str]) -> list[Value]:
    """SM_NUM_GPUS often just counts the instance's GPUs, so any other name wins, as in LMI."""
    counts = {one.given.name: one for one in layer if one.path == "tensor_parallel_size"}
    weaker = counts.pop("SM_NUM_GPUS", None)
    if not (weaker and counts):
        return layer
    if (stronger := next(iter(counts.values()))).value != weaker.value:
        warnings.append(f"{weaker} has no effect: {stronger} wins.")
    return [value for value in layer if value is not weaker]


def _baked(path: Path) -> list[Given]:
    if not path.is_file():
        return []
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != BAKED_FORMAT:
            raise SettingsError(f"{path} was written by a newer llm-worker.", "Rebuild the image.")
        return [Given(name, raw, f"{name} in {path}") for name, raw in content["settings"].items()]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SettingsError(f"{path} is damaged.", "Rebuild the image.") from None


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
