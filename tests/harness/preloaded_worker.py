"""A running worker that is forked from a `Preloaded`, one at a time."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil

from tests.harness.openai_route import OpenAIRoute
from tests.harness.preloaded import Preloaded
from tests.harness.processes import eventually, logged_request
from tests.harness.queue import Queue
from tests.harness.server import free_port


class Workers(Preloaded):
    @contextlib.contextmanager
    def http(self, env):
        """A ready server, with `url`, `http` (a client for it) and `log` (of its start)."""
        url = f"http://127.0.0.1:{(port := free_port())}"
        with (
            self._running(env | {"PORT": port}, "serve", "Listening on") as log,
            httpx.Client(base_url=url, timeout=120) as http,
        ):
            yield SimpleNamespace(
                url=url,
                http=http,
                log=log,
                peak_memory=self._peak_memory,
                logged_request=self._logged_request,
            )

    def _logged_request(self, id):
        return logged_request(self.log, id)

    def log(self, *, both=False):
        """The worker's stderr; with `both`, after its stdout."""
        names = ("stdout", "stderr") if both else ("stderr",)
        return "".join((self._folder / name).read_text(errors="replace") for name in names)

    def process(self):
        """The running worker's main process."""
        (worker,) = psutil.Process(self._server.pid).children()
        return worker

    def _peak_memory(self):
        """The most bytes that the running worker's own process has had in memory."""
        status = Path(f"/proc/{self.process().pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024

    @contextlib.contextmanager
    def queue(self, env):
        """A queue from which a worker takes jobs. It has `log` too."""
        with (
            Queue() as queue,
            self._running(env | queue.env, "runpod", "Taking up to") as queue.log,
        ):
            yield queue

    @contextlib.contextmanager
    def behind_a_queue(self, env):
        """As `http`, but each request reaches the worker as a job."""
        with (
            self.queue(env) as queue,
            OpenAIRoute(queue) as route,
            httpx.Client(base_url=route.url, timeout=120) as http,
        ):
            yield SimpleNamespace(url=route.url, http=http, log=queue.log)

    @contextlib.contextmanager
    def _running(self, env, command, ready):
        (log := self._folder / "stderr").write_text("")
        with ThreadPoolExecutor(1) as pool:
            ended = pool.submit(self.run, env, command)
            try:
                eventually(lambda: ended.done() or ready in log.read_text(errors="replace"), 300)
                assert not ended.done()
                yield log.read_text(errors="replace")
            finally:
                for child in psutil.Process(self._server.pid).children():
                    child.kill()
                print(ended.result()[2][-6000:])
