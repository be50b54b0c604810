"""Turn what vLLM raised at start-up into a cause and a remedy, and tell if it is transient."""

import errno
import re

from worker import log
from worker.config import table
from worker.errors import HostError, ModelError, SettingsError, StartupError, is_transient
from worker.host import process
from worker.model import checks, dropped
from worker.vllm_glue.dry_load import CANNOT_LOAD

FORK_BROKE_CUDA = re.compile(
    r"re-initialize CUDA in forked|CUDA driver initialization failed|CUDA.*initialization error"
)
NO_LORA = re.compile(r"does not support LoRA|expected target modules in")

_ANOTHER_HOST = "Another host may work; if none does, check the driver and the CUDA version."
_PLAIN_CACHE = "Unset KV_CACHE_DTYPE, or use hardware that supports it."
_SMALLER = (
    "Use larger or more GPUs or a quantized checkpoint, or lower MAX_MODEL_LEN, MAX_NUM_SEQS or "
    "GPU_MEMORY_UTILIZATION."
)
_MORE_GPU = (
    "Use larger or more GPUs or a quantized checkpoint, raise GPU_MEMORY_UTILIZATION, or lower "
    "MAX_NUM_SEQS or MAX_NUM_BATCHED_TOKENS."
)
# Errors are told apart by their text, because CUDA, NCCL and vLLM raise one type for every fault,
# and a child's error arrives as text. Each pattern matches a type's name, an error number or a
# whole phrase, never a single word that a file's path could contain too.
_BROKEN_GPU = re.compile(
    r"""(?x) CUDA\ driver\ (version\ is\ insufficient|initialization\ failed|error:)
    | NVIDIA\ driver\ on\ your\ system | Driver/library\ version\ mismatch
    | unsupported\ display\ driver | forward\ compatibility\ was\ attempted
    | from\ cudaGetDeviceCount | CUDA\ unknown\ error | unspecified\ launch\ failure
    | uncorrectable\ (ECC|NVLink)\ error | [Nn]o\ CUDA\ GPUs\ are\ available
    | no\ CUDA-capable\ device | is/are\ busy\ or\ unavailable | devices\ are\ busy
    | CUDA\ error:\ (initialization\ error|system\ not\ yet\ initialized)
    | NCCL\ error | \bNVMLError\w*: | \bDist(Backend|Network|Store)Error:
    | Failed\ to\ infer\ device\ type"""
)
_NETWORK = re.compile(
    r"\b(\w*Connect\w*Error|\w*Timeout(Error|Exception)?|ReadError|(Remote)?ProtocolError):"
    r"|\b(5\d\d Server|429 Client) Error|(Server|Client) error '(5\d\d|429) "
    r"|\b429 Too Many Requests"
)


def _error_number(*numbers: int) -> str:
    """Return a regex that matches these `errno` values as Python or Rust prints them."""
    return rf"(\[Errno|\(os error) ({'|'.join(map(str, numbers))})[])]"


_FULL = _error_number(errno.ENOSPC, errno.EDQUOT) + "|No space left on device|Disk quota exceeded"
_IO_ERROR = _error_number(errno.EIO, errno.ESTALE) + "|Input/output error|Stale file handle"
_RULES: list[tuple[str | re.Pattern[str], type[StartupError], str]] = [
    (r"trust.remote.code", ModelError, checks.TRUST_REMEDY),
    (_FULL, HostError, "Give the container more disk."),
    (_IO_ERROR, HostError, "Check the volume."),
    (r"Free memory on device|Available memory on node", HostError, "Other processes hold it."),
    (r"PTX was compiled with an unsupported", HostError, "Use a host with a newer driver."),
    (r"[Nn]o kernel image is available", HostError, "Use a GPU that this build of vLLM supports."),
    (_BROKEN_GPU, HostError, _ANOTHER_HOST),
    (_NETWORK, HostError, "Try again."),
    (r"available Mamba cache blocks", ModelError, "Lower MAX_NUM_SEQS to that number of blocks."),
    (r"No available memory for the cache blocks|Cannot auto-fit", ModelError, _MORE_GPU),
    (r"FP8 KV cache.* requires|kv.cache.dtype.* not supported", SettingsError, _PLAIN_CACHE),
    (r"same vocabulary size", SettingsError, "Use a draft model with the same tokenizer."),
    (r"KV cache|cache blocks", ModelError, "Unset or lower MAX_MODEL_LEN, or use a larger GPU."),
    (r"out of memory|OutOfMemory|can't allocate memory", ModelError, _SMALLER),
    (r"Please install the plugin at", ModelError, "Add it to the image."),
    (
        r"architectures? .*(not supported|not recognize)|does not recognize this architecture",
        ModelError,
        "Build the image with a newer VLLM_VERSION, or choose another model.",
    ),
    (
        r"no module or parameter named|not initialized from checkpoint|does not dispatch through"
        r"|not found in the forward method",
        ModelError,
        CANNOT_LOAD,
    ),
    (
        r"No module named '(vllm|torch|transformers)'",
        ModelError,
        "This command needs the engine: run `pip install '.[cpu]'` in the checkout, or '.[cuda]' "
        "with a GPU, or run the command in the image.",
    ),
    (r"No module named|requires the following packages", ModelError, "Add it to the image."),
]


def explain(error: BaseException, since: float) -> StartupError:
    """Turn the error of a failed start-up step into a `StartupError` with a cause and a remedy.

    `since` is the `time.time()` at which the step began. If a child process has logged an error
    since then, the child's error is taken as the cause.
    """
    if isinstance(error, SettingsError):
        return SettingsError(_with_variables(error.cause), error.remedy)
    if isinstance(error, StartupError):
        return error
    cause = process.first_child_error(since) or process.describe(error)
    # vLLM raises this text when its child process has died. Here the child logged no error.
    if "Engine core initialization failed" in cause:
        killed = re.search(r"': -(\d+)", cause)
        how = f"was killed by signal {killed[1]}" if killed else "ended without a message"
        cause = f"its process {how}, which usually means that the machine ran out of memory."
    else:
        log.logger.debug("The start-up error in full:", exc_info=error)
    # Remove the copy of the input that pydantic appends to its errors.
    cause = re.sub(r"\s*\[type=\w+, input_value=.*", "", cause, flags=re.DOTALL)
    cause = " ".join(cause.split()).partition(" Supported architectures:")[0][:1500]
    kind, remedy = next(
        ((kind, remedy) for pattern, kind, remedy in _RULES if re.search(pattern, cause)),
        (HostError, "Try again.") if is_transient(error) else (ModelError, ""),
    )
    if last := re.search(r"was supported in vLLM until v([\d.]+\d)", cause):
        remedy = dropped.remedy(last[1])
    free = re.search(r"Free memory on device.*?\(([\d.]+)/([\d.]+) GiB\)", cause)
    # The GPU is nearly empty, so the setting asks for too much.
    if free and float(free[1]) > 0.9 * float(free[2]):
        kind, remedy = SettingsError, "Lower GPU_MEMORY_UTILIZATION."
    return kind(f"vLLM could not start: {_with_variables(cause)}", remedy)


def _with_variables(text: str) -> str:
    """Rewrite vLLM's option names as our variables: `--max-model-len` becomes MAX_MODEL_LEN."""

    def rename(found: re.Match[str]) -> str:
        name = found[0].lstrip("-").replace("-", "_")
        return name.upper() if name in table.load().options else found[0]

    return re.sub(r"(?<![\w/.-])(--[a-z0-9-]+|[a-z]+(_[a-z0-9]+)+)(?![\w/-]|\.\w)", rename, text)
