"""Check a complete model's tensors against its config, and find the repair if there is one."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from worker.weights import meta_model, model_json
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.headers import Headers
from worker.weights.meta_model import CannotTellError, Comparison

Options = Mapping[str, Any]  # vLLM's engine options.

# The parts that torch.compile, DDP, FSDP, activation checkpointing and Lightning add to tensor
# names.
WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
    r"|^(_orig_mod\.)?(module\.)+"
)
# The layers of a multimodal model that encode images or audio, or connect them to the text model.
TOWER = re.compile(
    r"visual|vision_|audio_tower|embed_vision|embed_audio|projector|merger|connector"
)
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
# The layers for multi-token prediction, which only speculative decoding uses.
_PREDICTION_HEAD = re.compile(r"(^|[._])mtp([._]|$)")
# transformers 5 can save CLIP and SigLIP without the `vision_model.` that vLLM looks for.
_FLAT_TOWER = re.compile(
    r"\bvision_tower\.(?=(embeddings|encoder|head|pre_layrnorm|post_layernorm)\.)"
)
_LAYER = re.compile(r".*?\.\d+(?=\.)")


class ModelTensors:
    """Checks a model's tensor headers (`found`) against its config.json (`config`).

    `options` are vLLM's engine options. `pools` means that the model embeds or classifies, and so
    needs no head that predicts tokens.
    """

    def __init__(
        self, name: str, config: dict[str, Any], found: Headers, options: Options, *, pools: bool
    ) -> None:
        self._name, self._config, self._found = name, config, found
        self._options, self._pools = options, pools
        self._quantized = bool(
            model_json.quantization_of(model_json.with_overrides(config, options))
            or model_json.quantization_of(config.get("text_config") or {})
            # Some checkpoints declare their quantization in a file other than config.json.
            or any(map(meta_model.is_packed, found.values()))
        )

    def check(self, *, repair: bool, only_encoder: bool = False) -> CheckResult:
        """Compare the tensors with transformers' model, and return the repairs that they need.

        A repair is accepted only if it reduces the number of mismatches. Raises
        `TensorMismatchError` if the tensors certainly do not fit. `only_encoder` turns a masked
        BERT into a plain encoder.
        """
        if not self._found:
            raise TensorMismatchError(
                f"The weight files of {self._name} hold no tensors.",
                "Save the model's state_dict with save_pretrained; a training checkpoint that "
                "wraps it in another dict does not load.",
            )
        gaps = meta_model.missing_experts(self._found) + meta_model.missing_scales(self._found)
        if gaps:
            raise TensorMismatchError(f"{self._name} lacks {list_a_few(gaps)}.", _INCOMPLETE)
        result = self._without_wrappers() if repair else CheckResult()
        if repair and only_encoder:
            result = self._as_encoder(result)
        unwrapped = result
        proposers = self._prefix_repairs, self._value_head_repairs, self._config_repairs
        try:
            comparison = self._compare(result)
            for propose in proposers if repair else ():
                for proposal in propose(result, comparison) if comparison.faults else ():
                    if (other := self._compare(proposal)).faults < comparison.faults:
                        result, comparison = proposal, other
        except CannotTellError as reason:
            result.doubt = str(reason)
            return result
        if comparison.faults and has_own_code(self._config):
            unwrapped.doubt = "the model comes with its own code"
            return unwrapped
        if comparison.faults:
            return self._raise_unless_inconclusive(result, comparison)
        result = self._repair_for_vllm(result, comparison) if repair else result
        config_class = type(comparison.model.config)
        result.usually_tied = bool(getattr(config_class, "tie_word_embeddings", False))
        return result

    def _tensors(self, result: CheckResult) -> dict[str, Any]:
        """Return the headers under the names that they have after the repairs in `result`."""
        return result.convert(dict(self._found))

    def _compare(self, result: CheckResult) -> Comparison:
        """Compare the repaired tensors with the model, ignoring any that serving does not need."""
        config = model_json.with_overrides(result.config or self._config, self._options)
        found = self._tensors(result)
        comparison = meta_model.compare(config, found, quantized=self._quantized)
        model = comparison.model
        head = _path_of(model, model.get_output_embeddings()) if self._pools else None
        optional = [f"{head}.", "cls.", "lm_head."] if head else []
        if "Classification" not in type(model).__name__:
            optional += ["pooler.", f"{model.base_model_prefix}.pooler."]
        limits = self._options.get("limit_mm_per_prompt") or {}
        text_only = self._options.get("language_model_only") or 0 in limits.values()
        needed = [name for name in comparison.missing if not name.startswith(tuple(optional))]
        comparison.missing = [name for name in needed if not (text_only and TOWER.search(name))]
        text = config.get("text_config") or config
        last = text.get("num_hidden_layers", 0)
        # Layers for multi-token prediction are numbered after the model's own.
        heads = [f"layers.{last + n}." for n in range(text.get("num_nextn_predict_layers") or 0)]
        unused = [name for name in comparison.unused if not _PREDICTION_HEAD.search(name)]
        comparison.unused = [name for name in unused if not any(head in name for head in heads)]
        return comparison

    def _without_wrappers(self) -> CheckResult:
        """Return the repair that removes `WRAPPER` from the names, unless names would collide."""
        names = {name: WRAPPER.sub("", name) for name in self._found}
        renamed: dict[str, str | None] = {old: new for old, new in names.items() if new != old}
        if not renamed or len(set(names.values())) < len(names):
            return CheckResult()
        wrapper = next(WRAPPER.finditer(next(iter(renamed))))[0]
        return CheckResult([f"removing {wrapper} from its tensors' names"], renamed=renamed)

    def _as_encoder(self, result: CheckResult) -> CheckResult:
        """Add the repair that makes a masked BERT a `BertModel`, as sentence-transformers does."""
        renames = {
            name: None if name.startswith("cls.") else name.removeprefix("bert.")
            for name in self._tensors(result)
        }
        result = self._with_renames(result, "leaving out the head that fills in masks", renames)
        result.config = self._config | {"architectures": ["BertModel"]}
        return result

    def _prefix_repairs(self, result: CheckResult, comparison: Comparison) -> Iterator[CheckResult]:
        """Propose removing a prefix that most names share.

        A trainer that keeps the model in an attribute saves every tensor under that attribute's
        name.
        """
        names = list(self._tensors(result))
        parts, own = max(names, key=len).split("."), comparison.model.state_dict().keys()
        prefixes = [".".join(parts[:count]) + "." for count in range(1, min(len(parts), 5))]
        # transformers tolerates one prefix too many or too few, so several prefixes may load. Try
        # first the one that gives the most exact names.
        prefixes.sort(key=lambda prefix: -sum(name.removeprefix(prefix) in own for name in names))
        for prefix in prefixes if comparison.missing and comparison.unused else ():
            renames = {name: name.removeprefix(prefix) for name in names}
            common = sum(name.startswith(prefix) for name in names) > len(names) / 2
            if common and len(set(renames.values())) == len(names):
                what = f"removing {prefix} from its tensors' names"
                yield self._with_renames(result, what, renames)

    def _value_head_repairs(
        self, result: CheckResult, comparison: Comparison
    ) -> Iterator[CheckResult]:
        """Propose leaving out the value head that reinforcement learning adds to a model."""
        if heads := list(filter(_VALUE_HEAD.match, comparison.unused)):
            what = "leaving out the value head, which only training uses"
            yield self._with_renames(result, what, dict.fromkeys(heads))

    def _config_repairs(self, result: CheckResult, comparison: Comparison) -> Iterator[CheckResult]:
        """Propose a config with another vocabulary size or bias flags, if all tensors fit it."""
        if self._quantized:
            return
        text = comparison.model.config.get_text_config().to_dict()
        choices: list[dict[str, Any]] = [{}]
        rows = {
            found[0]
            for found, expected in comparison.misshapen.values()
            if found and found[0] and expected == (text.get("vocab_size"), *found[1:])
        }
        if len(rows) == 1:
            choices = [{"vocab_size": rows.pop()}]
        if any(name.endswith(".bias") for name in (*comparison.missing, *comparison.unused)):
            flags = [key for key, value in text.items() if "bias" in key and type(value) is bool]
            sets = (c for n in (1, 2, 3) for c in itertools.combinations(flags[:3], n))
            choices += [choices[0] | {flag: not text[flag] for flag in one} for one in sets]
        for changes in filter(None, choices):
            proposal = self._with_config(result, changes, "as its tensors have it")
            if not self._compare(proposal).faults:
                yield proposal
                return

    def _repair_for_vllm(self, result: CheckResult, comparison: Comparison) -> CheckResult:
        """Add repairs for differences that transformers tolerates and vLLM does not."""
        model, found = comparison.model, self._tensors(result)
        body, names = f"{model.base_model_prefix}.", model.state_dict().keys()
        if any(name.startswith(body * 2) and name not in names for name in found):
            renames = {name: name.removeprefix(body) for name in found}
            result = self._with_renames(result, f"removing {body} from its tensors' names", renames)
            found = self._tensors(result)
        tower = (self._config.get("vision_config") or {}).get("model_type")
        renames = {name: _FLAT_TOWER.sub(r"\g<0>vision_model.", name) for name in found}
        is_flat = bool(renames.keys() - renames.values())
        if is_flat and tower in ("clip_vision_model", "siglip_vision_model"):
            what = "naming the vision tower's tensors as published models do"
            result = self._with_renames(result, what, renames)
            found = self._tensors(result)
        head = _path_of(model, model.get_output_embeddings())
        if self._pools or not head:
            return result
        if model.base_model_prefix == "model" and "embed_tokens.weight" in found:
            renames = {name: f"model.{name}" for name in found if not name.startswith(f"{head}.")}
            result = self._with_renames(result, "putting model. before its tensors' names", renames)
            found = self._tensors(result)
        text = model.config.get_text_config()
        tied = any(getattr(one, "tie_word_embeddings", False) for one in (model.config, text))
        own = found.get(f"{head}.weight")
        if not tied or not own:
            return result
        same_shape = [one for one in found.values() if one.shape == own.shape and one is not own]
        if not same_shape:
            embedding = f"{_path_of(model, model.get_input_embeddings())}.weight"
            what = f"using {head}.weight as the embeddings, to which it is tied"
            return self._with_renames(result, what, {f"{head}.weight": embedding})
        # The config ties the head, but this pickle stores two separate matrices. For safetensors,
        # vLLM handles that case itself.
        if own.data and own.data not in (one.data for one in same_shape):
            untied = {"tie_word_embeddings": False}
            return self._with_config(result, untied, "as it has two matrices")
        return result

    def _with_renames(
        self, result: CheckResult, what: str, renames: Mapping[str, str | None]
    ) -> CheckResult:
        """Return `result` with one more repair, which renames tensors and is described by `what`.

        The keys of `renames` are the names that the tensors have after the repairs in `result`.
        """
        renamed = {}
        for old in self._found:
            now = result.renamed.get(old, old)
            if (new := renames.get(now, now) if now else None) != old:
                renamed[old] = new
        return CheckResult([*result.repairs, what], result.config, renamed)

    def _with_config(self, result: CheckResult, changes: dict[str, Any], why: str) -> CheckResult:
        """Return `result` plus a repair that makes these `changes` to the config."""
        config = copy.deepcopy(result.config or self._config)
        (config.get("text_config") or config).update(changes)
        config |= {key: changes[key] for key in changes if key in config or key.startswith("tie_")}
        values = ", ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        return CheckResult([*result.repairs, f"setting {values}, {why}"], config, result.renamed)

    def _raise_unless_inconclusive(
        self, result: CheckResult, comparison: Comparison
    ) -> CheckResult:
        """Raise if the mismatch is certain to matter. Otherwise mark `result` as inconclusive.

        Tensors under other names may be a layout that vLLM can read, and vLLM skips many extra
        modules on purpose. A dry load in vLLM decides those cases later.
        """
        model = comparison.model
        modules = {name for name, _ in model.named_modules()}
        layers = filter(None, map(_LAYER.match, comparison.unused))
        in_a_layer = any(layer[0].rpartition(".")[0] in modules for layer in layers)
        in_a_layer |= any(n.endswith(".bias") and n[:-5] in modules for n in comparison.unused)
        overrides = self._options.get("hf_overrides")
        converted = isinstance(overrides, dict) and "architectures" in overrides
        if comparison.missing:
            certain = not comparison.unused and not converted
        else:
            certain = in_a_layer and not self._quantized
        error = TensorMismatchError(self._cause(comparison), _remedy(comparison))
        if certain or comparison.misshapen or any(".lora_" in name for name in comparison.unused):
            raise error
        result.doubt, result.fault = f"it differs from {type(model).__name__}", str(error)
        return result

    def _cause(self, comparison: Comparison) -> str:
        shapes = [
            f"{name} is {list(found)} and not {list(expected)}"
            for name, (found, expected) in comparison.misshapen.items()
        ]
        parts = [
            f"it lacks {list_a_few(comparison.missing)}" if comparison.missing else "",
            f"it has no place for {list_a_few(comparison.unused)}" if comparison.unused else "",
            list_a_few(shapes),
        ]
        kind = type(comparison.model).__name__
        return f"The weights of {self._name} do not fit {kind}: {'; '.join(filter(None, parts))}."


_INCOMPLETE = "The save was cut short or a shard is missing. Save or copy the model again."


def has_own_code(config: Mapping[str, Any]) -> bool:
    """Whether the model brings its own class, whose layers may differ from transformers' class."""
    return any(name.startswith("AutoModel") for name in config.get("auto_map") or ())


def _remedy(comparison: Comparison) -> str:
    if any(".lora_" in name for name in comparison.unused):
        return (
            "A model was saved with its adapter still attached. Call merge_and_unload() before "
            "saving, or save the adapter alone."
        )
    if any(len(found) < len(right) or 0 in found for found, right in comparison.misshapen.values()):
        return (
            "These are flat or empty shards, as FSDP and DeepSpeed ZeRO-3 save them. Gather the "
            "full state dict and save again."
        )
    if comparison.misshapen or comparison.unused:
        return "config.json or HF_OVERRIDES describes another model. Use this model's own."
    head = _path_of(comparison.model, comparison.model.get_output_embeddings())
    if comparison.missing == [f"{head}.weight"]:
        return (
            "If the head is tied to the embeddings, set tie_word_embeddings to true in "
            "config.json. Otherwise save the model again with its head."
        )
    return _INCOMPLETE


def _path_of(model: Any, module: Any) -> str | None:
    """Return the dotted name of `module` within `model`, or None if it is not there."""
    return next((name for name, other in model.named_modules() if other is module), None)
