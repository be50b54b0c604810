"""Prints what a fork would inherit: calls into the CUDA runtime, and the other threads' work."""

import json
import os
import sys
import threading
import traceback

calls = []


def watch(event, arguments):
    core = sys.modules.get("torch._C")
    if event == "import" and arguments[0] == "torch.cuda" and core:
        for name in ("_cuda_init", "_cuda_getDeviceCount"):
            setattr(core, name, recording(name, getattr(core, name, None)))


def recording(name, function):
    def call(*args):
        # Without a GPU, torch falls back from NVML to the runtime, which is then harmless.
        stack = [frame.name for frame in traceback.extract_stack()]
        by_nvml = "device_count" in stack and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1"
        if name == "_cuda_init" or not by_nvml:
            calls.append(stack[-4:])
        return function(*args)

    call.recorded = True
    return call


def report():
    if torch := sys.modules.get("torch"):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        state = {
            "watching": hasattr(torch._C._cuda_init, "recorded"),
            "cuda_calls": calls,
            "other_threads": sorted({frame.f_code.co_name for frame in frames.values()}),
        }
        print(f"At the fork: {json.dumps(state)}", file=sys.stderr, flush=True)


sys.addaudithook(watch)
os.register_at_fork(before=report)
