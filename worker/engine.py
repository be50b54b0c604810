"""vLLM inside our process: the engine and its ASGI app.

`Engine` does what `vllm serve` does, but opens no socket. None of this is vLLM's public API, so
the contract tests pin the names used here. vLLM is imported only inside functions.
"""

import asyncio
import contextlib
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from worker.host import environment, memory, process
from worker.model import contradictions, pooling_config
from worker.model.resolve import NO_LORA_LAYERS, Model, find_model
from worker.settings import Settings
from worker.tokenization import chat_template
from worker.tokenizer import Tokenizer
from worker.vllm_glue import (
    cpu_tuning,
    dry_load,
    engine_options,
    media_budget,
    patches,
    request_usage,
    scoring,
    speech,
    stream_pacing,
    tasks,
    vllm_config,
)
from worker.vllm_glue.grammars import engine_side
from worker.vllm_glue.grammars.gate import Gate
from worker.vllm_glue.lora_layers import LoraLayers
from worker.vllm_glue.media_connector import fetch_audio, guard_media
from worker.vllm_glue.parsers import selection, serving
from worker.vllm_glue.start_tuning import TokenizerCopies, trimming_the_engines_heap

_T = TypeVar("_T")
_TICK_SECONDS = 0.2
_LATE_APP_MODULES = """openai.chat_completion.api_router openai.completion.api_router
    openai.responses.api_router anthropic.api_router generate.api_router scale_out.factories
    generate.structured_decisions.api_router generate.generative_scoring.api_router
    scale_out.render.api_router scale_out.derender.api_router serve.tokenize.api_router
    scale_out.token_in_token_out.api_router serve.instrumentator.metrics""".split()


def import_app() -> None:
    """Import the modules of vLLM's app. The engine needs none of them, so it can load meanwhile."""
    importlib.import_module("vllm.entrypoints.launchers.api_server.app_state")
    importlib.import_module("vllm.entrypoints.launchers.app")
    # vLLM imports these only while it builds the app. Not every release has all of them.
    for name in _LATE_APP_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(f"vllm.entrypoints.{name}")


def finished_totals() -> tuple[float, float]:
    """Return the number of requests that vLLM has finished, and their prompt plus output tokens.

    Both numbers are zero with DISABLE_LOG_STATS.
    """
    from vllm.v1.metrics.reader import get_metrics_snapshot

    names = ("vllm:request_prompt_tokens", "vllm:request_generation_tokens")
    lengths = [metric for metric in get_metrics_snapshot() if metric.name in names]
    return sum(one.count for one in lengths) / len(names), sum(one.sum for one in lengths)


class _RequestDefaults(dict[str, Any]):
    """Sampling defaults for one of vLLM's chat routes, which the current request can override.

    Only `get` sees the request's values, because that is how vLLM reads the defaults.
    """

    def __init__(self, own: Mapping[str, Any], of_request: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(own)
        self._of_request = of_request

    def get(self, key: str, default: Any = None) -> Any:
        return self._of_request().get(key, super().get(key, default))


class Engine:
    """A vLLM engine and the ASGI app that serves it.

    Make one with `from_settings`, then use `async with` on the event loop that will serve.
    """

    made_from: tuple[Settings, Model] | None = None
    tokenizer: Tokenizer | None = None  # The checked tokenizer, which the engine itself uses.
    parsers = selection.Parsers()  # The parsers of tool calls and of reasoning that are in use.
    lora_layers: LoraLayers | None = None  # Set only with LORA_SOURCE.
    grammars: Gate | None = None  # Set once the app is built, for a model that generates text.

    def __init__(self, arguments: Sequence[str]) -> None:
        """Parse `arguments`, which are the arguments of `vllm serve`. Loads nothing."""
        self.args, self._engine_args = vllm_config.parse(arguments)
        self._start_method = os.environ.get(environment.START_METHOD, "fork")
        self._created_at = time.time()
        self._model_config: Any = None
        self.config: Any = None
        self.client: Any = None
        self.app: Any = None
        self.tasks: tuple[str, ...] = ()
        self._lifespan = contextlib.AsyncExitStack()
        self._resources = contextlib.ExitStack()
        self._tokenizer_copies = TokenizerCopies()
        self._children: list[multiprocessing.process.BaseProcess] = []

    @classmethod
    def from_settings(
        cls, settings: Settings, model: Model | None = None, *, for_serving: bool = True
    ) -> Self:
        """Return an engine that has loaded no weights yet. Fetches the model unless it is given.

        With `for_serving` off, the engine needs no GPU and has only its config and tokenizer.
        """
        vllm_config.set_up(settings)
        if model:
            return cls.for_model(settings, model, for_serving)
        with contextlib.suppress(dry_load.NeedsMergeError):
            return cls.for_model(settings, find_model(settings).check_tensors(), for_serving)
        merged = find_model(settings, must_merge=NO_LORA_LAYERS).check_tensors()
        return cls.for_model(settings, merged, for_serving)

    @classmethod
    def for_model(
        cls,
        settings: Settings,
        model: Model,
        for_serving: bool,
        *,
        spawn: bool = False,
        after_step: Callable[[str, object], object] = lambda step, result: None,
    ) -> Self:
        """Return an engine for a fetched model, with its config, tensors and tokenizer checked.

        Also chooses the parsers, but loads no weights. `after_step` is called with the name and the
        result of each step.
        """
        engine = cls(engine_options.arguments(engine_options.options(settings, model)))
        engine.made_from = settings, model
        engine._start_method = "spawn" if spawn else environment.start_method(settings)
        # From 0.33 on, vLLM's config knows whether the architecture has LoRA, and refuses it there.
        if model.served_by_lora and not getattr(engine.model_config(), "is_lora_supported", True):
            raise dry_load.NeedsMergeError(f"vLLM has no LoRA for {model.base_name}.")
        if for_serving:
            engine.configure()
        else:
            vllm_config.check_speculation(engine._engine_args, engine.model_config())
        tasks.require_usable(model.name, engine.model_config())
        pooling_config.check(settings, model, engine.model_config())
        after_step("config", engine)
        dry_load.check(settings, model, starts=for_serving)
        if settings.lora_source and for_serving:
            engine.lora_layers = dry_load.lora_layers(settings, model)
        after_step("tensors", None)
        engine._load_tokenizer(settings, model)
        if engine.tokenizer and engine.model_config().runner_type == "generate":
            known = {engine.tokenizer.end_id, engine.tokenizer.turn_end}
            contradictions.warn_of_unread_ends(model.name, model.config, model.folder, known)
        after_step("tokenizer", engine.tokenizer)
        engine._choose_parsers(settings)
        after_step("parsers", engine.parsers)
        return engine

    async def __aenter__(self) -> Self:
        await self.load()
        await self.build_app()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._lifespan.aclose()
        self.stop()

    def _load_tokenizer(self, settings: Settings, model: Model) -> None:
        """Load and check the tokenizer, and point vLLM's config at any repaired copy of it."""
        if self.args.skip_tokenizer_init:
            return
        self.tokenizer = Tokenizer.from_settings(settings, model, self.model_config())
        self.args.chat_template = self.tokenizer.template or self.args.chat_template
        # Skip the check while a merge is pending, because the merge may add the processor's files.
        if model.has_weights or not model.merged_for:
            vllm_config.require_processor(self.model_config())

    def _choose_parsers(self, settings: Settings) -> None:
        if self.tokenizer:
            self.parsers = selection.select(settings, self.model_config(), self.args.chat_template)
            if self.config:
                serving.configure(settings, self.parsers, self.args, self.config)

    def model_config(self) -> Any:
        """Return vLLM's `ModelConfig`, which is the part of its config that needs no device."""
        if not self._model_config:
            self._model_config = self._engine_args.create_model_config()
        return self._model_config

    def configure(self) -> None:
        """Build vLLM's whole configuration, for the device that the engine will run on."""
        from vllm.usage.usage_lib import UsageContext

        environment.use_start_method(self._start_method)
        self.config = self._engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        self._model_config = self.config.model_config
        if not cpu_tuning.may_keep_forking(self.config):
            # vLLM overwrites this variable if the device needs spawn, so read it back.
            self._start_method = os.environ[environment.START_METHOD]
        # Repeat the two steps whose results were written into the config that we just replaced.
        if self.made_from and self.tokenizer:
            self._load_tokenizer(*self.made_from)
            self._choose_parsers(self.made_from[0])

    @property
    def forks(self) -> bool:
        """Whether the engine's process will be forked rather than spawned."""
        return self._start_method == "fork"

    def use_spawn(self) -> None:
        self._start_method = "spawn"

    async def load(self) -> None:
        """Start the engine's processes. Blocks the loop until the weights are loaded."""
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.system_utils import set_ulimit
        from vllm.v1.engine.async_llm import AsyncLLM

        environment.use_start_method(self._start_method)
        set_ulimit()
        # vLLM warms up a multimodal model with the tokenizer right after the fork, so the copies
        # of that model's tokenizer cannot be postponed.
        may_wait = not self.config.model_config.is_multimodal_model
        with (
            self._tokenizer_copies.postponed(may_wait),
            trimming_the_engines_heap(),
            engine_side.with_a_backend_per_request(),
            cpu_tuning.reusing_a_cpus_compiled_model(self.config),
        ):
            self.client = AsyncLLM.from_vllm_config(
                vllm_config=self.config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                enable_log_requests=self._engine_args.enable_log_requests,
                aggregate_engine_logging=self._engine_args.aggregate_engine_logging,
                disable_log_stats=self._engine_args.disable_log_stats,
            )
        self._children = [c for c in multiprocessing.active_children() if "EngineCore" in c.name]
        await self.client.reset_mm_cache()
        self.tasks = await self.client.get_supported_tasks()
        tasks.require_route(self.tasks, self.model_config())

    def warm_app_caches(self) -> None:
        """Do the slow parts of `build_app` early, while the engine loads. vLLM caches them."""
        from vllm.renderers.hf import resolve_chat_template
        from vllm.tokenizers.registry import cached_tokenizer_from_config

        self._tokenizer_copies.make()
        model = self.config.model_config
        tokenizer = cached_tokenizer_from_config(model)
        # vLLM's search for a chat template loads the tokenizer once more, as a processor. That is
        # skipped for a multimodal model, whose processor another of vLLM's threads is using now.
        searches = hasattr(tokenizer, "get_chat_template") and not self.args.chat_template
        if searches and not model.is_multimodal_model:
            resolve_chat_template(tokenizer, None, None, model_config=model)
        gc.freeze()  # Shortens the full garbage collection with which vLLM's app starts.

    async def build_app(self) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app

        self.app = build_app(self.args, self.tasks, self.client.model_config)
        await init_app_state(self.client, self.app.state, self.args, self.tasks)
        if self.made_from:
            self._guard_inputs(self.made_from[0])
            serving.fit_to_requests(self.made_from[0], self.parsers, self.app.state)
            if self.made_from[0].request_log:
                request_usage.report(self.app.state)
        # vLLM's error handler sets `should_exit` on uvicorn's server, which we do not have.
        self.app.state.server = SimpleNamespace(should_exit=False)
        await self._lifespan.enter_async_context(self.app.router.lifespan_context(self.app))
        memory.trim_heap()
        # The gate forks. This late, its process goes on sharing nearly all of our memory.
        if self.made_from and self.tokenizer and "generate" in self.tasks:
            self.grammars = Gate(self.client, self.made_from[0].max_grammar_seconds)
            self._children.append(self.grammars.process)

    def _guard_inputs(self, settings: Settings) -> None:
        """Bound what a request's media and pairs of texts can reach, and what they expand to."""
        guard_media(settings.allowed_media_networks)
        if self.model_config().is_multimodal_model:
            stack = self.app.middleware_stack or self.app.build_middleware_stack()
            self.app.middleware_stack = media_budget.Budget(stack, settings.max_media_bytes)
            speech.use_our_decoder()
        if "transcription" in self.tasks:
            speech.guard(self.app.state)
        if self.model_config().runner_type == "pooling":
            scoring.bound_pairs()

    def chat_template(self) -> str | None:
        """Return the Jinja template that renders the chats, or None if that is not certain."""
        model = self.model_config()
        if not self.tokenizer or model.is_multimodal_model:
            return None
        if type(self.client.renderer).__name__ != "HfRenderer":
            return None
        found = chat_template.find(Path(model.tokenizer), self.args.chat_template)
        return str(found.text) if found else None

    def extend_chat_defaults(self, of_request: Callable[[], Mapping[str, Any]]) -> None:
        """Make vLLM's chat routes call `of_request` to get each request's sampling defaults."""
        if "generate" in self.tasks:
            overlay = functools.partial(_RequestDefaults, of_request=of_request)
            patches.apply(patches.SAMPLING_DEFAULTS, lambda _, own: overlay(own), self.app.state)

    def pace_streams(self, may_join: Callable[[], bool]) -> None:
        """Under load, send a stream's tokens in fewer events if `may_join` allows it."""
        if "generate" in self.tasks:
            stream_pacing.pace(self.app.state, may_join)

    async def fetch_audio(self, url: str) -> bytes:
        return await fetch_audio(url, self.model_config().allowed_media_domains)

    def request_fields(self) -> dict[str, frozenset[str]]:
        """Return, for each route, the request fields that vLLM knows. It ignores other fields."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        return {
            "/v1/chat/completions": frozenset(ChatCompletionRequest.model_fields),
            "/v1/completions": frozenset(CompletionRequest.model_fields),
        }

    @property
    def max_model_len(self) -> int:
        return int(self.client.model_config.max_model_len)

    @property
    def max_sequences(self) -> int:
        copies = self.config.parallel_config.data_parallel_size
        return int(self.config.scheduler_config.max_num_seqs * copies)

    @property
    def kv_cache_tokens(self) -> int | None:
        """How many tokens the KV cache holds; None for a model that keeps none."""
        return self.config.cache_config.kv_cache_size_tokens or None

    @property
    def alive(self) -> bool:
        return not self.client.errored and all(child.is_alive() for child in self._children)

    def cause_of_death(self) -> str:
        if error := process.first_child_error(since=max(time.time() - 30, self._created_at)):
            return f"The engine died: {error}"
        for child in self._children:
            child.join(1)
            if child.exitcode:
                return f"The engine died: its process {process.ending(child)}."
        return "The engine died; the worker's log has its last lines."

    async def wait_for_failure(self, stall_seconds: float) -> str:
        """Wait until the engine dies or completes no step for `stall_seconds`. Returns the cause.

        We keep sending the engine a query, which it answers only between two steps, so an answer
        shows progress. We count our own sleeps instead of reading the clock, because the clock
        jumps when a platform suspends the worker.
        """
        while True:
            query = asyncio.ensure_future(self.client.is_sleeping())
            query.add_done_callback(lambda done: done.cancelled() or done.exception())
            for tick in itertools.count(1):
                await asyncio.sleep(_TICK_SECONDS)
                if not self.alive:
                    return self.cause_of_death()
                if query.done():
                    if tick * _TICK_SECONDS >= min(stall_seconds / 4, 5):
                        break
                elif tick * _TICK_SECONDS > stall_seconds:
                    return f"The engine made no progress for {stall_seconds:g} s (STALL_TIMEOUT)."

    def until_stopped(self, resource: contextlib.AbstractContextManager[_T]) -> _T:
        """Enter a context, which `stop` leaves."""
        return self._resources.enter_context(resource)

    def stop(self) -> None:
        """Free the engine's sockets and shared memory; safe from any thread."""
        if self.client:
            self.client.shutdown(timeout=0)
        if self.grammars:
            self.grammars.process.kill()
        self._resources.close()
