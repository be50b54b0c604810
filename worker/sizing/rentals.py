"""Find the RunPod GPUs and SageMaker instances on which a model fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from worker.errors import ModelError, SettingsError, gib
from worker.settings import Settings
from worker.sizing import cards, checkpoint, parallelism
from worker.sizing.fit import FitLevel, Load

_RUNPOD_COUNTS = (1, 2, 4, 8)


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

    @property
    def label(self) -> str:
        where = self.instance_type or self.pool
        return f"{self.count} x {self.gpu}" + (f" ({where})" if where else "")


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
) -> list[Option]:
    """Return an option for every matching machine, smallest first, even if it is too small."""
    machines = _machines(platform, gpu, count)
    model = checkpoint.read(settings, context)
    found = []
    previous: dict[str | None, Option] = {}
    for machine in sorted(machines, key=lambda one: (one.card.memory * one.gpus, one.gpus)):
        option = _option(model, machine, context)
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


def _machines(platform: str | None, gpu: str | None, count: int | None) -> list[_Machine]:
    instance = "ml." + (gpu or "").strip().lower().removeprefix("ml.")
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
        yield from (_Machine(card, n, "runpod") for n in ([count] if count else _RUNPOD_COUNTS))
    smallest_size: dict[int, str] = {}
    for name, instance in cards.INSTANCES.items():
        if instance.card == card:
            smallest_size.setdefault(instance.gpus, name)
    yield from (_Machine(card, n, "sagemaker", name) for n, name in smallest_size.items())


def _option(model: checkpoint.Checkpoint, machine: _Machine, context: int | None) -> Option:
    card, gpus, platform, instance_type = machine
    split = parallelism.choose(model.shape, model.weights, card, gpus, model.engine)
    engine: dict[str, Any] = {**model.engine, **split}
    fit = Load(model.shape, model.weights, card, engine).estimate()
    copies = engine.get("data_parallel_size", 1)
    used = engine[parallelism.TENSOR] * engine.get(parallelism.PIPELINE, 1) * copies
    if used > gpus:
        fit = replace(fit, verdict="no", reason=f"the settings need {used} GPUs")
    elif instance_type and (disk := cards.INSTANCES[instance_type].disk) < model.disk_bytes:
        reason = f"the files take {gib(model.disk_bytes)}, and its disk has {gib(disk)}"
        fit = replace(fit, verdict="no", reason=reason)
    elif used < gpus and fit.reason and (why := parallelism.obstacle(model.shape, gpus)):
        fit = replace(fit, reason=f"{fit.reason}; {why}")
    variables = {name: size for name, size in split.items() if gpus > 1}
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
    )
