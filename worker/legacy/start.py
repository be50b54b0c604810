"""The classes by which earlier releases started a worker. Their constructors do the work."""

import contextlib
import functools
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from worker.model.resolve import Model, ModelFiles, find_model
from worker.platforms import loading_server
from worker.platforms.service import Supervisor
from worker.settings import Settings
from worker.startup import preparation, steps


class Plan(ModelFiles):
    review = ModelFiles.check_tensors

    def __init__(self, settings: Settings, *, refresh: bool = False, must_merge: str = "") -> None:
        vars(self).update(vars(find_model(settings, refresh=refresh, must_merge=must_merge)))


class Preparation:
    def __init__(self, settings: Settings, engine_cache: Path, **options: Any) -> None:
        self._child = preparation.fork(settings, engine_cache, **options)

    def plan(self) -> Model:
        return preparation.receive_model(self._child)

    def proceed(self) -> None:
        self._child.pipe.send("proceed")

    finish = plan


class Start:
    loop = None  # The engine's event loop, set once `run` has loaded the engine.

    def __init__(
        self, settings: Settings, purpose: steps.Purpose, meanwhile: Callable[[], object] = object
    ) -> None:
        self.settings, self._purpose = settings, purpose
        self._boot = functools.partial(steps.boot, settings, meanwhile)

    def run(self, until: str = "app") -> None:
        """Run the start through the step named `until`, and keep each result as an attribute."""
        attributes = {"checks": "model", "weights": "model", "config": "engine"}

        def keep(step: str, result: object) -> None:
            if result:
                setattr(self, attributes.get(step, step), result)
            if step == until != ("app" if self._purpose == "serve" else "parsers"):
                # Stop the start. `boot` does not catch this, because it is not an `Exception`.
                raise GeneratorExit

        with contextlib.suppress(GeneratorExit):
            vars(self).update(vars(self._boot(purpose=self._purpose, after_step=keep)))


class Service(Supervisor):
    def __init__(self, settings: Settings, meanwhile: Callable[[], object] = object) -> None:
        super().__init__(settings, steps.boot(settings, meanwhile))
        self.warm_up()


class LoadingServer:
    def __init__(self, settings: Settings, listeners: Sequence[socket.socket]) -> None:
        self._child = loading_server.fork(settings, listeners)

    def dismiss(self) -> None:
        loading_server.dismiss(self._child)
