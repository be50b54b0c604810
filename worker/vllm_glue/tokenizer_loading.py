"""Load a tokenizer with vLLM's loader, and repair it where its files or its code need that."""

import json
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from worker import record
from worker.errors import ModelError, StartupError, reraise_if_ours
from worker.log import logger
from worker.model import training_release
from worker.model.checks import TRUST_REMEDY
from worker.settings import Settings
from worker.storage import cache, files
from worker.tokenization import (
    chat_template,
    role_tokens,
    saved_ids,
    streaming_checks,
    tokenizer_checks,
    tokenizer_files,
    turns,
)
from worker.tokenization.old_code.replacement import Replacement, code_failure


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


class TrainedIds:
    """Gives each copy of a tokenizer the ids of training, and notes whether that changes them."""

    def __init__(self, release: training_release.Release) -> None:
        self._release = release
        self._changed = False
        # The tokenizer class that the original files name. A repaired copy may name another one.
        self.kind = ""

    def restore(self, loaded: Any, model_config: Any) -> None:
        if self._release.rebuilds or not tokenizer_checks.is_transformers(loaded):
            return
        text = f" {loaded.eos_token or ''} ".join(record.TEXTS.values())
        before = loaded.encode(text)
        saved_ids.restore(loaded, Path(model_config.tokenizer), self.kind)
        self._changed |= loaded.encode(text) != before

    def add_to(self, report: tokenizer_checks.Report) -> None:
        report.restored = self._changed
        if self._changed and self._release.sign_of_5:
            report.doubts.append(
                "transformers 4 and 5 give different ids with it, and those of 4 are used because "
                f"4 saved it; but {self._release.sign_of_5}, so set TOKENIZE_AS to 5 if you "
                "trained with 5, or to 4 to confirm"
            )
        elif self._changed:
            logger.info("Tokenizing as the tokenizer's files say, not as transformers 5 would.")


def load_repaired(settings: Settings, model_config: Any, ids: TrainedIds) -> Any:
    """Load the tokenizer, repairing it where needed.

    Each repair is a copy of the tokenizer's files in the cache, which the engine then uses too.
    """
    name = settings.tokenizer or settings.model
    folder = Path(model_config.tokenizer)
    runs_code = settings.trust_remote_code and tokenizer_files.custom_tokenizer(folder)
    if runs_code and model_config.tokenizer_mode in ("auto", "hf", "slow"):
        _replace_old_code(settings, model_config)
    loaded = _load(settings, model_config)
    ids.kind = saved_ids.declared_class(loaded, Path(model_config.tokenizer))
    if tokenizer_checks.is_mislabelled(loaded, Path(model_config.tokenizer)):
        logger.warning(
            "%s declares the tokenizer class %s, which loses text with this vocabulary; using "
            "tokenizer.json as it is.",
            name,
            tokenizer_checks.class_name(loaded),
        )
        generic = "PreTrainedTokenizerFast"
        loaded = edited(settings, model_config, tokenizer_class=generic, auto_map=None)
    ids.restore(loaded, model_config)
    continues = model_config.runner_type == "generate" and not model_config.is_encoder_decoder
    repairs = settings.repair_model and continues and tokenizer_checks.is_transformers(loaded)
    if repairs and turns.ends_prompts(loaded):
        start, end = turns.added_around(loaded)
        problem = f"The tokenizer of {name} ends every prompt with {loaded.decode(end)}"
        loaded = edited(settings, model_config, add_bos_token=bool(start), add_eos_token=False)
        ids.restore(loaded, model_config)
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


def with_role_template(
    settings: Settings, model_config: Any, loaded: Any
) -> tuple[Any, str | None]:
    """Return the tokenizer, and a chat template made from the model's user and assistant tokens.

    The template is None if the model names no such tokens, or if no text encodes to them.
    """
    if not (ids := role_tokens.find(Path(model_config.model), loaded)):
        return loaded, None
    if not role_tokens.survive_as_text(loaded, ids):
        special = role_tokens.as_special_tokens(loaded, ids)
        loaded = edited(settings, model_config, extra_special_tokens=special)
    if not role_tokens.survive_as_text(loaded, ids):
        logger.warning("No text gives the role tokens %s; chats need a CHAT_TEMPLATE.", ids)
        return loaded, None
    return loaded, role_tokens.template(loaded, ids)


def repaired_template(loaded: Any, found: chat_template.Template, *, given: bool) -> str | None:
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


def edited(settings: Settings, model_config: Any, **changes: object) -> Any:
    """Load a cached copy of the tokenizer that has these `changes` in its tokenizer_config.json.

    `model_config` is pointed at the copy. A change with the value None removes that key.
    """
    folder = Path(model_config.tokenizer)
    names = [name for name in files.small(files.listing(folder)) if name != "config.json"]
    contents = {name: (folder / name).read_bytes() for name in names}
    config = files.read_json(folder / "tokenizer_config.json") | changes
    config = {key: value for key, value in config.items() if changes.get(key, True) is not None}
    contents["tokenizer_config.json"] = json.dumps(config).encode()
    if "chat_template" in changes:
        contents.pop(chat_template.FILE, None)  # The file would take precedence.
    if "tokenizer_class" not in changes and (folder / "config.json").is_file():
        # transformers may choose the tokenizer's class from config.json.
        contents["config.json"] = (folder / "config.json").read_bytes()
    if "add_eos_token" in changes and (content := files.read_json(folder / "tokenizer.json")):
        content["post_processor"] = turns.without_end(content.get("post_processor"))
        contents["tokenizer.json"] = json.dumps(content).encode()
    model_config.tokenizer = str(cache.overlay(settings, contents))
    return _load(settings, model_config)
