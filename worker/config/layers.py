"""Read the settings from each source (a layer), and record where each value came from.

Each layer is a pydantic-settings source. `ORDER` lists them from strongest to weakest. A stronger
layer overrides a weaker one, but two names that disagree within one layer are an error.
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
    """The combined result of the layers that have been read."""

    values: dict[str, Any] = field(default_factory=dict)
    # For each `Value.path`, the value from the strongest layer that sets it.
    origins: dict[str, Value] = field(default_factory=dict)
    # Every name that was given, even one that has no effect.
    names: set[str] = field(default_factory=set)
    # The names that were given as container arguments.
    flags: set[str] = field(default_factory=set)
    model_dir: Path = Path()  # MODEL_DIR, or its subfolder if MODEL_DIR holds nothing else.
    warnings: list[str] = field(default_factory=list)


@dataclass
class Reading:
    """The inputs of one `Settings`, and the layers that have been read from them so far."""

    names: Names
    arguments: Sequence[str]
    environ: Mapping[str, str]
    # The worker's own settings, with their defaults. Every other setting is an option of vLLM.
    defaults: Mapping[str, Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    stack: Stack = field(default_factory=Stack)
    layers: list[list[Value]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stack.warnings = self.names.warnings

    def parse(self, given: list[Given], *, ambient: bool = False) -> list[Value]:
        """Parse the given values and record their names. See `Names.read` for `ambient`."""
        self.stack.names.update(item.name for item in given if item.raw != "")
        return [value for item in given for value in self.names.read(item, ambient=ambient)]

    def so_far(self, setting: str) -> Any:
        """Return a setting's value from the stronger layers already read, or its default."""
        return self.stack.values.get(setting, self.defaults.get(setting))


class Layer(PydanticBaseSettingsSource):
    """One source of settings. A subclass implements `read`."""

    def __init__(self, settings_cls: type[BaseSettings], reading: Reading) -> None:
        super().__init__(settings_cls)
        self.reading = reading

    def read(self, reading: Reading) -> list[Value]:
        raise NotImplementedError

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self.reading.so_far(field_name), field_name, False

    def __call__(self) -> dict[str, Any]:
        """Read this layer, and return the winning value of each setting that the layer names.

        When two sources give a dict for one setting, pydantic-settings merges the dicts, but we
        want the stronger layer's dict alone. So both layers return the stronger layer's dict, and
        the merge changes nothing.
        """
        reading, stack = self.reading, self.reading.stack
        reading.layers.append(layer := self.read(reading))
        stack.values, stack.origins = {}, {}
        for one_layer in reversed(reading.layers):  # Weakest first, so that stronger ones replace.
            _apply(one_layer, stack)
        won = {one.setting: stack.values[one.setting] for one in layer if one.setting != "config"}
        own = {name: won.pop(name) for name in reading.defaults if name in won}
        return own | {"engine": won}


class Keywords(Layer):
    def read(self, reading: Reading) -> list[Value]:
        layer = []
        for name, raw in reading.keywords.items():
            raw = raw.get_secret_value() if isinstance(raw, SecretStr) else raw
            given = Given(name.upper(), list(raw) if type(raw) is tuple else raw, name)
            # A Python value for one of our own fields is not parsed here, since pydantic validates
            # it.
            typed = name in reading.defaults and not isinstance(raw, str)
            layer += [Value(name, raw, given)] if typed else reading.parse([given])
        return layer


class Arguments(Layer):
    def read(self, reading: Reading) -> list[Value]:
        flags = sources.from_arguments(reading.arguments, "the command line")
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
        with contextlib.suppress(OSError):  # The folder usually exists only on SageMaker.
            folder = model_data.unwrapped(folder)
        reading.stack.model_dir = folder
        if not (file := folder / "serving.properties").is_file():
            # Editors and Windows may change the case or add a suffix.
            for path in folder.glob("[Ss]erving.*"):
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
    """The settings that `prepare --bake` stored. They apply only if the baked model is served."""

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
    """Read every layer and return the result, without making a `Settings`."""
    reading = Reading(names, arguments, environ, defaults)
    for layer in ORDER:
        layer(BaseSettings, reading)()
    reading.stack.values.pop("config", None)
    return reading.stack


def _is_lmi_default(name: str) -> bool:
    """Whether LMI itself would let serving.properties override this variable."""
    return name.startswith("OPTION_") or name in ("TENSOR_PARALLEL_DEGREE", "SM_NUM_GPUS")


def _without_weaker_gpu_count(layer: list[Value], warnings: list[str]) -> list[Value]:
    """Drop SM_NUM_GPUS if another variable also sets the tensor parallel size, as LMI does.

    SM_NUM_GPUS is often just the number of GPUs that the instance has.
    """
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
    """Write a layer's values over `result`. Raises if two values in the layer disagree."""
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
        earlier = seen.get(value.path) or seen.get(setting)
        if earlier and holder.get(key, value.value) != value.value:
            cause = f"{earlier} and {value} are the same setting, and they disagree."
            raise SettingsError(cause, "Remove one of them.")
        if not keys:
            result.origins = {p: v for p, v in result.origins.items() if v.setting != setting}
        holder[key] = copy.deepcopy(value.value)
        seen[value.path] = result.origins[value.path] = value
