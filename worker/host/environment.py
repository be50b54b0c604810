"""Write the variables that our libraries read. Only `process.enter` writes any others."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil

from worker.config import aliases, values
from worker.host import disks, hardware
from worker.settings import Settings

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def export(settings: Settings) -> Path:
    """Set every variable that follows from the settings. Returns vLLM's cache folder."""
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
    engine_cache = _engine_cache(settings)
    forced = {
        # vLLM's SageMaker layer runs this file from the model's folder, trusted or not.
        "CUSTOM_SCRIPT_FILENAME": f"{os.devnull}/none.py",
        "VLLM_CACHE_ROOT": str(engine_cache),
        # For what vLLM and transformers fetch themselves: draft models, code in other repositories.
        "HF_HUB_CACHE": str(
            next(filter(disks.is_writable, disks.hub_caches(settings)), engine_cache)
        ),
    }
    if settings.token:
        forced["HF_TOKEN"] = settings.token
    if settings.allow_adapter_routes:
        forced["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if settings.engine.get("numa_bind"):  # vLLM looks for this flag in sys.argv only.
        forced[START_METHOD] = "spawn"
    os.environ.update(forced)

    modules = disks.first_writable([home / "huggingface" / "modules"], "modules")
    defaults = {
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # For a program that never calls `process.enter`.
        "VLLM_NO_USAGE_STATS": "1",
        # The worker keeps STARTUP_TIMEOUT itself. This is part of vLLM's key for compiled code.
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_MODULES_CACHE": str(modules),
        "TOKENIZERS_PARALLELISM": "false",  # Its threads do not survive a fork.
        "SAGEMAKER_CONTAINER_LOG_LEVEL": "ERROR",  # Or vLLM's SageMaker layer reads LOG_LEVEL.
        "TORCHINDUCTOR_CACHE_DIR": str(engine_cache / "inductor"),
        "TRITON_CACHE_DIR": str(engine_cache / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(engine_cache / "flashinfer"),
        "CUDA_CACHE_PATH": str(engine_cache / "cuda"),  # What the driver compiles from PTX.
    }
    if hardware.asks_for_a_quick_start(settings):
        defaults["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    if not hardware.is_multi_host(settings) and "kv_transfer_config" not in settings.engine:
        # Finding the host's own address needs a route out, which network isolation removes.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if hardware.on_cpu(settings):
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages: weights and KV cache fill faster.
        if settings.engine.get("enforce_eager", not hardware.asks_to_compile(settings)):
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


def _engine_cache(settings: Settings) -> Path:
    if named := os.environ.get("VLLM_CACHE_ROOT"):
        return disks.first_writable([Path(named)], "vllm")
    *_, usual = candidates = disks.default_caches(settings, "vllm")
    chosen = disks.first_writable(candidates, "vllm")
    if chosen != usual:
        with contextlib.suppress(OSError):  # The image's model registry, unless it is there.
            shutil.copytree(usual / "modelinfos", chosen / "modelinfos")
    return chosen


def use_no_gpu() -> None:
    """Without this, the CUDA build of vLLM cannot even make its parser where there is no GPU."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


def use_start_method(method: str) -> None:
    os.environ[START_METHOD] = method


def use_tiktoken_cache(folder: Path) -> None:
    os.environ["TIKTOKEN_CACHE_DIR"] = str(folder)


def use_media_connector(name: str) -> None:
    if os.environ.get("VLLM_MEDIA_CONNECTOR", "http") == "http":  # Else the user has chosen one.
        os.environ["VLLM_MEDIA_CONNECTOR"] = name


def export_for_runpod() -> None:
    # The built-in checks dial out, open CUDA contexts beside a full GPU, and exit without telling
    # the job why. The default log level prints every output.
    os.environ.setdefault("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "true")
    os.environ.setdefault("RUNPOD_SKIP_GPU_CHECK", "true")
    os.environ.setdefault("RUNPOD_LOG_LEVEL", os.environ.get("RUNPOD_DEBUG_LEVEL", "INFO"))
