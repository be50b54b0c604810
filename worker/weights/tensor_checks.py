"""Check the tensors of a model and its adapters, with cached verdicts, and make the repairs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.errors import HostError
from worker.log import logger
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.weights import check_result, headers, model_json, repair, sentence_modules
from worker.weights.adapter_check import AdapterTensors
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.headers import Headers
from worker.weights.model_check import ModelTensors, has_own_code

_PLAIN_FORMATS = """auto hf safetensors pt npcache mistral fastsafetensors instanttensor
    runai_streamer bitsandbytes""".split()


@dataclass(frozen=True)
class DryLoadRequest:
    """What only vLLM's own model can answer."""

    key: str
    found: Headers
    doubt: str
    fault: str
    adapters: dict[str, list[str]] = field(default_factory=dict)  # Their tensors' names.
    untied: bool = False  # Whether vLLM's class has to be asked for a head of its own.


class TensorChecker:
    """`base` and each adapter are changed in place if they need a repair."""

    def __init__(
        self, settings: Settings, base: Source, weights: list[str], *, may_fetch: bool = True
    ) -> None:
        self.weights = weights
        self.verdict = CheckResult()
        self._settings, self._base, self._may_fetch = settings, base, may_fetch
        self._found: dict[object, Headers] = {}
        # Other formats hold other files, and a speculator's are not the served model's.
        plain = settings.engine.get("load_format", "auto") in _PLAIN_FORMATS
        self.applies = (
            plain and bool(weights) and "speculators_config" not in base.json("config.json")
        )

    def check_model(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """`meanwhile` is called before the slow part, which a stored verdict spares."""
        if not self.applies:
            return
        self._warn_of_two_formats()
        base = self._base
        variant = ["as encoder"] if self._only_encoder() else []
        key = check_result.key(self._settings, repair.identity(base, self.weights), *variant)
        self.verdict = self._verdict(key, base.name, lambda: self._judge_model(meanwhile))
        if self.verdict.repairs:
            kept = [name for name in self.weights if name not in self.verdict.leftovers]
            self.weights = self._repair(base, kept, self.verdict, "config.json")

    def check_adapter(self, source: Source, *, alone: bool) -> None:
        settings, base, weights = self._settings, self._base, files.adapter_weights(source.listing)

        def judge() -> CheckResult:
            config = model_json.with_overrides(base.json("config.json"), settings.engine)
            own = source.json("adapter_config.json")
            adapter = AdapterTensors(source.name, own, self.read(source, weights), base.name)
            needs_files = self.applies and (
                "text_config" in config or own.get("task_type") != "CAUSAL_LM"
            )
            stored = self.read(base, self._main()) if needs_files else {}
            own_code = self.applies and has_own_code(config)
            doubt = self._judge_model(lambda: None).doubt if own_code else ""
            return adapter.check(config, stored, doubt, alone=alone, repair=settings.repair_model)

        identities = repair.identity(source, weights), repair.identity(base, self.weights)
        found = self._verdict(check_result.key(settings, identities, alone), source.name, judge)
        if found.doubt:
            logger.warning(
                "Cannot tell whether %s has its base's shapes: %s.", source.name, found.doubt
            )
        if found.repairs:
            self._repair(source, weights, found, "adapter_config.json")

    def key(self, adapters: Sequence[Source], *roles: object) -> str:
        """For vLLM's answer about this model, with these adapters served in this way."""
        parts = [repair.identity(one, files.adapter_weights(one.listing)) for one in adapters]
        base = repair.identity(self._base, self.weights)
        return check_result.key(self._settings, "vLLM", base, parts, roles)

    def dry_load_request(
        self, key: str, adapters: Sequence[Source], config: dict[str, Any], *, loads: bool
    ) -> DryLoadRequest | None:
        """`config` is the served one. `loads` asks whether vLLM takes the model's tensors too."""
        main = self._main()
        top = [
            n for n in self.weights if n in main or ("/" not in n and n.endswith(".safetensors"))
        ]
        try:
            found = self.read(self._base, top) if loads and self.applies else {}
            names = {one.name: self.adapter_names(one) for one in adapters}
        except HostError:  # The checks above have said so.
            return None
        doubt, fault = (self.verdict.doubt, self.verdict.fault) if found else ("", "")
        untied = self.verdict.usually_tied and config.get("tie_word_embeddings") is False
        question = DryLoadRequest(key, found, doubt, fault, names, untied)
        return question if found or names or untied else None

    def adapter_names(self, source: Source) -> list[str]:
        found = self.read(source, files.adapter_weights(source.listing))
        source.read_headers = lambda _: found  # They decide on a merge, also before a download.
        return list(found)

    def read(self, source: Source, names: Sequence[str]) -> Headers:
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
        """Whether the model is to embed texts, which vLLM's class for it does not."""
        base, options = self._base, self._settings.engine
        config = model_json.with_overrides(base.json("config.json"), options)
        masked = config.get("architectures") == [sentence_modules.MASKED_BERT]
        return masked and sentence_modules.wants_vectors(base.folder, options)

    def _main(self) -> list[str]:
        return repair.main_files(self._base, self.weights)

    def _verdict(self, key: str, name: str, judge: Callable[[], CheckResult]) -> CheckResult:
        if found := check_result.stored(self._settings, key):
            return found
        try:
            found = judge()
        except HostError as error:
            logger.warning("The tensors of %s were not checked: %s", name, error.cause)
            return CheckResult()
        except TensorMismatchError as error:
            check_result.refuse(self._settings, error.cause, error.remedy)
            return CheckResult()
        check_result.store(self._settings, key, found)
        return found

    def _warn_of_two_formats(self) -> None:
        """Mistral publishes both. Saving a fine-tune into such a folder leaves its format stale."""
        base, is_chosen = self._base, "load_format" in self._settings.engine
        if is_chosen or base.name.lower().startswith("mistralai/"):
            return
        if self.weights[0].startswith("consolidated") and files.weights(
            base.folder, base.listing, "hf"
        ):
            logger.warning(
                "%s has weights in Mistral's format and in transformers'; serving the first. If it "
                "was fine-tuned with transformers, set LOAD_FORMAT=hf and CONFIG_FORMAT=hf.",
                base.name,
            )

    def _judge_model(self, meanwhile: Callable[[], object]) -> CheckResult:
        base, options, main = self._base, self._settings.engine, self._main()
        found = self.read(base, main)
        meanwhile()
        if main[0].startswith("consolidated"):
            return CheckResult(doubt="it is in Mistral's format")
        if options.get("hf_config_path"):
            return CheckResult(doubt="its config is in HF_CONFIG_PATH")
        pools = "modules.json" in base.listing or options.get("runner") == "pooling"
        pools |= options.get("convert") in ("embed", "classify")
        model = ModelTensors(base.name, base.json("config.json"), found, options, pools=pools)
        result = model.check(repair=self._settings.repair_model, only_encoder=self._only_encoder())
        # A model in doubt may need the small files beside its own.
        wanted = self.weights if result.doubt else main
        if self._settings.repair_model and (leftovers := _leftovers(base, wanted, main)):
            result.leftovers = leftovers
            result.repairs.append(f"ignoring {list_a_few(leftovers)}, as transformers does")
        return result

    def _repair(
        self, source: Source, weights: list[str], found: CheckResult, config: str
    ) -> list[str]:
        logger.warning(
            "Repaired %s in the cache by %s.", source.name, " and by ".join(found.repairs)
        )
        contents: dict[str, bytes | None] = (
            {"adapter_config.json": None} if config == "config.json" else {}
        )
        if found.config:
            contents[config] = json.dumps(found.config, indent=2).encode()
        convert = found.convert if found.renamed else None
        return repair.apply(
            self._settings, source, weights, key=found.renamed, contents=contents, convert=convert
        )


def warn_if_inconclusive(name: str, answer: CheckResult) -> None:
    if answer.doubt:
        logger.warning("Cannot tell whether every tensor of %s is used: %s", name, answer.doubt)


def _leftovers(source: Source, wanted: list[str], main: list[str]) -> list[str]:
    """The files that vLLM would load beside the model's own, or in their place."""
    index = "model.safetensors.index.json"
    shards = files.indexed(source.folder, index)
    if shards == main:
        return []
    suffixes = (".safetensors", ".bin") if main[0].endswith(".bin") else (".safetensors",)
    skipped = (*wanted, "training_args.bin", "optimizer.bin")
    others = [name for name in source.listing if name.endswith(suffixes) and name not in skipped]
    stale = [index] if shards and main[0].endswith(".safetensors") else []
    return stale + sorted(name for name in others if "/" not in name and name[0] != ".")
