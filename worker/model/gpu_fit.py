"""Apply the estimates of `llm-worker plan` to the GPUs of the worker that is starting."""

from collections.abc import Mapping
from typing import Any

from worker.config import table
from worker.errors import ModelError, SettingsError
from worker.host import hardware, memory
from worker.log import logger
from worker.model.resolve import Model
from worker.settings import Settings
from worker.sizing import cards, fit, parallelism, weight_sizes
from worker.sizing.fit import Load
from worker.sizing.parallelism import PIPELINE, TENSOR
from worker.sizing.shape import Shape

_UTILIZATION = "gpu_memory_utilization"
_QUEUE_BYTES = 241 * 2**20  # The largest queue that vLLM puts in /dev/shm for several GPUs.
_MORE_ROOM = (
    "Use larger or more GPUs or a quantized checkpoint, or lower MAX_MODEL_LEN; `llm-worker plan` "
    "lists the GPUs that fit."
)


def options(settings: Settings, model: Model, chosen: Mapping[str, Any]) -> dict[str, float]:
    """Return the vLLM options that depend on this worker's GPUs, given those `chosen` so far.

    They are the parallel sizes, a lower `max_num_seqs` if the start would fail with vLLM's default,
    and the share of the memory that EXTRA_MODELS leave.
    """
    if not (gpus := _gpus(settings)):
        return {}
    shape, weights = _sizes(model)
    card = _card(settings, gpus)
    engine = {name: chosen[name] for name in chosen if name != TENSOR or name in settings.engine}
    parallelism.require_valid(settings, shape)
    found = parallelism.choose(shape, weights, card, len(gpus), engine)
    if _lacks_shared_memory(settings) and not {TENSOR, PIPELINE} & engine.keys():
        alone = Load(shape, weights, card, engine)
        if not card.memory or alone.estimate().verdict != "no":
            found = {TENSOR: 1}
    if card.memory and "max_num_seqs" not in engine:
        limit = Load(shape, weights, card, engine | found).estimate().max_num_seqs
        found |= {"max_num_seqs": limit} if limit else {}
    if not (card.taken and card.memory):
        return {**found}
    left = chosen.get(_UTILIZATION, fit.UTILIZATION) * (1 - card.taken / card.memory)
    return {**found, _UTILIZATION: round(left, 4)}


def require_fit(settings: Settings, model: Model, chosen: Mapping[str, Any]) -> None:
    """Raise if the model certainly cannot start on this worker's GPUs, and warn if it might not."""
    gpus = _gpus(settings)
    if not gpus or hardware.is_multi_host(settings):
        parallelism.require_valid(settings, Shape(model.config))
        return
    per_copy = chosen[TENSOR] * chosen.get(PIPELINE, 1)
    if (needed := per_copy * chosen.get("data_parallel_size", 1)) > len(gpus):
        raise SettingsError(
            f"The settings need {needed} GPUs, and this worker has {len(gpus)}.",
            f"Lower {settings.variable(TENSOR)}, or give the worker more GPUs.",
        )
    if len(gpus) > 1 and _lacks_shared_memory(settings):
        problem = f"/dev/shm has {(memory.free_shared() or 0) // 2**20} MiB free"
        remedy = "Start the container with `--shm-size 2g` or `--ipc host`."
        if per_copy > 1:
            raise SettingsError(f"{problem}, too little to use {per_copy} GPUs.", remedy)
        if TENSOR not in settings.engine:
            logger.warning("%s, so only one GPU is used. %s", problem, remedy)
    card = _card(settings, gpus[:needed])
    if not card.memory:
        return
    if card.taken:  # `Load` itself subtracts what is taken, so it needs the share from before.
        chosen = {**chosen, _UTILIZATION: settings.engine.get(_UTILIZATION, fit.UTILIZATION)}
    load = Load(*_sizes(model), card, chosen)
    where = f"{per_copy} x {card.name}"
    # By default vLLM uses 92% of a GPU's memory. From 0.34 on, it uses all that is free.
    if reason := load.impossible(fit.UTILIZATION if table.vllm_release() < (0, 34) else 1):
        raise ModelError(f"{model.name} does not fit on {where}: {reason}.", _MORE_ROOM)
    if reason := load.estimate().reason:
        logger.warning("%s may not fit on %s: %s. %s", model.name, where, reason, _MORE_ROOM)
    if "max_num_seqs" in chosen.keys() - settings.engine.keys():
        logger.info(
            "MAX_NUM_SEQS is %d, since each sequence keeps a state in the KV cache.",
            chosen["max_num_seqs"],
        )


def smallest_card(settings: Settings) -> cards.Card | None:
    gpus = _gpus(settings)
    return _card(settings, gpus) if gpus else None


def _gpus(settings: Settings) -> list[hardware.Gpu]:
    found = hardware.gpus(settings)
    if "device_ids" in settings.engine:
        return found[: len(str(settings.engine["device_ids"]).split(","))]
    return found


def _card(settings: Settings, gpus: list[hardware.Gpu]) -> cards.Card:
    """Describe the GPU with the least memory, since that one limits them all."""
    gpu = min(gpus, key=lambda gpu: gpu.memory)
    taken = settings.gpu_bytes_of_extras
    return cards.Card(gpu.name, gpu.memory - gpu.reserved, gpu.capability, taken=taken)


def _sizes(model: Model) -> tuple[Shape, weight_sizes.Weights]:
    shape = Shape(model.config)
    return shape, model.sizes or weight_sizes.Weights.of_files(model.weights, shape)


def _lacks_shared_memory(settings: Settings) -> bool:
    free = memory.free_shared()
    return free is not None and free < _QUEUE_BYTES and not hardware.is_multi_host(settings)
