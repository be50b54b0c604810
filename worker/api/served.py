"""What the gateway and the dialects know about the model behind vLLM's app."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from worker.api import as_trained, audio
from worker.api.extras import Extra
from worker.api.on_demand import OnDemand
from worker.api.pooling_requests import Pooling
from worker.api.schema_check import Misfit
from worker.api.tokenizer_types import Tokenizer
from worker.api.tools import Tools


@dataclass
class Served:
    """One model, with its adapters and the helpers that its tasks need."""

    names: tuple[str, ...]
    max_model_len: int
    tasks: tuple[str, ...] = ("generate",)
    adapters: list[str] = field(default_factory=list)
    # The base model's name. It is set only if `names` are those of an adapter on that base.
    base_name: str | None = None
    tokenizer: Tokenizer | None = None
    request_fields: Mapping[str, frozenset[str]] = field(default_factory=dict)
    revision: str | None = None
    pipeline_tag: str | None = None
    training: as_trained.Training = field(default_factory=as_trained.Training)
    tools: Tools | None = None  # Only for a model that generates text.
    pooling: Pooling | None = None  # Only for a pooling model.
    fetch_audio: audio.Fetch | None = None  # Only for a speech-to-text model.
    # Maps an adapter's name to the `src` that was posted to /adapters to register it.
    adapter_sources: dict[str, str] = field(default_factory=dict)
    # Checks an adapter's folder and raises if it cannot be served. Returns the folder to load
    # (which may be a repaired copy) and the adapter's request defaults, or None for no change.
    check_adapter: Callable[[str], tuple[str, dict[str, Any]] | None] = lambda path: None
    chat_template: str | None = None  # The Jinja text, if that is what renders the chats.
    # Maps an adapter's name to the folder from which vLLM reads it.
    adapter_folders: dict[str, str] = field(default_factory=dict)
    misfit: Misfit | None = None  # Only for a model that generates text.
    # Whether a parser, such as that of reasoning, also reads the answers to chats without tools.
    parses_every_chat: bool = False
    on_demand: OnDemand | None = None  # Only with LORA_SOURCE.
    extras: list[Extra] = field(default_factory=list)  # The models of EXTRA_MODELS.
