"""Measure how far right workers are from their records, for the limits in docs/record.md.

It starts an engine for each model and dtype, so it runs only by name:
`make test ARGS="tests/verify/record_limits.py -s"`.
"""

import functools
import json

import pytest

from tests.harness import architectures, commands, models, references
from worker import record

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

GENERATORS = [
    models.CHAT_MODEL,
    models.PLAIN_MODEL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "Qwen3MoeForCausalLM",
]
EMBEDDERS = [models.EMBEDDING_MODEL, "intfloat/e5-small-v2"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives a model's folder, and the records that it makes in float32 and in bfloat16."""
    import torch
    import transformers

    @functools.cache
    def make(name):
        root = tmp_path_factory.mktemp("recorded")
        folder = models.snapshot(name) if "/" in name else architectures.build(root / "m", name)
        paths = []
        for dtype in (torch.float32, torch.bfloat16):
            # The tokenizers library alone runs tokenizer.json as training did.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            if name in EMBEDDERS:
                model = references.sentence_transformers().SentenceTransformer(str(folder))
                model, tokenizer = model.to(dtype), None
            else:
                (kind,) = json.loads((folder / "config.json").read_text())["architectures"]
                model = getattr(transformers, kind).from_pretrained(folder, dtype=dtype)
            if name == models.RERANK_MODEL:
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            paths.append(record.record(model, tokenizer, root / str(dtype)))
        return folder, paths

    return make


@pytest.mark.parametrize("dtype", record.DTYPES)
@pytest.mark.parametrize("name", [*GENERATORS, *EMBEDDERS, models.RERANK_MODEL])
def test_a_right_worker_passes(workers, recorded, name, dtype):
    folder, paths = recorded(name)
    env = {"MODEL_NAME": folder, "DTYPE": dtype, "MAX_MODEL_LEN": 256 if name in EMBEDDERS else 512}
    with workers.http(env | {"KV_CACHE_MEMORY_BYTES": "256M"}) as server:
        runs = [commands.run("verify", "--url", server.url, "--record", p, "--json") for p in paths]
    for path, run in zip(paths, runs, strict=True):
        rows = json.loads(run.stdout)["probes"]
        found = {one["probe"]: one["difference"] for one in rows}
        apart = {key: found.pop(key, None) for key in ("all texts and chats", "long", "decoding")}
        print(
            "MEASURED",
            name,
            path.parent.name,
            dtype,
            max(found.items(), key=lambda row: row[1]),
            apart,
        )
    for run in runs:
        assert json.loads(run.stdout)["ok"], run.stdout
