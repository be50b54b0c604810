"""Tokens per second against the engine alone, and the CPU time spent in front of the engine.

A shared machine's speed drifts by more than the differences sought. So both engines stay up, each
load goes to one straight after the other, and a ratio is taken within each such pair.
"""

import gc
import time

LOADS = {"burst": (150, 16, False), "one stream": (1, 160, True), "16 streams": (16, 80, True)}


def paired(contender, direct, run):
    found = {}
    cpu_per_request = 0
    for load, (count, _, _) in LOADS.items():
        results = in_turn(contender, direct, run, load, LOADS[load])
        rate, busy, cpu, events = results[contender]
        found[f"tokens/s, {load}"] = rate
        found[f"share of the direct engine, {load}"] = rate / results[direct][0]
        found[f"share of the time that the engine runs, {load}"] = busy
        if load == "burst":
            cpu_per_request = cpu / count
            found["front-end CPU per request, ms"] = 1000 * cpu_per_request
        elif count > 1:
            found["front-end CPU per event, ms"] = 1000 * (cpu - count * cpu_per_request) / events
    return found


def in_turn(contender, direct, run, load, shape):
    """Send one load to both, and give `_timed`'s result for each. Who goes first alternates."""
    count, tokens, stream = shape
    body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    texts = [f"{number} is {run} of the {load}" for number in range(count)]
    if load == "burst":
        bodies = [body | {"messages": [{"role": "user", "content": text}]} for text in texts]
    else:
        bodies = [body | {"prompt": text} for text in texts]
    order = (contender, direct) if run % 2 else (direct, contender)
    return {one: _timed(one, bodies, count * tokens) for one in order}


def _timed(contender, bodies, expected_tokens):
    gc.freeze()  # A full collection in this process would show as silence in every stream.
    busy = contender.engine_busy_seconds()
    cpu, began = contender.front_cpu_seconds(), time.monotonic()
    produced, events = contender.run(bodies)
    seconds, cpu = time.monotonic() - began, contender.front_cpu_seconds() - cpu
    assert produced == expected_tokens
    return produced / seconds, (contender.engine_busy_seconds() - busy) / seconds, cpu, events
