"""Find the RunPod GPUs and SageMaker instances on which a model fits, with their prices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from worker.errors import ModelError, SettingsError, gib
from worker.settings import Settings
from worker.sizing import cards, checkpoint, parallelism, sharing
from worker.sizing import prices as price_table
from worker.sizing.fit import FitLevel, Load, batch_defaults
from worker.sizing.prices import Prices

# Unless told otherwise, a worker should have room for this many requests of this many tokens.
CONCURRENCY = 16
REQUEST_TOKENS = 2048
_RUNPOD_COUNTS = (1, 2, 4, 8)
_MEMORY_FOR_A_MERGE = 1.5  # A merge needs this multiple of the weights' size in host memory.


@dataclass(frozen=True)
class Option:
    """One machine that can be rented, and how well the model fits on it."""

    platform: str | None  # "runpod" or "sagemaker", or None if neither platform rents these GPUs.
    gpu: str
    count: int
    pool: str | None
    gpu_ids: tuple[str, ...]
    instance_type: str | None
    gpu_memory_bytes: int  # The memory of one GPU.
    fits: bool  # Whether the model fits with a margin for the estimate's error.
    verdict: FitLevel  # "fits", "tight" (it may fit, but without the margin) or "no".
    reason: str  # Why the model does not fit, or is tight.
    max_model_len: int
    longest_context: int
    kv_cache_tokens: int
    sequences: float  # How many requests of `max_model_len` tokens fit at once.
    variables: dict[str, str]  # The environment variables to set on this machine.
    weight_bytes: int  # The size of the weights on all GPUs together.
    disk_bytes: int
    smaller: str = ""  # Why the platform's next smaller option does not fit.
    usd_per_hour: float | None = None  # For one worker, with all its GPUs.
    price_date: str | None = None  # "live", or the month of the table that the price comes from.
    request_tokens: int = 0  # The length of a request, with its answer, in the traffic planned for.
    requests_at_once: int = 0  # How many such requests run at once.
    has_room: bool = False  # Whether `requests_at_once` reaches the wanted concurrency.
    lacks_bfloat16: bool = False  # If so, the model would run in float16, which can overflow.
    extra_models_bytes: int = 0  # The memory of the first GPU that EXTRA_MODELS take.

    @property
    def rented_as(self) -> str:
        """The instance type or the pool; "" if neither platform rents these GPUs."""
        return self.instance_type or self.pool or ""

    @property
    def label(self) -> str:
        return f"{self.count} x {self.gpu}" + (f" ({self.rented_as})" if self.rented_as else "")


class _Machine(NamedTuple):
    card: cards.Card
    gpus: int
    platform: str | None
    instance_type: str | None = None


def options(
    settings: Settings,
    *,
    platform: str | None = None,
    gpu: str | None = None,
    count: int | None = None,
    context: int | None = None,
    concurrency: int | None = None,
    prices: Prices | None = None,
) -> list[Option]:
    """Return an option for every matching machine, smallest first, even if it is too small.

    `concurrency` is the number of requests that a worker should run at once. Each has `context`
    tokens if both are given, and else REQUEST_TOKENS. `prices` are the platforms' live prices; a
    platform that has none among them gets those of the dated table.
    """
    machines = _machines(platform, gpu, count)
    model, extras = checkpoint.read(settings, context), sharing.read(settings)
    model = replace(
        model,
        disk_bytes=sum(one.disk_bytes for one in (model, *extras)),
        merge_bytes=sum(one.merge_bytes for one in (model, *extras)),
    )
    if _instance_type(gpu) not in cards.INSTANCES:
        machines = [_with_memory_for_a_merge(machine, model) for machine in machines]
    found = []
    previous: dict[str | None, Option] = {}
    for machine in sorted(machines, key=lambda one: (one.card.memory * one.gpus, one.gpus)):
        card = replace(machine.card, taken=sharing.taken(extras, machine.card))
        option = _option(model, machine._replace(card=card), context, concurrency)
        option = _priced(option, prices or {})
        if 0 < card.capability < 8 and any(map(_runs_in_bfloat16, extras)):
            option = replace(option, lacks_bfloat16=True)
        if (last := previous.get(option.platform)) and not last.fits:
            option = replace(option, smaller=f"{last.label}: {last.reason}")
        previous[option.platform] = option
        found.append(option)
    return found


def smallest(found: Sequence[Option]) -> Option:
    """Return the first option that fits, from a list sorted by size. Raises if none does."""
    for option in found:
        if option.fits:
            return option
    raise ModelError(
        f"The model does not fit safely even on {found[-1].label}: {found[-1].reason}.",
        "Allow larger or more GPUs, lower MAX_MODEL_LEN, or use a quantized checkpoint.",
    )


def _instance_type(gpu: str | None) -> str:
    return "ml." + (gpu or "").strip().lower().removeprefix("ml.")


def _machines(platform: str | None, gpu: str | None, count: int | None) -> list[_Machine]:
    instance = _instance_type(gpu)
    if named := cards.INSTANCES.get(instance):
        offered = [_Machine(named.card, named.gpus, "sagemaker", instance)]
    else:
        chosen = cards.named(gpu) if gpu is not None else cards.CARDS
        offered = [machine for card in chosen for machine in _offers(card, count)]
        if gpu and count and not platform and all(one.gpus != count for one in offered):
            offered = [_Machine(card, count, None) for card in chosen]
    found = [m for m in offered if platform in (None, m.platform) and count in (None, m.gpus)]
    if not found:
        wanted = f"{count} x {gpu or 'GPU'}" if count else gpu
        raise SettingsError(
            f"{platform or 'SageMaker'} does not offer {wanted}.",
            "`llm-worker plan` lists what RunPod and SageMaker offer.",
        )
    return found


def _offers(card: cards.Card, count: int | None) -> Iterator[_Machine]:
    """Yield the machines that have this card.

    For SageMaker, only the smallest instance type with each number of GPUs is included.
    """
    if card.pool:
        counts = [1] if card.is_slice else [count] if count else _RUNPOD_COUNTS
        yield from (_Machine(card, n, "runpod") for n in counts)
    smallest_size: dict[int, str] = {}
    for name, instance in cards.INSTANCES.items():
        if instance.card == card:
            smallest_size.setdefault(instance.gpus, name)
    yield from (_Machine(card, n, "sagemaker", name) for n, name in smallest_size.items())


def _with_memory_for_a_merge(machine: _Machine, model: checkpoint.Checkpoint) -> _Machine:
    """Return the smallest instance type with the same GPUs whose host can merge the adapter."""
    for name, size in cards.INSTANCES.items() if machine.instance_type else ():
        same_gpus = (size.card, size.gpus) == (machine.card, machine.gpus)
        if same_gpus and size.memory >= model.merge_bytes * _MEMORY_FOR_A_MERGE:
            return machine._replace(instance_type=name)
    return machine


def _priced(option: Option, live: Prices) -> Option:
    on_sagemaker = bool(option.instance_type)
    is_live = any(name.startswith("ml.") == on_sagemaker for name in live)
    if not (price := (live if is_live else price_table.TABLE).get(option.rented_as)):
        return option
    return replace(
        option,
        usd_per_hour=round(price * (1 if on_sagemaker else option.count), 4),
        price_date="live" if is_live else price_table.DATES[str(option.platform)],
    )


def _option(
    model: checkpoint.Checkpoint, machine: _Machine, context: int | None, concurrency: int | None
) -> Option:
    card, gpus, platform, instance_type = machine
    split = parallelism.choose(model.shape, model.weights, card, gpus, model.engine)
    engine: dict[str, Any] = {**model.engine, **split}
    copies = engine.get("data_parallel_size", 1)
    variables = {name: size for name, size in split.items() if gpus > 1}
    wanted = concurrency or CONCURRENCY
    if limit := engine.get("max_num_seqs"):
        wanted = min(wanted, limit * copies)
    elif (each := math.ceil(wanted / copies)) > batch_defaults(card)[1]:
        engine["max_num_seqs"] = variables["max_num_seqs"] = each
    load = Load(model.shape, model.weights, card, engine)
    fit = load.estimate()
    tokens = context if context and concurrency else min(REQUEST_TOKENS, fit.max_model_len)
    at_once = load.requests_at_once(fit.kv_cache_bytes, tokens) * copies
    used = engine[parallelism.TENSOR] * engine.get(parallelism.PIPELINE, 1) * copies
    if used > gpus:
        fit = replace(fit, verdict="no", reason=f"the settings need {used} GPUs")
    elif instance_type and (disk := cards.INSTANCES[instance_type].disk) < model.disk_bytes:
        reason = f"the files take {gib(model.disk_bytes)}, and its disk has {gib(disk)}"
        fit = replace(fit, verdict="no", reason=reason)
    elif used < gpus and fit.reason and (why := parallelism.obstacle(model.shape, gpus)):
        fit = replace(fit, reason=f"{fit.reason}; {why}")
    variables |= {"max_model_len": context} if context else {}
    variables |= {"max_num_seqs": fit.max_num_seqs} if fit.max_num_seqs else {}
    return Option(
        platform=platform,
        gpu=card.name,
        count=gpus,
        pool=card.pool if platform == "runpod" else None,
        gpu_ids=card.gpu_ids if platform == "runpod" else (),
        instance_type=instance_type,
        gpu_memory_bytes=card.memory,
        fits=fit.verdict == "fits",
        verdict=fit.verdict,
        reason=fit.reason,
        max_model_len=fit.max_model_len,
        longest_context=fit.longest_context,
        kv_cache_tokens=fit.kv_cache_tokens * copies,
        sequences=round(fit.sequences * copies, 2),
        variables={name.upper(): str(value) for name, value in variables.items()},
        weight_bytes=fit.weight_bytes * used,
        disk_bytes=model.disk_bytes,
        extra_models_bytes=card.taken,
        request_tokens=tokens,
        requests_at_once=at_once,
        has_room=fit.verdict == "fits" and at_once >= wanted,
        lacks_bfloat16=0 < card.capability < 8 and _runs_in_bfloat16(model),
    )


def _runs_in_bfloat16(model: checkpoint.Checkpoint) -> bool:
    if (asked := model.engine.get("dtype", "auto")) != "auto":
        return bool(asked == "bfloat16")
    configs = model.shape.config, model.shape.text
    return any("bfloat16" in (one.get("dtype"), one.get("torch_dtype")) for one in configs)
