"""Mixed jobs at full concurrency, with cancels and restarts, on a queue that fails posts.

The run fails unless each job ends once with its own answer, no stream has a silent gap, and the
memory of the worker's own process is flat.
"""

import argparse
import collections
import itertools
import random
import signal
import statistics
import sys
import time

import psutil

from benchmarks.contenders import ROUND_TRIP
from tests.harness import models
from tests.harness.processes import HANDLER, Process
from tests.harness.queue import LOST_REPLY, Queue, events, streamed_text
from tests.harness.tiny_worker import tiny_worker

MALFORMED = [
    "text",
    {},
    {"prompt": 7},
    {"prompt": "x", "sampling_params": {"temprature": 1}},
    {"prompt": "x", "n": 0, "stream": True},
    {"route": "/sleep", "body": {"level": 1}},
]
# Each makes a job that is costly for its size, and that no earlier one has left in a cache.
COSTLY = [
    lambda n: {"structured_outputs": {"regex": f"{n}" + ".?" * 2000}},
    lambda n: {"structured_outputs": {"json": {"type": "string", "pattern": ".?" * 2000 + f"{n}"}}},
    lambda n: {"structured_outputs": {"grammar": f'root ::= root\nunused ::= "{n}"'}},
    lambda n: {"stop": [[n]] * 20_000, "n": 128},
    lambda n: {"prompt": f"{n} " * 300_000},
]
KINDS = {"whole": 39, "streamed": 40, "cancelled": 5, "malformed": 15, "costly": 1}
CONSTRAINED = {"constrained": 5}  # The tiny app has no grammars.
GROWTH_LIMIT = 1.02
JOBS_AHEAD = 1000
STUCK_SECONDS = 120
# Restarts fall in the first fifth, so that one process lives through the rest and shows any leak.
RESTART_SHARE = 0.2


def start_tiny(env):
    return tiny_worker(env | {"MAX_CONCURRENCY": 500, "TOKEN_SECONDS": 0.03})


def start_real(env):
    return Process(HANDLER, env | {"MODEL_NAME": models.snapshot()})


# How to start it, and its jobs, restarts and longest answer.
ENGINES = {"tiny": (start_tiny, 100_000, 10, 6), "real": (start_real, 10_000, 2, 2)}


def job_input(kind, number, longest, rng):
    if kind == "malformed":
        return rng.choice(MALFORMED)
    if kind == "costly":
        return {"prompt": "x", "max_tokens": 1} | rng.choice(COSTLY)(number)
    # The echo makes each answer its own job's and no other's.
    job = {"prompt": f"{number}:", "echo": True, "temperature": 0, "ignore_eos": True}
    if kind == "cancelled":
        return job | {"max_tokens": 2000, "stream": rng.random() < 0.5}
    job["max_tokens"] = rng.randint(1, longest)
    if kind == "constrained":
        return job | {"stream": False, "structured_outputs": {"regex": f"{number}+"}}
    if kind == "whole":
        return job | {"stream": False}
    return job | {"stream": True, "stream_options": {"include_usage": True}}


def verdict(kind, job):
    """How the job ended. Only what starts with "wrong" fails the run."""
    lost = collections.Counter(post for post, fault in job.faults if fault == LOST_REPLY)
    if not job.results:
        return "cancelled" if kind == "cancelled" else "wrong: no end"
    # A result whose reply was lost is posted again, and must then be the very same.
    if len(job.results) > 1 + lost["job-done"] or any(r != job.results[0] for r in job.results):
        return "wrong: two ends"
    if "error" in job.results[0]:
        error = job.error()
        if job.input != "text" and job.input.get("stream") and not _ends_with(job.chunks, error):
            return "wrong: the stream hides its error"
        if error["code"] == 503:
            return "told to send it again after SIGTERM"
        return (
            "refused"
            if kind in ("malformed", "costly") and error["code"] < 500
            else "wrong: failed"
        )
    if kind == "costly":
        return "answered although costly"
    if kind in ("malformed", "cancelled"):
        return "wrong: answered"
    output = job.output()
    if not _is_whole(job.input, output):
        return "wrong: not its answer"
    if _without_repeats(job.chunks) != _without_repeats(output):
        return "wrong: a gap"
    if not 0 <= len(job.chunks) - len(output) <= lost["job-stream"]:
        return "wrong: a gap or a repeat"
    return "answered" if job.chunks == output else "answered, with a chunk sent again"


def _ends_with(chunks, error):
    return events(chunks)[-1:] == [{"error": error}]


def _without_repeats(chunks):
    return [chunk for chunk, _ in itertools.groupby(chunks)]


def _is_whole(given, output):
    if not given["stream"]:
        return output[0]["choices"][0]["text"].startswith(given["prompt"])
    ended = events(output)[-1]["usage"]["completion_tokens"] == given["max_tokens"]
    return ended and streamed_text(output).startswith(given["prompt"])


class Soak:
    def __init__(self, queue, start, kinds, longest):
        self.queue, self.start, self.longest = queue, start, longest
        self.kinds = kinds
        self.ahead = min(JOBS_AHEAD, len(kinds) // 10)
        self.rng = random.Random(1)
        self.jobs, self.open = [], []
        self.memory = []  # Of the last process: its own MiB, and its children's.
        self.requeued = 0
        self.cancelled_at = {}

    def live(self, until, stop):
        """One worker's life: it runs until that many jobs are done, and then gets this signal."""
        self.memory.clear()
        with self.start() as process:
            process.wait_for_log("Taking up to")
            began = time.monotonic()
            self._run(process, lambda: any(job.ended_at > began for _, job in self.open))
            if until == len(self.kinds):
                self._slow_down(process)
            self._run(process, lambda: len(self.jobs) - len(self.open) >= until)
            process.popen.send_signal(stop)
            stopped_at = time.monotonic()
            self._run(process, lambda: process.popen.poll() is not None)
            assert process.wait() == (0 if stop == signal.SIGTERM else -stop)
            self.seconds_to_exit = time.monotonic() - stopped_at
        time.sleep(2 * ROUND_TRIP)  # Its last posts arrive.
        for kind, job in self.open:
            if job.taken.is_set() and not job.results and kind != "cancelled":
                self.requeued += 1
                self.queue.requeue(job)

    def _slow_down(self, process):
        """Fill every place at once, so that later growth is a leak and not just a new peak."""
        over = time.monotonic() + 6
        self.queue.round_trip = 2
        self._run(process, lambda: time.monotonic() > over)
        self.queue.round_trip = ROUND_TRIP

    def _run(self, process, done):
        progress = (0, time.monotonic())
        while not done():
            if (ended := len(self.jobs) - len(self.open)) > progress[0]:
                progress = (ended, time.monotonic())
            assert process.popen.poll() is None or done(), "the worker has ended"
            assert time.monotonic() - progress[1] < STUCK_SECONDS, f"stuck: {self.open[:3]}"
            self.open = [(kind, job) for kind, job in self.open if self._is_open(kind, job)]
            numbers = range(len(self.kinds))[len(self.jobs) :][: self.ahead - len(self.open)]
            inputs = [job_input(self.kinds[n], n, self.longest, self.rng) for n in numbers]
            jobs = self.queue.submit_all(inputs)
            self.open += zip((self.kinds[n] for n in numbers), jobs, strict=True)
            self.jobs += jobs
            if sample := _memory(process):
                self.memory.append(sample)
            time.sleep(0.2)

    def _is_open(self, kind, job):
        if kind == "cancelled" and job.taken.is_set():
            self.queue.cancel(job)  # Again and again, since a stop signal can be lost too.
            return time.monotonic() < self.cancelled_at.setdefault(job.id, time.monotonic()) + 15
        return not job.ended.is_set()


def _memory(process):
    """Without pages of files, which the kernel drops and reads again as it likes."""

    def heap(one):
        memory = one.memory_info()
        return (memory.rss - memory.shared) / 2**20

    try:
        own = psutil.Process(process.popen.pid)
        return heap(own), sum(map(heap, own.children()))
    except psutil.Error:
        return None


def run(engine, options):
    start, usual_count, restarts, longest = ENGINES[engine]
    count = options.jobs or usual_count
    shares = KINDS | (CONSTRAINED if engine == "real" else {})
    kinds = random.Random(0).choices(list(shares), list(shares.values()), k=count)
    began = time.monotonic()
    with Queue(ROUND_TRIP, options.trouble) as queue:
        env = queue.env | {"MAX_NUM_BATCHED_TOKENS": options.batch_tokens}
        soak = Soak(queue, lambda: start(env), kinds, longest)
        for number in range(1, restarts + 1):
            stop = signal.SIGKILL if number % 2 else signal.SIGTERM
            soak.live(count * RESTART_SHARE * number / restarts, stop)
        soak.live(count, signal.SIGTERM)

    verdicts = collections.defaultdict(list)
    for kind, job in zip(kinds, soak.jobs, strict=True):
        verdicts[verdict(kind, job)].append(job)
    faults = collections.Counter(fault for job in soak.jobs for fault in job.faults)
    seconds = time.monotonic() - began
    print(f"{engine}: {count} jobs in {seconds:.0f} s, with {restarts} restarts")
    print(f"Jobs that a restart put back in the queue: {soak.requeued}")
    print(f"Faults of posts: {dict(sorted(faults.items(), key=str))}")
    print(f"Results posted again: {sum(len(job.results) > 1 for job in soak.jobs)}")
    for name, jobs in sorted(verdicts.items()):
        print(f"  {name}: {len(jobs)}", str(jobs[0])[:2000] if name.startswith("wrong") else "")
    print(f"The last, idle worker ended {soak.seconds_to_exit:.1f} s after SIGTERM")
    quarter = len(soak.memory) // 4  # In the first, the heap grows to its working size.
    own, children = (
        [round(statistics.median(series[n * quarter :][:quarter]), 1) for n in range(4)]
        for series in zip(*soak.memory, strict=True)
    )
    print(f"Median RSS less files by quarter of the last life, MiB: {own}; children {children}")
    flat = max(own[1:]) <= own[1] * GROWTH_LIMIT
    holds_no_job = soak.seconds_to_exit < 15  # Else it waits for SHUTDOWN_GRACE.
    return flat and holds_no_job and not any(name.startswith("wrong") for name in verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--jobs", type=int, help="100,000 on the tiny app, 10,000 on the real one")
    parser.add_argument("--batch-tokens", default="160", help="MAX_NUM_BATCHED_TOKENS, or ''")
    parser.add_argument("--trouble", type=float, default=0.02, help="share of each kind of fault")
    options = parser.parse_args()
    passed = [run(engine, options) for engine in options.engine]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
