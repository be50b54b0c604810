"""Load, repair and check the model's tokenizer, without starting the engine.

The tokenizer is loaded by vLLM's own loader and with the engine's settings.
"""

import asyncio
import copy
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from worker.errors import ModelError, SettingsError, StartupError, reraise_if_ours
from worker.log import logger
from worker.model.checks import TRUST_REMEDY
from worker.model.resolve import Model, find_model
from worker.settings import Settings
from worker.storage import cache, files
from worker.tokenization import (
    chat_template,
    pairs,
    role_tokens,
    streaming_checks,
    tokenizer_checks,
    tokenizer_files,
    turns,
)
from worker.tokenization.old_code.replacement import Replacement, code_failure
from worker.vllm_glue import engine_options, vllm_config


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
        if loaded := load(settings, model_config, str(chosen.get("chat_template", "")), rows):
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

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._copy.decode(list(ids), skip_special_tokens=False))


def load(
    settings: Settings, model_config: Any, template: str | None, rows: int | None
) -> Tokenizer | None:
    """Load and check the tokenizer. vLLM caches the loaded object, so the engine uses it too.

    `rows` is the size of the embedding matrix, if known. If the tokenizer needs a repair,
    `model_config.tokenizer` is changed to the repaired copy. Returns None with SKIP_TOKENIZER_INIT.
    """
    if model_config.skip_tokenizer_init:
        return None
    found = chat_template.find(Path(model_config.tokenizer), template)
    generates = model_config.runner_type == "generate"
    loaded = _load_repaired(settings, model_config)
    has_turns = generates and tokenizer_checks.is_transformers(loaded)
    replacement = None
    if found and isinstance(found.text, str) and has_turns and settings.repair_model:
        replacement = _repaired_template(loaded, found, given=bool(template))
    elif has_turns and settings.repair_model and not (template or loaded.chat_template):
        loaded, replacement = _with_role_template(settings, model_config, loaded)
    folder = Path(model_config.tokenizer)
    in_use = replacement or template
    report = tokenizer_checks.run(loaded, folder, in_use, rows, generates=generates)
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
    if generates and settings.repair_model:
        result.start_ids = turns.added_around(loaded)[0]
        if result.start_ids:
            result.start_text = loaded.decode(result.start_ids, skip_special_tokens=False)
        if has_turns and (found or not template):
            from_processor = found.text if found and not loaded.chat_template else None
            result.turn_end = turns.turn_end(loaded, replacement or from_processor)
    return result


def streamed(loaded: Any, prompt: Sequence[int], answer: Sequence[int], **sampling: Any) -> str:
    """Return the text that the engine would stream for these ids, one token at a time."""
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    request = SimpleNamespace(
        request_id="check",
        prompt_token_ids=list(prompt),
        prompt_embeds=None,
        sampling_params=SamplingParams(**sampling),
    )
    detokenizer = IncrementalDetokenizer.from_new_request(loaded, request)
    for number in answer:
        detokenizer.update([number], stop_terminated=False)
    return str(detokenizer.get_next_output_text(finished=True, delta=False))


def _load_repaired(settings: Settings, model_config: Any) -> Any:
    """Load the tokenizer, repairing it where needed.

    Each repair is a copy of the tokenizer's files in the cache, which the engine then uses too.
    """
    name = settings.tokenizer or settings.model
    folder = Path(model_config.tokenizer)
    runs_code = settings.trust_remote_code and tokenizer_files.custom_tokenizer(folder)
    if runs_code and model_config.tokenizer_mode in ("auto", "hf", "slow"):
        _replace_old_code(settings, model_config)
    loaded = _load(settings, model_config)
    if tokenizer_checks.is_mislabelled(loaded, Path(model_config.tokenizer)):
        logger.warning(
            "%s declares the tokenizer class %s, which loses text with this vocabulary; using "
            "tokenizer.json as it is.",
            name,
            tokenizer_checks.class_name(loaded),
        )
        generic = "PreTrainedTokenizerFast"
        loaded = _edited(settings, model_config, tokenizer_class=generic, auto_map=None)
    continues = model_config.runner_type == "generate" and not model_config.is_encoder_decoder
    repairs = settings.repair_model and continues and tokenizer_checks.is_transformers(loaded)
    if repairs and turns.ends_prompts(loaded):
        start, end = turns.added_around(loaded)
        problem = f"The tokenizer of {name} ends every prompt with {loaded.decode(end)}"
        loaded = _edited(settings, model_config, add_bos_token=bool(start), add_eos_token=False)
        if turns.added_around(loaded) == (start, []):
            logger.warning("%s; leaving that out.", problem)
        elif settings.tokenizer_checks == "error":
            raise ModelError(f"{problem}.", "Set TOKENIZER to one that does not.")
        else:
            logger.warning("%s.", problem)
    return loaded


def _replace_old_code(settings: Settings, model_config: Any) -> None:
    """Point `model_config` at an adapted copy of the tokenizer, if the model's own code needs it.

    Tokenizer code that was written for an older transformers may fail to load, give other ids than
    it used to, or break streaming.
    """
    generates = model_config.runner_type == "generate"
    replacement = Replacement(settings, Path(model_config.tokenizer), generates=generates)
    replacement.keep_downloads()
    found = replacement.find() if settings.repair_model else None
    if not found and _loads_as_it_is(settings, model_config):
        loaded, rows = _load(settings, model_config), model_config.get_vocab_size()
        ids_changed = settings.repair_model and not loaded.is_fast and replacement.files_are_old()
        if not (ids_changed or (generates and streaming_checks.problem(loaded, rows, streamed))):
            return
    try:
        model_config.tokenizer = str(found or replacement.build())
    except StartupError:
        raise
    except Exception as error:
        # The model's code can fail with any type, also in our frames, so every error is reported.
        # If the original loads, it is kept, and the tokenizer checks decide whether it is served.
        if not _loads_as_it_is(settings, model_config):
            raise code_failure(settings.tokenizer or settings.model, error) from error
        logger.warning("The tokenizer's code could not be adapted (%s); trying it as it is.", error)


def _loads_as_it_is(settings: Settings, model_config: Any) -> bool:
    try:
        _load(settings, model_config)("Hello")
    except Exception as error:
        if not isinstance(error, ModelError):  # `_load` raises this for every failure to load.
            reraise_if_ours(error)
        return False
    return True


def _with_role_template(
    settings: Settings, model_config: Any, loaded: Any
) -> tuple[Any, str | None]:
    """Return the tokenizer, and a chat template made from the model's user and assistant tokens.

    The template is None if the model names no such tokens, or if no text encodes to them.
    """
    if not (ids := role_tokens.find(Path(model_config.model), loaded)):
        return loaded, None
    if not role_tokens.survive_as_text(loaded, ids):
        special = role_tokens.as_special_tokens(loaded, ids)
        loaded = _edited(settings, model_config, extra_special_tokens=special)
    if not role_tokens.survive_as_text(loaded, ids):
        logger.warning("No text gives the role tokens %s; chats need a CHAT_TEMPLATE.", ids)
        return loaded, None
    return loaded, role_tokens.template(loaded, ids)


def _repaired_template(loaded: Any, found: chat_template.Template, *, given: bool) -> str | None:
    """Return the template text to give the engine, or None if vLLM finds the right one itself."""
    text, damage = chat_template.repaired(
        found.text, lambda other: turns.try_render(loaded, other, turns.QUESTION)
    )
    if damage:
        logger.warning("The chat template %s; undoing that.", damage)
    if given and found.file:
        text = chat_template.without_blank_lines(text)
    return text if damage or given else None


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


def _edited(settings: Settings, model_config: Any, **changes: object) -> Any:
    """Load a cached copy of the tokenizer that has these `changes` in its tokenizer_config.json.

    `model_config` is pointed at the copy. A change with the value None removes that key.
    """
    folder = Path(model_config.tokenizer)
    names = [name for name in files.small(files.listing(folder)) if name != "config.json"]
    contents = {name: (folder / name).read_bytes() for name in names}
    config = files.read_json(folder / "tokenizer_config.json") | changes
    config = {key: value for key, value in config.items() if changes.get(key, True) is not None}
    contents["tokenizer_config.json"] = json.dumps(config).encode()
    if "tokenizer_class" not in changes and (folder / "config.json").is_file():
        # transformers may choose the tokenizer's class from config.json.
        contents["config.json"] = (folder / "config.json").read_bytes()
    if "add_eos_token" in changes and (content := files.read_json(folder / "tokenizer.json")):
        content["post_processor"] = turns.without_end(content.get("post_processor"))
        contents["tokenizer.json"] = json.dumps(content).encode()
    model_config.tokenizer = str(cache.overlay(settings, contents))
    return _load(settings, model_config)
