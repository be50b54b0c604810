"""`plan` against what vLLM logged on real GPUs. With `-s`, the errors are printed.

start_logs.csv has other people's measurements, from these repositories on GitHub:

0.32  ShawnNotFound/kvplan, docs/validation.md
0.19  llm-d-incubation/llm-d-planner, accuracy/results/v0.19.0/logs, at commit d3121e0
0.11  llm-d/llm-d-benchmark, config_explorer/empirical-vllm-memory-results.md

Where a log counts tokens otherwise than 0.32 does, they are its concurrency times its context;
where it gives only bytes, those bytes over the bytes of a token.
"""

import csv
import statistics
from pathlib import Path

import pytest

from tests.harness import checkpoints
from worker.settings import Settings
from worker.sizing import rentals

LOGS = list(csv.DictReader(Path(__file__).with_name("start_logs.csv").read_text().splitlines()))


def planned(log, folder):
    env = {
        "MODEL_NAME": str(checkpoints.write(folder, log["model"], log["quantization"])),
        "GPU_MEMORY_UTILIZATION": log["utilization"],
        "MAX_NUM_BATCHED_TOKENS": log["batched_tokens"],
    } | dict(pair.split("=") for pair in log["variables"].split())
    limits = {"gpu": log["gpu"], "count": int(log["count"]), "context": int(log["context"])}
    return rentals.options(Settings(environ=env), **limits)[0]


def test_kv_tokens_are_near_the_logged_ones(tmp_path):
    errors = {}
    for log in LOGS:
        if log["kv_tokens"] != "failed":
            option = planned(log, tmp_path)
            assert option.verdict != "no", log
            error = option.kv_cache_tokens / int(log["kv_tokens"]) - 1
            errors.setdefault(log["vllm"], []).append(abs(error))
            print(f"{error:+7.1%} {option.verdict:5}", *log.values())
    errors["all"] = [error for some in errors.values() for error in some]
    for version, some in errors.items():
        print(
            f"{version}: {len(some)} starts, median {statistics.median(some):.1%}, {max(some):.1%}"
        )
    assert statistics.median(errors["all"]) < 0.02
    assert max(errors["0.32"]) < 0.05


@pytest.mark.parametrize("log", [log for log in LOGS if log["kv_tokens"] == "failed"])
def test_a_start_that_failed_for_lack_of_room_is_no_safe_fit(log, tmp_path):
    option = planned(log, tmp_path)
    assert not option.fits
    assert "GiB" in option.reason
