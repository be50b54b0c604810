"""The real SDK's job loop, on the engine's event loop and without its pauses."""

import sys

from tests.harness.processes import Process
from tests.harness.queue import Queue
from tests.platforms.test_stopping import each_sdk

# Here a pause of the SDK never ends. A job's output is its thread and the number of held jobs.
WORKER = """
import asyncio, math, sys, threading
from worker.platforms import runpod

sleep = asyncio.sleep
asyncio.sleep = lambda seconds: sleep(3600 if seconds >= 0.1 else seconds)

async def handler(job):
    print("Running", job["id"], file=sys.stderr)
    await sleep(3600 if job["input"] == "endless" else 0.01)
    yield [threading.current_thread().name, runpod._jobs_held()]

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, name="engine", daemon=True).start()
runpod.import_sdk()
signals = []
deadline = lambda: 0 if signals else math.inf
runpod.Intake(lambda: 3, lambda: bool(signals), deadline, signals.append, loop).run(handler, ())
"""


@each_sdk
def test_a_full_worker_takes_a_job_as_soon_as_one_ends_and_never_too_many(sdk):
    with Queue() as queue, Process([sys.executable, "-c", WORKER], sdk | queue.env) as process:
        outputs = [job.output()[0] for job in queue.submit_all(["short"] * 20)]
        assert {thread for thread, _ in outputs} == {"engine"}
        assert max(held for _, held in outputs) == 3

        endless = queue.submit_all(["endless"] * 3)
        process.wait_for_log(f"Running {endless[-1].id}")
        waiting = queue.submit("short")
        queue.cancel(endless[0])
        assert waiting.output()

        process.popen.terminate()
        assert process.wait(30) == 0
        assert "took no effect" not in process.log and "ERROR" not in process.stdout
