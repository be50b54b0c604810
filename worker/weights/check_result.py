"""What a check of tensors found, and its place in the cache."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from worker.config import table
from worker.errors import ModelError, StartupError
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files

_RULES = 1  # Raise it when a check changes, so that stored verdicts are made again.
OPTIONS = """hf_overrides hf_config_path runner convert model_impl quantization load_format
    config_format language_model_only limit_mm_per_prompt enable_tower_connector_lora""".split()


class TensorMismatchError(ModelError):
    """Tensors that do not match their config. TENSOR_CHECKS=warn lets these pass."""


@dataclass
class CheckResult:
    repairs: list[str] = field(default_factory=list)  # In words, for the log.
    config: dict[str, Any] | None = None  # Replaces config.json or adapter_config.json.
    renamed: dict[str, str | None] = field(default_factory=dict)  # None leaves a tensor out.
    leftovers: list[str] = field(default_factory=list)  # Files that must not be loaded.
    doubt: str = ""  # Why this check is not enough.
    fault: str = ""  # What is wrong by transformers' reading, which vLLM may not share.
    usually_tied: bool = False  # vLLM's class may then have no head of its own.
    needs_merge: bool = False

    def convert(self, tensors: dict[str, Any]) -> dict[str, Any]:
        renamed = ((self.renamed.get(name, name), value) for name, value in tensors.items())
        return {name: value for name, value in renamed if name}


def key(settings: Settings, *content: object) -> str:
    options = [settings.engine.get(name) for name in OPTIONS]
    return cache.digest(_RULES, _versions(), options, settings.repair_model, content)


def stored(settings: Settings, key: str) -> CheckResult | None:
    for path in cache.places(settings, f"verdicts/{key}.json"):
        with contextlib.suppress(StartupError, OSError, TypeError):
            if content := files.read_json(path):
                return CheckResult(**content)
    return None


def store(settings: Settings, key: str, verdict: CheckResult) -> None:
    with contextlib.suppress(StartupError, OSError):  # It can be made again.
        path = cache.writable_place(settings, f"verdicts/{key}.json")
        cache.write_atomically(path, json.dumps(dataclasses.asdict(verdict)))


def refuse(settings: Settings, cause: str, remedy: str = "") -> None:
    if settings.tensor_checks == "error":
        raise ModelError(cause, f"{remedy} TENSOR_CHECKS=warn serves it anyway.".strip())
    logger.warning("%s", cause)


def list_a_few(names: Iterable[str]) -> str:
    """A few of these names, for a message."""
    names = [name[:150] for name in names]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@functools.cache
def _versions() -> list[str | None]:
    return [table.vllm_version(), metadata.version("transformers")]
