"""Write the variables through which our libraries take their settings. Call before they load."""

import os
from pathlib import Path

import psutil

from worker import flags, hardware
from worker.config import aliases, table, values
from worker.model import cache, hub
from worker.settings import Settings


def export(settings: Settings) -> Path:
    """Returns vLLM's cache folder."""
    for name, raw in settings.environ.items():
        if name.startswith(("VLLM_", "HF_", "HUGGING", "AWS_", "PYTORCH_")):
            # Our own VLLM_* names would make vLLM warn, and its API key would lock out our calls.
            ours = name in aliases.RENAMED or name in aliases.NO_EFFECT
            if name in ("VLLM_EXTRA_ARGS", "VLLM_CONFIG_FILE") or ours or not values.clean(raw):
                os.environ.pop(name, None)
            else:
                os.environ[name] = values.clean(raw)
    for name in ("CUSTOM_FASTAPI_PING_HANDLER", "CUSTOM_FASTAPI_INVOCATION_HANDLER"):
        os.environ.pop(name, None)

    home = Path.home() / ".cache"
    wanted = Path(os.environ.get("VLLM_CACHE_ROOT", home / "vllm"))
    engine_cache = cache.first_writable([wanted], "vllm")
    forced = {
        # vLLM's SageMaker layer runs this file from the model's folder, trusted or not.
        "CUSTOM_SCRIPT_FILENAME": f"{os.devnull}/none.py",
        "VLLM_CACHE_ROOT": str(engine_cache),
        # For what vLLM and transformers fetch themselves: draft models, code in other repositories.
        "HF_HUB_CACHE": str(
            next(filter(cache.is_writable, hub.cache_roots(settings)), engine_cache)
        ),
    }
    if settings.token:
        forced["HF_TOKEN"] = settings.token
    if settings.allow_adapter_routes:
        forced["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if settings.startup_timeout:
        forced["VLLM_ENGINE_READY_TIMEOUT_S"] = str(settings.startup_timeout)
    if settings.engine.get("numa_bind"):  # vLLM looks for this flag in sys.argv only.
        forced["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.update(forced)

    modules = cache.first_writable([home / "huggingface" / "modules"], "modules")
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_MODULES_CACHE": str(modules),
        "TOKENIZERS_PARALLELISM": "false",  # Its threads do not survive a fork.
        "SAGEMAKER_CONTAINER_LOG_LEVEL": "ERROR",  # Else that layer reads LOG_LEVEL its own way.
        "TORCHINDUCTOR_CACHE_DIR": str(engine_cache / "inductor"),
        "TRITON_CACHE_DIR": str(engine_cache / "triton"),
    }
    if "VLLM_ENABLE_STARTUP_PLAN" in table.load().variables and not hardware.on_cpu(settings):
        defaults["VLLM_ENABLE_STARTUP_PLAN"] = "1"
    if not flags.is_multi_host(settings) and "kv_transfer_config" not in settings.engine:
        # Finding the host's own address needs a route out, which network isolation removes.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if hardware.on_cpu(settings):
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages: weights and KV cache fill faster.
        if settings.engine.get("enforce_eager", not flags.asks_to_compile(settings)):
            defaults["TORCH_COMPILE_DISABLE"] = "1"  # Else logprobs alone need a C++ compiler.
    binds_threads = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") != "nobind"
    if hardware.on_cpu(settings) and not binds_threads:
        defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # One engine process rather than two.
        # OpenMP threads spin while they wait, so one that shares a core with us slows them all.
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1024)
        if settings.engine.get("tensor_parallel_size", 1) == 1:
            defaults["OMP_NUM_THREADS"] = str(max(cores - 1, 1))
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return engine_cache
