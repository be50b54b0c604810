"""The limits of the worker's own process, on an engine that is as fast as a GPU's.

A Llama of two narrow layers gives thousands of tokens a second on one core. Each server runs each
load right before or after the bare engine, as in `throughput`.
"""

import statistics
import time

from tests.harness import models

AT_ONCE = 256
# The number of requests, the tokens of each, and whether they are streamed.
LOADS = {
    "256 streams": (256, 256, True),
    "256 long answers": (256, 256, False),
    "1,500 short jobs": (1500, 4, False),
}


def settings(env, scratch):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
    folder = models.tiny_llama(scratch / "fast", **shape, initializer_range=0.2)
    return env | {"MODEL_NAME": folder, "MAX_CONCURRENCY": AT_ONCE, "MAX_NUM_SEQS": AT_ONCE}


def paired(contender, direct, run):
    found = {}
    for load, (count, tokens, stream) in LOADS.items():
        body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        bodies = [body | {"prompt": f"{number} is {run} of the {load}"} for number in range(count)]
        order = (contender, direct) if run % 2 else (direct, contender)
        results = {one: _timed(one, bodies, count * tokens) for one in order}
        seconds, cpu = results[contender]
        found[f"fast engine: CPU outside the engine, {load}, s"] = cpu
        found[f"tokens/s, fast engine, {load}"] = count * tokens / seconds
        found[f"share of the direct engine, fast engine, {load}"] = results[direct][0] / seconds
        if stream:
            cuts = statistics.quantiles(contender.first_token_seconds, n=100)
            found["fast engine: time to the first token, median, s"] = cuts[49]
            found["fast engine: time to the first token, 99th percentile, s"] = cuts[98]
            found["fast engine: longest silence in a stream, median, s"] = statistics.median(
                contender.longest_silences
            )
    return found


def _timed(contender, bodies, expected_tokens):
    cpu, began = contender.front_cpu_seconds(), time.monotonic()
    produced, _ = contender.run(bodies)
    seconds = time.monotonic() - began
    assert produced == expected_tokens
    return seconds, contender.front_cpu_seconds() - cpu
