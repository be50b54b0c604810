"""The worker's settings: parsed once, frozen, and passed to everything else.

Each field with a description is set by the environment variable of the same name in upper case.
Every other `vllm serve` option is a variable too, and its value is stored in `engine`.
"""

import copyreg
import ipaddress
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, SecretStr, SkipValidation
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict

from worker import log
from worker.config import aliases, inferred, layers, values
from worker.config.names import SECRETS, Names
from worker.config.table import Option
from worker.errors import SettingsError


def _read_only(mapping: Mapping[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(dict(mapping))


# A MappingProxyType cannot be pickled or deep-copied unless it is registered like this.
copyreg.pickle(MappingProxyType, lambda proxy: (_read_only, (dict(proxy),)))


def _field(default: Any, description: str, kind: str | None = None, **limits: Any) -> Any:
    """Declare a setting. `kind` names its parser, where the type alone does not determine one."""
    extra: Any = {"kind": kind} if kind else None
    return Field(default, description=description, json_schema_extra=extra, **limits)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, protected_namespaces=())

    # The model
    model: str = _field(
        "",
        "A Hub id, a folder, an `s3://` prefix or a `.tar.gz`; a full model or a PEFT adapter. "
        "Unset: the model in `MODEL_DIR`.",
    )
    revision: str | None = _field(None, "Branch, tag or commit on the Hub.")
    hf_token: SecretStr | None = _field(None, "Token for a gated or private repository.")
    trust_remote_code: bool = _field(False, "Run the Python code that comes with the model.")
    served_model_name: tuple[str, ...] = _field(
        (), "Names that requests may give as `model`. Unset: the value of `MODEL_NAME`.", "items"
    )
    tokenizer: str | None = _field(None, "Where the tokenizer is. Unset: with the model.")
    tokenizer_revision: str | None = _field(None, "The tokenizer's branch, tag or commit.")
    chat_template: str | None = _field(None, "A Jinja chat template, or the path of one.")
    tokenize_as: Literal["auto", "4", "5"] = _field(
        "auto",
        "The transformers release whose ids to give. `auto`: the one that saved the files.",
    )
    tokenizer_checks: Literal["error", "warn"] = _field(
        "error", "`warn` serves a tokenizer that fails the checks."
    )
    tensor_checks: Literal["error", "warn"] = _field(
        "error", "`warn` serves weights that do not match the model or the adapter."
    )
    record_checks: Literal["error", "warn", "off"] = _field(
        "error",
        "`warn` serves a model that differs from its training record; `off` does not compare.",
    )
    repair_model: bool = _field(
        True, "Off: serve tensor names, configs, templates and end tokens exactly as they are."
    )
    base_model: str | None = _field(None, "The adapter's base, in place of the one it names.")
    base_model_revision: str | None = _field(None, "The base's branch, tag or commit.")
    merge_adapter: bool = _field(
        False, "Merge an adapter given as `MODEL_NAME` even if vLLM's LoRA could serve it."
    )
    lora_modules: tuple[values.LoraModule, ...] = _field(
        (), "Adapters to serve beside the model, as `name=path` or JSON.", "lora_modules"
    )
    lora_source: str | None = _field(
        None, "A folder, an `s3://` prefix or a Hub owner whose adapters are loaded on demand."
    )
    lora_refresh: float = _field(
        60, "Seconds within which a new version of an adapter in `LORA_SOURCE` is served.", ge=0
    )
    max_adapter_bytes: int = _field(2**31, "The largest adapter in `LORA_SOURCE`.", "size", ge=1)
    extra_models: tuple[dict[str, str], ...] = _field(
        (),
        "Further models to serve on the same GPU: their names, or JSON with each one's variables.",
        "extra_models",
    )
    rope_scaling: str | dict[str, Any] | None = _field(
        None, "`linear`, `dynamic`, or RoPE parameters as JSON.", "json_or_text"
    )
    rope_factor: float | None = _field(None, "The factor for `ROPE_SCALING`.", gt=0)

    # Storage
    base_path: Path = _field(Path("/runpod-volume"), "The network volume, used if it exists.")
    cache_dir: Path | None = _field(
        None,
        "Where merged adapters, S3 copies and compile caches are kept. "
        "Unset: `BASE_PATH/llm-worker`, else `~/.cache/llm-worker`.",
    )
    compile_cache: str | None = _field(
        None, "A folder or an `s3://` prefix for compiled code and kernels. Unset: in `CACHE_DIR`."
    )
    download_dir: Path | None = _field(None, "Where Hub downloads go; wins over the next two.")
    hf_hub_cache: Path | None = _field(None, "The Hub cache.")
    hf_home: Path | None = _field(None, "The folder whose `hub` is the Hub cache.")
    model_dir: Path = _field(Path("/opt/ml/model"), "Where SageMaker puts the model data.")
    download_retry_window: float = _field(
        30, "Seconds for which a request to the Hub or S3 is retried while it gets nowhere.", ge=0
    )
    hash_checks: Literal["downloads", "all", "off"] = _field(
        "downloads",
        "Which files are checked against their hashes. `all` includes those in the cache, as "
        "`prepare` does.",
    )
    baked_dir: Path = _field(Path("/opt/llm-worker"), "Where `prepare --bake` keeps a model.")

    # Requests
    default_max_tokens: int = _field(
        1024, "`max_tokens` for a text completion that gives none, cut to fit the context.", ge=1
    )
    strict_requests: bool = _field(
        False, "Refuse a request with a field that has no effect, instead of warning about it."
    )
    request_timeout: float = _field(3600, "Seconds after which a request is ended.", gt=0)
    upload_timeout: float = _field(
        5, "Seconds in which headers must arrive, and an upload must end or grow by 10 kB.", gt=0
    )
    max_body_bytes: int = _field(32 * 2**20, "The largest request body.", "size", ge=1)
    max_json_depth: int = _field(64, "The deepest nesting in a request.", ge=4, le=200)
    max_json_values: int = _field(
        200_000,
        "The most keys, strings, lists and objects in a request; ten times as many numbers.",
        ge=100,
    )
    max_list_objects: int = _field(
        16384, "The most objects in all of a request's lists, such as messages and parts.", ge=1
    )
    max_prompt_chars: int | None = _field(
        None,
        "The most text in one prompt, before truncation. Unset: 2,000,000 characters, or 8 for "
        "each token of the context if that is more.",
        ge=1,
    )
    max_n: int = _field(128, "The largest `n`.", ge=1)
    max_batch_inputs: int = _field(
        2048, "The most prompts, inputs or documents in a request, times `n`.", ge=1
    )
    max_grammar_seconds: float = _field(
        10, "CPU seconds that one schema, pattern or grammar may take to compile.", gt=0
    )
    max_media_bytes: int = _field(
        768 * 2**20,
        "Memory for decoded images, audio and video. Requests wait for room in it.",
        "size",
        ge=1,
    )
    allowed_media_networks: tuple[str, ...] = _field(
        (), "Private networks that media URLs may reach, such as `10.0.0.0/8`.", "items"
    )

    # Pooling models
    default_prompt_name: str | None = _field(
        None, "Which of the model's prompts goes before a text to embed, unless `prompt_name` says."
    )
    default_prompt: str | None = _field(None, "The same as text, such as `query: `.")
    auto_truncate: bool | None = _field(
        None, "Cut texts to the model's length. Unset: only on TEI's routes and in plain jobs."
    )

    # RunPod's queue
    max_concurrency: int | None = _field(
        None, "Jobs taken at once. Unset: what the engine can run.", ge=1
    )
    stream_format: Literal["sse", "tokens"] = _field(
        "sse", "`tokens` streams plain jobs as the token batches of worker-vllm up to v2.23."
    )
    raw_openai_output: bool = _field(
        True, "Off: OpenAI streams are lists of parsed chunks, not SSE text."
    )
    default_batch_size: int = _field(50, "The most pieces in a token batch.", ge=1)
    min_batch_size: int = _field(1, "The pieces in the first token batch.", ge=1)
    batch_size_growth_factor: float = _field(3, "How fast token batches grow.", ge=1)
    max_chunk_bytes: int = _field(1_000_000, "RunPod's limit on a stream chunk.", "size", ge=1000)
    max_result_bytes: int = _field(20_000_000, "RunPod's limit on a result.", "size", ge=1000)
    exact_streams: bool = _field(
        False, "Fail a streamed job if one of its chunks may have reached the queue twice."
    )
    failure_window: float = _field(
        10, "Seconds for which a worker that cannot start fails jobs with the reason.", ge=0
    )

    # HTTP
    host: str = _field("0.0.0.0", "The address to listen on.")
    port: int = _field(
        8080, "The port. Unset: 80 with TGI's flags or on RunPod, else 8080.", ge=1, le=65535
    )
    port_health: int | None = _field(None, "A second port, for health checks.", ge=1, le=65535)
    health_check_path: str = _field("/ping", "A further path that answers as `/ping` does.")
    api_key: tuple[SecretStr, ...] = _field(
        (), "Bearer key, or a JSON array of keys, for all routes but health.", "whole_items"
    )
    max_concurrent_requests: int = _field(
        1024, "Running and waiting HTTP requests, past which the answer is 429.", ge=1
    )
    allow_adapter_routes: bool = _field(False, "Serve SageMaker's `/adapters` routes.")
    inputs_dialect: Literal["tgi", "lmi"] = _field(
        "tgi", "Whose shapes an `inputs` body gets. Unset: `lmi` if LMI's variables are used."
    )
    max_input_tokens: int | None = _field(None, "The longest prompt in an `inputs` body.", ge=1)
    max_best_of: int = _field(2, "TGI's limit on `best_of`.", ge=1)
    max_stop_sequences: int = _field(4, "TGI's limit on `stop`.", ge=0)
    max_top_n_tokens: int = _field(5, "TGI's limit on `top_n_tokens`.", ge=0)
    lmi_tgi_compat: bool = _field(False, "LMI's TGI compatibility: a list, and SSE streams.")
    lmi_output_formatter: Literal["json", "jsonlines", "sse"] = _field(
        "jsonlines", "`sse` frames LMI streams as SSE."
    )

    # Life cycle
    log_level: Literal["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG"] = _field(
        "INFO", "For the worker and for vLLM."
    )
    request_log: bool = _field(True, "Write one JSON line for each request, at any log level.")
    startup_timeout: int | None = _field(
        None, "Seconds that the engine may take to load, after the download. Unset: 3,600.", ge=1
    )
    stall_timeout: float = _field(
        300, "Seconds without an engine step after which the engine counts as hung.", gt=0
    )
    shutdown_grace: float = _field(20, "Seconds that running work gets after SIGTERM.", ge=0)

    # These fields are derived from the others and from the platform. No variable sets them.
    engine: Annotated[Mapping[str, Any], SkipValidation] = Field({}, repr=False)  # vLLM's options.
    # Maps each setting that was given to the variable, flag or file that gave its value.
    origins: Annotated[Mapping[str, str], SkipValidation] = {}
    warnings: tuple[str, ...] = ()
    environ: Annotated[Mapping[str, str], SkipValidation] = Field({}, repr=False, exclude=True)
    tgi_launch: bool = False  # Whether the container's arguments include a flag of TGI's launcher.
    gpu_bytes_of_extras: int = 0  # The GPU memory that EXTRA_MODELS take. The start sets it.

    def __init__(
        self,
        arguments: Sequence[str] = (),
        environ: Mapping[str, str] | None = None,
        **keywords: Any,
    ) -> None:
        """Read the settings from the container's `arguments` and `environ` (default: os.environ).

        `keywords` are fields or vLLM options, and win over every other source.
        """
        environ = _read_only(os.environ if environ is None else environ)
        for name, raw in environ.items():
            if log.SECRET_NAME.search(name):
                log.hide(values.clean(raw))
        own = variable_fields()
        names = Names({name: _option(field) for name, field in own.items()})
        defaults = {name: field.default for name, field in own.items()}
        # Derived fields are ignored as keywords, so that `Settings(**other.model_dump())` works.
        derived = Settings.model_fields.keys() - own.keys()
        given = {k: v for k, v in keywords.items() if k not in derived}
        given |= keywords.get("engine", {})
        reading = layers.Reading(names, arguments, environ, defaults, given)
        try:
            super().__init__(reading=reading)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            value = reading.stack.origins.get(name, name.upper())
            raise SettingsError(f"{value} is not valid.", f"{problem['msg']}.") from None

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: Any, *others: Any, **named: Any
    ) -> tuple[Any, ...]:
        reading = init_settings.init_kwargs["reading"]
        return init_settings, *(layer(settings_cls, reading) for layer in layers.ORDER)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _add_what_follows(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults that depend on the platform, and the derived fields."""
        reading: layers.Reading = fields.pop("reading")
        stack, engine, warnings = reading.stack, fields.get("engine", {}), reading.names.warnings
        tgi_launch = bool(stack.flags & aliases.TGI_FLAGS)
        inferred.from_platform(fields, stack, reading.environ, tgi_launch)
        if "speculative_config" not in stack.origins:
            inferred.complete_speculation(engine, warnings)
        return fields | {
            "engine": _read_only(engine),
            "origins": _read_only({path: one.given.origin for path, one in stack.origins.items()}),
            "warnings": tuple(dict.fromkeys(warnings)),
            "environ": reading.environ,
            "tgi_launch": tgi_launch,
        }

    @pydantic.field_serializer("engine", "origins")
    def _as_dict(self, mapping: Mapping[str, Any], info: pydantic.SerializationInfo) -> Any:
        return log.masked_json(dict(mapping)) if info.mode_is_json() else dict(mapping)

    @pydantic.field_validator("allowed_media_networks")
    @classmethod
    def _are_networks(cls, networks: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(ipaddress.ip_network(network, strict=False)) for network in networks)

    @property
    def on_runpod(self) -> bool:
        return inferred.on_runpod(self.environ)

    @property
    def served_names(self) -> tuple[str, ...]:
        """The names that callers may give as `model`. Answers carry the first."""
        return self.served_model_name or (self.model,)

    @property
    def takes_adapters_later(self) -> bool:
        """Whether adapters can arrive while the worker runs."""
        return self.allow_adapter_routes or bool(self.lora_source)

    @property
    def token(self) -> str | None:
        return self.hf_token.get_secret_value() if self.hf_token else None

    def variable(self, setting: str) -> str:
        """Return the name by which a message should call a setting.

        That is the variable or flag with which the user set it, or else its usual variable.
        """
        usual = {"model": "MODEL_NAME", "revision": "MODEL_REVISION"}.get(setting, setting.upper())
        return self.origins.get(setting, usual)

    def describe(self) -> list[str]:
        """Return one line for each value that was set, with its source and without secrets."""
        lines = []
        for path, origin in sorted(self.origins.items()):
            setting, *keys = path.split(".")
            value = getattr(self, setting, self.engine.get(setting))
            for key in keys:
                value = value and value.get(key)
            shown = log.MASK if setting in SECRETS else log.one_line(log.mask(str(value)))[:300]
            lines.append(f"{path} = {shown} ({origin})")
        return lines


def variable_fields() -> dict[str, FieldInfo]:
    """Return the fields that a variable can set, which are those with a description."""
    return {name: field for name, field in Settings.model_fields.items() if field.description}


def on_runpod_queue() -> bool:
    """Whether this worker takes jobs from a RunPod queue.

    This function needs no `Settings`, because a worker with invalid settings must still report them
    to its jobs.
    """
    return "RUNPOD_WEBHOOK_GET_JOB" in os.environ


def failure_window() -> float:
    """Read FAILURE_WINDOW by itself, for when `Settings` could not be built."""
    try:
        return values.number(values.clean(os.environ["FAILURE_WINDOW"]))
    except (KeyError, ValueError):
        return float(Settings.model_fields["failure_window"].default)


def _option(field: FieldInfo) -> Option:
    """Describe how to parse a field, in the same form as vLLM's options in the option table."""
    if isinstance(field.json_schema_extra, dict):
        return Option(str(field.json_schema_extra["kind"]))
    if typing.get_origin(field.annotation) is Literal:
        return Option("text", typing.get_args(field.annotation))
    base = (typing.get_args(field.annotation) or (field.annotation,))[0]
    return Option({bool: "boolean", int: "integer", float: "number"}.get(base, "text"))
