"""A first start that downloads its weights, from servers that cap each connection's rate.

It is compared with the longer of a warm start and a bare download over as many connections.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import contenders
from benchmarks.bucket import Bucket
from tests.harness import models
from tests.harness.hub import Hub
from tests.harness.processes import AWS_CREDENTIALS, ROOT, Process
from worker.storage.transfer import CONNECTIONS

_LAYER_BYTES = 2 * (4 * 2048 * 2048 + 3 * 2048 * 5632)
_FETCH = """from worker.model.resolve import find_model
from worker.settings import Settings
find_model(Settings()).fetch()"""
_LIBRARIES = {
    "Hub": """import huggingface_hub as h, concurrent.futures as f
names = [one.rfilename for one in h.model_info('org/m', revision='main').siblings]
list(f.ThreadPoolExecutor(8).map(lambda n: h.hf_hub_download('org/m', n, cache_dir='.'), names))""",
    "S3": """import boto3, concurrent.futures as f
s3 = boto3.client('s3')
keys = [one['Key'] for one in s3.list_objects_v2(Bucket='models', Prefix='m/')['Contents']]
list(f.ThreadPoolExecutor(8).map(lambda key: s3.download_file('models', key, key[2:]), keys))""",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=8, help="the size of the weights")
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--rate", type=float, default=4, help="MB/s for each connection")
    parser.add_argument("--only", nargs="+", choices=("libraries", "fetch", "start"))
    parser.add_argument("--sources", nargs="+", choices=("Hub", "S3"), default=("Hub", "S3"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = _random_model(Path(scratch, "model"), options.gb * 1e9, options.shards)
        size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
        print(f"{size / 1e9:.2f} GB at {options.rate} MB/s; {contenders.hardware()}")
        for measure, seconds in _measurements(model, Path(scratch), options):
            print(f"{measure}: {seconds:.3f}", flush=True)


def _measurements(model, scratch, options):
    parts, limit = options.only or ("fetch", "start"), {"bytes_per_second": options.rate * 1e6}
    with Hub({"org/m": model}, **limit) as hub, Bucket(model, **limit) as bucket:
        urls = {path: f"{hub.url}/org/m/resolve/main/{path.name}" for path in model.iterdir()}
        for url in urls.values():  # The stub hashes a file when it is first asked for it.
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD")).close()
        yield "bare download, s", (bare := _bare_download(urls, scratch / "bare"))
        sources = {
            "Hub": {"MODEL_NAME": "org/m", "HF_ENDPOINT": hub.url},
            "S3": AWS_CREDENTIALS | {"MODEL_NAME": "s3://models/m", "AWS_ENDPOINT_URL": bucket.url},
        }
        env = contenders.shared_env(str(model), scratch) | {"HF_HUB_OFFLINE": None}
        env |= {"DTYPE": "bfloat16", "MAX_MODEL_LEN": 256, "KV_CACHE_MEMORY_BYTES": "256M"}
        env |= {"DOWNLOAD_DIR": scratch / "new", "CACHE_DIR": scratch / "new"}
        for name in options.sources:
            source = sources[name]
            if "libraries" in parts:
                yield f"{name}, its own library / bare", _run(_LIBRARIES[name], source) / bare
            if "fetch" in parts:
                seconds = {}
                for checks in ("off", "downloads"):
                    seconds[checks] = _run(_FETCH, env | source | {"HASH_CHECKS": checks})
                    shutil.rmtree(scratch / "new")
                yield f"{name}, our download / bare", seconds["downloads"] / bare
                yield f"{name}, with hashes / without", seconds["downloads"] / seconds["off"]
            if "start" in parts:
                first, warm = (_start(env | source) for _ in range(2))
                shutil.rmtree(scratch / "new")
                yield f"{name}, first start, s", first
                yield f"{name}, warm start, s", warm
                yield f"{name}, first start / the longer of bare and warm", first / max(bare, warm)


def _random_model(folder, size, shards):
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=32,
        num_hidden_layers=max(round((size - 2 * 49152 * 2048) / _LAYER_BYTES), 1),
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    shapes, index, done = {name: one.shape for name, one in model.named_parameters()}, {}, 0
    for name, shape in shapes.items():
        index[name] = f"model-{done * shards // model.num_parameters() + 1:05}.safetensors"
        done += shape.numel()
    for file in set(index.values()):
        # One random row for each tensor, since drawing gigabytes takes minutes.
        rows = {name: torch.randn(shapes[name][-1]) / 50 for name in index if index[name] == file}
        tensors = {n: row.bfloat16().expand(shapes[n]).contiguous() for n, row in rows.items()}
        save_file(tensors, folder / file, {"format": "pt"})
    content = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(content))
    transformers.AutoTokenizer.from_pretrained(models.snapshot()).save_pretrained(folder)
    return folder


def _bare_download(urls, folder):
    """In equal parts, without retries and without a flush to disk."""
    step = sum(path.stat().st_size for path in urls) // (8 * CONNECTIONS)

    def fetch(part):
        path, start = part
        headers = {"range": f"bytes={start}-{start + step - 1}"}
        request = urllib.request.Request(urls[path], headers=headers)
        with urllib.request.urlopen(request) as answer, (folder / path.name).open("r+b") as file:
            file.seek(start)
            shutil.copyfileobj(answer, file, 2**20)

    folder.mkdir()
    for path in urls:
        (folder / path.name).touch()
    parts = [(path, start) for path in urls for start in range(0, path.stat().st_size, step)]
    began = time.monotonic()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(fetch, parts))
    seconds = time.monotonic() - began
    shutil.rmtree(folder)
    return seconds


def _run(script, env):
    with Process([sys.executable, "-c", script], env | {"PYTHONPATH": ROOT}) as process:
        assert process.wait(3600) == 0, process.log
        return time.monotonic() - process.started_at


def _start(env):
    with contenders.on_queue(env) as worker:
        print(worker.process.wait_for_log("Ready in .*")[0], flush=True)
        return worker.start_seconds


if __name__ == "__main__":
    main()
