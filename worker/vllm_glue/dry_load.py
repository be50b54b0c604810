"""The dry load: build vLLM's model on torch's meta device, and feed it the tensors without data.

The dry load checks what transformers cannot: other layouts of the tensors, architectures that
transformers lacks, and whether vLLM has the layers that an adapter adapts. It runs in a forked
child, because it sets up global state in vLLM.
"""

import collections
import functools
import logging
import re
import tempfile
from dataclasses import dataclass, field
from typing import Any

from worker.errors import ModelError, is_transient, reraise_if_ours
from worker.host import child, process
from worker.log import logger
from worker.model.resolve import Model
from worker.settings import Settings
from worker.vllm_glue import engine_options, patches, vllm_config
from worker.vllm_glue.lora_layers import LoraLayers
from worker.weights import check_result, headers, tensor_checks
from worker.weights.tensor_checks import DryLoadRequest

CANNOT_LOAD = (
    "Choose an architecture that vLLM lists as supported. If this is one, compare the tensors' "
    "names with those of the published model."
)
_SECONDS = 180
# The options that decide which model is built. The others concern how it runs.
_OPTIONS = """model tokenizer trust_remote_code dtype max_model_len tokenizer_mode
    skip_tokenizer_init kv_cache_memory_bytes model_class_overrides""".split()
# Errors that come from the lack of data, or of vLLM's compiled kernels in its module `_C`.
_NEEDS_DATA = re.compile(r"\b[Mm]eta\b|data_ptr|no storage|\b_C\b")
_MATRICES = ("weight", "qweight", "weight_packed", "w13_weight", "w2_weight")


class NeedsMergeError(ModelError):
    """vLLM's LoRA would skip part of the served adapter."""


@dataclass
class DryLoadResult:
    doubt: str = ""  # Why the dry load was inconclusive, if it was.
    failure: str = ""  # An error that vLLM raised, and will raise in a start too.
    missing: list[str] = field(default_factory=list)  # Parameters that no tensor fills.
    # Whether vLLM's model class uses the embeddings as its output head, whatever the config says.
    always_ties: bool = False
    settled: bool = True  # Whether it may be cached. After an exception, another try may differ.
    # Maps an adapter's name to the layers that it adapts and that vLLM's LoRA cannot.
    skipped: dict[str, list[str]] = field(default_factory=dict)
    lora_layers: LoraLayers | None = None


def check(settings: Settings, model: Model, *, starts: bool) -> None:
    """Run the dry load if the earlier checks requested one, and raise if the tensors do not fit.

    `starts` is true if the engine will load next and report its own errors. In that case, an error
    from vLLM in the dry load is raised only if the earlier checks found a fault too.
    """
    if not (request := model.question):
        return
    found = _load_in_a_child(settings, model, request)
    refuse = functools.partial(check_result.refuse, settings)
    if found.failure and request.fault:
        return refuse(request.fault)
    if found.failure and not starts:
        return refuse(f"vLLM cannot load {model.name}: {found.failure}", CANNOT_LOAD)
    if found.missing:
        cause = f"The weights of {model.name} do not fill {check_result.list_a_few(found.missing)}."
        return refuse(cause, request.fault or "Save or copy the model again.")
    if found.always_ties:
        cause = f"{model.name} has an output head of its own, which vLLM's class for it ignores."
        return refuse(cause, "Set MODEL_IMPL=transformers.")
    for name, layers in found.skipped.items():
        cause = f"vLLM's LoRA cannot adapt {check_result.list_a_few(layers)} of {name}."
        if model.served_by_lora:
            check_result.store(settings, request.key, check_result.CheckResult(needs_merge=True))
            raise NeedsMergeError(cause)
        return refuse(cause, "Serve it as MODEL_NAME, where it is merged.")
    result = check_result.CheckResult()
    if request.doubt and (why := found.doubt or found.failure):
        result.doubt = f"{request.doubt}, and {why}. {request.fault}".strip()
    elif found.doubt and not starts:
        logger.warning("Cannot tell whether vLLM will load %s: %s.", model.name, found.doubt)
        return None  # Do not cache this. Unlike `check`, a later start may have a GPU and can tell.
    elif why := found.doubt or found.failure:
        result.doubt = f"{why}."
    tensor_checks.warn_if_inconclusive(model.name, result)
    return check_result.store(settings, request.key, result) if found.settled else None


def lora_layers(settings: Settings, model: Model) -> LoraLayers | None:
    """Find the layers that vLLM's LoRA can adapt, for the adapters that arrive later."""
    request = DryLoadRequest("", {}, "", "", lists_lora_layers=True)
    found = _load_in_a_child(settings, model, request)
    if why := found.doubt or found.failure:
        logger.warning("Cannot tell which layers of %s an adapter may adapt: %s.", model.name, why)
    return found.lora_layers


def _load_in_a_child(settings: Settings, model: Model, request: DryLoadRequest) -> DryLoadResult:
    chosen = engine_options.options(settings, model)
    options = {name: chosen[name] for name in (*_OPTIONS, *check_result.OPTIONS) if name in chosen}

    def load(_: object) -> DryLoadResult:
        if not logger.isEnabledFor(logging.DEBUG):
            process.silence()
        try:
            return load_without_data(options, request)
        except Exception as error:
            reraise_if_ours(error)
            logger.debug("The dry load failed.", exc_info=True)
            doubt = f"vLLM's model cannot be tried without data ({_short(error)})"
            return DryLoadResult(doubt, settled=False)

    loader = child.fork("The dry load", load)
    try:
        result: DryLoadResult = loader.receive(_SECONDS)
    except (EOFError, TimeoutError):
        result = DryLoadResult("the process that tried vLLM's model gave no answer", settled=False)
    finally:
        loader.stop()
    return result


def load_without_data(options: dict[str, Any], question: DryLoadRequest) -> DryLoadResult:
    """Do the dry load in this process, with `options` as the options of `vllm serve`."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        patches.apply(patches.DRY_LOAD_CONFIG, lambda *_: staticmethod(lambda _: None))
    _, engine_args = vllm_config.parse(engine_options.arguments(options | {"enforce_eager": True}))
    config = engine_args.create_engine_config()
    # vLLM's Transformers backend builds the model on this device.
    config.device_config.device = torch.device("meta")
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        ensure_model_parallel_initialized(1, 1, backend="gloo")
        try:
            with torch.device("meta"):
                model = initialize_model(config)
        except Exception as error:
            # A model class from vLLM may fail only because there is no GPU or no data, so its
            # failure is inconclusive. A class from transformers needs neither, so its failure is
            # real.
            wrapped = config.model_config.using_transformers_backend()
            if not wrapped or config.model_config.quantization or _is_inconclusive(error):
                raise
            return DryLoadResult(failure=_short(error), settled=False)
        if question.lists_lora_layers:
            return DryLoadResult(lora_layers=LoraLayers.of(model))
        adapters = question.adapters.items()
        skipped = {name: LoraLayers.of(model).skipped(tensors) for name, tensors in adapters}
        found = DryLoadResult(skipped={name: layers for name, layers in skipped.items() if layers})
        served = config.model_config
        if question.untied and served.runner_type == "generate" and not served.quantization:
            rows = served.get_vocab_size()
            found.always_ties = sum(p.ndim == 2 and len(p) >= rows for p in model.parameters()) < 2
        own_loader = "bitsandbytes" in (served.quantization, config.load_config.load_format)
        if question.found and (own_loader or getattr(model, "secondary_weights", None)):
            found.doubt = "vLLM reads its weights in a way of their own"
        elif question.found:
            try:
                found.missing = _load(model, question, quantized=bool(served.quantization))
            except Exception as error:
                reraise_if_ours(error)
                setattr(found, "doubt" if _is_inconclusive(error) else "failure", _short(error))
                found.settled = False
    return found


def _load(model: Any, request: DryLoadRequest, *, quantized: bool) -> list[str]:
    """Load the data-less tensors into the model. Returns the parameters that they do not fill."""
    from torch.utils._python_dispatch import TorchDispatchMode

    written = collections.Counter[int]()

    class CountWrites(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if call._schema.is_mutable and hasattr(args[0], "untyped_storage"):
                written[args[0].untyped_storage()._cdata] += args[0].numel()
            return call(*args, **kwargs or {})

    with CountWrites():
        loaded = model.load_weights(iter(headers.on_meta(request.found).items()))
    missing = []
    for name, weight in model.named_parameters():
        count, (layer, _, leaf) = written[weight.untyped_storage()._cdata], name.rpartition(".")
        # vLLM lists a fused layer, such as qkv_proj, as loaded once any of its parts is.
        joined = hasattr(model.get_submodule(layer), "output_sizes") and leaf in _MATRICES
        absent = loaded is not None and name not in loaded and not count
        needed = weight.numel() and (leaf in _MATRICES or not quantized) and "scale" not in leaf
        partial = joined and not quantized and 0 < count < weight.numel()
        if (absent and needed) or partial:
            missing.append(name)
    return missing


def _is_inconclusive(error: Exception) -> bool:
    """Whether the error comes from the dry load's circumstances, and says nothing of the model."""
    by_type = isinstance(error, NotImplementedError) or is_transient(error)
    return by_type or bool(_NEEDS_DATA.search(str(error)))


def _short(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".partition(" The available parameters")[0]
    return " ".join(text.split())[:400]
