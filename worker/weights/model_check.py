"""Judge a whole model's tensors against its config, and find the repair if there is one."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from worker.weights import meta_model, model_json
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.headers import Headers
from worker.weights.meta_model import CannotTellError, Comparison

# What torch.compile, DDP, FSDP, activation checkpointing and Lightning put into names.
WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
    r"|^(_orig_mod\.)?(module\.)+"
)
TOWER = re.compile(
    r"visual|vision_|audio_tower|embed_vision|embed_audio|projector|merger|connector"
)
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
_PREDICTION_HEAD = re.compile(r"(^|[._])mtp([._]|$)")
# transformers 5 can save CLIP and SigLIP without the `vision_model.` that vLLM looks for.
_FLAT_TOWER = re.compile(
    r"\bvision_tower\.(?=(embeddings|encoder|head|pre_layrnorm|post_layernorm)\.)"
)
_LAYER = re.compile(r".*?\.\d+(?=\.)")


class ModelTensors:
    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        found: Headers,
        options: Mapping[str, Any],
        *,
        pools: bool,
    ) -> None:
        """`options` are vLLM's. A model that `pools` needs no head to predict tokens."""
        self._name, self._config, self._found = name, config, found
        self._options, self._pools = options, pools
        self._quantized = bool(
            model_json.quantization_of(model_json.with_overrides(config, options))
            or model_json.quantization_of(config.get("text_config") or {})
            or any(map(meta_model.is_packed, found.values()))  # Some say so in another file.
        )

    def check(self, *, repair: bool, only_encoder: bool = False) -> CheckResult:
        """Raises `MisfitError` for what is surely wrong."""
        if not self._found:
            raise TensorMismatchError(
                f"The weight files of {self._name} hold no tensors.",
                "Save the model's state_dict with save_pretrained; a training checkpoint that "
                "wraps it in another dict does not load.",
            )
        if holes := meta_model.missing_experts(self._found) + meta_model.missing_scales(
            self._found
        ):
            raise TensorMismatchError(f"{self._name} lacks {list_a_few(holes)}.", _INCOMPLETE)
        verdict = self._without_wrappers() if repair else CheckResult()
        if repair and only_encoder:
            verdict = self._as_encoder(verdict)
        unwrapped = verdict
        try:
            account = self._account(verdict)
            for propose in (self._prefixes, self._extras, self._configs) if repair else ():
                for proposal in propose(verdict, account) if account.faults else ():
                    if (other := self._account(proposal)).faults < account.faults:
                        verdict, account = proposal, other
        except CannotTellError as reason:
            verdict.doubt = str(reason)
            return verdict
        if account.faults and has_own_code(self._config):
            unwrapped.doubt = "the model comes with its own code"
            return unwrapped
        if account.faults:
            return self._refuse_or_doubt(verdict, account)
        verdict = self._for_vllm(verdict, account) if repair else verdict
        verdict.usually_tied = bool(
            getattr(type(account.model.config), "tie_word_embeddings", False)
        )
        return verdict

    def _account(self, verdict: CheckResult) -> Comparison:
        """Less what neither transformers nor vLLM needs."""
        config = model_json.with_overrides(verdict.config or self._config, self._options)
        found = verdict.convert(dict(self._found))
        account = meta_model.compare(config, found, quantized=self._quantized)
        model = account.model
        head = _path_of(model, model.get_output_embeddings()) if self._pools else None
        needless = [f"{head}.", "cls.", "lm_head."] if head else []
        if "Classification" not in type(model).__name__:
            needless += ["pooler.", f"{model.base_model_prefix}.pooler."]
        limits = self._options.get("limit_mm_per_prompt") or {}
        text_only = self._options.get("language_model_only") or 0 in limits.values()
        account.missing = [
            name
            for name in account.missing
            if not name.startswith(tuple(needless)) and not (text_only and TOWER.search(name))
        ]
        text = config.get("text_config") or config
        last = text.get("num_hidden_layers", 0)
        heads = tuple(
            f"layers.{last + n}." for n in range(text.get("num_nextn_predict_layers") or 0)
        )
        account.unused = [
            name
            for name in account.unused
            if not _PREDICTION_HEAD.search(name) and not any(head in name for head in heads)
        ]
        return account

    def _without_wrappers(self) -> CheckResult:
        names = {name: WRAPPER.sub("", name) for name in self._found}
        renamed: dict[str, str | None] = {old: new for old, new in names.items() if new != old}
        if not renamed or len(set(names.values())) < len(names):
            return CheckResult()
        wrapper = next(WRAPPER.finditer(next(iter(renamed))))[0]
        return CheckResult([f"removing {wrapper} from its tensors' names"], renamed=renamed)

    def _as_encoder(self, verdict: CheckResult) -> CheckResult:
        """A masked BERT as sentence-transformers loads it."""
        moved = {
            name: None if name.startswith("cls.") else name.removeprefix("bert.")
            for name in verdict.convert(dict(self._found))
        }
        verdict = self._changed(verdict, "leaving out the head that fills in masks", moved)
        verdict.config = self._config | {"architectures": ["BertModel"]}
        return verdict

    def _prefixes(self, verdict: CheckResult, account: Comparison) -> Iterator[CheckResult]:
        """A trainer that holds the model in an attribute puts that before every name."""
        names = list(verdict.convert(dict(self._found)))
        parts, own = max(names, key=len).split("."), account.model.state_dict().keys()
        prefixes = [".".join(parts[:count]) + "." for count in range(1, min(len(parts), 5))]
        # transformers overlooks one prefix too many or too few, so the exact match goes first.
        prefixes.sort(key=lambda prefix: -sum(name.removeprefix(prefix) in own for name in names))
        for prefix in prefixes if account.missing and account.unused else ():
            moved = {name: name.removeprefix(prefix) for name in names}
            common = sum(name.startswith(prefix) for name in names) > len(names) / 2
            if common and len(set(moved.values())) == len(names):
                yield self._changed(verdict, f"removing {prefix} from its tensors' names", moved)

    def _extras(self, verdict: CheckResult, account: Comparison) -> Iterator[CheckResult]:
        if heads := list(filter(_VALUE_HEAD.match, account.unused)):
            what = "leaving out the value head, which only training uses"
            yield self._changed(verdict, what, dict.fromkeys(heads))

    def _configs(self, verdict: CheckResult, account: Comparison) -> Iterator[CheckResult]:
        """Values that the tensors settle beyond doubt."""
        if self._quantized:
            return
        text = account.model.config.get_text_config().to_dict()
        choices: list[dict[str, Any]] = [{}]
        rows = {
            found[0]
            for found, expected in account.misshapen.values()
            if found and found[0] and expected == (text.get("vocab_size"), *found[1:])
        }
        if len(rows) == 1:
            choices = [{"vocab_size": rows.pop()}]
        if any(name.endswith(".bias") for name in (*account.missing, *account.unused)):
            flags = [key for key, value in text.items() if "bias" in key and type(value) is bool]
            sets = (c for n in (1, 2, 3) for c in itertools.combinations(flags[:3], n))
            choices += [choices[0] | {flag: not text[flag] for flag in one} for one in sets]
        for changes in filter(None, choices):
            proposal = self._configured(verdict, changes, "as its tensors have it")
            if not self._account(proposal).faults:
                yield proposal
                return

    def _for_vllm(self, verdict: CheckResult, account: Comparison) -> CheckResult:
        """Repair what transformers makes up for while it loads, and vLLM does not."""
        model, found = account.model, verdict.convert(dict(self._found))
        body, names = f"{model.base_model_prefix}.", model.state_dict().keys()
        if any(name.startswith(body * 2) and name not in names for name in found):
            moved = {name: name.removeprefix(body) for name in found}
            verdict = self._changed(verdict, f"removing {body} from its tensors' names", moved)
            found = verdict.convert(dict(self._found))
        tower = (self._config.get("vision_config") or {}).get("model_type")
        moved = {name: _FLAT_TOWER.sub(r"\g<0>vision_model.", name) for name in found}
        if tower in ("clip_vision_model", "siglip_vision_model") and moved.keys() - moved.values():
            what = "naming the vision tower's tensors as published models do"
            verdict = self._changed(verdict, what, moved)
            found = verdict.convert(dict(self._found))
        head = _path_of(model, model.get_output_embeddings())
        if self._pools or not head:
            return verdict
        if model.base_model_prefix == "model" and "embed_tokens.weight" in found:
            moved = {name: f"model.{name}" for name in found if not name.startswith(f"{head}.")}
            verdict = self._changed(verdict, "putting model. before its tensors' names", moved)
            found = verdict.convert(dict(self._found))
        text = model.config.get_text_config()
        tied = any(getattr(one, "tie_word_embeddings", False) for one in (model.config, text))
        own = found.get(f"{head}.weight")
        if not tied or not own:
            return verdict
        twins = [one for name, one in found.items() if one.shape == own.shape and one is not own]
        if not twins:
            embedding = f"{_path_of(model, model.get_input_embeddings())}.weight"
            what = f"using {head}.weight as the embeddings, to which it is tied"
            return self._changed(verdict, what, {f"{head}.weight": embedding})
        if own.data and own.data not in (one.data for one in twins):  # vLLM sees to safetensors.
            return self._configured(
                verdict, {"tie_word_embeddings": False}, "as it has two matrices"
            )
        return verdict

    def _changed(
        self, verdict: CheckResult, what: str, moved: Mapping[str, str | None]
    ) -> CheckResult:
        renamed = {}
        for old in self._found:
            now = verdict.renamed.get(old, old)
            if (new := moved.get(now, now) if now else None) != old:
                renamed[old] = new
        return CheckResult([*verdict.repairs, what], verdict.config, renamed)

    def _configured(self, verdict: CheckResult, changes: dict[str, Any], why: str) -> CheckResult:
        config = copy.deepcopy(verdict.config or self._config)
        (config.get("text_config") or config).update(changes)
        config |= {key: changes[key] for key in changes if key in config or key.startswith("tie_")}
        values = ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        return CheckResult([*verdict.repairs, f"setting {values}, {why}"], config, verdict.renamed)

    def _refuse_or_doubt(self, verdict: CheckResult, account: Comparison) -> CheckResult:
        """Other names may be another layout that vLLM reads, and it skips many whole modules."""
        model = account.model
        modules = {name for name, _ in model.named_modules()}
        layers = filter(None, map(_LAYER.match, account.unused))
        in_a_layer = any(layer[0].rpartition(".")[0] in modules for layer in layers)
        in_a_layer |= any(n.endswith(".bias") and n[:-5] in modules for n in account.unused)
        overrides = self._options.get("hf_overrides")
        converted = isinstance(overrides, dict) and "architectures" in overrides
        if account.missing:
            sure = not account.unused and not converted
        else:
            sure = in_a_layer and not self._quantized
        error = TensorMismatchError(self._cause(account), _remedy(account))
        if sure or account.misshapen or any(".lora_" in name for name in account.unused):
            raise error
        verdict.doubt, verdict.fault = f"it differs from {type(model).__name__}", str(error)
        return verdict

    def _cause(self, account: Comparison) -> str:
        shapes = [
            f"{name} is {list(found)} and not {list(expected)}"
            for name, (found, expected) in account.misshapen.items()
        ]
        parts = [
            f"it lacks {list_a_few(account.missing)}" if account.missing else "",
            f"it has no place for {list_a_few(account.unused)}" if account.unused else "",
            list_a_few(shapes),
        ]
        kind = type(account.model).__name__
        return f"The weights of {self._name} do not fit {kind}: {'; '.join(filter(None, parts))}."


_INCOMPLETE = "The save was cut short or a shard is missing. Save or copy the model again."


def has_own_code(config: Mapping[str, Any]) -> bool:
    """Its layers may then differ from those of transformers' class of the same name."""
    return any(name.startswith("AutoModel") for name in config.get("auto_map") or ())


def _remedy(account: Comparison) -> str:
    if any(".lora_" in name for name in account.unused):
        return (
            "A model was saved with its adapter still attached. Call merge_and_unload() before "
            "saving, or save the adapter alone."
        )
    if any(len(found) < len(right) or 0 in found for found, right in account.misshapen.values()):
        return (
            "These are flat or empty shards, as FSDP and DeepSpeed ZeRO-3 save them. Gather the "
            "full state dict and save again."
        )
    if account.misshapen or account.unused:
        return "config.json or HF_OVERRIDES describes another model. Use this model's own."
    head = _path_of(account.model, account.model.get_output_embeddings())
    if account.missing == [f"{head}.weight"]:
        return (
            "If the head is tied to the embeddings, set tie_word_embeddings to true in "
            "config.json. Otherwise save the model again with its head."
        )
    return _INCOMPLETE


def _path_of(model: Any, module: Any) -> str | None:
    return next((name for name, other in model.named_modules() if other is module), None)
