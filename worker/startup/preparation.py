"""Prepare the model in a child process while the parent imports vLLM.

A process rather than a thread, because download threads and a merge's memory must not be there
when the engine is forked.
"""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from worker.errors import HostError, ModelError, StartupError, is_transient
from worker.host import process
from worker.log import logger
from worker.model.resolve import Model, find_model
from worker.settings import Settings
from worker.storage.compile_cache import EngineCache
from worker.vllm_glue.engine_options import fits_in_page_cache

_READERS = 8
_READ_PART_BYTES = 2**27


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
                plan = find_model(settings, refresh=refresh, must_merge=must_merge)
                theirs.send(plan.model)
                try:
                    theirs.recv()  # Wait, because the parent may refuse the model first.
                except EOFError:
                    os._exit(0)
                model = plan.check_tensors(fetch=fetch)
                if fetch:
                    EngineCache(settings, engine_cache, model).restore()
                theirs.send(model)
                if read_ahead:
                    _read_ahead(model)
            except Exception as error:
                _report(error, theirs)
            os._exit(0)  # A download that is still running is not worth waiting for.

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
        kind = HostError if is_transient(error) else ModelError
        error = kind(f"Preparing the model failed: {type(error).__name__}: {error}")
    pipe.send(error)


def _read_ahead(model: Model) -> None:
    """Read the weights once, so that the engine finds them in the page cache.

    Several parts at a time, because a network volume limits each reader.
    """

    def read(path: Path, start: int) -> None:
        end = start + _READ_PART_BYTES
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            while start < end and (
                count := os.sendfile(nowhere.fileno(), file.fileno(), start, end - start)
            ):
                start += count

    if fits_in_page_cache(model):
        with ThreadPoolExecutor(_READERS) as pool:
            for name, size in model.weights.items():
                for start in range(0, size, _READ_PART_BYTES):
                    pool.submit(read, model.folder / name, start)  # The engine reports failures.
