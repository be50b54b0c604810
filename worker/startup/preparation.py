"""Find, check, fetch and merge the model in a child process, while the parent imports vLLM.

It is a process rather than a thread, because the download threads and a merge's memory must be
gone when the parent forks the engine.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from worker.errors import ModelError
from worker.host import child, process
from worker.model.resolve import Model, find_model
from worker.settings import Settings
from worker.startup.deadline import Deadline
from worker.storage import usage
from worker.storage.compile_cache import EngineCache
from worker.vllm_glue.engine_options import fits_in_page_cache

_READERS = 8
_READ_PART_BYTES = 2**27


def fork(
    settings: Settings,
    cache_root: Path,
    *,
    read_ahead: bool = True,
    refresh: bool = False,
    must_merge: str = "",
    fetch: bool = True,
) -> child.Child:
    """Start the child process that prepares the model. The child sends two `Model`s.

    The first is based on the model's configs alone. The child then waits for any message from the
    parent. The second has its tensors checked and, with `fetch`, its weights downloaded.
    """

    def prepare(parent: Connection) -> None:
        # On a retry the parent has used torch. OpenMP's threads do not survive a fork, and a merge
        # would wait for them for ever.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        found = find_model(settings, refresh=refresh, must_merge=must_merge)
        parent.send(found.model)
        try:
            parent.recv()
        except EOFError:  # The parent has refused the model.
            return
        model = found.check_tensors(fetch=fetch)
        if fetch:
            EngineCache(settings, cache_root, model).restore()
        parent.send(model)
        if read_ahead:
            _read_ahead(model)

    # This process renews the leases on what the child fetches, so that no worker evicts it later.
    usage.hold_for_children()
    return child.fork("Preparing the model", prepare)


def receive_model(preparer: child.Child, deadline: Deadline | None = None) -> Model:
    try:
        model: Model = preparer.receive(deadline.left() if deadline else None)
    except TimeoutError:
        assert deadline
        raise deadline.missed("The model was still being prepared for a second try") from None
    except EOFError:
        preparer.process.join()
        raise ModelError(
            f"The process that fetches and merges the model {process.ending(preparer.process)}.",
            "A merge needs memory for one copy of the weights. Use a larger machine, or run "
            "`llm-worker prepare` on one.",
        ) from None
    return model


def _read_ahead(model: Model) -> None:
    """Read the weights once, so that the engine finds them in the page cache.

    Several parts are read at a time, because a network volume limits the speed of each reader.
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
                    # Errors are ignored here: the engine reports them when it reads the file.
                    pool.submit(read, model.folder / name, start)
