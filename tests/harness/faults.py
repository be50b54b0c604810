"""A scheduler that breaks inside the engine's own process. vLLM loads it through SCHEDULER_CLS."""

import os
import signal
import sys

from vllm.v1.core.sched.scheduler import Scheduler

FATAL_MAX_TOKENS = 666


class FaultyScheduler(Scheduler):
    def __init__(self, *args, **kwargs):
        if os.environ.get("FAIL_IF_FORKED") and "--multiprocessing-fork" not in sys.orig_argv:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if os.environ.get("HANG_AT_START"):
            signal.pause()
        super().__init__(*args, **kwargs)

    def update_from_output(self, *args, **kwargs):
        for request in self.running:
            if request.max_tokens == FATAL_MAX_TOKENS and request.num_output_tokens > 3:
                raise RuntimeError("an illegal memory access was encountered")
        return super().update_from_output(*args, **kwargs)
