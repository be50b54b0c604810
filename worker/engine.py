"""vLLM, in our process: the engine and its ASGI app.

It does what `vllm serve` does, but opens no socket. None of this is vLLM's public API, so
tests/contract pins every name used here. All imports are late.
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
from types import SimpleNamespace
from typing import Any, Self

from worker.host import environment, memory, process
from worker.model import pooling_config
from worker.model.resolve import NO_LORA_LAYERS, Model, find_model
from worker.settings import Settings
from worker.tokenizer import Tokenizer
from worker.vllm_glue import dry_load, engine_options, start_tuning, tasks, vllm_config
from worker.vllm_glue.media_connector import fetch_audio, guard_media
from worker.vllm_glue.parsers import selection, serving

_TICK_SECONDS = 0.2
_CHAT_SERVERS = """anthropic_serving_messages openai_serving_chat openai_serving_chat_batch
    openai_serving_responses""".split()
_LATE_APP_MODULES = """openai.chat_completion.api_router openai.completion.api_router
    openai.responses.api_router anthropic.api_router generate.api_router scale_out.factories
    generate.structured_decisions.api_router generate.generative_scoring.api_router
    scale_out.render.api_router scale_out.derender.api_router serve.tokenize.api_router
    scale_out.token_in_token_out.api_router serve.instrumentator.metrics""".split()


def import_app() -> None:
    """Import what only this process needs, which can be done while the engine loads."""
    importlib.import_module("vllm.entrypoints.launchers.api_server.app_state")
    importlib.import_module("vllm.entrypoints.launchers.app")
    # `build_app` and `init_app_state` import these late; a release may have moved any of them.
    for name in _LATE_APP_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(f"vllm.entrypoints.{name}")


def finished_totals() -> tuple[float, float]:
    """Requests finished so far, and their prompt and output tokens. Zero with DISABLE_LOG_STATS."""
    from vllm.v1.metrics.reader import get_metrics_snapshot

    names = ("vllm:request_prompt_tokens", "vllm:request_generation_tokens")
    lengths = [metric for metric in get_metrics_snapshot() if metric.name in names]
    return sum(one.count for one in lengths) / len(names), sum(one.sum for one in lengths)


class Engine:
    """`from_settings`, then `async with` (or `load` and `build_app`) on the loop that serves."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.args, self._engine_args = vllm_config.parse(arguments)
        self._made_from: tuple[Settings, Model] | None = None
        self._created_at = time.time()
        self._model_config: Any = None
        self.config: Any = None
        self.client: Any = None
        self.app: Any = None
        self.tasks: tuple[str, ...] = ()
        self._lifespan = contextlib.AsyncExitStack()
        self._tokenizer_copies = start_tuning.TokenizerCopies()
        self._children: list[multiprocessing.process.BaseProcess] = []

    @classmethod
    def from_settings(
        cls, settings: Settings, model: Model | None = None, *, for_serving: bool = True
    ) -> Self:
        """An engine that has loaded no weights yet. The model is fetched unless it is given.

        With `for_serving` off, it needs no device and can only tell its config and tokenizer.
        """
        vllm_config.set_up(settings)
        if not model:
            try:
                dry_load.check(
                    settings, model := find_model(settings).check_tensors(), starts=for_serving
                )
            except dry_load.NeedsMergeError:
                model = find_model(settings, must_merge=NO_LORA_LAYERS).check_tensors()
        engine = cls(engine_options.arguments(engine_options.options(settings, model)))
        engine._made_from = settings, model
        if for_serving:
            guard_media(settings.allowed_media_networks)
            engine.configure()
        tasks.require_usable(model.name, engine.model_config())
        pooling_config.check(settings, model, engine.model_config())
        return engine

    async def __aenter__(self) -> Self:
        await self.load()
        await self.build_app()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._lifespan.aclose()
        self.stop()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The checked tokenizer, which is the one that the engine uses."""
        if not self._made_from or self.args.skip_tokenizer_init:
            return None
        checked = Tokenizer.from_settings(*self._made_from, self.model_config())
        self.args.chat_template = checked.template or self.args.chat_template
        model = self._made_from[1]
        if model.has_weights or not model.merged_for:  # A merge adds the adapter's files.
            vllm_config.require_processor(self.model_config())
        return checked

    @functools.cached_property
    def parsers(self) -> selection.Parsers:
        """The parsers of tool calls and of reasoning, which are in effect from here on."""
        if not self._made_from or not self.tokenizer:
            return selection.Parsers()
        settings = self._made_from[0]
        reached = selection.select(settings, self.model_config(), self.args.chat_template)
        if self.config:
            serving.configure(settings, reached, self.args, self.config)
        return reached

    def model_config(self) -> Any:
        """The part of the configuration that needs no device."""
        if not self._model_config:
            self._model_config = self._engine_args.create_model_config()
        return self._model_config

    def configure(self) -> None:
        from vllm.usage.usage_lib import UsageContext

        asked = os.environ.get(environment.START_METHOD)
        self.config = self._engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        self._model_config = self.config.model_config
        # The CPU platform has just chosen spawn, which only its multi-process executor needs: that
        # one binds OpenMP threads through the environment.
        single = self.config.parallel_config.distributed_executor_backend == "uni"
        if self.config.device_config.device_type == "cpu" and single:
            environment.use_start_method(asked or "fork")

    @property
    def forks(self) -> bool:
        return os.environ.get(environment.START_METHOD, "fork") == "fork"

    def use_spawn(self) -> None:
        environment.use_start_method("spawn")

    async def load(self) -> None:
        """Start the engine's processes. Blocks the loop until the weights are loaded."""
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.system_utils import set_ulimit
        from vllm.v1.engine.async_llm import AsyncLLM

        _ = self.tokenizer, self.parsers  # They may change the config that the engine will get.
        set_ulimit()
        # A multimodal model's warm-up uses the tokenizer from the fork on.
        may_wait = not self.config.model_config.is_multimodal_model
        with (
            self._tokenizer_copies.postponed(may_wait),
            start_tuning.trimming_the_engines_heap(),
            start_tuning.reusing_a_cpus_compiled_model(self.config),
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
        """Fill the caches that `build_app` reads, which can be done while the engine loads."""
        from vllm.renderers.hf import resolve_chat_template
        from vllm.tokenizers.registry import cached_tokenizer_from_config

        self._tokenizer_copies.make()
        model = self.config.model_config
        tokenizer = cached_tokenizer_from_config(model)
        # The search for a template loads the tokenizer once more, as a processor. A multimodal
        # model's processor is in use on a thread of vLLM's right now.
        searches = hasattr(tokenizer, "get_chat_template") and not self.args.chat_template
        if searches and not model.is_multimodal_model:
            resolve_chat_template(tokenizer, None, None, model_config=model)
        gc.freeze()  # vLLM runs a full collection when the app starts.

    async def build_app(self) -> None:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app

        self.app = build_app(self.args, self.tasks, self.client.model_config)
        await init_app_state(self.client, self.app.state, self.args, self.tasks)
        if self._made_from:
            serving.fit_to_requests(self._made_from[0], self.parsers, self.app.state)
        self.app.state.server = SimpleNamespace(should_exit=False)  # Its error handler sets this.
        await self._lifespan.enter_async_context(self.app.router.lifespan_context(self.app))
        memory.trim_heap()

    def extend_chat_defaults(self, of_request: Callable[[], Mapping[str, Any]]) -> None:
        """Give the chat routes defaults that differ by request; vLLM reads them anew for each.

        Anthropic's request has no field for `stop_token_ids` and the like.
        """

        class Defaults(dict[str, Any]):
            def get(self, key: str, default: Any = None) -> Any:
                return of_request().get(key, super().get(key, default))

        for name in _CHAT_SERVERS:
            if server := getattr(self.app.state, name, None):
                server.default_sampling_params = Defaults(server.default_sampling_params)

    async def fetch_audio(self, url: str) -> bytes:
        return await fetch_audio(url, self.model_config().allowed_media_domains)

    def request_fields(self) -> dict[str, frozenset[str]]:
        """The keys that vLLM understands, by route. It silently ignores any other."""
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
        """None for a model that keeps no KV cache."""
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
        """Return the cause once the engine is dead, or has not completed a step for too long.

        The engine answers a query only between two steps. Ticks are counted rather than seconds,
        because the clock jumps when a platform freezes and thaws the worker.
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

    def stop(self) -> None:
        """Free the engine's sockets and shared memory; safe from any thread."""
        if self.client:
            self.client.shutdown(timeout=0)
