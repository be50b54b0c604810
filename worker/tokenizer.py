"""Load, repair and check the model's tokenizer, without starting the engine.

The tokenizer is loaded by vLLM's own loader and with the engine's settings.
"""

import asyncio
import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from worker import record
from worker.errors import ModelError, SettingsError
from worker.log import logger
from worker.model import training_release
from worker.model.resolve import Model, find_model
from worker.settings import Settings
from worker.tokenization import (
    chat_template,
    padding,
    pairs,
    tokenizer_checks,
    turns,
)
from worker.vllm_glue import engine_options, tokenizer_loading, vllm_config
from worker.vllm_glue.tokenizer_loading import streamed as streamed


class Tokenizer:
    def __init__(self, loaded: Any, report: tokenizer_checks.Report) -> None:
        self._loaded = loaded
        self._thread = ThreadPoolExecutor(1)  # Long texts must not hold up the event loop.
        self.report = report
        self.special_ids = tokenizer_checks.special_ids(loaded)
        self.max_chars_per_token = int(loaded.max_chars_per_token)
        self.special_tokens = {
            str(loaded.decode([token], skip_special_tokens=False)).strip(): token
            for token in self.special_ids
        }
        # `load` sets the following attributes for a model that generates text.
        self.template: str | None = None  # Overrides the template that vLLM would find.
        self.turn_end: int | str | None = None
        self.start_ids: list[int] = []
        self.start_text = ""
        self.end_id: int | None = getattr(loaded, "eos_token_id", None)
        # For a decoder that classifies: the pad token, which must not end a text.
        self.padding: padding.Padding | None = None

    def _adds_start(self, text: str) -> bool:
        """Whether to add special tokens: not if the text already begins with the start token."""
        return not (self.start_text and text.startswith(self.start_text))

    @classmethod
    def from_settings(
        cls, settings: Settings, model: Model | None = None, model_config: Any = None
    ) -> "Tokenizer":
        """Load and check the tokenizer. This needs no engine, no GPU and none of the weights."""
        model = model or find_model(settings).model
        chosen = engine_options.options(settings, model)
        if model_config is None:
            vllm_config.set_up(settings)
            _, engine_args = vllm_config.parse(engine_options.arguments(chosen))
            model_config = engine_args.create_model_config()
        # A merge may resize the embedding matrix, so its size is unknown until the merge is done.
        rows = model_config.get_vocab_size() if model.has_weights or not model.merged_for else None
        template = str(chosen.get("chat_template", ""))
        release = training_release.find(settings, model)
        if loaded := load(
            settings, model_config, template, rows, release, is_adapter=bool(model.base_name)
        ):
            return loaded
        raise SettingsError("There is no tokenizer, because SKIP_TOKENIZER_INIT is set.")

    @cached_property
    def _copy(self) -> Any:
        # A fast tokenizer keeps its truncation settings as state, and vLLM changes them from its
        # own threads. So this class works on a copy.
        return copy.deepcopy(self._loaded) if hasattr(self._loaded, "_tokenizer") else self._loaded

    def warm_up(self) -> None:
        """Copy the tokenizer now, and not in a request. Copying takes as long as loading."""
        _ = self._copy

    async def encode(self, text: str) -> list[int]:
        """Return the ids of a raw prompt, with the special tokens that the model expects."""
        add = self._adds_start(text)
        work = self._thread.submit(lambda: list(self._copy.encode(text, add_special_tokens=add)))
        return await asyncio.wrap_future(work)

    async def spans(self, text: str) -> list[tuple[int, int, int]] | None:
        """Return each token's id, start and end in characters, or None without offset support."""

        def work() -> list[tuple[int, int, int]] | None:
            if not hasattr(self._copy, "_tokenizer"):
                return None
            add = self._adds_start(text)
            encoded = self._copy(text, add_special_tokens=add, return_offsets_mapping=True)
            tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            return [(token, start, end) for token, (start, end) in tokens]

        return await asyncio.wrap_future(self._thread.submit(work))

    async def fitted(
        self, texts: Sequence[str], longest: int, side: str | None
    ) -> tuple[list[int], list[int]]:
        """Return the ids and token types of a text or a pair of texts.

        If `side` is given, they are truncated on that side to `longest` tokens.
        """

        def work() -> tuple[list[int], list[int]]:
            self._copy.truncation_side = side or "right"
            limit = longest if side else None
            short = pairs.shortened(self._copy, texts, longest) if side else texts
            encoded = self._copy(*short, truncation=bool(side), max_length=limit)
            return list(encoded["input_ids"]), list(encoded.get("token_type_ids", ()))

        return await asyncio.wrap_future(self._thread.submit(work))

    def chat_ids(self, template: str | None, messages: Sequence[Any], **options: Any) -> Any:
        """Return the ids of a chat, or None if the template rejects it or lies in vLLM's code."""
        if not tokenizer_checks.is_transformers(self._loaded):
            return None
        template = self.template or template or self._loaded.chat_template
        return record.chat_ids(self._copy, template, messages, **options)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._copy.decode(list(ids), skip_special_tokens=False))


def load(
    settings: Settings,
    model_config: Any,
    template: str | None,
    rows: int | None,
    release: training_release.Release = training_release.Release(),  # noqa: B008 (a tuple)
    *,
    is_adapter: bool = False,
) -> Tokenizer | None:
    """Load and check the tokenizer. vLLM caches the loaded object, so the engine uses it too.

    `rows` is the size of the embedding matrix, if known. If the tokenizer needs a repair,
    `model_config.tokenizer` is changed to the repaired copy. Returns None with SKIP_TOKENIZER_INIT.
    """
    if model_config.skip_tokenizer_init:
        return None
    found = chat_template.find(Path(model_config.tokenizer), template)
    generates = model_config.runner_type == "generate"
    ids = tokenizer_loading.TrainedIds(release)
    loaded = tokenizer_loading.load_repaired(settings, model_config, ids)
    has_turns = generates and tokenizer_checks.is_transformers(loaded)
    replacement = None
    if found and isinstance(found.text, str) and has_turns and settings.repair_model:
        replacement = tokenizer_loading.repaired_template(loaded, found, given=bool(template))
    elif has_turns and settings.repair_model and not (template or loaded.chat_template):
        loaded, replacement = tokenizer_loading.with_role_template(settings, model_config, loaded)
        ids.restore(loaded, model_config)
    pad = padding.of(loaded, model_config, is_adapter=is_adapter) if settings.repair_model else None
    if pad:
        own = found.text if found and isinstance(found.text, str) else ""
        unpadded = padding.template_without(loaded, own, pad) if own else None
        # vLLM uses a template that it is given for /score too, so the tokenizer's own is edited.
        if unpadded and not template:
            loaded = tokenizer_loading.edited(settings, model_config, chat_template=unpadded)
            ids.restore(loaded, model_config)
        replacement = unpadded if template else None
        padding.stop_appending(loaded, pad)
    folder = Path(model_config.tokenizer)
    in_use = replacement or template
    report = tokenizer_checks.run(loaded, folder, in_use, rows, generates=generates)
    ids.add_to(report)
    if generates:
        tokenizer_checks.check_streaming(loaded, model_config.get_vocab_size(), streamed, report)
    if replacement and not template:
        report.template = "the tokenizer's own, repaired" if found else "made from its role tokens"
    if report.faults and settings.tokenizer_checks == "error":
        raise ModelError(
            f"The tokenizer does not fit this model: {'; '.join(report.faults)}.",
            "Set TOKENIZER or CHAT_TEMPLATE to the right one, or TOKENIZER_CHECKS=warn to serve it "
            "anyway.",
        )
    if remarks := report.faults + report.doubts:
        logger.warning("Tokenizer: %s.", "; ".join(remarks))
    result = Tokenizer(loaded, report)
    result.template = replacement
    result.padding = pad if pad and not turns.added_around(loaded)[1] else None
    if generates and settings.repair_model:
        result.start_ids = turns.added_around(loaded)[0]
        if result.start_ids:
            result.start_text = loaded.decode(result.start_ids, skip_special_tokens=False)
        if has_turns and (found or not template):
            from_processor = found.text if found and not loaded.chat_template else None
            result.turn_end = turns.turn_end(loaded, replacement or from_processor)
    return result
