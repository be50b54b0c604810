"""The limits of the worker's own process, on an engine that is as fast as a GPU's.

A Llama of two narrow layers gives thousands of tokens a second on one core. Each server runs each
load right before or after the bare engine, as in `throughput`.
"""

import json
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks import contenders, throughput
from tests.harness import models

AT_ONCE = 256
# With all of SmolLM2's 49,152 tokens, the output layer would take most of the engine's time.
WORDS = 2048
# The number of requests, the tokens of each, and whether they are streamed.
LOADS = {
    "256 streams": (256, 256, True),
    "256 long answers": (256, 256, False),
    "1,500 short jobs": (1500, 4, False),
}


def settings(env, scratch):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
    folder = models.tiny_llama(scratch / "fast", **shape, initializer_range=0.2, vocab_size=WORDS)
    _cut_vocabulary(folder / "tokenizer.json")
    return env | {"MODEL_NAME": folder, "MAX_CONCURRENCY": AT_ONCE, "MAX_NUM_SEQS": AT_ONCE}


def _cut_vocabulary(path):
    """Keep a BPE tokenizer's first `WORDS` tokens, and the merges that make them."""
    tokenizer = json.loads(path.read_bytes())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: id for token, id in bpe["vocab"].items() if id < WORDS}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair) in bpe["vocab"]]
    path.write_text(json.dumps(tokenizer))


def paired(contender, direct, run):
    found = {}
    for load, shape in LOADS.items():
        results = throughput.in_turn(contender, direct, run, load, shape)
        rate, _, cpu, _ = results[contender]
        found[f"fast engine: CPU outside the engine, {load}, s"] = cpu
        found[f"tokens/s, fast engine, {load}"] = rate
        found[f"share of the direct engine, fast engine, {load}"] = rate / results[direct][0]
        _, _, is_streamed = shape
        if is_streamed:
            cuts = statistics.quantiles(contender.first_token_seconds, n=100)
            found["fast engine: time to the first token, median, s"] = cuts[49]
            found["fast engine: time to the first token, 99th percentile, s"] = cuts[98]
            found["fast engine: longest silence in a stream, median, s"] = statistics.median(
                contender.longest_silences
            )
    return found


def embeddings(env, scratch, runs):
    """Yield a server's name and its texts a second. Our worker and `vllm serve` take turns."""
    import transformers

    published = models.snapshot(models.EMBEDDING_MODEL)
    folder = shutil.copytree(published, scratch / "embedder")
    (folder / "model.safetensors").unlink()
    config = transformers.AutoConfig.from_pretrained(published)
    config.num_hidden_layers, config.intermediate_size = 1, 64
    transformers.BertModel(config).save_pretrained(folder)
    env = env | {"MODEL_NAME": folder}
    body = {"input": [f"Text {number}" for number in range(AT_ONCE)], "encoding_format": "base64"}
    with (
        contenders.over_http(env, baseline=False, generates=False) as ours,
        contenders.over_http(env, baseline=True, generates=False) as baseline,
        httpx.Client(timeout=600) as client,
        ThreadPoolExecutor(4) as pool,
    ):

        def embed(server):
            return len(client.post(f"{server.url}/v1/embeddings", json=body).json()["data"])

        turns = [(contenders.OURS_HTTP, ours), (contenders.BASELINE, baseline)]
        for run in range(2 * runs + 1):
            for who, server in turns[:: 1 if run % 2 else -1]:
                began = time.monotonic()
                rate = sum(pool.map(embed, [server] * 16)) / (time.monotonic() - began)
                if run:  # The first run warms up.
                    yield who, {"fast engine: embeddings/s, in batches of 256": rate}
