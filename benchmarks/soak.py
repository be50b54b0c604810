"""Mixed jobs at full concurrency on the real engine, while the queue drops and delays replies."""

import argparse
import collections
import contextlib
import random
import sys
import time

import psutil

from benchmarks.contenders import ROUND_TRIP
from tests.harness import models
from tests.harness.processes import HANDLER, Process
from tests.harness.queue import Queue, streamed_text

MALFORMED = [
    "text",
    {},
    {"prompt": 7},
    {"prompt": "x", "sampling_params": {"temprature": 1}},
    {"prompt": "x", "temperature": -1, "stream": True},
    {"route": "/sleep", "body": {"level": 1}},
]
KINDS = {"whole": 40, "streamed": 35, "cancelled": 10, "malformed": 15}
GROWTH_LIMIT = 1.05


def job_input(kind, number, rng):
    if kind == "malformed":
        return rng.choice(MALFORMED)
    # The echo makes each answer its own job's and no other's.
    job = {"prompt": f"Job {number}:", "echo": True, "temperature": 0, "ignore_eos": True}
    if kind == "cancelled":
        return job | {"max_tokens": 2000, "stream": rng.random() < 0.5}
    return job | {"max_tokens": rng.randint(2, 10), "stream": kind == "streamed"}


def is_right(kind, job):
    if kind == "cancelled":
        return not job.results
    if len(job.results) != 1 or ("error" in job.results[0]) != (kind == "malformed"):
        return False
    if kind == "malformed":
        return 400 <= job.error()["code"] < 500
    output = job.output()
    text = streamed_text(output) if kind == "streamed" else output[0]["choices"][0]["text"]
    return text.startswith(job.input["prompt"]) and job.chunks == output


def memory(process):
    with contextlib.suppress(psutil.Error):
        return sum(member.memory_full_info().pss for member in process.family()) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2400)
    parser.add_argument("--trouble", type=float, default=0.02, help="share of replies dropped")
    parser.add_argument("--batch-tokens", default="", help="the worker's MAX_NUM_BATCHED_TOKENS")
    options = parser.parse_args()
    rng = random.Random(0)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=options.jobs)
    env = {"MODEL_NAME": models.snapshot(), "MAX_NUM_BATCHED_TOKENS": options.batch_tokens}
    with Queue(ROUND_TRIP, options.trouble) as queue, Process(HANDLER, env | queue.env) as process:
        concurrency = process.wait_for_log(r"Taking up to (\d+)")[1]
        began = time.monotonic()
        jobs = queue.submit_all([job_input(kind, n, rng) for n, kind in enumerate(kinds)])
        pairs = list(zip(kinds, jobs, strict=True))
        samples = []
        while not all(job.ended.is_set() for kind, job in pairs if kind != "cancelled"):
            if process.popen.poll() is not None or time.monotonic() - began > options.jobs:
                break
            for kind, job in pairs:  # Again and again, since a stop signal can be dropped too.
                if kind == "cancelled" and job.taken.is_set():
                    queue.cancel(job)
            samples.append((sum(job.taken.is_set() for job in jobs), memory(process)))
            time.sleep(1)
        seconds = time.monotonic() - began
        alive = process.popen.poll() is None

    wrong = [job.id for kind, job in pairs if not is_right(kind, job)]
    quarters = [0, 0, 0, 0]
    for taken, pss in samples:
        quarter = min(4 * taken // options.jobs, 3)
        quarters[quarter] = max(quarters[quarter], pss or 0)
    print(f"{options.jobs} jobs in {seconds:.0f} s at concurrency {concurrency}")
    print(f"Kinds: {dict(collections.Counter(kinds))}; replies dropped: {queue.dropped}")
    print(f"Lost, repeated or wrong: {len(wrong)} {wrong[:10]}")
    print(f"Peak memory (PSS) in each quarter of the jobs, MiB: {[round(q) for q in quarters]}")
    sys.exit(0 if alive and not wrong and quarters[3] <= quarters[1] * GROWTH_LIMIT else 1)


if __name__ == "__main__":
    main()
