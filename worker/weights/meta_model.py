"""Compare a checkpoint's tensor headers with transformers' model, built on the meta device.

torch's meta device holds shapes but no data. Only transformers' own classes are used, so no code
that comes with a model runs.
"""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from worker.errors import reraise_if_ours
from worker.weights import headers
from worker.weights.headers import Header, Headers

Shape = tuple[int, ...]

# Tensors that may be missing or extra without harm: constants that some releases of transformers
# save and others compute, KV cache scales, and the vector that masks speech in training.
_BUFFER = re.compile(
    r"""(?x) (inv_freq|position_ids|_cached|masked_bias|causal_mask|num_batches_tracked
    |masked_spec_embed
    |_extra_state|\.(attn|attention)\.bias|embed_positions(\.weights)?|_float_tensor|\.([qkv]|kv|prob)_scale)$"""
)
# Matches quantization data such as `weight_scale`, which we do not give to transformers. It would
# take that tensor for a second part of `weight`, and join the two.
_QUANTIZED_PART = re.compile(r"\.weight_\w+$|_scales$")
# Tensors of a quantized layer other than its matrix.
_BESIDE_MATRIX = re.compile(r"bias|scale|zero|idx|shape|format|SCB")
_SCALE = re.compile(r"(?<!input_)(?<!output_)(?<!global_)scales?(_inv)?$|absmax|SCB")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)")


class CannotTellError(Exception):
    """The check is inconclusive for this model. The message says why."""


@dataclass
class Comparison:
    """How a checkpoint differs from `model`.

    Tensors are listed under their names in `model`, which may differ from their names in the files.
    """

    model: Any
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    # By name, the shape in the checkpoint and the shape that the model expects.
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)

    @property
    def faults(self) -> int:
        """The number of tensors that are missing, unused or of the wrong shape."""
        return len(self.missing) + len(self.unused) + len(self.misshapen)


def build(config: Mapping[str, Any], auto_class: str | None = None) -> Any:
    """Build transformers' model for `config` on the meta device, or raise `CannotTellError`.

    `auto_class` names an auto class, to build the model with another head than the config's.
    """
    import torch
    import transformers

    loader, parsed = _class_and_config(config)
    if auto_class:
        loader = getattr(transformers, auto_class).from_config
    # A few of transformers' classes need more arguments than a config, which is a TypeError.
    with _library_call(TypeError), torch.device("meta"):
        return loader(parsed)


def compare(config: Mapping[str, Any], found: Headers, *, quantized: bool) -> Comparison:
    """Load the headers `found` into transformers' model, and return what does not match.

    For a quantized model only the layers' names are compared, because each quantization method has
    its own tensor layout. Raises `CannotTellError` if transformers cannot load the model.
    """
    given = _as_plain_layers(found) if quantized else found
    loader, parsed = _class_and_config(config)
    with _library_call(RuntimeError, TypeError):  # torch refuses an invalid shape or dtype.
        tensors = headers.on_meta(given)
    options = {"dtype": "float32", "device_map": "meta", "use_kernels": False}
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with _library_call():
        model, info = loader.from_pretrained(None, config=parsed, state_dict=tensors, **options)
    buffers = {name for name, _ in model.named_buffers()}
    missing = [name for name in info["missing_keys"] if not _BUFFER.search(name)]
    extra = [name for name in info["unexpected_keys"] if not _BUFFER.search(name)]
    unused = [name for name in extra if name not in buffers and _is_learned(given.get(name))]
    if quantized:
        modules = {name for name, _ in model.named_modules()}
        weights = [name for name in unused if name.endswith(".weight")]
        unused = [name for name in weights if name.removesuffix(".weight") not in modules]
        return Comparison(model, sorted(missing), sorted(unused))
    shapes = {name: (tuple(a), tuple(b)) for name, a, b in sorted(info["mismatched_keys"])}
    return Comparison(model, sorted(missing), sorted(unused), shapes)


def missing_experts(found: Headers) -> list[str]:
    """List the matrices that one expert lacks although other experts of the same layer have them.

    vLLM stacks the experts of a layer into one tensor, and would not notice the gap.
    """
    layers: dict[str, set[tuple[int, str]]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, found)):
        layers.setdefault(match[1], set()).add((int(match[2]), match[3].partition(".")[0]))
    return [
        f"{layer}.{number}.{part}"
        for layer, existing in layers.items()
        for part in sorted({part for _, part in existing})
        for number in range(min(max(existing)[0] + 1, len(found)))
        if (number, part) not in existing
    ]


def missing_scales(found: Headers) -> list[str]:
    """List the quantized matrices that lack a scale although others in the model have one."""
    scaled = {re.sub(r"\.(weight\..*|[^.]+)$", "", name) for name in found if _SCALE.search(name)}
    matrices = [name for name in found if name.endswith((".weight", ".qweight", ".weight_packed"))]
    packed = {name.rpartition(".")[0] for name in matrices if is_packed(found[name])}
    return [f"the scale of {layer}" for layer in sorted(packed - scaled)] if packed & scaled else []


def is_packed(header: Header) -> bool:
    """Whether the tensor looks like a quantized matrix."""
    return len(header.shape) == 2 and header.dtype.startswith(("float8", "int8", "int32", "uint8"))


def _is_learned(header: Header | None) -> bool:
    """Whether a tensor may be a trained parameter.

    `header` is None if transformers has renamed the tensor, which then counts as trained.
    """
    return header is None or "float" in header.dtype


def _as_plain_layers(found: Headers) -> dict[str, Header]:
    """Return headers in which each quantized layer has a float `weight`, as if unquantized."""
    plain = {}
    for name, header in found.items():
        layer, _, leaf = name.rpartition(".")
        if ".weight." in name:  # bitsandbytes names its scales like `weight.absmax`.
            continue
        if not _QUANTIZED_PART.search(name):
            plain[name.removesuffix("_blocks")] = header._replace(dtype="float32")
        if not _BESIDE_MATRIX.search(leaf) and f"{layer}.weight" not in found:
            plain[f"{layer}.weight"] = Header((2, 2), "float32")
    return plain


def _class_and_config(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return transformers' model class and its config object, with quantization left out."""
    import transformers

    architecture = (config.get("architectures") or ["no architecture"])[0]
    with _library_call():  # transformers imports a model's module when its class is first used.
        loader: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel not in getattr(loader, "__mro__", ())[1:]:
        raise CannotTellError(f"transformers has no class for {architecture}")
    values = copy.deepcopy(dict(config))
    for part in (values, values.get("text_config") or {}):
        for key in ("quantization_config", "compression_config", "attn_implementation"):
            part.pop(key, None)
    with _library_call(AttributeError):  # An abstract class has no config class.
        return loader, loader.config_class.from_dict(values, attn_implementation="eager")


@contextlib.contextmanager
def _library_call(*raised_directly: type[Exception]) -> Iterator[None]:
    """Wrap a call of transformers or torch: keep it quiet, and raise `CannotTellError` if it fails.

    An error that comes from the worker's own code is a bug, and is raised unchanged. A C function
    has no Python frame, so its errors also seem to come from the calling code. `raised_directly`
    lists the types that the call is expected to raise in that way.
    """
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if not isinstance(error, raised_directly):
            reraise_if_ours(error)
        reason = " ".join(str(error).split())[:200]
        raise CannotTellError(f"transformers cannot load it without data ({reason})") from None
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
