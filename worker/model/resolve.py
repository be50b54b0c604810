"""Turn settings into a `Model`, in two steps.

`find_model` uses only the configs, tokenizer files and code. `ModelFiles.check_tensors` then checks
and fetches the weights.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from worker import record
from worker.config.values import LoraModule
from worker.errors import HostError, ModelError, SettingsError
from worker.host import hardware
from worker.model import adapter_files, checks, contradictions, llama_shaped
from worker.settings import Settings
from worker.sizing.shape import Shape
from worker.sizing.weight_sizes import Weights
from worker.storage import adapter_source, cache, files, locations
from worker.storage.source import Source
from worker.tokenization import chat_template, tokenizer_files
from worker.weights import (
    adapter,
    check_result,
    merge,
    model_json,
    repair,
    tensor_checks,
    weight_files,
)
from worker.weights.adapter import Adapter
from worker.weights.tensor_checks import DryLoadRequest, TensorChecker

NO_LORA_LAYERS = "layers without LoRA in vLLM"  # A reason to merge an adapter, for `merged_for`.


@dataclass(frozen=True)
class Model:
    """The local folders and the facts that are needed to serve a model."""

    name: str
    folder: Path
    tokenizer: Path
    config: dict[str, Any]
    weights: files.Listing
    revision: str | None
    pipeline_tag: str | None
    base_name: str | None = None  # The base model's name, if the served model is an adapter.
    # The reasons why the adapter in MODEL_NAME is merged into its base model. If that adapter needs
    # no merge, it is `adapters[0]`.
    merged_for: tuple[str, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    # The served adapter's template file, if the adapter has no tokenizer of its own.
    chat_template: Path | None = None
    has_weights: bool = False
    # What is still to be checked by a dry load, which builds vLLM's model without data.
    question: DryLoadRequest | None = None
    # The weights' sizes. They are read only on a worker that has GPUs.
    sizes: Weights | None = None
    own_folder: Path | None = None  # The adapter's or model's files that MODEL_NAME names.
    # Changes whenever the served files do. It is set only if there is a training record to replay.
    identity: str = ""
    has_own_tokenizer: bool = True  # False for an adapter that uses the tokenizer of its base.

    @property
    def adapter_config(self) -> dict[str, Any]:
        """The served adapter's adapter_config.json, or {} if the served model is no adapter."""
        folder = self.base_name and self.own_folder
        return files.read_json(folder / "adapter_config.json") if folder else {}

    @property
    def record_path(self) -> Path | None:
        """The served model's training record, if it has one. An adapter never takes its base's."""
        path = self.own_folder and self.own_folder / record.FILE
        return path if path and path.is_file() else None

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @property
    def served_by_lora(self) -> bool:
        return bool(self.base_name) and not self.merged_for


def find_model(settings: Settings, *, refresh: bool = False, must_merge: str = "") -> "ModelFiles":
    """Locate the model, its adapters and its tokenizer, and check everything but the tensors.

    `refresh` asks the Hub for a newer commit. `must_merge` is a reason to merge the adapter.
    """
    served_adapter, base = adapter.locate_model(settings, refresh=refresh)
    named = served_adapter or base
    find = functools.partial(locations.locate, settings, refresh=refresh)
    variable = settings.variable("lora_modules")
    beside = [(one, find(one.path, one.revision, variable)) for one in settings.lora_modules]
    adapters = [*filter(None, [served_adapter]), *(source for _, source in beside)]
    is_rewritten = llama_shaped.convert(settings, base, adapters)
    contradictions.repair_configs(settings, base, served_adapter)
    config = checks.model_config(base, settings)
    weights = weight_files.weight_names(base, settings)
    tokenizer = _locate_tokenizer(settings, base, served_adapter, config, refresh)
    checks.tokenizer_files(tokenizer, settings)
    sizes = Weights.read(base, weights, Shape(config)) if hardware.gpus(settings) else None
    must_merge = must_merge or ("MERGE_ADAPTER set" if settings.merge_adapter else "")
    found = ModelFiles(
        settings, named, served_adapter, base, beside, tokenizer, config, weights, sizes, must_merge
    )
    found.model, found.is_rewritten = found._describe(), is_rewritten
    has_own_defaults = "generation_config.json" in named.listing
    contradictions.warn(settings, named if has_own_defaults else base, config, tokenizer.folder)
    for source in adapters:
        adapter_files.warn_of_further_weights(source)
    for _, source in beside:
        adapter.warn_of_own_template(source, tokenizer.folder)
        adapter_files.warn_if_shared(source, base, config, tokenizer.folder)
    return found


@dataclass
class ModelFiles:
    """The sources of a model whose config and tokenizer files have passed the checks."""

    settings: Settings
    named: Source  # What MODEL_NAME names: `adapter` if that is set, else `base`.
    adapter: Source | None
    base: Source
    beside: list[tuple[LoraModule, Source]]  # The adapters in LORA_MODULES.
    tokenizer: Source
    config: dict[str, Any]
    weights: list[str]  # The names of the base model's weight files.
    _sizes: Weights | None
    _must_merge: str
    # The model as it is known before its tensors are checked or its weights are fetched.
    model: Model = field(init=False)
    is_rewritten: bool = field(init=False, default=False)  # Whether it is served as a Llama.

    def check_tensors(self, *, fetch: bool = True) -> Model:
        """Check every tensor, apply the repairs, and return the model.

        With `fetch`, the weights are also downloaded and, if needed, merged. Without `fetch`, no
        engine will load the weights, so the returned model always requests a dry load.
        """
        if self.settings.lora_source:
            adapter_source.of(self.settings).check()
        adapters = self.adapters()
        tensors = TensorChecker(self.settings, self.base, self.weights, may_fetch=fetch)
        pool, downloads = ThreadPoolExecutor(1), []

        def download_meanwhile() -> None:
            # The base's weights are not needed if the merged model is already in the cache.
            if fetch and not self.model.merged_for:
                downloads.append(pool.submit(replace(self.base).fetch, self.weights))

        for source in adapters if fetch else ():
            source.fetch(files.adapter_weights(source.listing))
        tensors.check_model(download_meanwhile)
        for source in adapters:
            tensors.check_adapter(source, alone=source is self.adapter)
        for download in downloads:
            download.result()
        pool.shutdown()
        self.weights = tensors.weights
        if tensors.verdict.config:
            self.config = checks.model_config(self.base, self.settings)

        key = tensors.key(adapters, bool(self.adapter), self.model.merged_for)
        dry_load = check_result.stored(self.settings, key)
        if dry_load and dry_load.needs_merge:
            self._must_merge = self._must_merge or NO_LORA_LAYERS
        for source in () if fetch else adapters:
            with contextlib.suppress(HostError):
                tensors.adapter_names(source)
        model = self.fetch() if fetch else self._describe()
        tensors.check_values(model.folder, list(model.weights))
        if self.adapter and model.merged_for and not fetch:
            model = replace(model, folder=self._as_if_merged(self.adapter))
        if any(record.FILE in one.listing for one in (self.named, *adapters)):
            model = replace(model, identity=cache.digest(key, repair.identity(self.tokenizer, [])))
        if dry_load and fetch:
            tensor_checks.warn_if_inconclusive(model.name, dry_load)
            return model
        by_lora = adapters[1:] if model.merged_for else adapters
        loads = not fetch or bool(tensors.verdict.doubt and not model.merged_for)
        request = tensors.dry_load_request(key, by_lora, model.config, loads=loads)
        return replace(model, question=request)

    def fetch(self) -> Model:
        """Download the weights, merge the served adapter if needed, and return the model."""
        for source in self.adapters():
            source.fetch(files.adapter_weights(source.listing))
        model = self._describe()  # The adapters' tensor names may add a reason to merge.
        if self.adapter and model.merged_for:
            dtype = hardware.dtype(self.settings, self.config)
            folder = merge.merged(self.settings, self.adapter, self.base, dtype)
            listing, config = files.listing(folder), files.read_json(folder / "config.json")
            weights = {name: listing[name] for name in files.weights(folder, listing)}
            return replace(model, folder=folder, has_weights=True, config=config, weights=weights)
        self.base.fetch(self.weights)
        for name in self.weights:
            weight_files.weight_file(self.base.folder / name)
        return replace(model, folder=self.base.folder, has_weights=True)

    def adapters(self) -> list[Source]:
        """Return the served adapter, if there is one, followed by those in LORA_MODULES."""
        return [*filter(None, [self.adapter]), *(source for _, source in self.beside)]

    def _as_if_merged(self, source: Source) -> Path:
        """Return a folder that says how the merged model will pool, for `check`."""
        if "modules.json" not in source.listing:
            return self.base.folder
        paths = merge.small_files(source, self.base) | {
            "config.json": self.base.folder / "config.json"
        }
        return cache.overlay(self.settings, {name: paths[name].read_bytes() for name in paths})

    def _describe(self) -> Model:
        """Return the `Model` for the files fetched so far, and decide whether to merge the
        adapter."""
        adapters, reasons, template = [], [], None
        names = self.settings.served_names
        if self.adapter:
            reasons = adapter.reasons_to_merge(self.adapter, self.base.folder, alone=True)
            # Further adapters are meant to apply on top of the served adapter.
            if (self.beside or self.settings.lora_source) and not reasons:
                reasons = [f"further adapters in LORA_{'MODULES' if self.beside else 'SOURCE'}"]
            reasons = reasons or ([self._must_merge] if self._must_merge else [])
            if reasons and (quantization := model_json.quantization_of(self.config)):
                raise ModelError(
                    f"{self.adapter.name} has {', '.join(reasons)}, so it must be merged, but its "
                    f"base {self.base.name} is quantized ({quantization}).",
                    "Set BASE_MODEL to the unquantized model.",
                )
            if not reasons:
                rank = adapter.rank_of(adapter.config_of(self.adapter))
                adapters.append(Adapter(names[0], self.adapter.folder, rank))
            if self.tokenizer is self.base and (own := chat_template.find(self.adapter.folder)):
                template = own.file
        for module, source in self.beside:
            if module.name in names:
                raise SettingsError(
                    f"The adapter name {module.name} in {source.variable} is the model's own.",
                    "Give the adapter another name.",
                )
            adapter.require_plain(source, self.tokenizer.folder, self.settings)
            rank = adapter.rank_of(adapter.config_of(source))
            adapters.append(Adapter(module.name, source.folder, rank, module.is_3d_lora_weight))
        return Model(
            name=self.settings.model,
            folder=self.base.folder,
            tokenizer=self.tokenizer.folder,
            config=self.config,
            weights={name: self.base.listing[name] for name in self.weights},
            revision=self.named.revision,
            pipeline_tag=self.named.pipeline_tag,
            base_name=self.base.name if self.adapter else None,
            merged_for=tuple(reasons),
            adapters=tuple(adapters),
            chat_template=template,
            sizes=self._sizes,
            own_folder=self.named.folder,
            has_own_tokenizer=not (self.adapter and self.tokenizer is self.base),
        )


def _locate_tokenizer(
    settings: Settings, base: Source, own: Source | None, config: dict[str, Any], refresh: bool
) -> Source:
    """Return the source of the tokenizer: TOKENIZER if set, else the adapter, else the base model.

    `own` is the served adapter, if there is one.
    """
    find = functools.partial(locations.locate, settings, refresh=refresh, tokenizer_only=True)
    name = settings.tokenizer or settings.model
    if name != settings.model or settings.tokenizer_revision not in (None, settings.revision):
        return find(name, settings.tokenizer_revision, settings.variable("tokenizer"))
    if verifier := (config.get("speculators_config") or {}).get("verifier"):
        # A speculator is a draft model. vLLM serves one by loading its verifier, the model that it
        # was made for.
        return find(verifier["name_or_path"], None, f"the verifier of {base.name}")
    if not own:
        return base
    if files.has_tokenizer(own.listing) or tokenizer_files.custom_tokenizer(own.folder):
        return own
    if not {"tokenizer_config.json", "added_tokens.json"} & own.listing.keys():
        return base
    # The adapter has a tokenizer's settings but no vocabulary, so combine the two folders.
    paths = {name: one.folder / name for one in (base, own) for name in files.small(one.listing)}
    names = [name for name in paths if "/" not in name and name != "adapter_config.json"]
    contents = {name: paths[name].read_bytes() for name in names}
    # The base model's template file would take precedence over the adapter's template.
    if chat_template.find(own.folder):
        for name in {chat_template.FILE, chat_template.PROCESSORS_FILE} - own.listing.keys():
            contents.pop(name, None)
    folder = cache.overlay(settings, contents)
    return Source(own.name, own.variable, folder, files.listing(folder))
