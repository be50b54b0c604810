"""Process start to the first answer, with its phases and the memory that it leaves in use."""

import contextlib
import logging
import shutil
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks import chart
from benchmarks.contenders import ON_CPU, OURS, PEER
from tests.harness.moto_server import moto_server
from tests.harness.processes import AWS_CREDENTIALS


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


def compiling(who, start, env, pause):
    """With compilation on, in a new container with no volume. Ours has its cache in S3."""
    env = env | {"ENFORCE_EAGER": "false", "TORCH_COMPILE_DISABLE": None}
    if ON_CPU:  # Else a dummy run of the largest batch takes most of the time.
        env |= {"MAX_NUM_BATCHED_TOKENS": 256, "MAX_NUM_SEQS": 16}
    found = {}
    with tempfile.TemporaryDirectory() as scratch, _compile_cache_in_s3() as in_s3:
        disk = Path(scratch, "disk")
        env |= {"VLLM_CACHE_ROOT": disk / "vllm", "CACHE_DIR": disk / "worker", "TMPDIR": disk}
        disk.mkdir()
        if who == OURS:
            env |= in_s3
            with start(env) as earlier:
                earlier.process.wait_for_log("Kept vLLM's cache in .*compiled-")
                found["start that fills the compile cache, s"] = earlier.start_seconds
            shutil.rmtree(disk)
            disk.mkdir()
        time.sleep(pause)
        began = time.time()
        with start(env) as one:
            # A restored file keeps the time at which it was made.
            compiled = sum(path.stat().st_mtime > began for path in disk.rglob("*.so"))
            return found | {
                "start of a new container with compilation, s": one.start_seconds,
                "kernels that it compiles": compiled,
            }


@contextlib.contextmanager
def _compile_cache_in_s3():
    """Gives the variables that name an empty bucket on loopback."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with moto_server() as url:
        httpx.post(f"{url}/moto-api/reset").raise_for_status()
        httpx.put(f"{url}/caches").raise_for_status()
        yield AWS_CREDENTIALS | {"AWS_ENDPOINT_URL": url, "COMPILE_CACHE": "s3://caches"}
