"""From settings to a `Model`: first from the small files alone, then with the weights."""

import contextlib
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.errors import HostError, ModelError, SettingsError
from worker.host import hardware
from worker.log import logger
from worker.model import adapter, cache, chat_template, checks, files, llama_shaped, merge
from worker.model.adapter import Adapter
from worker.model.sizing.shape import Shape
from worker.model.sizing.weights import Weights
from worker.model.sources import archive, hub, hub_address, s3
from worker.model.sources.source import Source
from worker.model.tensors import review, verdict
from worker.model.tensors.review import Question
from worker.settings import Settings

NO_LORA_LAYERS = "layers without LoRA in vLLM"


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    tokenizer: Path
    config: dict[str, Any]
    weights: files.Listing
    revision: str | None
    pipeline_tag: str | None
    base_name: str | None = None  # Set when the model is an adapter.
    merged_for: tuple[str, ...] = ()  # Why that adapter is merged; else it is `adapters[0]`.
    adapters: tuple[Adapter, ...] = ()
    chat_template: Path | None = None  # The adapter's, when it has no tokenizer to hold it.
    has_weights: bool = False
    question: Question | None = None  # What `Plan.review` has left for vLLM's model to answer.
    sizes: Weights | None = None  # From the headers; read only where there is a GPU to fit.

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @property
    def served_by_lora(self) -> bool:
        return bool(self.base_name) and not self.merged_for


def locate(
    settings: Settings, name: str, revision: str | None, variable: str, **hub_options: bool
) -> Source:
    """Classify a name and make its small files local."""
    path = Path(name).expanduser()
    if name.startswith("s3://"):
        return s3.Location(settings, name, variable).open()
    if not path.exists() and settings.model_dir.is_dir():  # As LMI reads `model_id`.
        inside = (
            folder / path for folder in (files.unwrapped(settings.model_dir), settings.model_dir)
        )
        path = next(filter(Path.exists, inside), path)
    if path.is_dir():
        path = files.unwrapped(path.absolute())
        return Source(name, variable, path, files.listing(path))
    if path.is_file() and name.endswith(archive.SUFFIXES):
        return archive.from_file(settings, name, variable, path)
    if not path.exists() and (address := hub_address.parse(name, revision, variable)):
        return hub.Repository(settings, *address, variable).open(**hub_options)
    problem = "is a file" if path.is_file() else "is not a folder in this container"
    raise ModelError(
        f"{name} ({variable}) {problem}.",
        "Give a Hub id (owner/name), a mounted folder, an s3:// prefix or a .tar.gz."
        + (" vLLM does not load GGUF." if name.endswith(".gguf") else ""),
    )


class Plan:
    """A model whose small files have passed the checks. `fetch` gets its weights."""

    def __init__(self, settings: Settings, *, refresh: bool = False, must_merge: str = "") -> None:
        if not settings.model:
            raise SettingsError(
                "No model is set.",
                "Set MODEL_NAME (or HF_MODEL_ID) to a Hub id, a folder or an s3:// address.",
            )
        self.settings = settings
        self._refresh = refresh
        self._must_merge = must_merge or ("MERGE_ADAPTER set" if settings.merge_adapter else "")
        self.named = self._locate(settings.model, settings.revision, settings.variable("model"))
        self.adapter = self.named if self._serves_adapter() else None
        self.base = self._locate_base() if self.adapter else self.named
        self.beside = [
            (module, self._locate(module.path, module.revision, settings.variable("lora_modules")))
            for module in settings.lora_modules
        ]
        llama_shaped.convert(settings, self.base, self.adapters())
        self.config = checks.model_config(self.base, settings)
        self.weights = checks.weight_names(self.base, settings)
        self.tokenizer = self._locate_tokenizer()
        checks.tokenizer_files(self.tokenizer, settings)
        self.model = self._describe()
        for _, source in self.beside:
            adapter.warn_of_own_template(source, self.tokenizer.folder)

    def review(self, *, fetch: bool = True) -> Model:
        """Account for every tensor, make the repairs, and `fetch` the weights.

        Without `fetch` no start will show what vLLM makes of them, so it is always asked.
        """
        adapters = self.adapters()
        tensors = review.Review(self.settings, self.base, self.weights, may_fetch=fetch)
        pool, downloads = ThreadPoolExecutor(1), []

        def download_meanwhile() -> None:
            if fetch and not self.model.merged_for:  # A merge may be in the cache already.
                downloads.append(pool.submit(dataclasses.replace(self.base).fetch, self.weights))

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
        answer = verdict.stored(self.settings, key)
        if answer and answer.needs_merge:
            self._must_merge = self._must_merge or NO_LORA_LAYERS
        for source in () if fetch else adapters:
            with contextlib.suppress(HostError):
                tensors.adapter_names(source)
        model = self.fetch() if fetch else self._describe()
        if answer and fetch:
            review.tell_of_doubt(model.name, answer)
            return model
        by_lora = adapters[1:] if model.merged_for else adapters
        loads = not fetch or bool(tensors.verdict.doubt and not model.merged_for)
        question = tensors.question(key, by_lora, model.config, loads=loads)
        return dataclasses.replace(model, question=question)

    def fetch(self) -> Model:
        for source in self.adapters():
            source.fetch(files.adapter_weights(source.listing))
        model = self._describe()  # The adapters' tensors can now be seen too.
        if self.adapter and model.merged_for:
            dtype = hardware.dtype(self.settings, self.config)
            folder = merge.merged(self.settings, self.adapter, self.base, dtype)
            listing = files.listing(folder)
            return dataclasses.replace(
                model,
                folder=folder,
                has_weights=True,
                config=files.read_json(folder / "config.json"),
                weights={name: listing[name] for name in files.weights(folder, listing)},
            )
        self.base.fetch(self.weights)
        for name in self.weights:
            checks.weight_file(self.base.folder / name)
        return dataclasses.replace(model, folder=self.base.folder, has_weights=True)

    def adapters(self) -> list[Source]:
        return list(filter(None, [self.adapter, *(source for _, source in self.beside)]))

    def _locate(self, name: str, revision: str | None, variable: str, **options: bool) -> Source:
        return locate(self.settings, name, revision, variable, refresh=self._refresh, **options)

    def _serves_adapter(self) -> bool:
        named, settings = self.named, self.settings
        if not adapter.is_adapter(named):
            if settings.base_model:
                logger.warning("BASE_MODEL has no effect: %s is not an adapter.", named.name)
            return False
        whole = "config.json" in named.listing and files.weights(named.folder, named.listing)
        if whole and not (settings.base_model or settings.merge_adapter):
            logger.warning(
                "%s holds a whole model and an adapter; serving the whole model. Set BASE_MODEL "
                "to serve the adapter.",
                named.name,
            )
            return False
        return True

    def _locate_base(self) -> Source:
        settings = self.settings
        config = adapter.config_of(self.named)
        if settings.base_model:
            return self._locate(settings.base_model, settings.base_model_revision, "BASE_MODEL")
        remedy = "Set BASE_MODEL to a copy of the model that the adapter was trained on."
        if not (name := config.get("base_model_name_or_path")):
            raise ModelError(f"The adapter {self.named.name} does not name its base.", remedy)
        revision = settings.base_model_revision or config.get("revision")
        try:
            return self._locate(name, revision, f"the base of {self.named.name}")
        except ModelError as error:
            raise ModelError(error.cause, f"{error.remedy} Or: {remedy}") from None

    def _locate_tokenizer(self) -> Source:
        settings = self.settings
        name = settings.tokenizer or settings.model
        if name != settings.model or settings.tokenizer_revision not in (None, settings.revision):
            variable = settings.variable("tokenizer")
            return self._locate(name, settings.tokenizer_revision, variable, tokenizer_only=True)
        if verifier := (self.config.get("speculators_config") or {}).get("verifier"):
            # vLLM serves a speculator by loading the model that it was made for.
            variable = f"the verifier of {self.base.name}"
            return self._locate(verifier["name_or_path"], None, variable, tokenizer_only=True)
        if not self.adapter:
            return self.base
        if files.has_tokenizer(self.adapter.listing) or checks.custom_tokenizer(self.named.folder):
            return self.adapter
        if not {"tokenizer_config.json", "added_tokens.json"} & self.adapter.listing.keys():
            return self.base
        # The adapter has a tokenizer's settings but not its vocabulary.
        contents = {
            name: (source.folder / name).read_bytes()
            for source in (self.base, self.adapter)
            for name in files.small(source.listing)
            if "/" not in name and name != "adapter_config.json"
        }
        if chat_template.find(self.adapter.folder):  # The base's file would win over it.
            for name in {
                chat_template.FILE,
                chat_template.PROCESSORS_FILE,
            } - self.adapter.listing.keys():
                contents.pop(name, None)
        folder = cache.overlay(settings, contents)
        return Source(self.adapter.name, self.adapter.variable, folder, files.listing(folder))

    @functools.cached_property
    def _sizes(self) -> Weights | None:
        if not hardware.gpus(self.settings):
            return None
        return Weights.read(self.base, self.weights, Shape(self.config))

    def _describe(self) -> Model:
        adapters, reasons, template = [], [], None
        names = self.settings.served_model_name or (self.settings.model,)
        if self.adapter:
            reasons = adapter.reasons_to_merge(self.adapter, self.base.folder, alone=True)
            if self.beside and not reasons:  # The others are meant to apply on top of it.
                reasons = ["further adapters in LORA_MODULES"]
            reasons = reasons or list(filter(None, [self._must_merge]))
            if reasons and (quantization := checks.quantization_of(self.config)):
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
        )
