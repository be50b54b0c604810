"""Compare the figures of `llm-worker bench` with those of `vllm bench serve`.

Both send the same chats to one server, in turn. The server's speed can change between the two, so
each program's figures are also divided by those in the server's log of the same requests.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from tests.harness import models
from tests.harness.processes import environment, eventually, http_worker
from worker import terminal

REQUESTS, CONCURRENCY, ANSWER_TOKENS = 32, 4, 16
PROMPTS = [f"Tell a story about the number {number}." for number in range(REQUESTS)]
OURS = "from worker.cli import main; main()"
# What `vllm bench serve` runs. The `vllm` command itself does not start in the build for a CPU.
THEIRS = """from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
serve.add_cli_args(parser := FlexibleArgumentParser())
serve.main(parser.parse_args())"""
# Our name for each figure, and vLLM's.
FIGURES = {
    "input_tokens": "total_input_tokens",
    "output_tokens": "total_output_tokens",
    "tokens_per_second": "output_throughput",
    "time_to_first_token_ms": "median_ttft_ms",
    "time_per_output_token_ms": "median_tpot_ms",
    "latency_ms": "median_e2el_ms",
}


def run(code, arguments):
    return subprocess.check_output(
        [sys.executable, "-c", code, *arguments.split()], env=environment({})
    )


def ours(url, folder):
    chats = ({"messages": [{"role": "user", "content": text}]} for text in PROMPTS)
    lines = (json.dumps(chat | {"ignore_eos": True, "temperature": 0}) for chat in chats)
    (folder / "ours.jsonl").write_text("\n".join(lines))
    load = f"--requests {REQUESTS} --concurrency {CONCURRENCY} --max-tokens {ANSWER_TOKENS}"
    report = json.loads(run(OURS, f"bench --url {url} --prompts {folder}/ours.jsonl {load} --json"))
    return [report[name]["p50"] if name.endswith("_ms") else report[name] for name in FIGURES]


def theirs(url, folder):
    chats = [{"conversations": [{"value": text}, {"value": "Unused"}]} for text in PROMPTS]
    (folder / "theirs.json").write_text(json.dumps(chats))
    run(
        THEIRS,
        f"""--base-url {url} --backend openai-chat --endpoint /v1/chat/completions
        --model {models.snapshot()} --served-model-name m --dataset-name sharegpt
        --dataset-path {folder}/theirs.json --ignore-eos --temperature 0
        --num-prompts {REQUESTS} --max-concurrency {CONCURRENCY}
        --sharegpt-output-len {ANSWER_TOKENS} --percentile-metrics ttft,tpot,e2el --disable-tqdm
        --save-result --result-dir {folder} --result-filename result.json""",
    )
    report = json.loads((folder / "result.json").read_text())
    return [report[name] for name in FIGURES.values()]


def logged(server, before):
    """The same figures from the request log's lines after the first `before` lines."""

    def chats():
        lines = (json.loads(line) for line in server.lines[before:] if '"event": "request"' in line)
        return [line for line in lines if line["completion_tokens"]]

    assert eventually(lambda: len(chats()) == REQUESTS, 10)
    began = [datetime.fromisoformat(line["time"]).timestamp() for line in chats()]
    first, whole = (
        [line[key] for line in chats()] for key in ("time_to_first_token_ms", "duration_ms")
    )
    seconds = max(at + ms / 1000 for at, ms in zip(began, whole, strict=True)) - min(began)
    tokens = [sum(line[key] for line in chats()) for key in ("prompt_tokens", "completion_tokens")]
    each = [(b - a) / (ANSWER_TOKENS - 1) for a, b in zip(first, whole, strict=True)]
    return [*tokens, tokens[1] / seconds, *map(statistics.median, (first, each, whole))]


def main():
    env = {"MODEL_NAME": models.snapshot(), "SERVED_MODEL_NAME": "m", "ENABLE_PREFIX_CACHING": 0}
    columns = []
    with http_worker(env) as server, tempfile.TemporaryDirectory() as folder:
        for program in (ours, theirs):
            before = len(server.lines)
            figures = program(server.url, Path(folder))
            pairs = zip(figures, logged(server, before), strict=True)
            columns.append([f"{own:.1f} ({own / log:.3f} of the log's)" for own, log in pairs])
    rows = list(zip(FIGURES, *columns, strict=True))
    terminal.table(rows, ("Figure", "llm-worker bench", "vllm bench serve"))


if __name__ == "__main__":
    main()
