"""What the costliest bodies take from a real server, and how cost grows below the limits.

The run fails if a body adds more memory than 20 times its size plus 100 MiB, holds `/ping` for a
second, or gets a 5xx. Tokenizing a prompt that is accepted is exempt from the memory bound.
"""

import argparse
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.harness import models
from tests.harness.processes import http_worker

MIB = 2**20
CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
COUNT = "/v1/messages/count_tokens"
BATCH = "/invocations as lines"
TURN = {"role": "user", "content": "a"}
ONE = {"max_tokens": 1}
SHORT = {"prompt": "a", **ONE}
TOKENIZED = " (tokenized)"


def under_unknown_key(item, count):
    return b'{"prompt": "a", "max_tokens": 1, "x": [%s]}' % b",".join([item] * count)


def choices(count):
    return {"choice": [f"a{number}" for number in range(count)]}


def schema(count):
    return {"json": {"properties": {f"p{number}": {"type": "string"} for number in range(count)}}}


def generation_bodies():
    """Cheapest first, since a later body can use memory that an earlier one left in the heap."""
    yield "16,000 empty messages", CHAT, {"messages": [{}] * 16_000}
    yield "4,000 empty Responses items", "/v1/responses", {"input": [{}] * 4000}
    yield "16,000 numbers as parts", CHAT, {"messages": [TURN | {"content": [1] * 16_000}]}
    yield "1,024 prompts", TEXT, {"prompt": ["a"] * 1024, **ONE}
    yield "16 prompts, n of 128", TEXT, {"prompt": ["a"] * 16, "n": 128, **ONE}
    yield "a pattern that repeats", TEXT, SHORT | {"structured_outputs": {"regex": "a{1,999999}"}}
    shared = {"prompt": ["a"] * 1024, "structured_outputs": schema(20), **ONE}
    yield "1,024 prompts with a schema", TEXT, shared
    shared = {"prompt": ["a"] * 200, "structured_outputs": schema(200), **ONE}
    yield "200 prompts with a large schema", TEXT, shared
    yield "4,000 Responses items", "/v1/responses", {"input": [TURN] * 4000}
    yield "100,000 empty messages", CHAT, {"messages": [{}] * 100_000}
    yield "16,000 messages", "/tokenize", {"messages": [TURN] * 16_000}
    yield "16,000 Anthropic messages", COUNT, {"messages": [TURN] * 16_000}
    yield "100,000 bad words", TEXT, SHORT | {"bad_words": [f"a{n}" for n in range(100_000)]}
    yield "49,000 biases", TEXT, SHORT | {"logit_bias": dict.fromkeys(range(49_000), 1)}
    yield "400,000 bad records", BATCH, b"{}\n" * 400_000
    yield "1,500,000 digits as a prompt", TEXT, {"prompt": "1" * 1_500_000}
    yield "600,000 digits for TGI", "/generate", {"inputs": "1" * 600_000}
    yield "TGI's stop, 1,000,000 numbers", "/", {"inputs": "a", "parameters": {"stop": [1] * 10**6}}
    yield "1,900,000 ids, the last bad", TEXT, {"prompt": [1] * 1_900_000 + [-1]}
    yield "1,900,000 stop ids", TEXT, SHORT | {"stop_token_ids": [1] * 1_900_000}
    yield "1,900,000 ids to detokenize", "/detokenize", {"tokens": [1] * 1_900_000}
    yield (
        "12 MB to truncate",
        TEXT,
        SHORT | {"prompt": "word " * 2_400_000, "truncate_prompt_tokens": 5},
    )
    yield "30 MB of []", TEXT, under_unknown_key(b"[]", 10**7)
    yield "30 MB of long numbers", TEXT, under_unknown_key(b"9" * 399, 75_000)
    yield "390,000 fractions", TEXT, under_unknown_key(b"1e-123", 390_000)
    yield "30 MB of escapes", TEXT, SHORT | {"x": "\\" * 15_000_000}
    yield "TGI's stop, 30 MB", "/", {"inputs": "a", "parameters": {"stop": [1] * 15_000_000}}
    yield "30 MB prompt with an emoji", TEXT, {"prompt": "word " * 6_000_000 + "🦜"}
    yield "30 MB of media with an emoji", TEXT, SHORT | {"url": "a" * 30_000_000 + "🦜"}
    cut = {"prompt": "word " * 390_000, "truncate_prompt_tokens": 5, **ONE}
    yield "2 MB to truncate" + TOKENIZED, TEXT, cut
    strings = {"prompt": "1" * 990_000, "return_token_strs": True}
    yield "1 MB for /tokenize" + TOKENIZED, "/tokenize", strings
    yield "2 MB for TGI's /tokenize" + TOKENIZED, "/tokenize", {"inputs": "1" * 1_990_000}
    yield "a schema of 1,000 fields", TEXT, SHORT | {"structured_outputs": schema(1000)}
    yield "a schema of 10,000 fields", TEXT, SHORT | {"structured_outputs": schema(10_000)}
    yield "100,000 choices", TEXT, SHORT | {"structured_outputs": choices(100_000)}


def embedding_bodies():
    yield "2,048 bad inputs", EMBED, {"input": [{}] * 2048}
    yield "2,048 inputs", EMBED, {"input": ["a"] * 2048}
    yield "2,048 pairs", "/score", {"data_1": "a", "data_2": ["b"] * 2048}
    yield "2,048 chats of 8 bad turns", EMBED, {"messages": [[{}] * 8] * 2048}
    yield "2,048 inputs for TEI", "/embed", {"inputs": ["a"] * 2048}
    yield "100,000 under data_2", "/score", {"data_1": "a", "data_2": ["b"] * 100_000}
    yield "2,048 inputs of 200 ids", EMBED, {"input": [[1000] * 200] * 2048}
    yield "1,900,000 ids", EMBED, {"input": [1] * 1_900_000}
    yield "1,900,000 nulls for TEI", "/embed", {"inputs": [None] * 1_900_000}
    yield "1,900,000 digits in a pair", "/score", {"data_1": "a", "data_2": "1 " * 950_000}
    yield "12 MB to truncate", EMBED, {"input": "word " * 2_400_000, "truncate_prompt_tokens": 5}
    yield "2,048 inputs, each too long", EMBED, {"input": ["word " * 3000] * 2048}


# Each makes a request of the usual size from 1, and one of ten times that from 10.
GENERATION_GROWTH = {
    "400 messages": lambda n: ("/tokenize", {"messages": [TURN] * 400 * n}),
    "100 prompts": lambda n: (TEXT, {"prompt": ["a"] * 100 * n, **ONE}),
    "100 kB for TGI's /tokenize": lambda n: ("/tokenize", {"inputs": "word " * 20_000 * n}),
    "3 MB of media": lambda n: (TEXT, SHORT | {"url": "a" * 3_000_000 * n}),
    "100 records": lambda n: (BATCH, (json.dumps(SHORT).encode() + b"\n") * 100 * n),
}
EMBEDDING_GROWTH = {"200 inputs": lambda n: (EMBED, {"input": ["a"] * 200 * n})}
SUITES = {
    "generation": (models.CHAT_MODEL, generation_bodies, GENERATION_GROWTH),
    "embedding": (models.EMBEDDING_MODEL, embedding_bodies, EMBEDDING_GROWTH),
}


class Meter:
    """Measures the worker's own process, which is where a body is read, checked and tokenized."""

    def __init__(self, server):
        self.server = server
        self.process = psutil.Process(server.popen.pid)
        self.folder = Path(f"/proc/{self.process.pid}")

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def rss(self):
        return self.process.memory_info().rss

    def send(self, path, body):
        """The status, size, CPU seconds and peak RSS; the slowest ping's wall and CPU seconds."""
        data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
        headers = {"content-type": "application/jsonlines"} if path == BATCH else {}
        url = self.server.url + path.split()[0]
        (self.folder / "clear_refs").write_text("5")  # Resets the peak.
        began, pings = self.cpu(), []

        def post():
            with httpx.stream("POST", url, content=data, headers=headers, timeout=900) as answer:
                sum(map(len, answer.iter_bytes()))
                return answer.status_code

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(post)
            while not pings or not sending.done():
                before = self.cpu()
                pings.append(
                    (self.server.http.get("/ping").elapsed.total_seconds(), self.cpu() - before)
                )
                time.sleep(0.05)
        peak = int(re.search(r"VmHWM:\s+(\d+)", (self.folder / "status").read_text())[1]) * 1024
        return (
            sending.result(),
            len(data),
            self.cpu() - began,
            peak,
            *map(max, zip(*pings, strict=True)),
        )


def report_growth(meter, growth):
    print("| Usual size | CPU s, then at ten times | Added MiB, then at ten times |\n|---|---|---|")
    for name, request in growth.items():
        meter.send(*request(1))
        before = meter.rss()
        runs = [meter.send(*request(times)) for times in (1, 10)]
        assert {run[0] for run in runs} == {200}, name
        seconds = ", ".join(f"{run[2]:.2f}" for run in runs)
        added = ", ".join(f"{(run[3] - before) / MIB:.0f}" for run in runs)
        print(f"| {name} | {seconds} | {added} |", flush=True)


def report_bounds(meter, bodies, only):
    print(
        "| Body | MB | Status | Added MiB | Bound | Slowest /ping, s | Its CPU s | |\n"
        + "|---" * 8
        + "|"
    )
    held = True
    for name, path, body in bodies():
        if not re.search(only, name):
            continue
        before = meter.rss()
        status, size, _, peak, ping, ping_cpu = meter.send(path, body)
        added, bound = (peak - before) / MIB, 20 * size / MIB + 100
        # On a busy machine, the time that the worker waits for a core is not the body's doing.
        fine = (added <= bound or TOKENIZED in name) and min(ping, ping_cpu) < 1 and status < 500
        held &= fine
        cells = (
            f"{size / 1e6:.2f} | {status} | {added:.0f} | {bound:.0f} | {ping:.2f} | {ping_cpu:.2f}"
        )
        print(f"| {name} | {cells} | {'' if fine else 'missed'} |", flush=True)
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", help="a pattern for the bodies' names")
    options = parser.parse_args()
    held = True
    for model, bodies, growth in map(SUITES.get, options.suite):
        with http_worker({"MODEL_NAME": models.snapshot(model)}) as server:
            held &= report_bounds(Meter(server), bodies, options.only)
            report_growth(Meter(server), growth)
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
