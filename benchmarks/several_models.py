"""A chat model, an embedder and a reranker in one worker, against a worker for each."""

import argparse
import json
import statistics
import tempfile
import time

from benchmarks import contenders
from tests.harness import models
from tests.harness.processes import HANDLER, Process, http_worker

CHAT, EMBEDDER, RERANKER = models.CHAT_MODEL, models.EMBEDDING_MODEL, models.RERANK_MODEL
TEXTS = ["Cats purr.", "Lyon is a city in France.", "Paris is the capital of France."]
_COMPLETION = {"prompt": TEXTS[1], "temperature": 0, "max_tokens": 16, "logprobs": 1}
REQUESTS = {
    CHAT: ("/v1/completions", _COMPLETION, "choices"),
    EMBEDDER: ("/v1/embeddings", {"input": TEXTS[0]}, "data"),
    RERANKER: ("/v1/rerank", {"query": "France?", "documents": TEXTS[2:]}, "results"),
}


def start(env, *arguments):
    return Process([*HANDLER, *arguments], env)


def measure(env, names, pause):
    """Gives the seconds until the worker is ready, its memory in GiB, and each model's answer."""
    time.sleep(pause)
    env = env | {"MODEL_NAME": names[0], "EXTRA_MODELS": " ".join(names[1:])}
    with http_worker(env, start=start) as server:
        seconds, answers = time.monotonic() - server.started_at, {}
        for name in names:
            route, body, key = REQUESTS[name]
            answers[name] = server.http.post(route, json=body | {"model": name}).json()[key]
        memory = sum(one.memory_full_info().pss for one in server.family()) / 2**30
        print(names, server.wait_for_log(r"\] (Ready in .*)")[1], f"{memory:.2f} GiB", flush=True)
    return seconds, memory, answers


def one_run(env, pause):
    alone = {name: measure(env, [name], pause) for name in REQUESTS}
    seconds, memory, answers = measure(env, list(REQUESTS), pause)
    assert answers == {name: found[2][name] for name, found in alone.items()}
    own = alone[EMBEDDER][1] + alone[RERANKER][1]
    return {
        "start of the chat model alone, s": alone[CHAT][0],
        "start of all three, s": seconds,
        "start of all three, of the chat model's": seconds / alone[CHAT][0],
        "memory (PSS) of a worker for one extra model, GiB": own / 2,
        "memory that each extra model adds, GiB": (memory - alone[CHAT][1]) / 2,
        "memory that each adds, of its own worker's": (memory - alone[CHAT][1]) / own,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--pause", type=float, default=30, help="idle seconds before a start")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        env = contenders.shared_env(CHAT, scratch) | {"CACHE_DIR": f"{scratch}/volume"}
        everything = {"EXTRA_MODELS": f"{EMBEDDER} {RERANKER}", "HF_HUB_OFFLINE": None}
        with start(env | everything, "prepare") as prepare:
            assert prepare.wait(3600) == 0, prepare.log
        runs = [one_run(env, options.pause) for _ in range(options.runs)]
    medians = {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}
    print(contenders.hardware(), json.dumps(medians, indent=1), "The answers are equal.", sep="\n")


if __name__ == "__main__":
    main()
