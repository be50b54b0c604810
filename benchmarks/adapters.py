"""Many adapters on demand from moto's S3, under skewed traffic. peft judges every answer."""

import argparse
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import peft
import torch
from safetensors.torch import save

from tests.harness import models
from tests.harness.moto_server import moto_server
from tests.harness.processes import AWS_CREDENTIALS, http_worker

PROMPT = "The capital of France is"
ROOM, CALLERS, PAIRS, FIRSTS = 16, 8, 300, 20
TOLERANCE = 0.02  # In the log-probability of a token.


class Adapters:
    """One peft model, whose LoRA weights are drawn anew from each adapter's number."""

    def __init__(self, base, folder):
        self.model, self.tokenizer = models.adapter(folder, base=base, r=16, lora_alpha=16)
        self.config = (folder / "adapter_config.json").read_bytes()

    def become(self, number):
        torch.manual_seed(number)
        for name, weight in self.model.named_parameters():
            if "lora_" in name:
                weight.data = torch.randn_like(weight) * 0.05

    def files(self, number):
        self.become(number)
        weights = save(peft.get_peft_model_state_dict(self.model))
        return {"adapter_model.safetensors": weights, "adapter_config.json": self.config}

    @torch.no_grad()
    def difference(self, number, answer):
        """The largest difference between an answer's log-probabilities and this adapter's."""
        self.become(number)
        prompt, (ids, given) = self.tokenizer.encode(PROMPT), answer
        logits = self.model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), list(ids)]
        return (expected - torch.tensor(given)).abs().max().item()


def ask(server, model):
    """Gives the answer's ids and their log-probabilities, and the seconds that it took."""
    body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": 8, "logprobs": 0}
    began = time.monotonic()
    answer = server.http.post("/v1/completions", json=body | {"return_token_ids": True})
    seconds = time.monotonic() - began
    assert answer.status_code == 200, answer.text
    (choice,) = answer.json()["choices"]
    return (tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"])), seconds


def costs(server, s3, count):
    """A loaded adapter against the same one in LORA_MODULES, and what a first request adds."""
    ratios = []
    for pair in range(PAIRS):
        order = ("fixed", "c0") if pair % 2 else ("c0", "fixed")
        seconds = {name: ask(server, name)[1] for name in order}
        ratios.append(seconds["c0"] / seconds["fixed"])
    added = []
    for number in range(count, count + FIRSTS):
        began = time.monotonic()
        for item in s3.list_objects_v2(Bucket="adapters", Prefix=f"c{number}/")["Contents"]:
            s3.get_object(Bucket="adapters", Key=item["Key"])["Body"].read()
        download = time.monotonic() - began
        first, second = (ask(server, f"c{number}")[1] for _ in range(2))
        added.append(first - second - download)
    return {
        "a loaded adapter's time, of LORA_MODULES'": statistics.median(ratios),
        "a first request beyond its download, median s": statistics.median(added),
        "a first request beyond its download, most s": max(added),
    }


def traffic(server, adapters, count, cache):
    """Each adapter once, and three times as many requests by Zipf's law, in shuffled order."""
    chance = random.Random(0)
    weights = [1 / rank for rank in range(1, count + 1)]
    chance.shuffle(numbers := [*range(count), *chance.choices(range(count), weights, k=3 * count)])
    answers, memory, copies = set(), [], []
    with ThreadPoolExecutor(CALLERS) as pool:
        for start in range(0, len(numbers), count):
            part = numbers[start : start + count]
            given = pool.map(lambda number: ask(server, f"c{number}")[0], part)
            answers.update(zip(part, given, strict=True))
            memory.append(sum(one.memory_full_info().pss for one in server.family()) / 2**20)
            copies.append(sum("adapter_model.safetensors" in names for *_, names in os.walk(cache)))
    differences = [adapters.difference(number, answer) for number, answer in answers]
    of_another = [adapters.difference(number + 1, answer) for number, answer in list(answers)[:200]]
    return {
        "requests": len(numbers),
        "loads": server.log.count("Loaded the adapter"),
        "wrong answers": sum(difference > TOLERANCE for difference in differences),
        "largest difference from peft": max(differences),
        "smallest difference from another adapter": min(of_another),
        "memory (PSS) after each quarter, MiB": [round(one) for one in memory],
        "copies on disk after each quarter": copies,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--model", help="a Hub id; default: a Llama of two layers")
    options = parser.parse_args()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, moto_server() as url:
        scratch = Path(name)
        tiny = not options.model and models.tiny_llama(scratch / "base", initializer_range=0.2)
        adapters = Adapters(base := tiny or models.snapshot(options.model), scratch / "fixed")
        s3 = boto3.client(
            "s3", endpoint_url=url, aws_access_key_id="testing", aws_secret_access_key="testing"
        )
        s3.create_bucket(Bucket="adapters")
        for number in range(options.count + FIRSTS):
            for file, data in adapters.files(number).items():
                s3.put_object(Bucket="adapters", Key=f"c{number}/{file}", Body=data)
        for file, data in adapters.files(0).items():
            (scratch / "fixed" / file).write_bytes(data)
        env = AWS_CREDENTIALS | {"AWS_ENDPOINT_URL": url, "CACHE_DIR": scratch / "cache"}
        env |= {"MODEL_NAME": base, "LORA_MODULES": f"fixed={scratch / 'fixed'}"}
        env |= {"LORA_SOURCE": "s3://adapters", "MAX_CPU_LORAS": ROOM + 1, "MAX_LORA_RANK": 16}
        with http_worker(env | {"MAX_NUM_BATCHED_TOKENS": 256, "MAX_NUM_SEQS": 16}) as server:
            found = costs(server, s3, options.count)
            found |= traffic(server, adapters, options.count, scratch / "cache")
    print(json.dumps(found, indent=1))
    sys.exit(bool(found["wrong answers"]))


if __name__ == "__main__":
    main()
