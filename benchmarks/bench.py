"""Run our worker and the baselines in turn, several times, and print medians and ratios."""

import argparse
import collections
import json
import re
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks import chart, contenders, extras, fast_stream
from tests.harness import models
from tests.harness.processes import HANDLER, Process

OURS, OURS_HTTP, BASELINE, PEER, DIRECT = "ours", "ours, HTTP", "vllm serve", "peer", "direct"
LOADS = {"burst": (150, 16, False), "one stream": (1, 160, True), "16 streams": (16, 80, True)}
EXTRAS = {
    "fast-stream": lambda env: fast_stream.measure(),
    "overlap": extras.overlap,
    "compile-cache": extras.compile_cache,
    "merge-memory": extras.merge_memory,
    "faults": extras.faults,
}
PARTS = ("start", "first-start", "throughput", *EXTRAS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.CHAT_MODEL, help="a Hub id")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", metavar="COMMAND", help="another RunPod worker, to measure too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--skip", nargs="+", choices=(OURS_HTTP, BASELINE, DIRECT), default=())
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw the start-up phases here")
    options = parser.parse_args()
    samples = collections.defaultdict(lambda: collections.defaultdict(list))

    with tempfile.TemporaryDirectory() as scratch:
        env = contenders.shared_env(options.model, scratch) | {"CACHE_DIR": f"{scratch}/volume"}
        with Process([*HANDLER, "prepare"], env | {"HF_HUB_OFFLINE": None}) as prepare:
            assert prepare.wait(3600) == 0, prepare.log
        for run in range(options.runs):
            print(f"Run {run + 1} of {options.runs}", file=sys.stderr)
            _run_once(options, env, scratch, samples)
        for name in (name for name in EXTRAS if name in options.only):
            print(f"Measuring {name}", file=sys.stderr)
            for measure, value in EXTRAS[name](env).items():
                samples[measure][OURS].append(value)

    medians = {
        measure: {who: statistics.median(values) for who, values in by.items()}
        for measure, by in samples.items()
    }
    print(f"{options.model}; {contenders.hardware()}; medians of {options.runs}\n")
    print(_table(medians))
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1))
    if options.chart:
        chart.draw(medians, options.chart)


def _run_once(options, env, scratch, samples):
    starters = {
        OURS: contenders.on_queue,
        OURS_HTTP: lambda env: contenders.over_http(env, baseline=False),
        DIRECT: contenders.direct,
        BASELINE: lambda env: contenders.over_http(env, baseline=True),
    }
    if options.peer:
        starters[PEER] = lambda env: contenders.on_queue(env, options.peer)
    for who, start in starters.items():
        if who in options.skip:
            continue
        compared = who in (OURS, BASELINE, PEER)
        if "throughput" in options.only or (compared and "start" in options.only):
            with start(env) as contender:
                found = _started(contender, who) if compared else {}
                if "throughput" in options.only:
                    found |= _loaded(contender, who)
            for measure, value in found.items():
                samples[measure][who].append(value)
        if compared and "first-start" in options.only:
            with start(env | {"VLLM_CACHE_ROOT": f"{scratch}/{uuid.uuid4()}"}) as contender:
                samples["first start of a container, s"][who].append(contender.start_seconds)


def _started(contender, who):
    found = {"start with warm caches, s": contender.start_seconds}
    found["memory (PSS), GiB"] = contender.memory() / 2**30
    if who != PEER:
        found |= {f"phase: {name}": s for name, s in chart.phases(contender, who == OURS).items()}
    return found


def _loaded(contender, who):
    found = {}
    cpu_per_request = 0
    for load, (count, tokens, stream) in LOADS.items():
        body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        bodies = [body | {"prompt": f"{number} is the {load}"} for number in range(count)]
        cpu, began = contender.front_cpu_seconds(), time.monotonic()
        produced, events = contender.run(bodies)
        seconds, cpu = time.monotonic() - began, contender.front_cpu_seconds() - cpu
        assert produced == count * tokens
        found[f"tokens/s, {load}"] = produced / seconds
        if who != DIRECT and load == "burst":
            cpu_per_request = cpu / count
            found["front-end CPU per request, ms"] = 1000 * cpu_per_request
        elif who != DIRECT and count > 1:
            found["front-end CPU per event, ms"] = 1000 * (cpu - count * cpu_per_request) / events
    return found


def _table(medians):
    columns = (OURS, OURS_HTTP, BASELINE, PEER, DIRECT)
    lines = [f"| Measure | {' | '.join(columns)} | ratio |", "|---" * (len(columns) + 2) + "|"]
    for measure, by in medians.items():
        against = [DIRECT] if re.match("tokens/s,", measure) else [BASELINE, PEER]
        ratios = [
            f"{who} / {other} {by[who] / by[other]:.2f}"
            for who in (OURS, OURS_HTTP)
            for other in against
            if who in by and by.get(other) and not measure.startswith("phase")
        ]
        cells = [f"{by[who]:.2f}" if who in by else "" for who in columns]
        lines.append(f"| {measure} | {' | '.join(cells)} | {'; '.join(ratios)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
