"""The servers that are compared, started with the same engine, model, flags and threads."""

import asyncio
import contextlib
import itertools
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import httpx
import psutil

from tests.harness.processes import ROOT, Process
from tests.harness.queue import Queue, events
from tests.harness.server import free_port
from worker.config import table
from worker.settings import Settings
from worker.vllm_glue import engine_options

OURS, OURS_HTTP, BASELINE, PEER = "ours", "ours, HTTP", "vllm serve", "peer"
HANDLER = [sys.executable, ROOT / "benchmarks/untuned.py"]
ROUND_TRIP = 0.05
FIRST_JOB = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
IS_CPU_BUILD = "+cpu" in (table.vllm_version() or "")
ON_CPU = IS_CPU_BUILD or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"  # tests/no_gpu sets it.


def shared_env(model, scratch):
    env = {
        "MODEL_NAME": model,
        "MAX_MODEL_LEN": "auto",
        "HF_HUB_OFFLINE": 1,
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    if not ON_CPU:
        return env | {"TENSOR_PARALLEL_SIZE": 1}
    if IS_CPU_BUILD:
        # The `vllm` command looks up a distribution of that name, which the CPU build is not.
        info = Path(scratch, "shim", "vllm-0.dist-info")
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {table.vllm_version()}\n")
        env["PYTHONPATH"] = info.parent
    return env | {
        "DTYPE": "float32",
        "ENFORCE_EAGER": "true",
        "KV_CACHE_MEMORY_BYTES": 2**30,
        "OMP_NUM_THREADS": max(len(os.sched_getaffinity(0)) - 1, 1),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "THP_MEM_ALLOC_ENABLE": 1,
        "TORCH_COMPILE_DISABLE": 1,
        # One engine process, as on a GPU. On a CPU, plain vLLM would start and import a second.
        "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    }


def engine_arguments(env):
    settings = Settings(environ={name: str(value) for name, value in env.items()})
    return engine_options.arguments(dict(settings.engine))


class Contender:
    """`run(bodies)` sends all bodies at once, and counts the tokens and the stream events."""

    process: Process
    first_token_seconds = longest_silences = ()  # Of each stream in the last run.

    def _note_streams(self, streams):
        """Each stream is the time at which it was sent, and then that of each chunk."""
        self.first_token_seconds = [times[1] - times[0] for times in streams]
        gaps = ([b - a for a, b in itertools.pairwise(times[1:])] for times in streams)
        self.longest_silences = [max(one, default=0) for one in gaps]

    def first_answer(self):
        self.run([FIRST_JOB])
        self.start_seconds = time.monotonic() - self.process.started_at

    def memory(self):
        return sum(member.memory_full_info().pss for member in self.process.family())

    def engine_busy_seconds(self):
        """The CPU time of the thread that runs the model."""
        pid = self.process.engine_pids()[-1]
        main = next(thread for thread in psutil.Process(pid).threads() if thread.id == pid)
        return main.user_time + main.system_time

    def front_cpu_seconds(self):
        """Of every process but the engine's own."""
        engine = self.process.engine_pids()
        front = [p for p in self.process.family() if p.pid not in engine]
        return sum(sum(member.cpu_times()[:2]) for member in front)


class OnQueue(Contender):
    def run(self, bodies):
        inputs = [{"openai_route": _route(body), "openai_input": body} for body in bodies]
        jobs = self.queue.submit_all(inputs)
        for job in jobs:
            job.result(timeout=1800)
        self._note_streams([[job.submitted_at, *job.chunk_times] for job in jobs if job.chunks])
        streamed = [job.output() for job, b in zip(jobs, bodies, strict=True) if b.get("stream")]
        whole = [
            job.output()[0] for job, b in zip(jobs, bodies, strict=True) if not b.get("stream")
        ]
        return _count(whole, streamed)


class OverHttp(Contender):
    def run(self, bodies):
        streams = []

        async def send_all():
            options = {"connector": aiohttp.TCPConnector(limit=256), "raise_for_status": True}
            async with aiohttp.ClientSession(self.url, **options) as session:

                async def send(body):
                    parts, times = [], [time.monotonic()]
                    async with session.post(_route(body), json=body) as answer:
                        async for part in answer.content.iter_any():
                            parts.append(part)
                            times.append(time.monotonic())
                    streams.append(times)
                    return b"".join(parts).decode()

                return await asyncio.gather(*map(send, bodies))

        texts = asyncio.run(send_all())
        self._note_streams(streams)
        whole = [json.loads(text) for text in texts if not text.startswith("data:")]
        return _count(whole, [[text] for text in texts if text.startswith("data:")])


class Direct(Contender):
    def run(self, bodies):
        number = time.monotonic_ns()
        print(json.dumps([number, bodies]), file=self.process.popen.stdin, flush=True)
        return int(self.process.wait_for_log(rf"Answered {number}: (\d+)", 1800)[1]), 0


def _route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _count(whole, streamed):
    streams = [events(chunks) for chunks in streamed]
    last = [*whole, *(stream[-1] for stream in streams)]
    return sum(answer["usage"]["completion_tokens"] for answer in last), sum(map(len, streams))


@contextlib.contextmanager
def on_queue(env, command=None):
    """Our worker, or another one given as a shell command."""
    contender = OnQueue()
    command = shlex.split(command) if command else HANDLER
    port = {} if command is HANDLER else {"VLLM_PORT": free_port()}
    with (
        Queue(ROUND_TRIP) as contender.queue,
        Process(command, env | port | contender.queue.env) as contender.process,
    ):
        contender.first_answer()
        yield contender


@contextlib.contextmanager
def over_http(env, *, baseline, generates=True):
    contender = OverHttp()
    port = free_port()
    contender.url = f"http://127.0.0.1:{port}"
    command = [*HANDLER, "serve"]
    if baseline:
        command = [
            "vllm",
            "serve",
            env["MODEL_NAME"],
            *engine_arguments(env),
            "--host",
            "127.0.0.1",
        ]
    with Process([*command, "--port", port], env) as contender.process:
        contender.process.wait_for_log("Listening on|Application startup complete", 1800)
        with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=600) as client:
            client.get(f"{contender.url}/health")
        if generates:
            contender.first_answer()
        yield contender


@contextlib.contextmanager
def direct(env):
    contender = Direct()
    command = [sys.executable, ROOT / "benchmarks/direct.py", "--model", env["MODEL_NAME"]]
    command += engine_arguments(env)
    with Process(command, env, stdin=subprocess.PIPE) as contender.process:
        contender.first_answer()
        yield contender


def hardware():
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    name = names[0].partition(":")[2].strip() if names else "CPU"
    text = f"{name}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    if not ON_CPU:
        from worker.host.hardware import processor_name

        text = f"{processor_name(Settings(environ={}))}; {text}"
    return f"{text}; vLLM {table.vllm_version()}"
