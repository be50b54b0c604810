"""Run our worker and the baselines in turn, several times, and print medians and ratios."""

import argparse
import collections
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import chart, contenders, extras, fast_engine, fast_stream, starts, throughput
from benchmarks.contenders import BASELINE, OURS, OURS_HTTP, PEER
from tests.harness import models
from tests.harness.processes import HANDLER, Process

STARTS = {
    "start": starts.warm,
    "first-start": starts.first,
    "unprepared": starts.unprepared,
    "compile-cache": starts.compiling,
}
EXTRAS = {
    "fast-stream": lambda env: fast_stream.measure(),
    "warm-up": extras.warm_up,
    "overlap": extras.overlap,
    "merge-memory": extras.merge_memory,
    "faults": extras.faults,
}
PARTS = (*STARTS, "throughput", "fast-engine", "embeddings", *EXTRAS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.CHAT_MODEL, help="a Hub id")
    parser.add_argument("--runs", type=int, default=5)
    # A virtual machine's freed memory is quick to use again until its host takes it back, which
    # would favour the server that needs its memory soonest after the last one ended.
    parser.add_argument("--pause", type=float, default=30, help="idle seconds before a timed start")
    parser.add_argument("--peer", metavar="COMMAND", help="another RunPod worker, to measure too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--skip", nargs="+", choices=(OURS_HTTP, BASELINE), default=())
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw the start-up phases here")
    options = parser.parse_args()
    if options.chart and ("start" not in options.only or BASELINE in options.skip):
        parser.error(f"--chart needs the part 'start', and {BASELINE}")
    samples = collections.defaultdict(lambda: collections.defaultdict(list))

    with tempfile.TemporaryDirectory() as scratch:
        env = contenders.shared_env(options.model, scratch) | {"CACHE_DIR": f"{scratch}/volume"}
        with Process([*HANDLER, "prepare"], env | {"HF_HUB_OFFLINE": None}) as prepare:
            assert prepare.wait(3600) == 0, prepare.log
        for who, found in _measurements(options, env):
            print(f"{who}: {json.dumps(found)}", file=sys.stderr)
            for measure, value in found.items():
                samples[measure][who].append(value)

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


def _measurements(options, env):
    servers = {
        OURS: contenders.on_queue,
        OURS_HTTP: functools.partial(contenders.over_http, baseline=False),
        BASELINE: functools.partial(contenders.over_http, baseline=True),
    }
    if options.peer:
        servers[PEER] = functools.partial(contenders.on_queue, command=options.peer)
    servers = {who: start for who, start in servers.items() if who not in options.skip}

    for _ in range(options.runs):
        for part in (part for part in STARTS if part in options.only):
            for who in (who for who in servers if who != OURS_HTTP):
                yield who, STARTS[part](who, servers[who], env, options.pause)
    shared = env if contenders.ON_CPU else env | {"GPU_MEMORY_UTILIZATION": 0.45}
    if "throughput" in options.only:
        yield from _beside_the_bare_engine(servers, shared, throughput.paired, options.runs)
    if "fast-engine" in options.only:
        fast = fast_engine.settings(shared, Path(env["CACHE_DIR"]).parent)
        yield from _beside_the_bare_engine(servers, fast, fast_engine.paired, options.runs)
    if "embeddings" in options.only:
        yield from fast_engine.embeddings(shared, Path(env["CACHE_DIR"]).parent, options.runs)
    for part in (part for part in EXTRAS if part in options.only):
        yield OURS, EXTRAS[part](env)


def _beside_the_bare_engine(servers, env, measure, runs):
    with contenders.direct(env) as direct:
        for who, start in servers.items():
            with start(env) as contender:
                for run in range(runs):
                    yield who, measure(contender, direct, run)


def _table(medians):
    columns = (OURS, OURS_HTTP, BASELINE, PEER)
    lines = [f"| Measure | {' | '.join(columns)} | ratio |", "|---" * (len(columns) + 2) + "|"]
    for measure, by in medians.items():
        ratios = [
            f"{who} / {other} {by[who] / by[other]:.2f}"
            for who in (OURS, OURS_HTTP)
            for other in (BASELINE, PEER)
            if who in by and by.get(other) and not measure.startswith(("phase", "share", "tokens"))
        ]
        cells = [f"{by[who]:.2f}" if who in by else "" for who in columns]
        lines.append(f"| {measure} | {' | '.join(cells)} | {'; '.join(ratios)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
