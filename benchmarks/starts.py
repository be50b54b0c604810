"""Process start to the first answer, with its phases and the memory that it leaves in use."""

import tempfile
import time

from benchmarks import chart
from benchmarks.contenders import OURS, PEER


def warm(who, start, env, pause):
    time.sleep(pause)
    with start(env) as contender:
        found = {
            "start with warm caches, s": contender.start_seconds,
            "memory (PSS), GiB": contender.memory() / 2**30,
        }
        phases = {} if who == PEER else chart.phases(contender, who == OURS)
    return found | {f"phase: {name}": seconds for name, seconds in phases.items()}


def first(who, start, env, pause):
    time.sleep(pause)
    with tempfile.TemporaryDirectory() as empty, start(env | {"VLLM_CACHE_ROOT": empty}) as one:
        return {"first start of a container, s": one.start_seconds}


def unprepared(who, start, env, pause):
    """With no volume and nothing cached but the weights, as on a newcomer's first try."""
    time.sleep(pause)
    with tempfile.TemporaryDirectory() as empty:
        caches = {"VLLM_CACHE_ROOT": f"{empty}/vllm", "CACHE_DIR": f"{empty}/worker"}
        with start(env | caches) as one:
            return {"start with nothing prepared, s": one.start_seconds}
