"""Take real starts up to the fork of the engine, and print how things stand there.

The argument is a JSON object of cases, each with its variables. vLLM is imported once, as a start
imports it, and each case runs in a copy of this process.
"""

import json
import os
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

from worker.errors import StartupError
from worker.host import environment, process
from worker.settings import Settings
from worker.startup.steps import boot
from worker.vllm_glue import vllm_config


def main():
    process.enter()
    stdout = process.reserve_stdout()
    cases = json.loads(sys.argv[1])
    environment.export(Settings())
    vllm_config.import_vllm()
    for name, variables in cases.items():
        if not (child := os.fork()):
            os.environ.update(variables)
            try_start(
                lambda found, name=name: print(json.dumps({name: found}), file=stdout, flush=True)
            )
        os.waitpid(child, 0)


def try_start(report):
    launch, programs, results = BaseProcess.start, [], {}

    def stop_at_the_engine(child):
        if "EngineCore" in child.name:
            inspected = any("vllm.model_executor.models.registry" in one for one in programs)
            report(state(results["config"].config, child) | {"second_import": inspected})
            process.leave(0)
        launch(child)

    sys.addaudithook(lambda event, given: event == "subprocess.Popen" and programs.append(given[1]))
    BaseProcess.start = stop_at_the_engine
    try:
        boot(Settings(), after_step=results.__setitem__)
    except StartupError as error:
        report({"error": str(error)})
    process.leave(1)


def state(config, child):
    import torch
    from vllm.triton_utils import HAS_TRITON

    calls = map(str.split, Path(os.environ["SIMULATED_LOG"]).read_text().splitlines())
    model, parallel, scheduler = (
        config.model_config,
        config.parallel_config,
        config.scheduler_config,
    )
    kernels = config.kernel_config
    return {
        "driver_calls": [name for pid, name in calls if int(pid) in (os.getpid(), os.getppid())],
        "torch_has_cuda": torch.cuda.is_initialized(),
        "process": type(child).__name__,
        "triton": HAS_TRITON,
        "device": config.device_config.device_type,
        "startup_plan": os.environ.get("VLLM_ENABLE_STARTUP_PLAN"),
        "utilization": config.cache_config.gpu_memory_utilization,
        "kv_cache_bytes": config.cache_config.kv_cache_memory_bytes,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "multimodal": model.is_multimodal_model,
        "lora_rank": config.lora_config and config.lora_config.max_lora_rank,
        "gpus": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        "executor": parallel.distributed_executor_backend,
        "batch": [scheduler.max_num_batched_tokens, scheduler.max_num_seqs],
        "largest_graph": config.compilation_config.max_cudagraph_capture_size,
        "warm_ups": [kernels.enable_jit_warmup, kernels.enable_flashinfer_autotune],
        "compiles": bool(config.compilation_config.mode),
    }


if __name__ == "__main__":
    main()
