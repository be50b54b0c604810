"""What the costliest bodies take from a real server, and how cost grows below the limits.

The run fails if a body adds more memory than 20 times its size plus 100 MiB, holds `/ping` for a
second, gets a 5xx, or keeps a bystander from getting its answers. Tokenizing a prompt that is
accepted is exempt from the memory bound, and media may add what MAX_MEDIA_BYTES admits.
"""

import argparse
import base64
import contextlib
import io
import itertools
import json
import math
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.harness import models, sounds
from tests.harness.processes import http_worker

MIB = 2**20
CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
COUNT = "/v1/messages/count_tokens"
BATCH = "/invocations as lines"
TURN = {"role": "user", "content": "a"}
ONE = {"max_tokens": 1}
SHORT = {"prompt": "a", **ONE}
SPEECH = "/v1/audio/transcriptions"
TOKENIZED = " (tokenized)"
QUEUED = " (queued)"  # It is real work for the model, and the bystander waits for its turn.
BYSTANDER_SECONDS = 10
MEDIA_MIB = 256
PATIENCE_SECONDS = 20  # After this, the callers of a `Crowd` leave.


class Crowd(list):
    """Bodies that are all sent at once."""


def under_unknown_key(item, count):
    return b'{"prompt": "a", "max_tokens": 1, "x": [%s]}' % b",".join([item] * count)


def choices(count):
    return {"choice": [f"a{number}" for number in range(count)]}


def schema(count):
    return {"json": {"properties": {f"p{number}": {"type": "string"} for number in range(count)}}}


def optional_letters(count):
    return {"type": "string", "pattern": ".?" * count}


def generation_bodies():
    """Cheapest first, since a later body can use memory that an earlier one left in the heap."""
    yield "16,000 empty messages", CHAT, {"messages": [{}] * 16_000}
    yield "4,000 empty Responses items", "/v1/responses", {"input": [{}] * 4000}
    yield "16,000 numbers as parts", CHAT, {"messages": [TURN | {"content": [1] * 16_000}]}
    yield "1,024 prompts" + QUEUED, TEXT, {"prompt": ["a"] * 1024, **ONE}
    yield "16 prompts, n of 128" + QUEUED, TEXT, {"prompt": ["a"] * 16, "n": 128, **ONE}
    yield "a pattern that repeats", TEXT, SHORT | {"structured_outputs": {"regex": "a{1,999999}"}}
    shared = {"prompt": ["a"] * 1024, "structured_outputs": schema(20), **ONE}
    yield "1,024 prompts with a schema" + QUEUED, TEXT, shared
    shared = {"prompt": ["a"] * 200, "structured_outputs": schema(200), **ONE}
    yield "200 prompts with a large schema" + QUEUED, TEXT, shared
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
    costly = [
        SHORT | {"structured_outputs": {"json": optional_letters(2000 + n)}} for n in range(31)
    ]
    yield "a pattern of 2,000 optional letters", TEXT, costly[0]
    yield "30 such patterns at once", TEXT, Crowd(costly[1:])
    tag = {"type": "json_schema", "json_schema": optional_letters(2000)}
    tag = json.dumps({"type": "structural_tag", "format": tag})
    yield (
        "that pattern in a structural tag",
        TEXT,
        SHORT | {"structured_outputs": {"structural_tag": tag}},
    )
    ambiguous = {"grammar": 'root ::= root root root | [a-z] | ""'}
    yield "an ambiguous grammar", TEXT, SHORT | {"structured_outputs": ambiguous, "max_tokens": 20}


def embedding_bodies():
    yield "2,048 bad inputs", EMBED, {"input": [{}] * 2048}
    yield "2,048 inputs" + QUEUED, EMBED, {"input": ["a"] * 2048}
    yield "2,048 pairs" + QUEUED, "/score", {"data_1": "a", "data_2": ["b"] * 2048}
    yield "2,048 chats of 8 bad turns", EMBED, {"messages": [[{}] * 8] * 2048}
    yield "2,048 inputs for TEI" + QUEUED, "/embed", {"inputs": ["a"] * 2048}
    yield "100,000 under data_2", "/score", {"data_1": "a", "data_2": ["b"] * 100_000}
    yield "2,048 inputs of 200 ids" + QUEUED, EMBED, {"input": [[1000] * 200] * 2048}
    yield "1,900,000 ids", EMBED, {"input": [1] * 1_900_000}
    yield "1,900,000 nulls for TEI", "/embed", {"inputs": [None] * 1_900_000}
    yield "1,900,000 digits in a pair", "/score", {"data_1": "a", "data_2": "1 " * 950_000}
    yield "12 MB to truncate", EMBED, {"input": "word " * 2_400_000, "truncate_prompt_tokens": 5}
    yield "2,048 inputs, each too long", EMBED, {"input": ["word " * 3000] * 2048}


def rerank_bodies():
    for count in (100_000, 200_000):
        pair = {"query": "a " * (count // 2), "texts": ["b " * (count // 2)]}
        yield f"a pair of {count:,} characters each", "/rerank", pair
    pair = {"query": "a " * 100_000, "documents": ["b " * 100_000], "max_tokens_per_doc": 5}
    yield "such a pair for vLLM, uncut", "/v1/rerank", pair


def speech_bodies():
    yield "601 s of silence", SPEECH, sounds.silence(601)
    yield "100 files of 599 s at once" + QUEUED, SPEECH, Crowd([sounds.silence(599)] * 100)


def image_bodies():
    yield "100 images of 36 megapixels in one chat", CHAT, looking_at(6000, 100)
    yield "40 chats with such an image at once" + QUEUED, CHAT, Crowd([looking_at(6000)] * 40)


def looking_at(side, count=1):
    from PIL import Image

    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * count
    return {"messages": [TURN | {"content": parts}], **ONE}


def with_a_new_schema(number):
    return TEXT, SHORT | {"structured_outputs": {"json": {"enum": [number]}}}


# Each makes a request of the usual size from 1, and one of ten times that from 10.
GENERATION_GROWTH = {
    "400 messages": lambda n: ("/tokenize", {"messages": [TURN] * 400 * n}),
    "100 prompts": lambda n: (TEXT, {"prompt": ["a"] * 100 * n, **ONE}),
    "100 kB for TGI's /tokenize": lambda n: ("/tokenize", {"inputs": "word " * 20_000 * n}),
    "3 MB of media": lambda n: (TEXT, SHORT | {"url": "a" * 3_000_000 * n}),
    "100 records": lambda n: (BATCH, (json.dumps(SHORT).encode() + b"\n") * 100 * n),
}
EMBEDDING_GROWTH = {"200 inputs": lambda n: (EMBED, {"input": ["a"] * 200 * n})}
# Each has its model, its bodies, the requests that grow, and the bystander's request by its number.
SUITES = {
    "generation": (models.CHAT_MODEL, generation_bodies, GENERATION_GROWTH, with_a_new_schema),
    "embedding": (
        models.EMBEDDING_MODEL,
        embedding_bodies,
        EMBEDDING_GROWTH,
        lambda _: (EMBED, {"input": "a"}),
    ),
    "rerank": (
        models.RERANK_MODEL,
        rerank_bodies,
        {},
        lambda _: ("/rerank", {"query": "a", "texts": ["b"]}),
    ),
    "speech": (
        "openai/whisper-tiny",
        speech_bodies,
        {},
        lambda _: (f"{SPEECH}?language=en&max_completion_tokens=2", sounds.silence(1)),
    ),
    "images": (None, image_bodies, {}, lambda _: (CHAT, looking_at(8))),
}


class Meter:
    """Measures the worker's own process, which is where a body is read, checked and tokenized."""

    def __init__(self, server, bystander):
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=server.url, timeout=120, limits=limits)
        self.bystander = map(bystander, itertools.count())
        assert self.post(*next(self.bystander)) == 200
        self.process = psutil.Process(server.popen.pid)
        self.folder = Path(f"/proc/{self.process.pid}")

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def rss(self):
        return self.process.memory_info().rss

    def post(self, path, body, seconds=900):
        """The status, or 0 if the caller left after `seconds`."""
        headers = {"content-type": "application/jsonlines"} if path == BATCH else {}
        options = {"content": encoded(body), "headers": headers, "timeout": seconds}
        with (
            contextlib.suppress(httpx.TimeoutException),
            self.http.stream("POST", path.split()[0], **options) as answer,
        ):
            sum(map(len, answer.iter_bytes()))
            return answer.status_code
        return 0

    def stand_by(self, sending):
        """Ask again and again during `sending`. The longest wait, or infinity after a failure."""
        waits = []
        while not waits or not all(one.done() for one in sending):
            began = time.monotonic()
            answered = self.post(*next(self.bystander)) == 200
            waits.append(time.monotonic() - began if answered else math.inf)
            time.sleep(0.2)
        return max(waits)

    def send(self, path, body, *, watched=False):
        """The status, size, CPU seconds and peak RSS; the slowest ping's wall and CPU seconds; and
        the bystander's longest wait, if `watched`."""
        crowd = list(map(encoded, body if isinstance(body, Crowd) else [body]))
        seconds = PATIENCE_SECONDS if isinstance(body, Crowd) else 900
        (self.folder / "clear_refs").write_text("5")  # Resets the peak.
        began, pings = self.cpu(), []
        with ThreadPoolExecutor(len(crowd) + 1) as pool:
            sending = [pool.submit(self.post, path, data, seconds) for data in crowd]
            waited = pool.submit(self.stand_by, sending) if watched else None
            while not pings or not all(one.done() for one in sending):
                before = self.cpu()
                pings.append((self.http.get("/ping").elapsed.total_seconds(), self.cpu() - before))
                time.sleep(0.05)
        peak = int(re.search(r"VmHWM:\s+(\d+)", (self.folder / "status").read_text())[1]) * 1024
        return (
            max(one.result() for one in sending),
            sum(map(len, crowd)),
            self.cpu() - began,
            peak,
            *map(max, zip(*pings, strict=True)),
            waited and waited.result(),
        )


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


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


def report_bounds(meter, bodies, only, media_mib):
    print(
        "| Body | MB | Status | Added MiB | Bound | Slowest /ping, s | Its CPU s | Bystander, s |"
        " |\n" + "|---" * 9 + "|"
    )
    held = True
    for name, path, body in bodies():
        if not re.search(only, name):
            continue
        before = meter.rss()
        status, size, _, peak, ping, ping_cpu, waited = meter.send(path, body, watched=True)
        added, bound = (peak - before) / MIB, 20 * size / MIB + 100 + media_mib
        # On a busy machine, the time that the worker waits for a core is not the body's doing.
        fine = (added <= bound or TOKENIZED in name) and min(ping, ping_cpu) < 1 and status < 500
        fine &= waited < (math.inf if QUEUED in name else BYSTANDER_SECONDS)
        held &= fine
        cells = (
            f"{size / 1e6:.2f} | {status} | {added:.0f} | {bound:.0f} | {ping:.2f} | {ping_cpu:.2f}"
        )
        print(f"| {name} | {cells} | {waited:.2f} | {'' if fine else 'missed'} |", flush=True)
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", help="a pattern for the bodies' names")
    options = parser.parse_args()
    held = True
    for suite in options.suite:
        model, bodies, growth, bystander = SUITES[suite]
        # Up to twice the budget is admitted, and decoding holds a second copy for a moment.
        media_mib = 4 * MEDIA_MIB if suite in ("speech", "images") else 0
        with tempfile.TemporaryDirectory() as scratch:
            folder = models.snapshot(model) if model else models.tiny_llava(Path(scratch, "model"))
            with http_worker({"MODEL_NAME": folder, "MAX_MEDIA_BYTES": MEDIA_MIB * MIB}) as server:
                meter = Meter(server, bystander)
                held &= report_bounds(meter, bodies, options.only, media_mib)
                if growth and not options.only:
                    report_growth(meter, growth)
    sys.exit(0 if held else 1)


if __name__ == "__main__":
    main()
