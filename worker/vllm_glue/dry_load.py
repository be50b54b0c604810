"""Ask vLLM's own model, built on the meta device, whether it takes the tensors.

This settles what transformers cannot: other layouts, architectures that it lacks, and whether an
adapter's layers exist in vLLM. It runs in a forked child, since it sets up vLLM's global state.
"""

import collections
import contextlib
import logging
import multiprocessing
import os
import re
import tempfile
from dataclasses import dataclass, field
from typing import Any

from worker.errors import ModelError
from worker.host import process
from worker.log import logger
from worker.model.resolve import Model
from worker.settings import Settings
from worker.vllm_glue import engine_options, vllm_config
from worker.weights import check_result, headers, tensor_checks
from worker.weights.check_result import CheckResult, list_a_few
from worker.weights.tensor_checks import DryLoadRequest

CANNOT_LOAD = (
    "Choose an architecture that vLLM lists as supported. If this is one, compare the tensors' "
    "names with those of the published model."
)
_SECONDS = 180
# The options that decide which model is built. The others concern how it runs.
_OPTIONS = """model tokenizer trust_remote_code dtype max_model_len tokenizer_mode
    skip_tokenizer_init kv_cache_memory_bytes""".split()
_NEEDS_DATA = re.compile(r"\b[Mm]eta\b|data_ptr|no storage|\b_C\b")  # `_C` has the kernels.
_MATRICES = ("weight", "qweight", "weight_packed", "w13_weight", "w2_weight")


class NeedsMergeError(ModelError):
    """vLLM's LoRA would skip part of the served adapter."""


@dataclass
class DryLoadResult:
    doubt: str = ""  # Why nothing could be found out.
    failure: str = ""  # What vLLM raised, as it will in a start.
    missing: list[str] = field(default_factory=list)
    always_ties: bool = False
    settled: bool = True  # Whether another try would give the same answer.
    skipped: dict[str, list[str]] = field(default_factory=dict)  # Layers, by adapter.


def check(settings: Settings, model: Model, *, starts: bool) -> None:
    """Answer the model's open question, if it has one. Raises what a start must not get past.

    If the engine `starts` next, it will raise its own errors, so ours count only when transformers
    found a fault too.
    """
    if not (question := model.question):
        return
    answer = _ask_in_child(settings, model, question)
    if answer.failure and question.fault:
        return check_result.refuse(settings, question.fault)
    if answer.failure and not starts:
        cause = f"vLLM cannot load {model.name}: {answer.failure}"
        return check_result.refuse(settings, cause, CANNOT_LOAD)
    if answer.missing:
        cause = f"The weights of {model.name} do not fill {list_a_few(answer.missing)}."
        return check_result.refuse(
            settings, cause, question.fault or "Save or copy the model again."
        )
    if answer.always_ties:
        cause = f"{model.name} has an output head of its own, which vLLM's class for it ignores."
        return check_result.refuse(settings, cause, "Set MODEL_IMPL=transformers.")
    for name, layers in answer.skipped.items():
        cause = f"vLLM's LoRA cannot adapt {list_a_few(layers)} of {name}."
        if model.served_by_lora:
            check_result.store(settings, question.key, CheckResult(needs_merge=True))
            raise NeedsMergeError(cause)
        return check_result.refuse(settings, cause, "Serve it as MODEL_NAME, where it is merged.")
    result = CheckResult()
    if question.doubt and (why := answer.doubt or answer.failure):
        result.doubt = f"{question.doubt}, and {why}. {question.fault}".strip()
    elif answer.doubt and not starts:
        logger.warning("Cannot tell whether vLLM will load %s: %s.", model.name, answer.doubt)
        return None  # A start may have a GPU, and find out.
    elif answer.doubt:
        result.doubt = f"{answer.doubt}."
    tensor_checks.warn_if_inconclusive(model.name, result)
    return check_result.store(settings, question.key, result) if answer.settled else None


def _ask_in_child(settings: Settings, model: Model, question: DryLoadRequest) -> DryLoadResult:
    chosen = engine_options.options(settings, model)
    options = {name: chosen[name] for name in (*_OPTIONS, *check_result.OPTIONS) if name in chosen}
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def work() -> None:
        if not logger.isEnabledFor(logging.DEBUG):
            process.silence()
        try:
            theirs.send(load_without_data(options, question))
        except Exception as error:
            logger.debug("The dry load failed.", exc_info=True)
            theirs.send(
                DryLoadResult(f"vLLM's model cannot be tried without data ({_short(error)})")
            )
        os._exit(0)

    child = context.Process(target=work, name="llm-worker-dry-load", daemon=True)
    child.start()
    theirs.close()
    answer = DryLoadResult("the process that tried vLLM's model gave no answer", settled=False)
    with contextlib.suppress(EOFError):
        answer = ours.recv() if ours.poll(_SECONDS) else answer
    child.kill()
    child.join()
    return answer


def load_without_data(options: dict[str, Any], question: DryLoadRequest) -> DryLoadResult:
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform

    if current_platform.is_cpu():  # Nothing will run, and a CUDA build lacks the CPU's libraries.
        type(current_platform).check_and_update_config = staticmethod(lambda _: None)
    _, engine_args = vllm_config.parse(engine_options.arguments(options | {"enforce_eager": True}))
    config = engine_args.create_engine_config()
    config.device_config.device = torch.device("meta")  # The wrapper of transformers asks for it.
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        ensure_model_parallel_initialized(1, 1, backend="gloo")
        try:
            with torch.device("meta"):
                model = initialize_model(config)
        except Exception as error:
            # vLLM's own classes may need a GPU or the weights, unlike those of transformers.
            wrapped = config.model_config.using_transformers_backend()
            if not wrapped or config.model_config.quantization or _needs_data(error):
                raise
            return DryLoadResult(failure=_short(error))
        skipped = {name: _skipped(model, names) for name, names in question.adapters.items()}
        answer = DryLoadResult(skipped={name: layers for name, layers in skipped.items() if layers})
        served = config.model_config
        if question.untied and served.runner_type == "generate" and not served.quantization:
            rows = served.get_vocab_size()
            answer.always_ties = sum(p.ndim == 2 and len(p) >= rows for p in model.parameters()) < 2
        own_loader = "bitsandbytes" in (served.quantization, config.load_config.load_format)
        if question.found and (own_loader or getattr(model, "secondary_weights", None)):
            answer.doubt = "vLLM reads its weights in a way of their own"
        elif question.found:
            try:
                answer.missing = _load(model, question, quantized=bool(served.quantization))
            except Exception as error:
                setattr(answer, "doubt" if _needs_data(error) else "failure", _short(error))
    return answer


def _load(model: Any, question: DryLoadRequest, *, quantized: bool) -> list[str]:
    """Returns the parameters that get no data, or less than they hold."""
    from torch.utils._python_dispatch import TorchDispatchMode

    written = collections.Counter[int]()

    class CountWrites(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if call._schema.is_mutable and hasattr(args[0], "untyped_storage"):
                written[args[0].untyped_storage()._cdata] += args[0].numel()
            return call(*args, **kwargs or {})

    with CountWrites():
        loaded = model.load_weights(iter(headers.on_meta(question.found).items()))
    missing = []
    for name, weight in model.named_parameters():
        count, (layer, _, leaf) = written[weight.untyped_storage()._cdata], name.rpartition(".")
        # A layer that joins q, k and v is listed as loaded once it has any of them.
        joined = hasattr(model.get_submodule(layer), "output_sizes") and leaf in _MATRICES
        absent = loaded is not None and name not in loaded and not count
        needed = weight.numel() and (leaf in _MATRICES or not quantized) and "scale" not in leaf
        partial = joined and not quantized and 0 < count < weight.numel()
        if (absent and needed) or partial:
            missing.append(name)
    return missing


def _skipped(model: Any, tensors: list[str]) -> list[str]:
    """The layers of an adapter for which vLLM has no place."""
    from vllm.lora.utils import get_supported_lora_modules, parse_fine_tuned_lora_name
    from vllm.model_executor.models.interfaces import supports_lora
    from vllm.model_executor.utils import get_packed_modules_mapping

    mapper = getattr(model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    packed, places = get_packed_modules_mapping(model), set()
    kinds = get_supported_lora_modules(model) if supports_lora(model) else []
    for name, _ in model.named_modules(remove_duplicate=False):
        parent, dot, leaf = name.rpartition(".")
        if leaf in kinds:
            places |= {name, *(parent + dot + part for part in packed.get(leaf, ()))}
    if getattr(model, "is_pooling_model", False):
        places |= {name.removeprefix("model.") for name in places}
    layers = []
    for tensor in tensors:
        if re.search(r"\.lora_(embedding_)?A\b", tensor):
            layer = parse_fine_tuned_lora_name(tensor, mapper)[0]
            if re.sub(r"(?<=\.experts)\..*", "", layer) not in places:
                layers.append(parse_fine_tuned_lora_name(tensor)[0])
    return layers


def _needs_data(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_NEEDS_DATA.search(str(error)))


def _short(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".partition(" The available parameters")[0]
    return " ".join(text.split())[:400]
