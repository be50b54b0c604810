"""The result of a check of tensors, and how results are stored in the cache."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

from worker.config import table
from worker.errors import ModelError, StartupError
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files

_RULES = 1  # Increase this number when a check changes, so that stored results are computed again.
# The options of vLLM that can change the result of a check, and so are part of its cache key.
OPTIONS = """hf_overrides hf_config_path runner convert model_impl quantization load_format
    config_format language_model_only limit_mm_per_prompt enable_tower_connector_lora""".split()
# How a result's doubt quotes an exception. Another try may end otherwise, so it is not stored. This
# goes by the text, because the release 17182f6 did store such results.
_QUOTES_AN_EXCEPTION = re.compile(r"without data \(|\w(Error|Exception): ")


class TensorMismatchError(ModelError):
    """Tensors do not match their config. TENSOR_CHECKS=warn turns this error into a warning."""


@dataclass
class CheckResult:
    """What a check found. The fields' names are also the keys of the stored JSON."""

    repairs: list[str] = field(default_factory=list)  # A description of each repair, for the log.
    # A corrected config.json or adapter_config.json, if needed.
    config: dict[str, Any] | None = None
    # Maps a tensor's old name to its new name, or to None if the tensor is to be left out.
    renamed: dict[str, str | None] = field(default_factory=dict)
    leftovers: list[str] = field(default_factory=list)  # Files that must not be loaded.
    doubt: str = ""  # Why the check was inconclusive. Empty if it was conclusive.
    # How the tensors differ from transformers' model class, in cases where vLLM's class may still
    # load them.
    fault: str = ""
    # Whether the architecture ties its output head to its embeddings by default. vLLM's class may
    # then have no separate head.
    usually_tied: bool = False
    needs_merge: bool = False  # Whether vLLM's LoRA would skip some of the adapter's layers.

    def convert(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Return `tensors` under their repaired names, without the ones that are left out."""
        renamed = ((self.renamed.get(name, name), value) for name, value in tensors.items())
        return {name: value for name, value in renamed if name}


def key(settings: Settings, *content: object) -> str:
    """Return the cache key for a check of `content` under these settings and library versions."""
    options = [settings.engine.get(name) for name in OPTIONS]
    return cache.digest(_RULES, _versions(), options, settings.repair_model, content)


def stored(settings: Settings, key: str) -> CheckResult | None:
    """Return the result that is stored under `key`, or None if there is no readable one."""
    for path in cache.places(settings, f"verdicts/{key}.json"):
        with contextlib.suppress(StartupError, OSError, TypeError):
            content = files.read_json(path)
            if content and not _QUOTES_AN_EXCEPTION.search(content.get("doubt", "")):
                return CheckResult(**content)
    return None


def store(settings: Settings, key: str, verdict: CheckResult) -> None:
    """Store the result `verdict` under `key`. A failure is ignored, as the check can run again."""
    if _QUOTES_AN_EXCEPTION.search(verdict.doubt):
        return
    with contextlib.suppress(StartupError, OSError):
        path = cache.writable_place(settings, f"verdicts/{key}.json")
        cache.write_atomically(path, json.dumps(asdict(verdict)))


def refuse(settings: Settings, cause: str, remedy: str = "") -> None:
    """Raise `ModelError` for a failed check, or only log the cause with TENSOR_CHECKS=warn."""
    if settings.tensor_checks == "error":
        raise ModelError(cause, f"{remedy} TENSOR_CHECKS=warn serves it anyway.".strip())
    logger.warning("%s", cause)


def list_a_few(names: Iterable[str]) -> str:
    """Join the first three names for a message, and say how many more there are."""
    names = [name[:150] for name in names]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@functools.cache
def _versions() -> list[str | None]:
    return [table.vllm_version(), metadata.version("transformers")]
