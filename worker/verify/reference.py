"""The reference for verify: the model loaded from its own files by transformers and peft.

Settings that change what the worker serves are ignored, so that verify can detect their effect; the
dtype and TRUST_REMOTE_CODE are kept. If a fault in the files hides how the model was trained, the
reference reads them as the worker's repair does, and says so in `notes`.
"""

import dataclasses
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from worker.errors import ModelError, StartupError, reraise_if_ours
from worker.log import logger
from worker.model import training_release
from worker.model.resolve import ModelFiles, find_model
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.tokenization import chat_template, role_tokens, saved_ids, tokenizer_checks, turns
from worker.tokenization.old_code import replacement
from worker.verify.probes import Messages
from worker.weights import check_result, headers, merge, sentence_modules

_MEDIA_TOKEN = re.compile(r"image|video|audio|vision|img", re.IGNORECASE)


class Reference:
    """The model as transformers and peft load it, which the worker's answers are compared with.

    If `adapter` names an adapter in LORA_MODULES, that adapter is applied too.

    The constructor locates the files and checks their tensors, which can be slow. `tokenizer` and
    `template` are loaded on first use. The weights are loaded only by `load`.
    """

    def __init__(self, settings: Settings, dtype: Any, adapter: str | None = None) -> None:
        self.notes: list[str] = []
        self._settings = settings
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self._dtype, self._given_template = dtype, settings.chat_template
        # Silence the checks below. The worker's start has already logged the same messages, or was
        # told to make no repairs, in which case messages about repairs would mislead.
        logger.disabled = True
        try:
            found = _find_own_files(settings)
            self._original_adapter_keys = {one.repair_key for one in found.adapters()}
            # Remember the files as they are now, because `check_tensors` points the sources at
            # repaired copies.
            self._own_base = dataclasses.replace(found.base), found.weights
            self._tokenizer_folder = found.tokenizer.folder
            self._template_folders = [one.folder for one in (found.adapter, found.tokenizer) if one]
            self._release = training_release.find(settings, found.model)
            found.check_tensors(fetch=False)
        finally:
            logger.disabled = False
        if found.is_rewritten:
            self.notes.append(
                "The reference is the model rewritten as a Llama, because its own code needs an "
                "older transformers. The rewriting itself is not verified."
            )
        self._base, self._weights = found.base, found.weights
        beside = [source for module, source in found.beside if module.name == adapter]
        self.adapters: list[Source] = [*filter(None, [found.adapter]), *beside]
        self.config = found.config
        configs = [one.json("generation_config.json") for one in (self._base, *self.adapters)]
        self.generation_config: dict[str, Any] = next(filter(None, reversed(configs)), {})

    @cached_property
    def tokenizer(self) -> Any:
        import transformers

        folder = self._tokenizer_folder
        if adapted := replacement.own_code(self._settings, folder):
            self.notes.append("The reference runs the tokenizer's code as transformers 4.33 did.")
            folder = adapted
        loaded = transformers.AutoTokenizer.from_pretrained(folder, **self._trust)
        kind = saved_ids.declared_class(loaded, folder)
        if tokenizer_checks.is_mislabelled(loaded, folder):
            self.notes.append("The reference reads tokenizer.json: the declared class loses text.")
            loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        if not self._release.rebuilds:
            saved_ids.restore(loaded, folder, kind)
        return loaded

    @cached_property
    def template(self) -> str | None:
        """The chat template to use, or None.

        This is the model's own template if it has one, else CHAT_TEMPLATE, else a template made
        from the model's user and assistant tokens.
        """
        text = self._own_template()
        if not text and (given := chat_template.find(Path(), self._given_template or "none")):
            self.notes.append("The model has no template, so both sides use CHAT_TEMPLATE.")
            text = chat_template.without_blank_lines(given.text) if given.file else given.text
        if not text:
            return role_tokens.template(self.tokenizer, self._roles) if self._roles else None
        render = lambda other: turns.try_render(self.tokenizer, other, turns.QUESTION)  # noqa: E731
        text, damage = chat_template.repaired(text, render)
        self.notes += [f"The chat template {damage}; both sides undo that."] if damage else []
        return text

    @cached_property
    def _roles(self) -> list[int]:
        """The ids that mark the user's and the assistant's turn, for a model with no template."""
        has_template = self._own_template() or self._given_template
        return [] if has_template else role_tokens.find(self._base.folder, self.tokenizer)

    def _own_template(self) -> str | None:
        """Return the template in the adapter's folder, else the one in the tokenizer's folder."""
        for folder in self._template_folders:
            found = chat_template.find(folder)
            text = found.text if found else None
            # A multimodal processor may keep the template in a file of its own.
            if not (found and found.file):
                processor = files.read_json(folder / chat_template.PROCESSORS_FILE)
                text = processor.get("chat_template", text)
            if isinstance(text, list):
                text = {one["name"]: one["template"] for one in text}.get("default")
            if text:
                return str(text)
        return None

    @property
    def classifies(self) -> bool:
        """Whether the model, or the head that its adapter brings, is a sequence classifier."""
        heads = [merge.auto_class(one.json("adapter_config.json")) for one in self.adapters]
        names = [*filter(None, heads), *(self.config.get("architectures") or ())]
        return any(name.endswith("ForSequenceClassification") for name in names)

    @property
    def start_text(self) -> str:
        return str(self.tokenizer.decode(turns.added_around(self.tokenizer)[0]))

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        """Return the token ids that the worker should give the model for a text or a chat.

        A text gets exactly one start token, and no end token if the model is meant to continue it.
        """
        if isinstance(prompt, str):
            start, end = turns.added_around(self.tokenizer)
            start = [] if prompt.startswith(self.start_text) else start
            end = [] if turns.ends_prompts(self.tokenizer) else end
            return [*start, *self.tokenizer.encode(prompt, add_special_tokens=False), *end]
        if not self.template:
            raise ModelError("The model has no chat template.", "Set CHAT_TEMPLATE.")
        if self._roles:
            return role_tokens.prompt_ids(self.tokenizer, self._roles, prompt)
        # A vision model's template expects each message's content as a list of parts.
        if self.config.get("vision_config"):
            prompt = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in prompt]
        text = self.tokenizer.apply_chat_template(
            prompt, chat_template=self.template, add_generation_prompt=True, tokenize=False
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def ends(self, *, chat: bool) -> set[int]:
        """Return the ids of the tokens that should end an answer."""
        listed = (self.generation_config or self.config).get("eos_token_id")
        ends = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        ends += [turns.turn_end(self.tokenizer, self.template)] if chat and self.template else []
        return {end for end in ends if isinstance(end, int)}

    def added_tokens(self) -> dict[str, list[str]]:
        """Return the first and last special token, and the first and last other added token.

        Placeholders for images, video and audio are left out.
        """
        text = self.config.get("text_config") or self.config
        rows = len(self.tokenizer) if self.adapters else text.get("vocab_size", 0)
        classes: dict[str, list[str]] = {"special tokens": [], "added tokens": []}
        for number, token in sorted(self.tokenizer.added_tokens_decoder.items()):
            if number < rows and token.content.strip() and not _MEDIA_TOKEN.search(token.content):
                classes["special tokens" if token.special else "added tokens"].append(token.content)
        return {name: [*dict.fromkeys(one[:1] + one[-1:])] for name, one in classes.items()}

    def own_folder(self) -> Path:
        """Download the base model's weights if needed, and return their unrepaired folder."""
        source, weights = self._own_base
        source.fetch(weights)
        return source.folder

    def modules_folder(self) -> Path:
        """Return the folder whose modules.json says how the model pools, with its modules' weights.

        That is the served adapter's folder if it has such a file, else the base model's.
        """
        for source in reversed(self.adapters):
            if "modules.json" in source.listing:
                source.fetch(sentence_modules.weight_files(source.listing))
                return source.folder
        return self.own_folder()

    def load(self, auto_class: str | None = None) -> Any:
        """Load the model with its adapters, on the GPU if there is one.

        The repaired copy is used only if the model's own files do not load completely.
        """
        import peft

        repaired = self._base.repair_key != self._own_base[0].repair_key
        try:
            model, info = self._load(self.own_folder(), auto_class)
        except Exception as error:  # transformers reports unloadable files with any error type.
            if not repaired:
                raise
            if not isinstance(error, StartupError):
                reraise_if_ours(error)
            model, info = None, {"missing_keys": ["all"]}
        if repaired and any(info.values()):
            del model
            self.notes.append("The reference reads the repaired copy: the files do not load whole.")
            self._base.fetch(self._weights)
            model, info = self._load(self._base.folder, auto_class)
        missing = [name for name in info["missing_keys"] if "pooler." not in name]
        if missing and not self.adapters:
            names = check_result.list_a_few(sorted(missing))
            raise ModelError(f"The weights lack {names}.", "Save them again.")
        for source in self.adapters:
            model = model.merge_and_unload() if isinstance(model, peft.PeftModel) else model
            source.fetch(files.adapter_weights(source.listing))
            if source.repair_key not in self._original_adapter_keys:
                note = "The reference reads the repaired adapter: peft would skip tensors."
                self.notes.append(note)
            merge.resize_embeddings(model, self._shapes(source))
            model = peft.PeftModel.from_pretrained(model, str(source.folder))
        return model.eval()

    def _load(self, folder: Path, auto_class: str | None) -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        config = files.read_json(folder / "config.json")
        name = auto_class or (config.get("architectures") or [""])[0]
        options: dict[str, Any] = {"dtype": self._dtype, "output_loading_info": True}
        # Newer releases of transformers would otherwise download kernels from the Hub.
        options["use_kernels"] = False
        options |= {"device_map": "auto"} if torch.cuda.is_available() else {}
        if self.adapters:
            task = merge.auto_class(self.adapters[0].json("adapter_config.json"))
            name = task or name
            options |= merge.head_options(self._shapes(self.adapters[0])) if task else {}
        loader = getattr(transformers, name, transformers.AutoModelForCausalLM)
        with merge.without_adapter(folder) as alone:
            return loader.from_pretrained(alone, **options, **self._trust)  # type: ignore[no-any-return]

    def _shapes(self, adapter: Source) -> dict[str, Any]:
        found = headers.read(adapter, files.adapter_weights(adapter.listing))
        return {name: header.shape for name, header in found.items()}


def _find_own_files(settings: Settings) -> ModelFiles:
    """Locate the model's files, ignoring the settings that change what is served.

    TOKENIZER is used only if the model has no usable tokenizer of its own.
    """
    plain = {"engine": {"load_format": "hf"}, "repair_model": True, "tensor_checks": "warn"}
    try:
        return find_model(settings.model_copy(update=plain | {"tokenizer": None}))
    except ModelError:
        return find_model(settings.model_copy(update=plain))
