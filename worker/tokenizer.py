"""The standalone tokenizer: the engine's own, from the same settings and the same loader."""

import asyncio
import copy
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from worker.errors import ModelError, SettingsError
from worker.log import logger
from worker.model import cache, engine_options, files, tokenizer_checks, vllm_config
from worker.model.checks import TRUST_REMEDY
from worker.model.resolve import Model, Plan
from worker.settings import Settings


class Tokenizer:
    def __init__(self, loaded: Any, report: tokenizer_checks.Report) -> None:
        self._loaded = loaded
        self._thread = ThreadPoolExecutor(1)  # Long texts must not hold up the event loop.
        self.report = report
        self.special_ids = tokenizer_checks.special_ids(loaded)
        self.max_chars_per_token = int(loaded.max_chars_per_token)

    @classmethod
    def from_settings(
        cls, settings: Settings, model: Model | None = None, model_config: Any = None
    ) -> "Tokenizer":
        """Load and check the tokenizer. It needs no engine, no GPU and none of the weights."""
        model = model or Plan(settings).model
        chosen = engine_options.options(settings, model)
        if model_config is None:
            vllm_config.set_up(settings)
            _, engine_args = vllm_config.parse(engine_options.arguments(chosen))
            model_config = engine_args.create_model_config()
        # Until a merge has resized the embedding matrix, its rows are not known.
        rows = model_config.get_vocab_size() if model.has_weights or not model.merged_for else None
        if loaded := load(settings, model_config, str(chosen.get("chat_template", "")), rows):
            return loaded
        raise SettingsError("There is no tokenizer, because SKIP_TOKENIZER_INIT is set.")

    @cached_property
    def _own(self) -> Any:
        # A fast tokenizer holds truncation as state, which vLLM changes from its own threads.
        return copy.deepcopy(self._loaded) if hasattr(self._loaded, "_tokenizer") else self._loaded

    def warm_up(self) -> None:
        """Make our own copy now, which takes as long as a load, rather than in a request."""
        _ = self._own

    async def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt, with the special tokens that the model expects."""
        return await asyncio.wrap_future(self._thread.submit(lambda: list(self._own.encode(text))))

    async def spans(self, text: str) -> list[tuple[int, int, int]] | None:
        """Each token's id, start and end in characters; None if the tokenizer cannot tell."""

        def work() -> list[tuple[int, int, int]] | None:
            if not hasattr(self._own, "_tokenizer"):
                return None
            encoded = self._own(text, return_offsets_mapping=True)
            pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            return [(token, start, end) for token, (start, end) in pairs]

        return await asyncio.wrap_future(self._thread.submit(work))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._own.decode(list(ids), skip_special_tokens=False))


def load(
    settings: Settings, model_config: Any, template: str | None, rows: int | None
) -> Tokenizer | None:
    """Load and check the tokenizer. vLLM caches it, so the engine gets this very object.

    `rows` is the size of the embedding matrix, if it is known. A tokenizer that had to be corrected
    is written back to `model_config`.
    """
    if model_config.skip_tokenizer_init:
        return None
    folder = Path(model_config.tokenizer)
    loaded = _load(settings, model_config)
    corrected = tokenizer_checks.is_mislabelled(loaded, folder)
    if corrected:
        logger.warning(
            "%s declares the tokenizer class %s, which loses text with this vocabulary; using "
            "tokenizer.json as it is.",
            settings.tokenizer or settings.model,
            tokenizer_checks.class_name(loaded),
        )
        folder = _relabelled(settings, folder)
        model_config.tokenizer = str(folder)
        loaded = _load(settings, model_config)
    generates = model_config.runner_type == "generate"
    report = tokenizer_checks.run(loaded, folder, template, rows, generates=generates)
    if report.faults and settings.tokenizer_checks == "error":
        raise ModelError(
            f"The tokenizer does not fit this model: {'; '.join(report.faults)}.",
            "Set TOKENIZER or CHAT_TEMPLATE to the right one, or TOKENIZER_CHECKS=warn to serve it "
            "anyway.",
        )
    if remarks := report.faults + report.doubts:
        logger.warning("Tokenizer: %s.", "; ".join(remarks))
    return Tokenizer(loaded, report)


def _load(settings: Settings, model_config: Any) -> Any:
    from vllm.tokenizers.registry import cached_tokenizer_from_config

    try:
        return cached_tokenizer_from_config(model_config)
    except Exception as error:
        cause = f"The tokenizer in {model_config.tokenizer} cannot be loaded: {error}"
        if isinstance(error, ImportError):
            raise ModelError(cause, "Add that package to the image.") from None
        if "trust_remote_code" in str(error) and not settings.trust_remote_code:
            raise ModelError("The tokenizer needs the model's own code.", TRUST_REMEDY) from None
        raise ModelError(cause, "Set TOKENIZER to a working one for this model.") from error


def _relabelled(settings: Settings, folder: Path) -> Path:
    """A copy that declares the generic class, which uses tokenizer.json unchanged."""
    names = [name for name in files.small(files.listing(folder)) if name != "config.json"]
    contents = {name: (folder / name).read_bytes() for name in names}
    config = files.read_json(folder / "tokenizer_config.json")
    config.pop("auto_map", None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return cache.overlay(
        settings, contents | {"tokenizer_config.json": json.dumps(config).encode()}
    )
