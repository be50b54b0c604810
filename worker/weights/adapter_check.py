"""Judge an adapter's tensors against its base model, and find the repair if there is one.

vLLM and peft both skip a tensor whose name they cannot place, and then answer as the base does.
"""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from worker.weights import merge, meta_model
from worker.weights.check_result import CheckResult, TensorMismatchError, list_a_few
from worker.weights.headers import Headers
from worker.weights.model_check import TOWER, WRAPPER

PREFIX = "base_model.model."
_NAME = re.compile(
    r"""(?x) (?:base_model\.model\.)* (?P<layer>.+?)
    \.(?P<part> (?:lora_|ia3_|hada_|lokr_|oft_|boft_|vera_|ranknum|base_layer|token_adapter).*
    | (?:original_module\.|modules_to_save\.)? (?:weight|bias) )"""
)
# In memory, names hold the adapter's own name. peft's save_pretrained takes it out.
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.(?!weight|bias)[^.]+|\.modules_to_save\.[^.]+(?=\.)")
_STACK = re.compile(r"(.*?)\.(\d+\..+)")
# transformers stacks experts and renames their routers, so only peft and vLLM can place these.
_EXPERTS = re.compile(r"\.experts\b|block_sparse_moe|\.(gate|router)$")
_HEADS = ("score", "classifier")
_OTHER_BASE = "It was trained on another model. Set BASE_MODEL to that one."


class Tensor(NamedTuple):
    layer: str
    part: str  # Such as "lora_A.weight".
    shape: tuple[int, ...]


def require_tensors(name: str, found: Headers) -> None:
    empty = [key for key, header in found.items() if 0 in header.shape]
    if not found or empty:
        what = (
            f"has no data in {list_a_few(empty)}"
            if empty
            else "is empty: its file holds no tensors"
        )
        raise TensorMismatchError(
            f"The adapter {name} {what}.",
            "That happens when FSDP or DeepSpeed ZeRO-3 saves without gathering the weights, or "
            "when a filtered state_dict is passed to save_pretrained. Use a checkpoint of the "
            "run, or gather the weights and save again.",
        )


class AdapterTensors:
    def __init__(self, name: str, config: dict[str, Any], found: Headers, base_name: str) -> None:
        self._name, self._config, self._found = name, config, found
        self._base_name = base_name

    def check(
        self, base_config: dict[str, Any], base: Headers, doubt: str, *, alone: bool, repair: bool
    ) -> CheckResult:
        """Raises `MisfitError` for what is surely wrong.

        `doubt` says why transformers' class may not be the base's. `alone` marks the served model.
        """
        require_tensors(self._name, self._found)
        clean = {name: _ADAPTER_NAME.sub("", WRAPPER.sub("", name)) for name in self._found}
        if len(set(clean.values())) < len(clean):
            raise self._refusal("it holds several adapters", "Save one with save_pretrained.")
        parsed = {old: _NAME.fullmatch(new) for old, new in clean.items()}
        tensors = {
            old: Tensor(match["layer"], match["part"], self._found[old].shape)
            for old, match in parsed.items()
            if match
        }
        self._require_pairs(list(tensors.values()))
        head_class = merge.auto_class(self._config) if alone else None
        verdict, places = CheckResult(), {one.layer: one.layer for one in tensors.values()}
        try:
            if doubt:
                raise meta_model.CannotTellError(doubt)
            model = meta_model.build(base_config, head_class)
        except meta_model.CannotTellError as reason:
            verdict.doubt = str(reason)
        else:
            # A multimodal model's layers have other names in its files, which adapters may share.
            stored = base if "text_config" in base_config else {}
            places = self._places(model, list(tensors.values()), stored)
            placed = [one._replace(layer=places[one.layer]) for one in tensors.values()]
            verdict.config = self._check_targets(model, placed, places)
            if head_class:
                self._require_head(model, placed, base)
        for old in self._found:
            one = tensors.get(old)
            new = f"{PREFIX}{places[one.layer]}.{one.part}" if one else clean[old]
            if new != old and (alone or new != PREFIX + old):  # vLLM needs no prefix; peft does.
                verdict.renamed[old] = new
        if verdict.renamed:
            old, example = next(iter(verdict.renamed.items()))
            verdict.repairs.append(f"renaming {len(verdict.renamed)} tensors, {old} to {example}")
        if verdict.config:
            verdict.repairs.append("setting target_modules to the layers that it has tensors for")
        if verdict.repairs and not repair:
            raise self._refusal(f"it needs {' and '.join(verdict.repairs)}", "Unset REPAIR_MODEL.")
        return verdict

    def _require_pairs(self, tensors: list[Tensor]) -> None:
        present = {f"{one.layer}.{one.part}" for one in tensors}
        other = {"A": "B", "B": "A"}
        halves = {
            re.sub(r"(?<=lora_)[AB]|(?<=lora_embedding_)[AB]", lambda m: other[m[0]], name)
            for name in present
        }
        if lacking := sorted(halves - present):
            raise self._refusal(f"it lacks {list_a_few(lacking)}", "Save the adapter again.")
        if self._config.get("peft_type", "LORA") != "LORA":
            return
        for one in tensors:
            patterns = (self._config.get("rank_pattern") or {}).items()
            rank = next(
                (r for key, r in patterns if re.fullmatch(rf"(.*\.)?({key})", one.layer)),
                self._config.get("r", 8),
            )
            if (
                one.part == "lora_A.weight"
                and one.shape[0] != rank
                and not _EXPERTS.search(one.layer)
            ):
                raise self._refusal(
                    f"{one.layer} has rank {one.shape[0]}, and adapter_config.json says {rank}",
                    "The rank sets the adapter's strength. Use the config that it was saved with.",
                )

    def _places(self, model: Any, tensors: list[Tensor], stored: Headers) -> dict[str, str]:
        """For each layer that the adapter names, that layer's name in the model."""
        shapes = {
            name.rpartition(".")[0]: one.shape
            for name, one in stored.items()
            if name.endswith(".weight")
        }
        shapes |= _layer_shapes(model)
        groups: dict[str, list[Tensor]] = {}
        for one in tensors:
            groups.setdefault(_split(one.layer)[0], []).append(one)
        starts = {_split(name)[0] for name in _layer_shapes(model)}
        places: dict[str, str] = {}
        for start, group in groups.items():
            judged = [one for one in group if not _EXPERTS.search(one.layer)]

            def fits(other: str, judged: list[Tensor] = judged) -> bool:
                return all(_fits(one, shapes.get(_joined(other, one.layer))) for one in judged)

            options = [start] if fits(start) else []
            if not options and not any(one.layer in shapes for one in judged):
                leaf = start.rpartition(".")[2]
                same_kind = [
                    s for s in starts if bool(TOWER.search(s)) == bool(TOWER.search(start))
                ]
                options = [s for s in same_kind if s.rpartition(".")[2] == leaf and fits(s)]
                options = options or ([start] if leaf in _HEADS else [])  # vLLM can add a head.
            if len(options) != 1:
                raise self._misfit(judged, shapes)
            places |= {one.layer: _joined(options[0], one.layer) for one in group}
        if len(set(places.values())) < len(places):
            raise self._refusal("it names some layers in two ways", "Save the adapter again.")
        return places

    def _misfit(
        self, tensors: list[Tensor], shapes: Mapping[str, tuple[int, ...]]
    ) -> TensorMismatchError:
        if unknown := sorted({one.layer for one in tensors if one.layer not in shapes}):
            return self._refusal(f"the model has no {list_a_few(unknown)}", _OTHER_BASE)
        wrong = [
            f"{one.layer}.{one.part} is {list(one.shape)} for a layer of {list(shapes[one.layer])}"
            for one in tensors
            if not _fits(one, shapes[one.layer])
        ]
        return self._refusal(list_a_few(wrong), _OTHER_BASE)

    def _check_targets(
        self, model: Any, placed: list[Tensor], places: dict[str, str]
    ) -> dict[str, Any] | None:
        """Refuse an adapter that lacks a layer which its config names. Returns a better config."""
        if self._config.get("peft_type", "LORA") != "LORA" or self._config.get("layer_replication"):
            return None
        layers = _layer_shapes(model)
        adapted = {one.layer for one in placed if one.part.startswith("lora_")}
        judged = {name for name in adapted if name in layers and not _EXPERTS.search(name)}
        if not adapted and self._config.get("target_modules"):
            raise self._refusal("it has no LoRA matrices", "Save the adapter again.")
        # Towers that training left out, and heads, are often within the config's patterns.
        stacks = {_split(name)[0] for name in judged if _STACK.match(name)}
        old_starts = {_split(new)[0]: _split(old)[0] for old, new in places.items()}
        lacking = [
            name
            for name, shape in layers.items()
            if (start := _split(name)[0]) in stacks and len(shape) == 2 and name not in adapted
            if not _EXPERTS.search(name)
            and _is_target(self._config, _joined(old_starts[start], name))
        ]
        if lacking:
            raise self._refusal(
                f"adapter_config.json names {list_a_few(lacking)}, for which it has no tensors",
                "It was saved in part, or trained on a smaller model. Save it again, or set "
                "BASE_MODEL.",
            )
        patterns = {
            key: {places.get(name, name): value for name, value in self._config[key].items()}
            for key in ("rank_pattern", "alpha_pattern")
            if self._config.get(key)
        }
        config = self._config | patterns
        listed = config.get("target_modules") not in (None, "all-linear")
        if config == self._config and (not listed or all(_is_target(config, n) for n in judged)):
            return None
        narrowing = dict.fromkeys(("layers_to_transform", "layers_pattern", "exclude_modules"))
        return config | narrowing | {"target_modules": sorted(adapted)}

    def _require_head(self, model: Any, placed: list[Tensor], base: Headers) -> None:
        """A head that is in neither the base nor the adapter would be random."""
        supplied = {f"{one.layer}.{one.part}" for one in placed} | base.keys()
        body = f"{model.base_model_prefix}."
        lacking = [
            name
            for name, _ in model.named_parameters()
            if base
            and model.base_model is not model
            and not name.startswith(body)
            and name not in supplied
        ]
        if lacking:
            raise self._refusal(
                f"neither has {list_a_few(lacking)}", "Train with the head in modules_to_save."
            )

    def _refusal(self, what: str, remedy: str) -> TensorMismatchError:
        return TensorMismatchError(
            f"The adapter {self._name} does not fit {self._base_name}: {what}.", remedy
        )


def _layer_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Each module with parameters of its own. A matrix's shape is its outputs, then its inputs."""
    shapes = {}
    for name, module in model.named_modules():
        if (weight := next(module.parameters(recurse=False), None)) is not None:
            transposed = type(module).__name__ == "Conv1D"
            shapes[name] = tuple(weight.shape)[:: -1 if transposed else 1]
    return shapes


def _fits(tensor: Tensor, layer: tuple[int, ...] | None) -> bool:
    """The rows of the vocabulary and of a classifier are free: a merge resizes them."""
    if layer is None or len(layer) != 2 or len(tensor.shape) != 2:
        return layer is not None
    if tensor.part == "lora_B.weight" and _STACK.match(tensor.layer):
        return tensor.shape[0] == layer[0]
    return tensor.part != "lora_A.weight" or tensor.shape[1] == layer[1]


def _split(layer: str) -> tuple[str, str]:
    """`model.layers.0.mlp` is the stack `model.layers`, and `0.mlp` within it."""
    return (found[1], found[2]) if (found := _STACK.fullmatch(layer)) else (layer, "")


def _joined(start: str, layer: str) -> str:
    """The layer's name if its stack were named `start`."""
    return ".".join(filter(None, [start, _split(layer)[1]]))


def _is_target(config: dict[str, Any], layer: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    if not config.get("target_modules") or config["target_modules"] == "all-linear":
        return False
    keys = (
        "target_modules",
        "exclude_modules",
        "modules_to_save",
        "layers_to_transform",
        "layers_pattern",
    )
    return bool(
        check_target_module_exists(SimpleNamespace(**{key: config.get(key) for key in keys}), layer)
    )
