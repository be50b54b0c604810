"""Run the worker's commands as forks of one process that has imported vLLM, which saves most of
their time. Variables that libraries read at import, such as HF_ENDPOINT, have no effect here."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.processes import ROOT, SMALL_ENGINE, environment

_IMPORTED_BY_EVERY_ENGINE = (
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.layers.quantization.online.base",
)


class Preloaded:
    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        self._env = SMALL_ENGINE | {"CACHE_DIR": self._folder, "KV_CACHE_MEMORY_BYTES": "64M"}
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment(self._env),
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, env, *arguments):
        """As `run_command`: the exit status, stdout and the log."""
        outputs = [self._folder / "stdout", self._folder / "stderr"]
        request = [environment(self._env | env), arguments, outputs]
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        status = int(self._server.stdout.readline())
        return status, *(path.read_text(errors="replace") for path in outputs)

    def job(self, env, job_input):
        """As `run_job`: one job through `--test_input`. Returns the result and the log."""
        status, stdout, log = self.run(env, "--test_input", json.dumps({"input": job_input}))
        result = json.loads(stdout)
        assert status == (1 if "error" in result else 0)
        return result, log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.communicate()
        self._scratch.cleanup()


def _serve():
    from worker import cli, engine
    from worker.host import process
    from worker.settings import Settings
    from worker.vllm_glue import registry, vllm_config

    answers = process.reserve_stdout()
    vllm_config.set_up(Settings())
    engine.import_app()
    registry.inspect_models_here()
    for module in _IMPORTED_BY_EVERY_ENGINE:
        importlib.import_module(module)
    for line in sys.stdin:
        env, arguments, outputs = json.loads(line)
        if not (child := os.fork()):
            process._become_child()  # So that it ends with this process.
            os.environ.clear()
            os.environ.update(env)
            for descriptor, path in enumerate(outputs, 1):
                os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
            cli.main(arguments)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
