"""Stack the sources of settings, and keep for each value where it came from.

From strongest to weakest: container arguments, VLLM_EXTRA_ARGS, the environment, the YAML config
file, serving.properties, baked values. Only two names in the same layer can conflict.
"""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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


def stack(
    names: Names, arguments: Sequence[str], environ: Mapping[str, str], defaults: Mapping[str, Any]
) -> Stack:
    result = Stack()

    def read(given: list[Given], ambient: bool = False) -> list[Value]:
        result.names.update(item.name for item in given if item.raw != "")
        return [value for item in given for value in names.read(item, ambient=ambient)]

    variables = {name: raw for name, raw in environ.items() if name != "VLLM_EXTRA_ARGS"}
    config = variables.pop("VLLM_CONFIG_FILE", "")
    extra = values.clean(environ.get("VLLM_EXTRA_ARGS", ""))
    flags = sources.from_arguments(arguments, "the container's arguments")
    result.flags = {flag.name for flag in flags}
    layers = [
        read([Given(name, raw, name) for name, raw in sorted(variables.items())], ambient=True)
        + read([Given("CONFIG", config, "VLLM_CONFIG_FILE")]),
        read(
            sources.from_arguments(
                sources.split_arguments(extra, "VLLM_EXTRA_ARGS"), "VLLM_EXTRA_ARGS"
            )
        ),
        read(flags),
    ]

    def so_far(setting: str) -> Any:
        found = [value.value for layer in layers for value in layer if value.path == setting]
        return found[-1] if found else defaults.get(setting)

    if path := so_far("config"):
        layers.insert(0, read(sources.from_yaml(Path(path), "VLLM_CONFIG_FILE")))
    model_dir = result.model_dir = Path(so_far("model_dir"))
    if (properties := model_dir / "serving.properties").is_file():
        layer = read(sources.from_properties(properties))
        if holds_model(model_dir) and not so_far("trust_remote_code"):
            layer = _without_code(layer, names.warnings)
        layers.insert(0, layer)
    baked = read(_baked(Path(so_far("baked_dir")) / BAKED_FILE))
    baked_model = next((value.value for value in baked if value.path == "model"), None)
    named = so_far("model") or (str(model_dir) if holds_model(model_dir) else baked_model)
    if named == baked_model:  # What was baked belongs to the baked model.
        layers.insert(0, baked)

    for layer in layers:
        _apply(layer, result)
    result.values.pop("config", None)
    return result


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
