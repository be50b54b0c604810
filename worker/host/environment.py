"""Write the environment variables that vLLM, torch, transformers and RunPod's SDK read."""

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
            # Remove the VLLM_* variables that are the worker's own. vLLM would warn about them, and
            # with VLLM_API_KEY it would refuse the worker's calls.
            ours = name in aliases.RENAMED or name in aliases.NO_EFFECT
            if name in ("VLLM_EXTRA_ARGS", "VLLM_CONFIG_FILE") or ours or not values.clean(raw):
                os.environ.pop(name, None)
            else:
                os.environ[name] = values.clean(raw)
    for name in ("CUSTOM_FASTAPI_PING_HANDLER", "CUSTOM_FASTAPI_INVOCATION_HANDLER"):
        os.environ.pop(name, None)

    home = Path.home() / ".cache"
    engine_cache = _engine_cache(settings)
    hub_cache = next(filter(disks.is_writable, disks.hub_caches(settings)), engine_cache)
    forced = {
        # vLLM's SageMaker layer would run model.py from the model's folder, even without
        # TRUST_REMOTE_CODE. This points it at a file that cannot exist.
        "CUSTOM_SCRIPT_FILENAME": f"{os.devnull}/none.py",
        "VLLM_CACHE_ROOT": str(engine_cache),
        # The cache for what vLLM and transformers download themselves, such as draft models and
        # code from other repositories.
        "HF_HUB_CACHE": str(hub_cache),
    }
    if settings.token:
        forced["HF_TOKEN"] = settings.token
    if settings.allow_adapter_routes:
        forced["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    os.environ.update(forced)

    modules = disks.first_writable([home / "huggingface" / "modules"], "modules")
    defaults = {
        # `process.enter` sets this too, but a Python program that uses the engine may not call it.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # The worker enforces STARTUP_TIMEOUT itself. vLLM's own limit stays constant, because it is
        # part of the key of vLLM's compile cache.
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_MODULES_CACHE": str(modules),
        "TOKENIZERS_PARALLELISM": "false",  # The tokenizer's threads do not survive a fork.
        # Without this variable, vLLM's SageMaker layer would read our LOG_LEVEL.
        "SAGEMAKER_CONTAINER_LOG_LEVEL": "ERROR",
        "TORCHINDUCTOR_CACHE_DIR": str(engine_cache / "inductor"),
        "TRITON_CACHE_DIR": str(engine_cache / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(engine_cache / "flashinfer"),
        # Where the CUDA driver caches the kernels that it compiles from PTX.
        "CUDA_CACHE_PATH": str(engine_cache / "cuda"),
    }
    if hardware.asks_for_a_quick_start(settings):
        defaults["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    if not hardware.is_multi_host(settings) and "kv_transfer_config" not in settings.engine:
        # vLLM needs a route out to find the host's address, and an isolated container has none.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if hardware.on_cpu(settings):
        defaults |= _cpu_tuning(settings)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return engine_cache


def _cpu_tuning(settings: Settings) -> dict[str, str]:
    """Return the environment variables that tune an engine that runs on a CPU."""
    variables = {"THP_MEM_ALLOC_ENABLE": "1"}  # With huge pages, weights and KV cache fill faster.
    if settings.engine.get("enforce_eager", not hardware.asks_to_compile(settings)):
        # Without this variable, computing log-probabilities needs a C++ compiler.
        variables["TORCH_COMPILE_DISABLE"] = "1"
    if os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # One engine process rather than two.
        # Leave one core to this process. OpenMP threads spin while they wait for each other, so one
        # that shares its core with us slows them all.
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1024)
        if settings.engine.get("tensor_parallel_size", 1) == 1:
            variables["OMP_NUM_THREADS"] = str(max(cores - 1, 1))
    return variables


def _engine_cache(settings: Settings) -> Path:
    """Return the folder on the container's own disk where vLLM is to keep its caches."""
    if named := os.environ.get("VLLM_CACHE_ROOT"):
        return disks.first_writable([Path(named)], "vllm")
    *_, usual = candidates = disks.default_caches(settings, "vllm")
    chosen = disks.first_writable(candidates, "vllm")
    if chosen != usual:
        # Copy the image's cache of vLLM's model registry, if it has one.
        with contextlib.suppress(OSError):
            shutil.copytree(usual / "modelinfos", chosen / "modelinfos")
    return chosen


def use_no_gpu() -> None:
    """Have vLLM assume a CPU. Otherwise its CUDA build needs a GPU even to parse arguments."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


def start_method(settings: Settings) -> str:
    """Return how to start the engine's process: "fork", unless the settings need "spawn"."""
    # NUMA binding needs spawn, but vLLM notices the option only if it is in sys.argv.
    if settings.engine.get("numa_bind"):
        return "spawn"
    return values.clean(settings.environ.get(START_METHOD, "")) or "fork"


def use_start_method(method: str) -> None:
    os.environ[START_METHOD] = method


def use_tiktoken_cache(folder: Path) -> None:
    os.environ["TIKTOKEN_CACHE_DIR"] = str(folder)


def use_media_connector(name: str) -> None:
    # Keep a connector that the user has chosen. "http" is vLLM's default.
    if os.environ.get("VLLM_MEDIA_CONNECTOR", "http") == "http":
        os.environ["VLLM_MEDIA_CONNECTOR"] = name


def export_for_runpod() -> None:
    # The SDK's fitness checks call outside hosts, open CUDA contexts on a GPU that vLLM has filled,
    # and exit without telling the job why. At its default log level the SDK prints every output.
    os.environ.setdefault("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS", "true")
    os.environ.setdefault("RUNPOD_SKIP_GPU_CHECK", "true")
    os.environ.setdefault("RUNPOD_LOG_LEVEL", os.environ.get("RUNPOD_DEBUG_LEVEL", "INFO"))
