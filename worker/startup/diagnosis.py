"""Turn what vLLM raised at start-up into a cause, a remedy, and whose fault it is."""

import re

from worker import log
from worker.config import table
from worker.errors import HostError, ModelError, SettingsError, StartupError
from worker.host import process
from worker.model.checks import TRUST_REMEDY

FORK_BROKE_CUDA = re.compile(
    r"re-initialize CUDA in forked|CUDA driver initialization failed|CUDA.*initialization error"
)
NO_LORA = re.compile(r"does not support LoRA|expected target modules in")

_ANOTHER_HOST = "Another host may work; if none does, check the driver and the CUDA version."
_SMALLER = (
    "Use larger or more GPUs or a quantized checkpoint, or lower MAX_MODEL_LEN, MAX_NUM_SEQS or "
    "GPU_MEMORY_UTILIZATION."
)
_RULES: list[tuple[str, type[StartupError], str]] = [
    (r"trust.remote.code", ModelError, TRUST_REMEDY),
    (r"No space left|Disk quota", HostError, "Give the container more disk."),
    (r"Input/output error|Stale file handle", HostError, "Check the volume."),
    (r"cudaGetDeviceCount|CUDA unknown error|launch failure", HostError, _ANOTHER_HOST),
    (r"Free memory on device|Available memory on node", HostError, "Other processes hold it."),
    (
        r"driver|ECC error|Xid|no CUDA GPUs|busy or unavailable|initialization error|NCCL|NVML",
        HostError,
        _ANOTHER_HOST,
    ),
    (r"Failed to infer device type", HostError, _ANOTHER_HOST),
    (r"ConnectError|ConnectionError|Timeout(Error)?:|5\d\d Server Error", HostError, "Try again."),
    (r"KV cache|cache blocks", ModelError, "Unset or lower MAX_MODEL_LEN, or use a larger GPU."),
    (r"out of memory|OutOfMemory|can't allocate memory", ModelError, _SMALLER),
    (
        r"architectures? .*(not supported|not recognize)|does not recognize this architecture",
        ModelError,
        "Build the image with a newer VLLM_VERSION, or choose another model.",
    ),
    (r"No module named|requires the following packages", ModelError, "Add it to the image."),
]


def explain(error: BaseException, since: float) -> StartupError:
    """`since` is when this attempt began; what a child logged after it is the root cause."""
    if isinstance(error, SettingsError):
        return SettingsError(_with_variables(error.cause), error.remedy)
    if isinstance(error, StartupError):
        return error
    cause = process.first_child_error(since) or process.describe(error)
    if "Engine core initialization failed" in cause:  # And no child said why.
        killed = re.search(r"': -(\d+)", cause)
        how = f"was killed by signal {killed[1]}" if killed else "ended without a message"
        cause = f"its process {how}, which usually means that the machine ran out of memory."
    else:
        log.logger.debug("The start-up error in full:", exc_info=error)
    cause = re.sub(r"\s*\[type=\w+, input_value=.*", "", cause, flags=re.DOTALL)  # Pydantic's dump.
    cause = " ".join(cause.split())[:1500]
    kind, remedy = next(
        ((kind, remedy) for pattern, kind, remedy in _RULES if re.search(pattern, cause)),
        (ModelError, ""),
    )
    free = re.search(r"Free memory on device.*?\(([\d.]+)/([\d.]+) GiB\)", cause)
    if free and float(free[1]) > 0.9 * float(free[2]):  # No host would have more.
        kind, remedy = SettingsError, "Lower GPU_MEMORY_UTILIZATION."
    return kind(f"vLLM could not start: {_with_variables(cause)}", remedy)


def _with_variables(text: str) -> str:
    """Name vLLM's options as the user sets them: `--max-model-len` is MAX_MODEL_LEN."""

    def rename(found: re.Match[str]) -> str:
        name = found[0].lstrip("-").replace("-", "_")
        return name.upper() if name in table.load().options else found[0]

    return re.sub(r"(?<![\w/.-])(--[a-z0-9-]+|[a-z]+(_[a-z0-9]+)+)(?![\w/-]|\.\w)", rename, text)
