"""Check an adapter's tensors against its base model, and find the repair if there is one.

vLLM and peft both skip a tensor whose name matches no layer. The adapter then silently answers like
the base model.
"""

import contextlib
import functools
import importlib
import json
import re
from types import SimpleNamespace
from typing import Any, NamedTuple

from worker.weights import merge, meta_model
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.headers import Headers
from worker.weights.model_check import TOWER, WRAPPER

Shapes = dict[str, tuple[int, ...]]  # Maps the name of a layer to the shape of its weight.

PREFIX = "base_model.model."
_NAME = re.compile(
    r"""(?x) (?:base_model\.model\.)* (?P<layer>.+?)
    \.(?P<part> (?:lora_|ia3_|hada_|lokr_|oft_|boft_|vera_|ranknum|base_layer|token_adapter).*
    | (?:original_module\.|modules_to_save\.)? (?:weight|bias) )"""
)
# While a model is in memory, its tensors' names contain the adapter's name, such as
# `lora_A.default.weight`. peft's `save_pretrained` removes that name, but other ways of saving do
# not.
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.(?!weight|bias)[^.]+|\.modules_to_save\.[^.]+(?=\.)")
_MATRIX_LETTER = re.compile(r"(?<=lora_)[AB]|(?<=lora_embedding_)[AB]")
_STACK = re.compile(r"(.*?)\.(\d+\..+)")
# transformers stacks the experts of a layer into one tensor and renames their routers. Only peft
# and vLLM can match such layers to the model, so they are not checked here.
_EXPERTS = re.compile(r"\.experts\b|block_sparse_moe|\.(gate|router)$")
_HEADS = ("score", "classifier")
# The keys of adapter_config.json that narrow down `target_modules`.
_LAYER_FILTERS = ("layers_to_transform", "layers_pattern", "exclude_modules")
_OTHER_BASE = "It was trained on another model. Set BASE_MODEL to that one."


class Tensor(NamedTuple):
    """One tensor of an adapter, with its name split into the adapted layer and the rest."""

    layer: str
    part: str  # Such as "lora_A.weight".
    shape: tuple[int, ...]


def require_tensors(name: str, found: Headers) -> None:
    """Raise if the adapter's file has no tensors, or has tensors without elements."""
    empty = [key for key, header in found.items() if 0 in header.shape]
    if found and not empty:
        return
    what = f"has no data in {list_a_few(empty)}" if empty else "is empty: its file holds no tensors"
    raise TensorMismatchError(
        f"The adapter {name} {what}.",
        "That happens when FSDP or DeepSpeed ZeRO-3 saves without gathering the weights, or "
        "when a filtered state_dict is passed to save_pretrained. Use a checkpoint of the "
        "run, or gather the weights and save again.",
    )


class AdapterTensors:
    """Checks an adapter's tensor headers (`found`) and its adapter_config.json (`config`)."""

    def __init__(self, name: str, config: dict[str, Any], found: Headers, base_name: str) -> None:
        self._name, self._config, self._found = name, config, found
        self._base_name = base_name

    def check(
        self, base_config: dict[str, Any], base: Headers, doubt: str, *, alone: bool, repair: bool
    ) -> CheckResult:
        """Compare the adapter with its base model, and return the repairs that it needs.

        Raises `TensorMismatchError` if the adapter certainly does not fit, or if it needs a repair
        and `repair` is false. `base` has the headers of the base model's tensors, and may be empty.
        If `doubt` is not empty, it says why transformers' class may differ from the base model;
        layers and shapes are then not compared. `alone` means that the adapter is the served model.
        """
        require_tensors(self._name, self._found)
        clean = {name: _ADAPTER_NAME.sub("", WRAPPER.sub("", name)) for name in self._found}
        if len(set(clean.values())) < len(clean):
            raise self._error("it holds several adapters", "Save one with save_pretrained.")
        parsed = {old: _NAME.fullmatch(new) for old, new in clean.items()}
        tensors = {
            old: Tensor(match["layer"], match["part"], self._found[old].shape)
            for old, match in parsed.items()
            if match
        }
        self._check_pairs_and_ranks(list(tensors.values()))
        head_class = merge.auto_class(self._config) if alone else None
        result, matches = CheckResult(), {one.layer: one.layer for one in tensors.values()}
        try:
            if doubt:
                raise meta_model.CannotTellError(doubt)
            model, layers = _base_model(json.dumps(base_config), head_class)
        except meta_model.CannotTellError as reason:
            result.doubt = str(reason)
        else:
            # A multimodal model's layers have other names in its files than in transformers' class,
            # and an adapter may use either set of names.
            stored = base if "text_config" in base_config else {}
            matches = self._match_layers(layers, list(tensors.values()), stored)
            matched = [one._replace(layer=matches[one.layer]) for one in tensors.values()]
            result.config = self._check_targets(layers, matched, matches)
            if head_class:
                self._require_head(model, matched, base)
        for old in self._found:
            one = tensors.get(old)
            new = f"{PREFIX}{matches[one.layer]}.{one.part}" if one else clean[old]
            # A missing prefix alone is repaired only for the served adapter, which peft may have to
            # merge. vLLM's LoRA does not need the prefix.
            if new != old and (alone or new != PREFIX + old):
                result.renamed[old] = new
        if result.renamed:
            old, example = next(iter(result.renamed.items()))
            result.repairs.append(f"renaming {len(result.renamed)} tensors, {old} to {example}")
        if result.config:
            result.repairs.append("setting target_modules to the layers that it has tensors for")
        if result.repairs and not repair:
            raise self._error(f"it needs {' and '.join(result.repairs)}", "Unset REPAIR_MODEL.")
        return result

    def _check_pairs_and_ranks(self, tensors: list[Tensor]) -> None:
        """Raise if a LoRA matrix lacks its A or B partner, or has another rank than configured."""
        names = {f"{one.layer}.{one.part}" for one in tensors}
        other = {"A": "B", "B": "A"}
        partners = {_MATRIX_LETTER.sub(lambda m: other[m[0]], name) for name in names}
        if lacking := sorted(partners - names):
            raise self._error(f"it lacks {list_a_few(lacking)}", "Save the adapter again.")
        if self._config.get("peft_type", "LORA") != "LORA":
            return
        patterns = (self._config.get("rank_pattern") or {}).items()
        for one in tensors:
            if one.part != "lora_A.weight" or _EXPERTS.search(one.layer):
                continue
            ranks = (r for key, r in patterns if re.fullmatch(rf"(.*\.)?({key})", one.layer))
            if one.shape[0] != (rank := next(ranks, self._config.get("r", 8))):
                raise self._error(
                    f"{one.layer} has rank {one.shape[0]}, and adapter_config.json says {rank}",
                    "The rank sets the adapter's strength. Use the config that it was saved with.",
                )

    def _match_layers(
        self, layers: Shapes, tensors: list[Tensor], stored: Headers
    ) -> dict[str, str]:
        """Map each layer name in the adapter to the name of that layer in the model.

        Layers are matched one stack at a time. A stack is a list of numbered blocks, such as
        `model.layers`. If the model has no stack with the name that the adapter uses, it must have
        exactly one whose name has the same last part and whose layers have the right shapes.
        """
        weights = [name for name in stored if name.endswith(".weight")]
        shapes = {name.removesuffix(".weight"): stored[name].shape for name in weights} | layers
        groups: dict[str, list[Tensor]] = {}
        for one in tensors:
            groups.setdefault(_split(one.layer)[0], []).append(one)
        model_stacks = {_split(name)[0] for name in layers}
        matches: dict[str, str] = {}
        for stack, group in groups.items():
            checked = [one for one in group if not _EXPERTS.search(one.layer)]

            def fits(other: str, checked: list[Tensor] = checked) -> bool:
                return all(_fits(one, shapes.get(_in_stack(other, one.layer))) for one in checked)

            candidates = [stack] if fits(stack) else []
            if not candidates and not any(one.layer in shapes for one in checked):
                leaf = stack.rpartition(".")[2]
                is_tower = bool(TOWER.search(stack))
                same_kind = [s for s in model_stacks if bool(TOWER.search(s)) == is_tower]
                candidates = [s for s in same_kind if s.rpartition(".")[2] == leaf and fits(s)]
                # A classification head need not exist in the base model, because vLLM can add one.
                candidates = candidates or ([stack] if leaf in _HEADS else [])
            if len(candidates) != 1:
                raise self._mismatch_error(checked, shapes)
            matches |= {one.layer: _in_stack(candidates[0], one.layer) for one in group}
        if len(set(matches.values())) < len(matches):
            raise self._error("it names some layers in two ways", "Save the adapter again.")
        return matches

    def _mismatch_error(self, tensors: list[Tensor], shapes: Shapes) -> TensorMismatchError:
        if unknown := sorted({one.layer for one in tensors if one.layer not in shapes}):
            return self._error(f"the model has no {list_a_few(unknown)}", _OTHER_BASE)
        wrong = [
            f"{one.layer}.{one.part} is {list(one.shape)} for a layer of {list(shapes[one.layer])}"
            for one in tensors
            if not _fits(one, shapes[one.layer])
        ]
        return self._error(list_a_few(wrong), _OTHER_BASE)

    def _check_targets(
        self, layers: Shapes, matched: list[Tensor], matches: dict[str, str]
    ) -> dict[str, Any] | None:
        """Compare `target_modules` with the layers that the adapter has tensors for.

        Raises if the config names a layer that has no tensors. Returns a corrected config if it
        omits an adapted layer or uses a layer's old name, and otherwise None.
        """
        if self._config.get("peft_type", "LORA") != "LORA" or self._config.get("layer_replication"):
            return None
        adapted = {one.layer for one in matched if one.part.startswith("lora_")}
        checked = {name for name in adapted if name in layers and not _EXPERTS.search(name)}
        if not adapted and self._config.get("target_modules"):
            raise self._error("it has no LoRA matrices", "Save the adapter again.")
        # Look for missing layers only in the lists of blocks (stacks) where some layer is adapted.
        # The config's patterns often also match heads, or vision and audio towers, that were left
        # out of training.
        stacks = {_split(name)[0] for name in checked if _STACK.match(name)}
        old_stacks = {_split(new)[0]: _split(old)[0] for old, new in matches.items()}
        lacking = [
            name
            for name, shape in layers.items()
            if (stack := _split(name)[0]) in stacks and len(shape) == 2 and name not in adapted
            if not _EXPERTS.search(name)
            and _is_target(self._config, _in_stack(old_stacks[stack], name))
        ]
        if lacking:
            raise self._error(
                f"adapter_config.json names {list_a_few(lacking)}, for which it has no tensors",
                "It was saved in part, or trained on a smaller model. Save it again, or set "
                "BASE_MODEL.",
            )
        patterns = {
            key: {matches.get(name, name): value for name, value in self._config[key].items()}
            for key in ("rank_pattern", "alpha_pattern")
            if self._config.get(key)
        }
        config = self._config | patterns
        listed = config.get("target_modules") not in (None, "all-linear")
        if config == self._config and (not listed or all(_is_target(config, n) for n in checked)):
            return None
        return config | dict.fromkeys(_LAYER_FILTERS) | {"target_modules": sorted(adapted)}

    def _require_head(self, model: Any, matched: list[Tensor], base: Headers) -> None:
        """Raise if neither the base model nor the adapter has weights for the task's output head.

        The head would otherwise keep its random initial values.
        """
        if not base or model.base_model is model:
            return
        supplied = {f"{one.layer}.{one.part}" for one in matched} | base.keys()
        body = f"{model.base_model_prefix}."
        head = [name for name, _ in model.named_parameters() if not name.startswith(body)]
        if lacking := [name for name in head if name not in supplied]:
            remedy = "Train with the head in modules_to_save."
            raise self._error(f"neither has {list_a_few(lacking)}", remedy)

    def _error(self, what: str, remedy: str) -> TensorMismatchError:
        return TensorMismatchError(
            f"The adapter {self._name} does not fit {self._base_name}: {what}.", remedy
        )


def warm_up(base_config: dict[str, Any]) -> None:
    """Do the slow part of the first check ahead of time."""
    importlib.import_module("peft")
    with contextlib.suppress(meta_model.CannotTellError):
        _base_model(json.dumps(base_config), None)


@functools.lru_cache(maxsize=1)
def _base_model(config: str, head_class: str | None) -> tuple[Any, Shapes]:
    """Return transformers' model for a config in JSON, without data, and its layers' shapes."""
    model = meta_model.build(json.loads(config), head_class)
    return model, _layer_shapes(model)


def _layer_shapes(model: Any) -> Shapes:
    """Return the weight's shape for each module that has one. A matrix is (outputs, inputs)."""
    shapes = {}
    for name, module in model.named_modules():
        if (weight := next(module.parameters(recurse=False), None)) is not None:
            transposed = type(module).__name__ == "Conv1D"
            shapes[name] = tuple(weight.shape)[:: -1 if transposed else 1]
    return shapes


def _fits(tensor: Tensor, layer: tuple[int, ...] | None) -> bool:
    """Whether an adapter's tensor fits a layer of the shape `layer`. False if `layer` is None.

    The number of outputs is not compared for layers outside the numbered blocks, such as the
    vocabulary head or a classifier, because a merge resizes those layers.
    """
    if layer is None or len(layer) != 2 or len(tensor.shape) != 2:
        return layer is not None
    if tensor.part == "lora_B.weight" and _STACK.match(tensor.layer):
        return tensor.shape[0] == layer[0]
    return tensor.part != "lora_A.weight" or tensor.shape[1] == layer[1]


def _split(layer: str) -> tuple[str, str]:
    """Split a layer's name into its stack, which is the list of numbered blocks, and the rest.

    `model.layers.0.mlp` gives `model.layers` and `0.mlp`. A name without a number is its own stack.
    """
    return (found[1], found[2]) if (found := _STACK.fullmatch(layer)) else (layer, "")


def _in_stack(stack: str, layer: str) -> str:
    """Return the name that `layer` would have if its stack were named `stack`."""
    return ".".join(filter(None, [stack, _split(layer)[1]]))


def _is_target(config: dict[str, Any], layer: str) -> bool:
    """Whether peft would adapt this layer. False for "all-linear", which names no layers."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not config.get("target_modules") or config["target_modules"] == "all-linear":
        return False
    keys = ("target_modules", "modules_to_save", *_LAYER_FILTERS)
    peft_config = SimpleNamespace(**{key: config.get(key) for key in keys})
    return bool(check_target_module_exists(peft_config, layer))
