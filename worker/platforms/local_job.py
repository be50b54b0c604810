"""Run one job from `--test_input` or test_input.json.

RunPod's SDK has a test mode for this, but it cannot run our handler, which is a generator.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from worker.api.dialects import job
from worker.errors import RequestError, SettingsError, StartupError
from worker.host import process
from worker.log import mask
from worker.platforms.runpod import startup_failure
from worker.platforms.service import start
from worker.settings import Settings

FILE = Path("test_input.json")


def run(test_input: str | None, load_settings: Callable[[], Settings]) -> NoReturn:
    """Start the worker, run one job, print its result and exit.

    stdout gets `{"output": [...]}` or `{"error": "..."}`, and nothing else.
    """
    stdout = process.reserve_stdout()

    def report(result: dict[str, Any]) -> int:
        print(json.dumps(result), file=stdout, flush=True)
        return 1 if "error" in result else 0

    stopped = RequestError("Stopped by a signal.", 503, "ServiceUnavailableError")
    process.on_stop_signal(lambda _: process.leave(report(job.failure(stopped))))
    try:
        given = _read(test_input)
        service = start(load_settings())
    except StartupError as error:
        process.leave(report(job.failure(startup_failure(error))), mask(str(error)))

    async def collect() -> dict[str, Any]:
        outputs = [output async for output in job.run(service.gateway, given)]
        failed = outputs and isinstance(outputs[-1], dict) and outputs[-1].get("error")
        return outputs[-1] if failed else {"output": outputs}

    result = service.submit(collect()).result()
    service.stop()  # Stop before printing, so that the result is the last thing on a terminal.
    process.leave(report(result))


def _read(test_input: str | None) -> object:
    example = """Give it as --test_input '{"input": {"prompt": "Hello"}}'."""
    if test_input is None and not FILE.is_file():
        raise SettingsError(
            f"There is no job to run: this is not a RunPod queue worker, and there is no {FILE}.",
            f"{example} For an HTTP server, use the argument `serve`.",
        )
    where = FILE if test_input is None else "--test_input"
    try:
        content = json.loads(FILE.read_bytes() if test_input is None else test_input)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{where} is not valid JSON: {error}.", example) from None
    if not isinstance(content, dict) or "input" not in content:
        raise SettingsError(f'{where} has no "input".', example)
    return content["input"]
