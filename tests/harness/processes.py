"""Run the worker as its users do, in a process of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil

from tests.harness.server import free_port

ROOT = Path(__file__).parents[2]
HANDLER = [sys.executable, str(ROOT / "handler.py")]
NO_OUTSIDE_CALLS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
    "RUNPOD_SKIP_GPU_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
AWS_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "loopback-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}
# Float32 is what the expected texts are computed in. A fixed KV cache lets engines share a GPU.
SMALL_ENGINE = {
    "DTYPE": "float32",
    "ENFORCE_EAGER": "1",
    "KV_CACHE_MEMORY_BYTES": "512M",
    "GPU_MEMORY_UTILIZATION": "0.2",
}
_INHERITED = re.compile(
    r"PATH|HOME|LANG|TMPDIR|LD_.*|CUDA_.*|HF_(HUB_.*|HOME)|.*(_CA_|CERT).*"
    r"|VLLM_CACHE_ROOT"  # make gives each official wheel its own.
    r"|VLLM_TARGET_DEVICE"  # tests/no_gpu sets it as Python starts, which a fork does not repeat.
)


def environment(given):
    """None takes a variable out."""
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    merged = inherited | NO_OUTSIDE_CALLS | {"HOST": "127.0.0.1", "PYTHONPATH": ROOT} | given
    return {name: str(value) for name, value in merged.items() if value is not None}


class Process:
    def __init__(self, command, env, *, stdin=subprocess.DEVNULL, cwd=None, **options):
        self._scratch = tempfile.TemporaryDirectory()
        self.lines = []
        self.line_times = []
        self._output, self._seen = [], (0, 0)
        self._stdout = Path(self._scratch.name, "stdout")
        self._grown = threading.Condition()
        self._log_ended = False
        self.started_at = time.monotonic()
        with self._stdout.open("w") as stdout:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=environment({"CACHE_DIR": self._scratch.name} | env),
                cwd=cwd or self._scratch.name,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
                **options,
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.popen.stderr:
            with self._grown:
                self.lines.append(line)
                self.line_times.append(time.monotonic())
                self._grown.notify_all()
        with self._grown:
            self._log_ended = True
            self._grown.notify_all()

    @property
    def log(self):
        return "".join(self.lines)

    @property
    def stdout(self):
        return self._stdout.read_text()

    def output(self):
        """Both streams' lines with their times, as a platform logs them. The list only grows."""
        errors = list(zip(self.lines, self.line_times, strict=False))[self._seen[0] :]
        printed = self.stdout.split("\n")[self._seen[1] : -1] if self._stdout.exists() else []
        self._seen = self._seen[0] + len(errors), self._seen[1] + len(printed)
        # A line on stdout has no time of its own, so it gets that of the last write.
        age = time.time() - self._stdout.stat().st_mtime if printed else 0
        self._output += [(f"{line}\n", time.monotonic() - age) for line in printed] + errors
        return self._output

    def wait_for_log(self, pattern, timeout=300):
        with self._grown:
            self._grown.wait_for(lambda: self._log_ended or re.search(pattern, self.log), timeout)
        match = re.search(pattern, self.log)
        assert match, f"{pattern!r} is not in the log:\n{self.log[-6000:]}"
        return match

    def logged_request(self, id):
        return logged_request(lambda: self.log, id)

    def wait(self, timeout=300):
        status = self.popen.wait(timeout)
        self._reader.join(10)
        return status

    def family(self):
        """Every living process that it started, itself included, orphans too."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.popen.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def engine(self):
        return psutil.Process(self.engine_pids()[0])

    def engine_pids(self):
        """The engine's process and then its workers', as their log lines give them."""
        found = re.findall(r"\((?:EngineCore|Worker)\w* pid=(\d+)\)", self.log + self.stdout)
        return [int(pid) for pid in dict.fromkeys(found)]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()
        self.popen.stderr.close()
        if failure:
            print(self.log[-8000:])
        self._scratch.cleanup()


def worker(env, *arguments, **options):
    return Process([*HANDLER, *arguments], SMALL_ENGINE | env, **options)


def run_job(env, job_input, **options):
    """One job through `--test_input`. Returns the result and the log."""
    with worker(env, "--test_input", json.dumps({"input": job_input}), **options) as process:
        status = process.wait()
        assert process.family() == []
        result = json.loads(process.stdout)  # So there is nothing else on stdout.
        assert status == (1 if "error" in result else 0)
        return result, process.log


def run_command(env, *arguments):
    with worker(env, *arguments) as process:
        return process.wait(), process.stdout, process.log


@contextlib.contextmanager
def http_worker(env, *arguments, port=None, headers=None, start=worker, **options):
    """A ready server. The process has `url`, and `http`, a client for it."""
    env = env if port else env | {"PORT": free_port()}
    with start(env, *(arguments or ["serve"]), **options) as process:
        process.wait_for_log("Listening on")
        process.url = f"http://127.0.0.1:{port or env['PORT']}"
        with httpx.Client(base_url=process.url, timeout=120, headers=headers) as process.http:
            yield process


def eventually(condition, seconds):
    """For states that no event announces. Returns whether it held in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def logged_request(read_log, id):
    """The request log's line with this id, or with this start of an `engine_id`."""
    line = re.compile(rf'(?m)^\{{"event": "request".*id": "{re.escape(id)}["-].*\}}$')
    assert eventually(lambda: line.search(read_log()), 60), f"No request {id} is logged."
    return json.loads(line.search(read_log())[0])
