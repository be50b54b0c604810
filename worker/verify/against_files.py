"""Compare a training record with a model's configs, weights and tokenizer, without an engine."""

import asyncio
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from worker import record as recorder
from worker.model.records import Record
from worker.model.resolve import Model
from worker.settings import Settings
from worker.sizing.size_options import rope
from worker.storage import files
from worker.storage.source import Source
from worker.tokenization import chat_template
from worker.tokenizer import Tokenizer
from worker.verify.against_record import Comparison, Serving
from worker.verify.findings import Finding
from worker.weights import model_json, values

# A few sampled values may differ, because transformers rearranges some tensors as it loads them.
_SPARE_VALUES = 4
# A vision model's tensors have these parts in another order in memory than in its files.
_WRAPPERS = re.compile(r"\.(model|language_model|text_model)(?=\.)")


def template_of(settings: Settings, model: Model) -> str | None:
    """Return the text of the chat template that the model is served with, if it has one."""
    given = settings.chat_template or model.chat_template
    found = chat_template.find(model.tokenizer, str(given or ""))
    return found.text if found and isinstance(found.text, str) else None


def configs(
    settings: Settings, model: Model, record: Record, folder: Path, excuse: str
) -> Iterator[Finding]:
    """Yield a finding for each number of the configs that has changed since training.

    `folder` holds the record. `excuse` names the settings that may have changed a config, or is "".
    """
    config = model_json.overridden(model.config, rope(settings, model.config) or {})
    adapter = files.read_json(folder / "adapter_config.json")
    for name, value in recorder.facts(config, adapter).items():
        if not math.isclose(value, trained := record.facts.get(name, value), rel_tol=1e-4):
            what = f"{name} is {value:g}, and was {trained:g} in training"
            if name in recorder.facts(config, {}):
                cause = "config.json has changed, or this is another base"
                yield Finding("config").differs(what, cause, excuse)
            else:
                yield Finding("config").fail(what, "adapter_config.json has changed")


def weights(model: Model, record: Record, folder: Path) -> Iterator[Finding]:
    """Compare the record's sampled weights with those files that are on disk.

    Yields one finding for the adapter in `folder`, if there is one, and one for the model.
    """
    is_adapter = bool(model.base_name) or folder != model.own_folder
    own = _tensors(folder, files.ADAPTER_WEIGHTS) if is_adapter else {}
    # Quantizers other than bitsandbytes also rescale the tensors that they leave as floats.
    is_comparable = model_json.quantization_of(model.config) in (None, "bitsandbytes")
    base = _tensors(model.folder, list(model.weights)) if is_comparable else {}
    other_save = "another checkpoint's weights, or a faulty save"
    if own:
        yield _sampled(Finding("the adapter's weights"), record, own, other_save)
    # An adapter replaces some tensors, such as a classifier's head.
    rest = {name: one for name, one in base.items() if not any(_match(name, n) for n in own)}
    if rest:
        cause = "the adapter was trained on another base" if is_adapter else other_save
        yield _sampled(
            Finding("the model's weights"), record, rest, cause, is_merged=bool(model.merged_for)
        )


def ids(
    settings: Settings, model: Model, tokenizer: Tokenizer, record: Record, serving: Serving
) -> Iterator[Finding]:
    """Yield a finding for each probe's ids, as far as they can be had without the engine."""
    comparison = Comparison(record, serving, lambda token: tokenizer.decode([token]))
    template = template_of(settings, model)
    defaults: dict[str, Any] = settings.engine.get("default_chat_template_kwargs") or {}
    for probe in (one for one in record.probes if one.ids):
        if probe.messages:
            options = {"tools": probe.tools, "add_generation_prompt": probe.add_generation_prompt}
            served = tokenizer.chat_ids(template, probe.messages, **defaults | options)
        else:
            served = asyncio.run(tokenizer.encode(probe.prompt or ""))
        finding = Finding(probe.name)
        if served is not None:
            comparison.compare_ids(finding, probe, served)
        elif tokenizer.report.template == "none":
            finding.fail("the model has no chat template", "it was not saved with the tokenizer")
        yield finding


def _tensors(folder: Path, names: Sequence[str]) -> dict[str, values.Stored]:
    return values.tensors(Source(str(folder), "", folder, {}), names)


def _match(first: str, second: str) -> bool:
    """Whether two names are the same tensor's. Either may have a prefix, such as peft's."""
    first, second = (_WRAPPERS.sub("", f".{name}") for name in (first, second))
    return first.endswith(second) or second.endswith(first)


def _sampled(
    finding: Finding,
    record: Record,
    tensors: dict[str, values.Stored],
    cause: str,
    *,
    is_merged: bool = False,
) -> Finding:
    """A merge rounds to its own dtype, so with `is_merged` a value may be one bfloat16 step off."""
    wrong, compared = [], 0
    for sample in record.weights:
        shaped = (name for name in tensors if list(tensors[name].shape) == sample.shape)
        if len(found := [tensors[name] for name in shaped if _match(name, sample.name)]) == 1:
            for at, trained in zip(sample.at, sample.values, strict=False):
                compared += 1
                stored = found[0].values(at % found[0].count, 1)[0]
                is_close = is_merged and math.isclose(stored, trained, rel_tol=2**-7, abs_tol=1e-7)
                wrong += [] if is_close or values.are_equal(stored, trained) else [sample.name]
    if len(wrong) > min(_SPARE_VALUES, compared // 2):
        what = f"{len(wrong)} of {compared} sampled values differ from training, as in {wrong[0]}"
        finding.fail(what, cause)
    return finding
