"""The model as its own files describe it, through transformers and peft.

It takes only the dtype and the trust from the settings. Where the files have a fault that hides
how the model was trained, it reads them as the repair does, and says so in `notes`.
"""

import dataclasses
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from worker.errors import ModelError
from worker.log import logger
from worker.model.resolve import ModelFiles, find_model
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.tokenization import chat_template, role_tokens, tokenizer_checks, turns
from worker.tokenization.old_code import replacement
from worker.verify.probes import Messages
from worker.weights import check_result, headers, merge

_MEDIA_TOKEN = re.compile(r"image|video|audio|vision|img", re.IGNORECASE)


class Reference:
    """One served name: the model, or the adapter of this name in LORA_MODULES."""

    def __init__(self, settings: Settings, dtype: Any, adapter: str | None = None) -> None:
        self.notes: list[str] = []
        self._settings = settings
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self._dtype, self._given_template = dtype, settings.chat_template
        logger.disabled = True  # The start has said all this, or was told to repair nothing.
        try:
            plan = _own_plan(settings)
            is_rewritten = bool(plan.base.repair_key)  # No repair has been made yet.
            self._own_adapters = {one.repair_key for one in plan.adapters()}
            self._own_base = dataclasses.replace(plan.base), plan.weights
            self._tokenizer_folder = plan.tokenizer.folder
            self._template_folders = [one.folder for one in (plan.adapter, plan.tokenizer) if one]
            plan.check_tensors(fetch=False)
        finally:
            logger.disabled = False
        if is_rewritten:
            self.notes.append(
                "The reference is the model rewritten as a Llama, because its own code needs an "
                "older transformers. The rewriting itself is not verified."
            )
        self._base, self._weights = plan.base, plan.weights
        beside = [source for module, source in plan.beside if module.name == adapter]
        self.adapters: list[Source] = [*filter(None, [plan.adapter]), *beside]
        self.config = plan.config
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
        if tokenizer_checks.is_mislabelled(loaded, folder):
            self.notes.append("The reference reads tokenizer.json: the declared class loses text.")
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return loaded

    @cached_property
    def template(self) -> str | None:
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
        """The ids of the role tokens, if they are all that there is of a template."""
        has_template = self._own_template() or self._given_template
        return [] if has_template else role_tokens.find(self._base.folder, self.tokenizer)

    def _own_template(self) -> str | None:
        for folder in self._template_folders:
            found = chat_template.find(folder)
            text = found.text if found else None
            if not (found and found.file):  # A processor may keep it in a file of its own.
                text = files.read_json(folder / chat_template.PROCESSORS_FILE).get(
                    "chat_template", text
                )
            if isinstance(text, list):
                text = {one["name"]: one["template"] for one in text}.get("default")
            if text:
                return str(text)
        return None

    @property
    def start_text(self) -> str:
        return str(self.tokenizer.decode(turns.added_around(self.tokenizer)[0]))

    def prompt_ids(self, prompt: str | Messages) -> list[int]:
        """One start token, and no end token for a model that is to go on."""
        if isinstance(prompt, str):
            start, end = turns.added_around(self.tokenizer)
            start = [] if prompt.startswith(self.start_text) else start
            end = [] if turns.ends_prompts(self.tokenizer) else end
            return [*start, *self.tokenizer.encode(prompt, add_special_tokens=False), *end]
        if not self.template:
            raise ModelError("The model has no chat template.", "Set CHAT_TEMPLATE.")
        if self._roles:
            return role_tokens.prompt_ids(self.tokenizer, self._roles, prompt)
        if self.config.get("vision_config"):  # Its processor gives the template parts.
            prompt = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in prompt]
        text = self.tokenizer.apply_chat_template(
            prompt, chat_template=self.template, add_generation_prompt=True, tokenize=False
        )
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def ends(self, *, chat: bool) -> set[int]:
        """The tokens at which an answer is over."""
        listed = (self.generation_config or self.config).get("eos_token_id")
        ends = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        ends += [turns.turn_end(self.tokenizer, self.template)] if chat and self.template else []
        return {end for end in ends if isinstance(end, int)}

    def added_tokens(self) -> dict[str, list[str]]:
        """The first and last of each class, but no placeholder for media."""
        text = self.config.get("text_config") or self.config
        rows = len(self.tokenizer) if self.adapters else text.get("vocab_size", 0)
        classes: dict[str, list[str]] = {"special tokens": [], "added tokens": []}
        for number, token in sorted(self.tokenizer.added_tokens_decoder.items()):
            if number < rows and token.content.strip() and not _MEDIA_TOKEN.search(token.content):
                classes["special tokens" if token.special else "added tokens"].append(token.content)
        return {name: [*dict.fromkeys(one[:1] + one[-1:])] for name, one in classes.items()}

    def own_folder(self) -> Path:
        source, weights = self._own_base
        source.fetch(weights)
        return source.folder

    def load(self, auto_class: str | None = None) -> Any:
        """The model with its adapters, on the GPU if there is one."""
        import peft

        repaired = self._base.repair_key != self._own_base[0].repair_key
        try:
            model, info = self._load(self.own_folder(), auto_class)
        except Exception:
            if not repaired:
                raise
            model, info = None, {"missing_keys": ["all"]}
        if repaired and any(info.values()):
            del model
            self.notes.append("The reference reads the repaired copy: the files do not load whole.")
            self._base.fetch(self._weights)
            model, info = self._load(self._base.folder, auto_class)
        missing = [name for name in info["missing_keys"] if "pooler." not in name]
        if missing and not self.adapters:
            raise ModelError(
                f"The weights lack {check_result.list_a_few(sorted(missing))}.", "Save them again."
            )
        for source in self.adapters:
            model = model.merge_and_unload() if isinstance(model, peft.PeftModel) else model
            source.fetch(files.adapter_weights(source.listing))
            if source.repair_key not in self._own_adapters:
                self.notes.append(
                    "The reference reads the repaired adapter: peft would skip tensors."
                )
            merge.resize_embeddings(model, self._shapes(source))
            model = peft.PeftModel.from_pretrained(model, str(source.folder))
        return model.eval()

    def _load(self, folder: Path, auto_class: str | None) -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        config = files.read_json(folder / "config.json")
        name = auto_class or (config.get("architectures") or [""])[0]
        options: dict[str, Any] = {"dtype": self._dtype, "output_loading_info": True}
        options["use_kernels"] = False  # Newer releases would fetch them from the Hub.
        options |= {"device_map": "auto"} if torch.cuda.is_available() else {}
        if self.adapters:
            task = merge.auto_class(self.adapters[0].json("adapter_config.json"))
            name = task or name
            options |= merge.head_options(self._shapes(self.adapters[0])) if task else {}
        loader = getattr(transformers, name, transformers.AutoModelForCausalLM)
        return loader.from_pretrained(folder, **options, **self._trust)  # type: ignore[no-any-return]

    def _shapes(self, adapter: Source) -> dict[str, Any]:
        found = headers.read(adapter, files.adapter_weights(adapter.listing))
        return {name: header.shape for name, header in found.items()}


def _own_plan(settings: Settings) -> ModelFiles:
    """Without the settings that change what is served. TOKENIZER counts if the model has none."""
    plain = {"engine": {"load_format": "hf"}, "repair_model": True, "tensor_checks": "warn"}
    try:
        return find_model(settings.model_copy(update=plain | {"tokenizer": None}))
    except ModelError:
        return find_model(settings.model_copy(update=plain))
