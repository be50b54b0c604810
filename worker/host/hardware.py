"""This machine's GPUs and storage. GPUs are queried through NVML, which leaves CUDA untouched."""

import contextlib
import functools
import importlib.util
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from worker.config import table
from worker.errors import HostError, SettingsError
from worker.settings import Settings

_NETWORK_FILE_SYSTEMS = ("nfs", "fuse", "ceph", "lustre", "cifs", "smb", "9p", "virtiofs", "weka")


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    memory: int  # In bytes; 0 if the driver does not report it.
    reserved: int = 0  # The bytes of that memory that the driver keeps for itself.
    capability: float = 0


def on_cpu(settings: Settings) -> bool:
    build = table.vllm_version() or ""
    return "+cpu" in build or settings.environ.get("VLLM_TARGET_DEVICE") == "cpu"


def gpus(settings: Settings) -> list[Gpu]:
    """The GPUs that the engine will see."""
    if on_cpu(settings):
        return []
    found, _ = _query_driver()
    if (visible := settings.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    chosen = []
    for name in map(str.strip, visible.split(",")):
        # A MIG name stands for one part of a partitioned GPU. CUDA uses only that part, and we do
        # not know its size.
        if name.startswith("MIG-"):
            return [Gpu(gpu.name, name, 0, 0, gpu.capability) for gpu in found[:1]]
        match = [
            gpu
            for index, gpu in enumerate(found)
            if name == str(index) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        ]
        if not match:
            break  # CUDA also ignores all names from the first one that it does not know.
        chosen += match[:1]
    return chosen


def needs_gpu(settings: Settings) -> bool:
    return not on_cpu(settings) and bool(_torch_cuda_major())


def require_device(settings: Settings) -> None:
    """Refuse a host on which the installed engine cannot run."""
    if not table.vllm_version():
        raise SettingsError(
            "vLLM is not installed.", "Install llm-worker[cuda] or llm-worker[cpu]."
        )
    if on_cpu(settings) or not (needed := _torch_cuda_major()):
        return
    if not (found := gpus(settings)):
        raise HostError(
            "This build of vLLM needs an NVIDIA GPU, and none is visible.",
            "Check the driver, `docker run --gpus all` and CUDA_VISIBLE_DEVICES.",
        )
    _, driver = _query_driver()
    # NVIDIA's compatibility libraries stand in for a newer driver, but never on a GeForce.
    has_compat = "compat" in settings.environ.get("LD_LIBRARY_PATH", "")
    if driver < needed and (not has_compat or "GeForce" in found[0].name):
        # Only an older major version is sure to fail, but the user should ask for all that the
        # image requires. NVIDIA's base image states that, as in "cuda>=13.2".
        stated = re.match(r"cuda>=([\d.]+)", settings.environ.get("NVIDIA_REQUIRE_CUDA", ""))
        wanted = stated[1] if stated else needed
        raise HostError(
            f"This host's driver supports CUDA {driver}, and the engine needs CUDA {wanted}.",
            "On RunPod allow only newer CUDA versions; on SageMaker set InferenceAmiVersion.",
        )
    if needed >= 13 and (old := next((gpu for gpu in found if 0 < gpu.capability < 7.5), None)):
        raise HostError(
            f"CUDA {needed} does not run on the {old.name}.", "Use a T4 or any newer GPU."
        )


def dtype(settings: Settings, config: dict[str, Any]) -> str:
    # Most CPUs have no fast half-precision arithmetic.
    plain_cpu = on_cpu(settings) and not config.get("quantization_config")
    return str(settings.engine.get("dtype", "float32" if plain_cpu else "auto"))


def asks_to_compile(settings: Settings) -> bool:
    return "compilation_config" in settings.engine or _optimization_level(settings) not in ("", "0")


def asks_for_a_quick_start(settings: Settings) -> bool:
    """Whether OPTIMIZATION_LEVEL=0 is set, and no COMPILATION_CONFIG beside it."""
    return _optimization_level(settings) == "0" and not asks_to_compile(settings)


def _optimization_level(settings: Settings) -> str:
    return str(settings.engine.get("optimization_level", ""))


def is_multi_host(settings: Settings) -> bool:
    engine = settings.engine
    backends = engine.get("distributed_executor_backend"), engine.get("data_parallel_backend")
    return "ray" in backends or engine.get("nnodes", 1) > 1 or "data_parallel_address" in engine


def processor_name(settings: Settings) -> str:
    """The GPUs' names, or the CPU's features. Machines can share compiled code if this is equal."""
    if found := gpus(settings):
        return ",".join(gpu.name for gpu in found)
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return features[0] if features else platform.machine()


def on_network_storage(path: Path) -> bool:
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if path.resolve().is_relative_to(mount.mountpoint)]
    mount = max(above, key=lambda mount: len(mount.mountpoint), default=None)
    return mount is not None and mount.fstype.startswith(_NETWORK_FILE_SYSTEMS)


@functools.cache
def _query_driver() -> tuple[list[Gpu], int]:
    """All GPUs, and the major CUDA version that the driver supports."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return [], 0
    try:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        found = [_describe(nvml, handle) for handle in handles]
        return found, nvml.nvmlSystemGetCudaDriverVersion() // 1000
    except nvml.NVMLError as error:
        raise HostError(f"The GPU driver reports: {error}.", "Try another host.") from None
    finally:
        nvml.nvmlShutdown()


def _describe(nvml: Any, handle: object) -> Gpu:
    memory = reserved = 0
    with contextlib.suppress(nvml.NVMLError):  # Unified memory and MIG do not report a size.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
        reserved = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).reserved
    capability = 0.0
    with contextlib.suppress(nvml.NVMLError):
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
        capability = major + minor / 10
    name, uuid = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetUUID(handle)
    return Gpu(name, uuid, memory, reserved, capability)


def _torch_cuda_major() -> int | None:
    """The major CUDA version that torch was built for, read without importing torch."""
    spec = importlib.util.find_spec("torch")
    source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    match = re.search(r"^cuda\b.*= ['\"](\d+)", source, re.MULTILINE)
    return int(match[1]) if match else None
