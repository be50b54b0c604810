"""Prepare the model in a child process while the parent imports vLLM.

A process rather than a thread, because download threads and a merge's memory must not be there
when the engine is forked.
"""

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from pathlib import Path

from worker.errors import HostError, ModelError, StartupError, may_pass
from worker.host import process
from worker.log import logger
from worker.model.engine_options import fits_in_page_cache
from worker.model.resolve import Model, Plan
from worker.settings import Settings
from worker.startup.engine_cache import EngineCache


class Preparation:
    def __init__(
        self,
        settings: Settings,
        engine_cache: Path,
        *,
        read_ahead: bool = True,
        refresh: bool = False,
        must_merge: str = "",
        fetch: bool = True,
    ) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()

        def work() -> None:
            self._pipe.close()
            try:
                plan = Plan(settings, refresh=refresh, must_merge=must_merge)
                theirs.send(plan.model)
                try:
                    theirs.recv()  # Wait, because the parent may refuse the model first.
                except EOFError:
                    os._exit(0)
                model = plan.review(fetch=fetch)
                if fetch:
                    EngineCache(settings, engine_cache, model).restore()
                theirs.send(model)
                if read_ahead:
                    with contextlib.suppress(OSError):  # The engine will report an unreadable file.
                        _read_ahead(model)
            except Exception as error:
                _report(error, theirs)
            os._exit(0)  # A failed download's threads are not worth waiting for.

        self._child = context.Process(target=work, name="llm-worker-prepare", daemon=True)
        self._child.start()
        theirs.close()

    def plan(self) -> Model:
        """Wait for the model as its small files describe it."""
        return self._receive()

    def proceed(self) -> None:
        self._pipe.send(None)

    def finish(self) -> Model:
        """Wait for the model with its tensors checked and, with `fetch`, its weights in place."""
        return self._receive()

    def _receive(self) -> Model:
        try:
            answer = self._pipe.recv()
        except EOFError:
            self._child.join()
            raise ModelError(
                f"The process that fetches and merges the model {process.ending(self._child)}.",
                "A merge needs memory for one copy of the weights. Use a larger machine, or run "
                "`llm-worker prepare` on one.",
            ) from None
        if isinstance(answer, StartupError):
            raise answer
        assert isinstance(answer, Model)
        return answer


def _report(error: Exception, pipe: Connection) -> None:
    if not isinstance(error, StartupError):
        logger.exception("Preparing the model failed.")
        kind = HostError if may_pass(error) else ModelError
        error = kind(f"Preparing the model failed: {type(error).__name__}: {error}")
    pipe.send(error)


def _read_ahead(model: Model) -> None:
    """Read the weights once, in order, so that the engine finds them in the page cache."""
    if not fits_in_page_cache(model):
        return
    with open(os.devnull, "wb") as nowhere:
        for name in model.weights:
            with (model.folder / name).open("rb") as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 2**26):
                    pass
