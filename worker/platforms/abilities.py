"""What a started model can do, in the dialects' terms."""

from worker.api.pooling_requests import Pooling
from worker.api.tools import Tools
from worker.engine import Engine
from worker.model import pooling_config as pooling_files
from worker.model.resolve import Model
from worker.settings import Settings


def tools(engine: Engine) -> Tools | None:
    if "generate" not in engine.tasks:
        return None
    found = engine.parsers.found
    built_in = found.tool if found.tool == "openai" else None  # vLLM always reads gpt-oss's calls.
    return Tools(engine.parsers.tool or built_in, found.shows_tools)


def pooling(settings: Settings, model: Model, engine: Engine) -> Pooling | None:
    if {"generate", "transcription"}.intersection(engine.tasks):
        return None
    return Pooling(**pooling_files.describe(settings, model, engine.model_config()))
