"""Build the `Gateway` for a loaded engine, with the facts about the model that requests need."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from worker.api import as_trained, pacing, validation
from worker.api.gateway import Gateway
from worker.api.pooling_requests import Pooling
from worker.api.served import Served
from worker.api.tools import Tools
from worker.engine import Engine
from worker.errors import RequestError, StartupError
from worker.model import late_adapter, pooling_config
from worker.model.resolve import Model
from worker.platforms import adapter_loader
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.tokenizer import Tokenizer
from worker.vllm_glue import patches
from worker.weights import adapter


def gateway_for(
    settings: Settings,
    model: Model,
    tokenizer: Tokenizer | None,
    engine: Engine,
    engine_failure: Callable[[], RequestError | None] = lambda: None,
) -> Gateway:
    """Return the gateway through which requests reach a loaded engine, on any platform."""
    served = Served(
        names=settings.served_names,
        max_model_len=engine.max_model_len,
        tasks=engine.tasks,
        adapters=[one.name for one in model.adapters if not model.served_by_lora],
        base_name=engine.args.served_model_name[0] if model.served_by_lora else None,
        tokenizer=tokenizer,
        request_fields=engine.request_fields(),
        revision=model.revision,
        pipeline_tag=model.pipeline_tag,
        training=_training(settings, model, tokenizer),
        tools=tools(engine),
        pooling=pooling(settings, model, engine),
        fetch_audio=engine.fetch_audio if "transcription" in engine.tasks else None,
        adapter_folders={one.name: str(one.folder) for one in model.adapters},
        chat_template=engine.chat_template(),
        parses_every_chat=_parses_every_chat(settings, engine),
        misfit=engine.grammars.misfit if engine.grammars else None,
    )
    engine.extend_chat_defaults(as_trained.chat_defaults.get)
    if "stream_interval" not in settings.engine:
        engine.pace_streams(pacing.may_join_tokens.get)
    gateway = Gateway(engine.app, settings, served, engine_failure)
    if settings.lora_source:
        adapter_loader.attach(settings, model, engine, gateway)
    return gateway


async def check_body_validators(gateway: Gateway, app: Any) -> None:
    """Send one request through vLLM's app, to see that FastAPI calls the validator that we set."""
    if hasattr(app, "routes"):  # A plain ASGI app has no validators.
        validator = validation.use_quick_validator(app, "/detokenize")
        with contextlib.suppress(RequestError):
            await gateway.json("POST", "/detokenize", {"tokens": []})
        patches.verify(patches.BODY_VALIDATORS, validator)


def check_adapter(settings: Settings, model: Model, path: str) -> tuple[str, dict[str, Any]]:
    """Check an adapter that is registered at run time. Returns its folder and request defaults."""
    if not (folder := Path(path)).is_dir():
        raise RequestError(f"src must be a folder in the container, not {path!r}.", param="src")
    try:
        source = Source(path, "src", folder, files.listing(folder))
        late_adapter.check(settings, model, source)
        return _private_copy(source, settings), adapter.request_defaults(folder, settings)
    except StartupError as error:
        raise RequestError(str(error), param="src") from None


class _TemporaryFolder(str):
    """The path of a folder that is removed once nothing refers to this string."""

    keeper: tempfile.TemporaryDirectory[str]


def _private_copy(source: Source, settings: Settings) -> str:
    """Copy an adapter's files, and return their folder.

    vLLM reads an adapter again after it has dropped it from memory, and its engine dies if that
    fails. A Ray cluster's other hosts could not see a copy, so they read the original.
    """
    engine = settings.engine
    if engine.get("distributed_executor_backend") == "ray" or engine.get("nnodes", 1) > 1:
        return str(source.folder)
    keeper = tempfile.TemporaryDirectory(prefix="llm-worker-adapter-")
    try:
        for pattern in ("adapter_*", "new_embeddings.*"):
            for file in filter(Path.is_file, Path(source.folder).glob(pattern)):
                shutil.copyfile(file, Path(keeper.name, file.name))
    except OSError as error:
        raise RequestError(f"The adapter cannot be copied: {error}", 507, param="src") from None
    folder = _TemporaryFolder(keeper.name)
    folder.keeper = keeper
    return folder


def tools(engine: Engine) -> Tools | None:
    if "generate" not in engine.tasks:
        return None
    found = engine.parsers.found
    # vLLM parses the tool calls of gpt-oss even if no parser is set.
    built_in = found.tool if found.tool == "openai" else None
    return Tools(engine.parsers.tool or built_in, found.shows_tools)


def _parses_every_chat(settings: Settings, engine: Engine) -> bool:
    is_gpt_oss = engine.parsers.found.tool == "openai"
    always_tools = settings.engine.get("enable_auto_tool_choice")
    return bool(engine.parsers.reasoning or is_gpt_oss or always_tools)


def pooling(settings: Settings, model: Model, engine: Engine) -> Pooling | None:
    if {"generate", "transcription"}.intersection(engine.tasks):
        return None
    described = pooling_config.describe(settings, model, engine.model_config())
    return Pooling(**described, padding=engine.tokenizer.padding if engine.tokenizer else None)


def _training(settings: Settings, model: Model, tokenizer: Tokenizer | None) -> as_trained.Training:
    defaults = {one.name: adapter.request_defaults(one.folder, settings) for one in model.adapters}
    if not tokenizer:
        return as_trained.Training(defaults=defaults)
    special = tokenizer.special_tokens if settings.repair_model else {}
    return as_trained.Training(
        tokenizer.start_ids, tokenizer.start_text, tokenizer.turn_end, special, defaults
    )
