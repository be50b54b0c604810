"""Hold a model to its training records: in `check`, in a start, and in `verify`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from worker import __version__
from worker import record as recorder
from worker.config import table
from worker.errors import ModelError, StartupError
from worker.host import hardware
from worker.log import logger
from worker.model import records
from worker.model.resolve import Model
from worker.settings import Settings
from worker.storage import cache, files
from worker.tokenizer import Tokenizer
from worker.verify import against_files, against_record
from worker.verify.against_record import Serving
from worker.verify.deliberate import Deliberate
from worker.verify.findings import Finding
from worker.verify.replay import Target

_FORMAT = 1  # The version of a stored replay.
_REMEDY = (
    "Serve the files and the base that training used. If the change is intended, record the model "
    f"again or remove {recorder.FILE}. RECORD_CHECKS=warn serves it anyway."
)
# These settings cannot change an answer, and may differ between the workers of one endpoint.
_UNRELATED = {"host", "port", "port_health", "origins", "warnings", "log_level", "record_checks"}


def without_engine(
    settings: Settings, model: Model, tokenizer: Tokenizer | None, path: Path
) -> list[Finding]:
    """Compare a record with the configs, the tokenizer, and any weights that are on disk."""
    record = records.read(path)
    serving = _serving(settings, model, record)
    findings = list(_in_the_files(settings, model, record, path, serving.excused))
    if tokenizer:
        findings += against_files.ids(settings, model, tokenizer, record, serving)
    return findings


def replayed(
    settings: Settings,
    model: Model,
    model_config: Any,
    target: Target,
    path: Path,
    accepted: Deliberate | None = None,
) -> list[Finding]:
    """Compare a record with the files, and replay it on the running engine.

    `verify` gives `accepted`, and then no other setting excuses a difference.
    """
    record = records.read(path)
    serving = dataclasses.replace(
        _serving(settings, model, record),
        dtype=str(model_config.dtype).removeprefix("torch."),
        quantized=is_quantized(settings, model_config),
    )
    if accepted:
        serving = dataclasses.replace(serving, excused=accepted, refuses=False)
    in_files = _in_the_files(settings, model, record, path, serving.excused)
    return [*in_files, *against_record.run(target, record, serving)]


def hold_start(
    settings: Settings, model: Model, model_config: Any, target: Target, path: Path
) -> None:
    """Replay a record, unless it has passed with the same model, settings and hardware before.

    Raises `ModelError` if the worker differs from it.
    """
    entry = f"replays/{_key(settings, model, target, path)}.json"
    for place in cache.places(settings, entry):
        with contextlib.suppress(StartupError, OSError, TypeError, KeyError):
            stored = [Finding(**one) for one in files.read_json(place)["findings"]]
            return enforce(settings, target.name, stored)
    with unreadable_as_warning(settings):
        findings = replayed(settings, model, model_config, target, path)
        enforce(settings, target.name, findings)
        if all(one.ok for one in findings):
            content = {"format": _FORMAT, "findings": list(map(dataclasses.asdict, findings))}
            with contextlib.suppress(StartupError, OSError):  # The replay can run again.
                cache.write_atomically(cache.writable_place(settings, entry), json.dumps(content))
    return None


def enforce(settings: Settings, name: str, findings: Sequence[Finding]) -> None:
    """Raise `ModelError` for failed findings, or log them with RECORD_CHECKS=warn. Log warnings."""
    # Findings that name one cause come first.
    findings = sorted(findings, key=lambda one: one.cause.endswith(against_record.OTHER_MODEL))
    failed = [one for one in findings if not one.ok]
    if remarks := failed or [one for one in findings if one.first_difference]:
        more = f"; and {len(remarks) - 2} more" if len(remarks) > 2 else ""
        text = f"{name} differs from its training record. {'; '.join(map(str, remarks[:2]))}{more}."
        if failed and settings.record_checks == "error":
            raise ModelError(text, _REMEDY)
        logger.warning("%s", text)
    else:
        logger.info("%s agrees with its training record.", name)


@contextlib.contextmanager
def unreadable_as_warning(settings: Settings) -> Iterator[None]:
    """With RECORD_CHECKS=warn, log the error of a record that cannot be read, and go on."""
    try:
        yield
    except StartupError as error:
        if settings.record_checks == "error":
            raise
        logger.warning("%s", error.cause)


def is_quantized(settings: Settings, model_config: Any) -> bool:
    """Whether the engine's weights or its KV cache are quantized."""
    cache_dtype = settings.engine.get("kv_cache_dtype", "auto")
    return bool(model_config.quantization) or cache_dtype not in ("auto", "bfloat16", "float16")


def _in_the_files(
    settings: Settings, model: Model, record: records.Record, path: Path, excused: Deliberate
) -> Iterator[Finding]:
    yield from against_files.configs(settings, model, record, path.parent, excused.numbers)
    yield from against_files.weights(model, record, path.parent)


def _serving(settings: Settings, model: Model, record: records.Record) -> Serving:
    digest = recorder.template_digest(against_files.template_of(settings, model))
    serving = Serving.of(settings, model.config)
    return dataclasses.replace(serving, template_changed=digest != record.template)


def _key(settings: Settings, model: Model, target: Target, path: Path) -> str:
    versions = __version__, table.vllm_version(), metadata.version("transformers")
    hardware_used = hardware.processor_name(settings), len(hardware.gpus(settings))
    content = cache.content_key({path.name: path.read_bytes()})
    options = (
        settings.model_dump_json(exclude=_UNRELATED),
        against_files.template_of(settings, model),
    )
    return cache.digest(
        _FORMAT, versions, hardware_used, content, options, model.identity, target.name
    )
