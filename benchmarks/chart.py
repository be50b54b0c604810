"""The phases of a start, read from each server's log, and their chart."""

import itertools
import re

PHASES = ("imports", "config and tokenizer", "child processes", "loading", "app and first answer")
# The line that ends each phase but the last.
_OUR_MARKS = ("The global random seed|Resolved architecture", "ulimit|Initializing a V1")
_BASELINE_MARKS = ("non-default args", "Enabled custom fusions|Final IR op priority")
_SHARED_MARKS = ("Starting to load model|Loading model from scratch", "init engine")


def phases(contender, ours):
    process = contender.process
    lines = list(zip(process.line_times, process.lines, strict=False))
    ends = [
        next(at for at, line in lines if re.search(mark, line)) - process.started_at
        for mark in (*(_OUR_MARKS if ours else _BASELINE_MARKS), *_SHARED_MARKS)
    ]
    spans = itertools.pairwise([0, *ends, contender.start_seconds])
    return {name: end - start for name, (start, end) in zip(PHASES, spans, strict=True)}


def draw(medians, path):
    from matplotlib.figure import Figure

    names = {"vllm serve": "vllm serve", "ours": "llm-worker"}
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    axes = figure.subplots()
    starts = [0.0] * len(names)
    for phase in PHASES:
        widths = [medians[f"phase: {phase}"][who] for who in names]
        bars = axes.barh(list(names.values()), widths, left=starts, label=phase)
        labels = [f"{width:.1f}" if width >= 1.5 else "" for width in widths]
        axes.bar_label(bars, labels, label_type="center", color="white", fontsize=8)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.set_xlabel("seconds from process start to the first answer, warm caches")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(PHASES), frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
