"""Run models in vLLM, without our worker, and save the log-probabilities of their tokens.

`python -m tests.no_gpu.generate FOLDER...` writes `generated.json` into each model's folder.
"""

import importlib
import json
import multiprocessing
import sys
import traceback
from pathlib import Path

# The second is longer than a block of the KV cache, and the third than the tokens of one step.
PROMPTS = [list(range(100, 100 + length)) for length in (5, 150, 300)]
# Every engine imports these, so they are imported once, before the forks.
_SLOW_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.layers.quantization.online.base",
)


def generate(folder):
    import vllm

    engine = vllm.LLM(
        str(folder),
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.2,
    )
    options = vllm.SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    results = engine.generate(
        [{"prompt_token_ids": ids} for ids in PROMPTS], options, use_tqdm=False
    )
    return [
        [(token, chance.logprob) for step in steps for token, chance in step.items()]
        for steps in (result.outputs[0].logprobs for result in results)
    ]


def _save(folder):
    try:
        result = {"answers": generate(folder)}
    except Exception:  # Save the traceback, so that only this model's test fails.
        result = {"error": traceback.format_exc()}
    (folder / "generated.json").write_text(json.dumps(result))


def _main():
    from vllm.model_executor.models import registry

    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM again.
    for folder in map(Path, sys.argv[1:]):  # A process can start only one engine.
        child = multiprocessing.get_context("fork").Process(target=_save, args=[folder])
        child.start()
        child.join()


if __name__ == "__main__":
    _main()
