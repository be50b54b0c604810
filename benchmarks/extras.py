"""Our worker alone: warm-up, overlap, merge memory, faults and limits."""

import contextlib
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks import contenders
from tests.harness import models
from tests.harness.hub import Hub
from tests.harness.processes import HANDLER, Process, eventually, http_worker
from tests.harness.queue import Queue

DOWNLOAD_BYTES_PER_SECOND = 30e6


def warm_up(env):
    """The first request of each kind against the second. Each is as long, but of other words."""
    short = {"max_tokens": 4, "ignore_eos": True}
    kinds = {
        "completion": lambda text: short | {"prompt": text, "temperature": 0},
        "chat": lambda text: short | {"messages": [{"role": "user", "content": text}]},
        "TGI": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 4, "details": True}},
    }
    results = {}
    with http_worker(env) as server:
        server.http.get("/ping")
        for kind, body in kinds.items():
            for turn, text in (("first", "One two three"), ("second", "Two three four")):
                answer = server.http.post("/invocations", json=body(text)).raise_for_status()
                results[f"{turn} {kind} request, ms"] = 1000 * answer.elapsed.total_seconds()
    return results


def overlap(env):
    """A start that must download, against the download and a cached start one after the other."""
    repos = {"org/model": models.snapshot(env["MODEL_NAME"])}
    with (
        Hub(repos, bytes_per_second=DOWNLOAD_BYTES_PER_SECOND) as hub,
        tempfile.TemporaryDirectory() as downloads,
    ):
        env = env | {"MODEL_NAME": "org/model", "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None}
        with contenders.on_queue(env | {"DOWNLOAD_DIR": downloads}) as first:
            download = max(
                map(float, re.findall(r"Downloaded .* in ([\d.]+) s", first.process.log))
            )
        with contenders.on_queue(env | {"DOWNLOAD_DIR": downloads}) as cached:
            pass
    return {
        "download alone, s": download,
        "cached start, s": cached.start_seconds,
        "start with the download, s": first.start_seconds,
    }


def merge_memory(_):
    """The peak of the merging process, above what its imports take."""
    with tempfile.TemporaryDirectory() as scratch:
        base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
        models.tiny_llama(base, num_hidden_layers=14, **sizes)
        models.load(base)[0].bfloat16().save_pretrained(base)
        targets = {"target_modules": "all-linear", "r": 16}
        models.adapter(adapter, base=base, use_dora=True, **targets)
        script = (
            "import peft, transformers\n"
            "transformers.LlamaForCausalLM\n"
            "from worker.model.resolve import find_model\n"
            "from worker.settings import Settings\n"
            "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
            "before = peak()\n"
            "model = find_model(Settings()).fetch()\n"
            "print(sum(model.weights.values()), (peak() - before) * 1024, before * 1024)"
        )
        with Process(
            [sys.executable, "-c", script], {"MODEL_NAME": adapter, "DTYPE": "auto"}
        ) as run:
            assert run.wait(900) == 0, run.log
            weights, peak, imports = map(int, run.stdout.split())
    return {
        "merged weights, GiB": weights / 2**30,
        "peak above the imports, GiB": peak / 2**30,
        "imports, GiB": imports / 2**30,
    }


def faults(env):
    results = {}
    with Queue(contenders.ROUND_TRIP) as queue:
        job = queue.submit(contenders.FIRST_JOB)
        with Process(HANDLER, env | queue.env | {"MODEL_NAME": "/absent"}) as process:
            job.error()
            results["bad settings to failed job, s"] = job.ended_at - process.started_at
    with contenders.over_http(env, baseline=False) as server:
        with httpx.Client(base_url=server.url, timeout=300) as http:
            results |= _ping_under_load(server, http) | _hang_ups(http) | _limits(server, http)
        killed_at = time.monotonic()
        server.process.engine().kill()
        server.process.wait()
        results["engine killed to exit, s"] = time.monotonic() - killed_at
    return results


def _ping_under_load(server, http):
    bodies = [{"prompt": f"{n}", "max_tokens": 16, "ignore_eos": True} for n in range(150)]
    with ThreadPoolExecutor() as pool:
        load, times = pool.submit(server.run, bodies), []
        while not load.done():
            times.append(http.get("/ping").elapsed.total_seconds())
            time.sleep(0.05)
    return {"slowest /ping under 150 requests, ms": 1000 * max(times)}


def _hang_ups(http):
    def running():
        return re.search(r"^vllm:num_requests_running\S* (\d+)", http.get("/metrics").text, re.M)[1]

    results = {}
    for stream in (True, False):
        body = {"prompt": "1", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
        with (
            contextlib.suppress(httpx.ReadTimeout),
            http.stream("POST", "/v1/completions", json=body, timeout=1),
        ):
            assert eventually(lambda: running() == "1", 30)
        gone_at = time.monotonic()
        assert eventually(lambda: running() == "0", 30)
        results[f"disconnect to free engine, {stream=}, s"] = time.monotonic() - gone_at
    return results


def _limits(server, http):
    results = {}
    front = psutil.Process(server.process.popen.pid)
    before = front.memory_info().rss
    for name, path, body in (
        ("64 MB body", "/invocations", json.dumps({"prompt": "word " * 13_000_000})),
        ("30 MB prompt", "/invocations", json.dumps({"prompt": "word " * 6_000_000})),
        ("30 MB TGI prompt", "/generate", json.dumps({"inputs": "word " * 6_000_000})),
        ("100,000 levels", "/invocations", "[" * 100_000),
        ("1,000,000 prompts", "/invocations", json.dumps({"prompt": ["a"] * 1_000_000})),
    ):
        answer = http.post(path, content=body)
        assert answer.is_client_error, answer.text
        results[f"refusing {name}, ms"] = 1000 * answer.elapsed.total_seconds()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{front.pid}/status").read_text())[1])
    results["peak memory added by those, MiB"] = (peak * 1024 - before) / 2**20
    for size in (10, 100):
        body = {"prompt": [f"{size} {n}" for n in range(size)], "max_tokens": 4}
        results[f"batch of {size}, s"] = http.post(
            "/invocations", json=body
        ).elapsed.total_seconds()
    for size in (100_000, 1_000_000):
        answer = http.post("/tokenize", json={"prompt": "word " * (size // 5)})
        results[f"tokenizing {size:,} bytes, ms"] = 1000 * answer.elapsed.total_seconds()
    return results
