"""Check the tensors of a model and its adapters, cache the results, and apply the repairs."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worker.errors import HostError
from worker.log import logger
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.weights import check_result, headers, model_json, repair, sentence_modules, value_checks
from worker.weights.adapter_check import AdapterTensors
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.model_check import ModelTensors, has_own_code

# The values of LOAD_FORMAT whose files hold ordinary named tensors.
_PLAIN_FORMATS = """auto hf safetensors pt npcache mistral fastsafetensors instanttensor
    runai_streamer bitsandbytes""".split()


@dataclass(frozen=True)
class DryLoadRequest:
    """What remains to be checked by a dry load, which builds vLLM's own model without data."""

    key: str  # The cache key under which to store the result.
    found: headers.Headers  # The model's tensors. Empty if they need not be loaded.
    doubt: str  # Why the check with transformers was inconclusive, if it was.
    fault: str  # The mismatch that transformers found, if any.
    # The names of each adapter's tensors.
    adapters: dict[str, list[str]] = field(default_factory=dict)
    # Whether to check that vLLM's class has an output head separate from the embeddings.
    untied: bool = False
    lists_lora_layers: bool = False  # Whether the result is to say which layers LoRA can adapt.


class TensorChecker:
    """Checks a base model and its adapters. A source that needs a repair is changed in place.

    With `may_fetch`, a file is downloaded if its headers cannot be read remotely.
    """

    def __init__(
        self, settings: Settings, base: Source, weights: list[str], *, may_fetch: bool = True
    ) -> None:
        self.weights = weights
        self.verdict = CheckResult()  # The result of `check_model`.
        self._settings, self._base, self._may_fetch = settings, base, may_fetch
        self._found: dict[object, headers.Headers] = {}
        # Other load formats do not use ordinary weight files, and the weights of a speculator (a
        # draft model) are not those of the served model.
        plain = settings.engine.get("load_format", "auto") in _PLAIN_FORMATS
        is_speculator = "speculators_config" in base.json("config.json")
        self.applies = plain and bool(weights) and not is_speculator

    def check_model(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Check the base model and repair it if needed.

        `meanwhile` is called before the slow part of the check, so that a download can run during
        it. It is not called if a stored result is used.
        """
        if not self.applies:
            return
        self._warn_of_two_formats()
        base = self._base
        variant = ["as encoder"] if self._only_encoder() else []
        key = check_result.key(self._settings, repair.identity(base, self.weights), *variant)
        self.verdict = self._cached(key, base.name, lambda: self._check_base(meanwhile))
        if self.verdict.repairs:
            kept = [name for name in self.weights if name not in self.verdict.leftovers]
            self.weights = self._repair(base, kept, self.verdict, "config.json")

    def check_adapter(self, source: Source, *, alone: bool) -> None:
        """Check an adapter and repair it if needed. `alone` means that it is the served model."""
        settings, base, weights = self._settings, self._base, files.adapter_weights(source.listing)

        def check() -> CheckResult:
            value_checks.require_finite_pickle(source, weights)
            config = model_json.with_overrides(base.json("config.json"), settings.engine)
            own = source.json("adapter_config.json")
            adapter = AdapterTensors(source.name, own, self.read(source, weights), base.name)
            # Read the base model's tensors only to learn a multimodal model's layer names, or to
            # find the head for a task other than text generation.
            needs_base = "text_config" in config or own.get("task_type") != "CAUSAL_LM"
            stored = self.read(base, self._main()) if self.applies and needs_base else {}
            own_code = self.applies and has_own_code(config)
            doubt = self._check_base(lambda: None).doubt if own_code else ""
            return adapter.check(config, stored, doubt, alone=alone, repair=settings.repair_model)

        identities = repair.identity(source, weights), repair.identity(base, self.weights)
        result = self._cached(check_result.key(settings, identities, alone), source.name, check)
        with self._refusing():
            value_checks.require_finite_adapter(source)
        if why := result.doubt:
            logger.warning("Cannot tell whether %s has its base's shapes: %s.", source.name, why)
        if result.repairs:
            self._repair(source, weights, result, "adapter_config.json")

    def check_values(self, folder: Path, weights: list[str]) -> None:
        """Refuse a model whose `weights` in `folder` are full of NaN, if they are on disk."""
        with self._refusing():
            served = Source(self._base.name, self._base.variable, folder, {})
            value_checks.require_sample_without_nan(served, weights)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Raise a mismatch in the block with its remedies, or log it with TENSOR_CHECKS=warn."""
        try:
            yield
        except TensorMismatchError as error:
            check_result.refuse(self._settings, error.cause, error.remedy)

    def key(self, adapters: Sequence[Source], *roles: object) -> str:
        """Return the cache key for checking the model and `adapters` in vLLM without data.

        `roles` are further parts of the key, which say how the adapters are served.
        """
        parts = [repair.identity(one, files.adapter_weights(one.listing)) for one in adapters]
        base = repair.identity(self._base, self.weights)
        return check_result.key(self._settings, "vLLM", base, parts, roles)

    def dry_load_request(
        self, key: str, adapters: Sequence[Source], config: dict[str, Any], *, loads: bool
    ) -> DryLoadRequest | None:
        """Return what a dry load in vLLM still has to check, or None if there is nothing.

        `config` is that of the served model. With `loads`, the dry load also checks that vLLM
        accepts the base model's tensors.
        """
        main = self._main()
        beside = [n for n in self.weights if "/" not in n and n.endswith(".safetensors")]
        top = [name for name in self.weights if name in main or name in beside]
        try:
            found = self.read(self._base, top) if loads and self.applies else {}
            names = {one.name: self.adapter_names(one) for one in adapters}
        except HostError:  # The earlier checks have already warned that the headers are unreadable.
            return None
        doubt, fault = (self.verdict.doubt, self.verdict.fault) if found else ("", "")
        untied = self.verdict.usually_tied and config.get("tie_word_embeddings") is False
        request = DryLoadRequest(key, found, doubt, fault, names, untied)
        return request if found or names or untied else None

    def adapter_names(self, source: Source) -> list[str]:
        """Return the names of an adapter's tensors, and keep their headers on `source`.

        `adapter.reasons_to_merge` can then see the names even if the file has not been downloaded.
        """
        found = self.read(source, files.adapter_weights(source.listing))
        source.read_headers = lambda _: found
        return list(found)

    def read(self, source: Source, names: Sequence[str]) -> headers.Headers:
        """Return the headers in the files `names`, reading them only once."""
        key = source.name, source.repair_key, *names
        if key not in self._found:
            try:
                self._found[key] = headers.read(source, names)
            except HostError:
                if not self._may_fetch:
                    raise
                source.fetch(names)
                self._found[key] = headers.read(source, names)
        return self._found[key]

    def _only_encoder(self) -> bool:
        """Whether the model is a `BertForMaskedLM` that is to embed texts.

        vLLM's class for that architecture cannot embed, so only the encoder is served.
        """
        base, options = self._base, self._settings.engine
        config = model_json.with_overrides(base.json("config.json"), options)
        masked = config.get("architectures") == [sentence_modules.MASKED_BERT]
        return masked and sentence_modules.wants_vectors(base.folder, options)

    def _main(self) -> list[str]:
        return repair.main_files(self._base, self.weights)

    def _cached(self, key: str, name: str, check: Callable[[], CheckResult]) -> CheckResult:
        """Return the result stored under `key`, or run `check` and store its result."""
        if result := check_result.stored(self._settings, key):
            return result
        try:
            result = check()
        except HostError as error:
            logger.warning("The tensors of %s were not checked: %s", name, error.cause)
        except TensorMismatchError as error:
            check_result.refuse(self._settings, error.cause, error.remedy)
        else:
            check_result.store(self._settings, key, result)
        return result or CheckResult()

    def _warn_of_two_formats(self) -> None:
        """Warn if the model has weights both in Mistral's format and in transformers' format.

        Mistral publishes both formats, and vLLM prefers Mistral's format. When transformers saves a
        fine-tune into such a folder, the files in Mistral's format still hold the old weights.
        """
        base, is_chosen = self._base, "load_format" in self._settings.engine
        if is_chosen or base.name.lower().startswith("mistralai/"):
            return
        is_mistral = self.weights[0].startswith("consolidated")
        if is_mistral and files.weights(base.folder, base.listing, "hf"):
            logger.warning(
                "%s has weights in Mistral's format and in transformers'; serving the first. If it "
                "was fine-tuned with transformers, set LOAD_FORMAT=hf and CONFIG_FORMAT=hf.",
                base.name,
            )

    def _check_base(self, meanwhile: Callable[[], object]) -> CheckResult:
        """Check the base model's tensors, without using or storing a cached result."""
        base, options, main = self._base, self._settings.engine, self._main()
        found = self.read(base, main)
        meanwhile()
        if main[0].startswith("consolidated"):
            return CheckResult(doubt="it is in Mistral's format")
        if options.get("hf_config_path"):
            return CheckResult(doubt="its config is in HF_CONFIG_PATH")
        pools = "modules.json" in base.listing or options.get("runner") == "pooling"
        pools |= options.get("convert") in ("embed", "classify")
        config, repairs = base.json("config.json"), list[str]()
        if self._settings.repair_model and found:
            config, repairs = value_checks.corrected_config(config, found)
        model = ModelTensors(base.name, config, found, options, pools=pools)
        result = model.check(repair=self._settings.repair_model, only_encoder=self._only_encoder())
        if repairs:
            result.config, result.repairs = result.config or config, repairs + result.repairs
        # After an inconclusive check, keep the extra weight files, because the model may need them.
        wanted = self.weights if result.doubt else main
        if self._settings.repair_model and (leftovers := _leftovers(base, wanted, main)):
            result.leftovers = leftovers
            result.repairs.append(f"ignoring {list_a_few(leftovers)}, as transformers does")
        return result

    def _repair(
        self, source: Source, names: list[str], result: CheckResult, config: str
    ) -> list[str]:
        """Apply the repairs to `source`, and return the new names of its weight files `names`.

        `config` is the name of the source's config file.
        """
        repairs = " and by ".join(result.repairs)
        logger.warning("Repaired %s in the cache by %s.", source.name, repairs)
        contents: dict[str, bytes | None] = {}
        if config == "config.json":
            contents["adapter_config.json"] = None
        if result.config:
            contents[config] = json.dumps(result.config, indent=2).encode()
        convert = result.convert if result.renamed else None
        return repair.apply(
            self._settings, source, names, key=result.renamed, contents=contents, convert=convert
        )


def warn_if_inconclusive(name: str, answer: CheckResult) -> None:
    """Log a warning if `answer`, the result of a dry load of the model `name`, is inconclusive."""
    if answer.doubt:
        logger.warning("Cannot tell whether every tensor of %s is used: %s", name, answer.doubt)


def _leftovers(source: Source, wanted: list[str], main: list[str]) -> list[str]:
    """List the files from earlier saves that vLLM would load with, or instead of, the weights."""
    index = "model.safetensors.index.json"
    shards = files.indexed(source.folder, index)
    if shards == main:
        return []
    suffixes = (".safetensors", ".bin") if main[0].endswith(".bin") else (".safetensors",)
    skipped = (*wanted, "training_args.bin", "optimizer.bin")
    others = [name for name in source.listing if name.endswith(suffixes) and name not in skipped]
    stale = [index] if shards and main[0].endswith(".safetensors") else []
    return stale + sorted(name for name in others if "/" not in name and name[0] != ".")
