"""The list of the worker's patches to vLLM, torch, FastAPI, transformers and RunPod's SDK.

Each patch is checked when it is applied. If a required patch did not take effect, the start fails.
If an optional patch did not, the worker logs a warning and goes on. The replacement functions are
in the modules that need them. No kernel or scheduler is patched.
"""

import asyncio
import contextlib
import functools
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType
from typing import Any

from worker.errors import SettingsError
from worker.log import logger


def _is_used(owner: Any, name: str, user: str = "") -> bool:
    """Whether a library's code uses the attribute `name` of `owner`, so that patching it matters.

    `owner` is a module, a class or an object. We search the bytecode of the module named `user`.
    Without `user`, we search the modules that define `owner` or, for an object, its vLLM classes.
    """
    if user or inspect.ismodule(owner) or inspect.isclass(owner):
        module = user or getattr(owner, "__module__", owner.__name__)
        return any(name in code.co_names for code in _functions_in(module))
    # An object's constructor sets the attribute, which does not show that anything reads it.
    modules = {kind.__module__ for kind in type(owner).__mro__ if "vllm" in kind.__module__}
    functions = (code for module in modules for code in _functions_in(module))
    return any(name in code.co_names and code.co_name != "__init__" for code in functions)


@functools.cache
def _functions_in(module: str) -> list[CodeType]:
    found = [pkgutil.resolve_name(module).__loader__.get_code(module)]
    for code in found:  # The list grows by the functions and classes within each.
        found += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found[1:]


def _defaults_reach_the_sampler(server: Any, name: str) -> bool:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    defaults = type(getattr(server, name))({}, lambda: {"stop_token_ids": [7]})
    sampling = ChatCompletionRequest(messages=[]).to_sampling_params(1, defaults)
    return sampling.stop_token_ids == [7] and _is_used(server, name)


def _refuses_loopback(connector: Any) -> bool:
    """Fetch from this machine's port 1, which a working guard refuses before it opens a socket."""
    url = "http://127.0.0.1:1/"
    with ThreadPoolExecutor(1) as pool:  # This thread may be running an event loop already.
        fetches = [
            pool.submit(connector.fetch_image, url),
            pool.submit(asyncio.run, connector.fetch_image_async(url)),
        ]
    return all("private address" in str(fetch.exception()) for fetch in fetches)


@dataclass(frozen=True)
class Patch:
    # What is replaced, separated by spaces: `module:attribute`, or `state:attribute` for a part of
    # vLLM's app or of its engine's client. `a|b` means the first of the two that exists.
    targets: str
    reason: str  # What goes wrong without the patch.
    required: bool = True  # Whether the start fails if the patch does not take effect.
    # A function that returns whether the patch took effect. `applied` calls it with the patched
    # object and the attribute's name.
    check: Callable[..., object] = _is_used
    link: str = ""  # The upstream report, which tells when the patch can go.
    # True if the patch adds an attribute that the library lacks. If the library gains that
    # attribute, the patch is not applied.
    adds: bool = False


_CHAT_SERVERS = "openai_serving_chat openai_serving_chat_batch anthropic_serving_messages".split()
_SPEECH_SERVERS = ("openai_serving_transcription", "openai_serving_translation")
_RESPONSES, _SDK = "openai_serving_responses", "runpod.serverless.modules"

# Required patches. Without one of these the worker could answer wrongly or be unsafe, so the start
# fails if one does not take effect.

PARSER_CLASSES = Patch(
    " ".join(f"state:{server}.parser_cls" for server in _CHAT_SERVERS)
    + f" state:{_RESPONSES}.parser state:online_renderer.parser",
    "the tool parser edits answers without tools, and a forced call can break its schema",
    link="https://github.com/vllm-project/vllm/pull/57697",
)
SAMPLING_DEFAULTS = Patch(
    " ".join(f"state:{server}.default_sampling_params" for server in (*_CHAT_SERVERS, _RESPONSES)),
    "chats on Anthropic's route, which has no field for stop tokens, overrun their turn",
    check=_defaults_reach_the_sampler,
)
MEDIA_CONNECTOR = Patch(
    "vllm.connections:HTTPConnection._async_client",
    "a media URL in a request can reach the worker's private network",
    check=_refuses_loopback,
    link="https://github.com/vllm-project/vllm/issues/57157",
)
BODY_VALIDATORS = Patch(
    "fastapi._compat:ModelField._type_adapter",
    "a small request with many bad list items takes gigabytes to validate",
    check=lambda validator: validator and validator.was_called,
)
GRAMMAR_TRIAL = Patch(
    "state:generate",
    "one costly schema or pattern holds up all constrained output, and cannot be cancelled",
    check=lambda _, name: _is_used(_, name, "vllm.entrypoints.openai.chat_completion.serving"),
)
GRAMMAR_VALIDATION = Patch(
    "vllm.sampling_params:SamplingParams._validate_structured_outputs",
    "vLLM chooses a back end that skips some of a schema's keywords, or that takes minutes",
)
GRAMMAR_PARSING = Patch(
    "vllm.v1.structured_output.backend_xgrammar:validate_xgrammar_grammar",
    "a costly grammar is parsed on the event loop, where it holds up every request",
    check=lambda module, name: _is_used(module, name, "vllm.parser.abstract_parser"),
)
GRAMMAR_BACKENDS = Patch(
    "vllm.v1.structured_output:StructuredOutputManager.grammar_init",
    "a schema is not enforced if the engine's first schema needed another back end",
    check=lambda kind, name: (
        _is_used(kind, name, "vllm.v1.engine.core") and _is_used(kind, "backend")
    ),
)
ENGINE_ENTRY = Patch(
    "vllm.v1.engine.core:EngineCoreProc.run_engine_core",
    "an engine that is spawned lacks the patch of its grammars' back ends",
    check=lambda kind, name: _is_used(kind, name, "vllm.v1.engine.utils"),
)
AUDIO_DECODER = Patch(
    "vllm.multimodal.media.audio:load_audio "
    "vllm.entrypoints.speech_to_text.base.serving:load_audio",
    "an upload can name a file on the server, and some codecs decode to noise or to half the sound",
)
SPEECH_ADMISSION = Patch(
    " ".join(f"state:{server}._decode_and_chunk_speech_async" for server in _SPEECH_SERVERS),
    "small files of long audio are all decoded at once, which takes gigabytes",
)
LAST_SEGMENT = Patch(
    " ".join(f"state:{server}._get_verbose_segments" for server in _SPEECH_SERVERS),
    "verbose_json drops the text after the last timestamp",
)
LONG_PAIRS = Patch(
    "vllm.entrypoints.pooling.scoring.io_processor:CrossEncoderIOProcessor.get_score_prompt",
    "truncating a pair of long texts takes gigabytes",
)
TRUST_PROMPT = Patch(
    "transformers.dynamic_module_utils:TIME_OUT_REMOTE_CODE",
    "transformers asks on the terminal whether a model's own code may run",
    check=lambda loader: (
        _is_used(loader, "TIME_OUT_REMOTE_CODE")
        and _is_used(loader, "resolve_trust_remote_code", "transformers.models.auto.auto_factory")
    ),
)
QUEUE_POSTS = Patch(
    f"{_SDK}.rp_job:stream_result {_SDK}.rp_job:send_result",
    "a post that fails is only logged, which leaves a gap in a stream or a job without an end",
    check=lambda rp_job, name: (
        _is_used(rp_job, name)
        and {"JOB_STREAM_URL", "JOB_DONE_URL"} <= vars(sys.modules[f"{_SDK}.rp_http"]).keys()
    ),
    link="https://github.com/runpod/runpod-python/issues/309",
)
STOP_JOB = Patch(
    f"{_SDK}.rp_scale:JobScaler.stop_job",
    "a job that is cancelled before it has begun takes up one of the worker's slots for ever",
    check=lambda scaler, name: _is_used(scaler, name) and _is_used(scaler, "jobs_tasks"),
)

# Optional patches. Without one of these a start is slower or uses more memory, the log says
# less, or a rare model is refused with an error.
_optional = functools.partial(Patch, required=False)

UNSTATED_LENGTH = _optional(
    "vllm.config:ModelConfig.get_and_verify_max_len",
    "a model whose config states no context length, such as BLOOM, needs MAX_MODEL_LEN",
)
PAIR_LENGTH_CHECK = _optional(
    "vllm.entrypoints.pooling.scoring.io_processor:ScoringIOProcessor._validate_text_length",
    "a long text to rerank is refused although it is to be truncated",
)
REGISTRY_SUBPROCESS = _optional(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    "vLLM imports itself again, in a new Python, to inspect a model's class",
)
REGISTRY_FILE_NAME = _optional(
    "vllm.model_executor.models.registry:_LazyRegisteredModel._get_cache_filename",
    "a GPU can refuse a model because of what a CPU has cached about the model's class",
)
DRY_LOAD_CONFIG = _optional(
    "vllm.platforms.cpu:CpuPlatform.check_and_update_config",
    "the dry load needs libraries for the CPU that a CUDA build lacks",
    check=lambda platform, name: _is_used(platform, name, "vllm.config.vllm"),
)
TOKENIZER_COPIES = _optional(
    "vllm.renderers.base:maybe_make_thread_pool|vllm.renderers.hf:maybe_make_thread_pool",
    "the engine's fork waits for copies of the tokenizer that only this process needs",
)
ENGINE_HEAP = _optional(
    "vllm.v1.engine.core:freeze_gc_heap",
    "the engine's process keeps the memory that it freed while it loaded the weights",
)
PROCESSOR_NAME = _optional(
    "cpuinfo:get_cpu_info",
    "importing RunPod's SDK sleeps for a second to name the processor",
    check=lambda cpuinfo, name: (
        getattr(cpuinfo, name)()["brand_raw"]
        == sys.modules["runpod.serverless.utils.rp_debugger"].PROCESSOR
    ),
    link="https://github.com/workhorsy/py-cpuinfo/issues/205",
)
REQUEST_USAGE = _optional(
    "state:engine_client.output_processor.add_request "
    "state:engine_client.output_processor._update_stats_from_finished",
    "the request log has no tokens, finish reason or times from the engine",
    check=lambda processor, name: (
        _is_used(processor, name, "vllm.v1.engine.async_llm") or _is_used(processor, name)
    ),
)
STREAM_PACING = _optional(
    "state:engine_client.output_processor.add_request",
    "each token is an event of its own, and one core limits the streams of a fast GPU",
    check=lambda processor, _: _is_used(processor, "make_request_output"),
)
ADAPTER_NAMES = _optional(
    "state:openai_serving_models.model_name",
    "an answer from an adapter of LORA_SOURCE gives the worker's own key for it as `model`",
    check=lambda _, name: _is_used(_, name, "vllm.entrypoints.openai.completion.serving"),
)
ADAPTER_GAUGE = _optional(
    "state:gauge_lora_info",
    "the metrics keep a series for each set of adapters that has ever run together",
)
JOB_LOOP = _optional(
    f"{_SDK}.rp_scale:JobScaler.run",
    "a job waits up to 0.1 s to begin, a full worker pauses for 1 s, and each chunk costs more CPU",
    check=lambda scaler, name: all(
        _is_used(scaler, one)
        for one in (name, "get_jobs", "jobs_fetcher", "jobs_queue", "job_progress", "handle_job")
    ),
)
HEARTBEAT_STATUS = _optional(
    f"{_SDK}.rp_ping:SyncClientSession",
    "nothing is logged when RunPod refuses a heartbeat, and may count the worker's jobs as lost",
)
# Only on a CPU; see cpu_tuning.py.
COMPILED_MODEL_LOAD = _optional(
    "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable.finalize_loading",
    "vLLM traces the model again although its compiled form is in the cache",
    check=lambda kind, name: _is_used(kind, name, "vllm.compilation.decorators"),
    adds=True,
)

# A function that takes a target and its current value, and returns the new value.
Replace = Callable[[str, Any], Any]


def apply(patch: Patch, replace: Replace, state: object = None) -> None:
    """Replace the patch's targets permanently.

    `state` is the object in which the targets that begin with `state:` are found.
    """
    with applied(patch, replace, state, undo=False):
        pass


@contextlib.contextmanager
def applied(
    patch: Patch, replace: Replace, state: object = None, *, undo: bool = True
) -> Iterator[None]:
    """Replace the patch's targets within a block, and in any process that is forked there."""
    with contextlib.ExitStack() as restore:
        places = {target: _find(target, state, patch.adds) for target in patch.targets.split()}
        for target, place in places.items():
            if place:
                original = inspect.getattr_static(*place, None)
                setattr(*place, replace(target, original))
                if undo:
                    put_back = (delattr, *place) if patch.adds else (setattr, *place, original)
                    restore.callback(*put_back)
        yield
        for place in places.values():
            if place:
                verify(patch, *place)
            else:
                report(patch, "its target has changed")


def verify(patch: Patch, *patched: object) -> None:
    """Run the patch's check, and `report` the patch if the check fails.

    `applied` calls this itself. Call it directly for a patch that is installed in another way.
    """
    try:
        problem = "" if patch.check(*patched) else "its check failed"
    except (ImportError, AttributeError, LookupError, TypeError) as error:
        # The library has changed something that the check itself uses.
        problem = f"its check raised {error!r}"
    if problem:
        report(patch, problem)


def _find(target: str, state: object, adds: bool) -> tuple[Any, str] | None:
    """Return the object to patch and the attribute's name, or None if the target has changed."""
    for choice in target.split("|"):
        module, _, path = choice.partition(":")
        parents, _, name = path.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = state if module == "state" else pkgutil.resolve_name(f"{module}:")
            owner = operator.attrgetter(parents)(owner) if parents else owner
            if hasattr(owner, name) != adds:
                return owner, name
    return None


def report(patch: Patch, problem: str) -> None:
    """Report that a patch did not take effect: raise if it is required, and otherwise warn."""
    cause = f"The patch of {patch.targets.split()[0]} took no effect: {problem}."
    if patch.required:
        remedy = "Install the releases of vLLM and of that library that this worker's image has."
        raise SettingsError(f"{cause} Without it, {patch.reason}.", remedy)
    logger.warning("%s Going on, although %s.", cause, patch.reason)
