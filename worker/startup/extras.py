"""The steps of a start that concern EXTRA_MODELS: sharing the GPU, and a process for each model."""

import functools
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from types import MappingProxyType
from typing import Any, TypeVar

from worker import extra_models, log
from worker.errors import ModelError, SettingsError, gib
from worker.host import child, environment, process
from worker.model import gpu_fit
from worker.settings import Settings
from worker.sizing import sharing

_T = TypeVar("_T")


def share_the_gpu(settings: Settings) -> tuple[Settings, list[Settings]]:
    """Return the settings of the main model and of each extra one, with their shares of the GPU."""
    extras = extra_models.of(settings)
    if not (extras and (card := gpu_fit.smallest_card(settings))):
        return settings, extras
    if not (card.memory or "gpu_memory_utilization" in settings.engine):
        raise SettingsError(
            f"The {card.name} does not report its memory, which EXTRA_MODELS has to share.",
            "Set GPU_MEMORY_UTILIZATION to the share of the model of MODEL_NAME, such as 0.7.",
        )

    def read(_: Connection) -> object:
        environment.export(settings)
        return sharing.read(settings)

    # A child reads the sizes, because the threads of a download must not outlive it.
    sizes = receive(child.fork("Reading the sizes of EXTRA_MODELS", read))
    taken = sharing.taken(sizes, card)
    if taken >= card.memory > 0:
        raise ModelError(
            f"EXTRA_MODELS need {gib(taken)}, and the {card.name} has {gib(card.memory)}.",
            "Use a larger GPU, or lower MAX_MODEL_LEN in their entries.",
        )
    log.logger.info("EXTRA_MODELS take %s of the first GPU.", gib(taken))
    engines = (
        MappingProxyType({**extra.engine, **sharing.share_of(size, card).options(card)})
        for extra, size in zip(extras, sizes, strict=True)
    )
    shared = [one.model_copy(update={"engine": next(engines)}) for one in extras]
    return settings.model_copy(update={"gpu_bytes_of_extras": taken}), shared


def fork(extra: Settings, work: Callable[[Connection], object]) -> child.Child:
    """Run `work` in a process of its own for one model. What it changes reaches no other model."""

    def run(pipe: Connection) -> object:
        process.become_a_worker()
        log.set_subject(extra_models.name_of(extra))
        for warning in extra.warnings:
            log.logger.warning("%s", warning)
        try:
            return work(pipe)
        finally:
            process.stop_children()

    return child.fork("Running the model", run, may_fork=True)


def in_turn(extras: list[Settings], work: Callable[[Settings], _T]) -> Iterator[_T]:
    """Call `work` for one model after another, each in a fork, and yield the results."""
    for extra in extras:
        forked = fork(extra, functools.partial(lambda one, _: work(one), extra))
        try:
            with extra_models.blamed(extra):
                result = receive(forked)
        finally:
            forked.stop()
        yield result


def receive(forked: child.Child) -> Any:
    """Return a child's next message. If the child has died, raise a `ModelError` that says how."""
    try:
        return forked.receive()
    except EOFError:
        forked.process.join()
        raise ModelError(f"Its process {process.ending(forked.process)}.") from None
