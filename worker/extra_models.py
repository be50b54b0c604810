"""Give each model of EXTRA_MODELS a `Settings` of its own.

A model's settings come from its entry in EXTRA_MODELS. It inherits only the settings that are
listed here, which describe the worker and not a model.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from worker.config.sources import variable_name
from worker.errors import SettingsError, StartupError
from worker.settings import Settings

# The settings that an extra model inherits, unless its entry in EXTRA_MODELS sets them.
_INHERITED = """base_path cache_dir compile_cache download_dir hf_hub_cache hf_home baked_dir
    download_retry_window hash_checks strict_requests max_json_depth max_json_values
    max_list_objects max_n max_batch_inputs max_grammar_seconds max_media_bytes
    allowed_media_networks stream_format raw_openai_output default_batch_size min_batch_size
    batch_size_growth_factor max_chunk_bytes max_result_bytes inputs_dialect max_best_of
    max_stop_sequences max_top_n_tokens lmi_tgi_compat lmi_output_formatter log_level request_log
    startup_timeout stall_timeout""".split()
_INHERITED_BY_VLLM = """allowed_media_domains device_ids disable_log_stats
    otlp_traces_endpoint""".split()
# The settings that are refused in an entry of EXTRA_MODELS.
_OF_THE_WORKER = """hf_token request_timeout upload_timeout max_body_bytes max_concurrent_requests
    max_concurrency exact_streams failure_window host port port_health health_check_path api_key
    shutdown_grace model_dir""".split()
_ONLY_FOR_MODEL_NAME = """extra_models allow_adapter_routes tensor_parallel_size
    pipeline_parallel_size data_parallel_size""".split()
# With these variables, neither serving.properties nor the settings of a baked model are read.
_NO_FILES = {"MODEL_DIR": f"{os.devnull}/none", "BAKED_DIR": f"{os.devnull}/none"}


def of(settings: Settings) -> list[Settings]:
    """Return the settings of each extra model, or raise `SettingsError`."""
    extras = [of_entry(settings, entry) for entry in settings.extra_models]
    seen: set[str] = set()
    for one in (settings, *extras) if extras else ():
        names = {*one.served_names, *(a.name for a in one.lora_modules)}
        if twice := seen & names:
            raise SettingsError(
                f"Two models or adapters are named {min(twice)} (EXTRA_MODELS).",
                "Give one of them another SERVED_MODEL_NAME.",
            )
        seen |= names
    return extras


def of_entry(settings: Settings, entry: Mapping[str, str]) -> Settings:
    """Return the settings of the model that one entry of `settings.extra_models` describes."""
    try:
        own = Settings((), _NO_FILES, **entry)
    except SettingsError as error:
        # The suggestion for an unknown name is a flag, and an entry has variables.
        remedy = re.sub(r"(?<=mean )--[\w-]+", lambda flag: variable_name(flag[0]), error.remedy)
        raise SettingsError(f"In EXTRA_MODELS: {error.cause}", remedy) from None
    given = {path: origin for path, origin in own.origins.items() if origin in entry}
    if "model" not in given:
        raise SettingsError("An entry of EXTRA_MODELS names no model.", "Add MODEL_NAME to it.")
    for name in given.keys() & {*_OF_THE_WORKER, *_ONLY_FOR_MODEL_NAME}:
        scope = "the whole worker" if name in _OF_THE_WORKER else "the model of MODEL_NAME"
        cause = f"{given[name]} is in EXTRA_MODELS, and can only be set for {scope}."
        raise SettingsError(cause, "Remove it from there.")

    inherited = [name for name in (*_INHERITED, *_OF_THE_WORKER) if name not in given]
    engine = {name: settings.engine[name] for name in _INHERITED_BY_VLLM if name in settings.engine}
    engine["tensor_parallel_size"] = 1
    # Compiling would delay the start of every model, and CUDA graphs take the others' memory.
    if not own.engine.keys() & {"optimization_level", "compilation_config"}:
        engine["enforce_eager"] = True
    origins = {name: settings.origins[name] for name in inherited if name in settings.origins}
    return own.model_copy(
        update={name: getattr(settings, name) for name in inherited}
        | {
            "engine": MappingProxyType(engine | dict(own.engine)),
            "origins": MappingProxyType(origins | given),
            "environ": settings.environ,  # For the variables of the libraries and of the platform.
            "tgi_launch": settings.tgi_launch,
        }
    )


def name_of(extra: Settings) -> str:
    """Return the name under which requests reach the model."""
    return extra.served_names[0]


@contextlib.contextmanager
def blamed(extra: Settings) -> Iterator[None]:
    """Make a `StartupError` of the block say which model it is about."""
    try:
        yield
    except StartupError as error:
        remedy = error.remedy
        if error.permanent:
            remedy = f"{remedy} This model's settings go in its entry of EXTRA_MODELS.".strip()
        raise type(error)(f"{name_of(extra)} (EXTRA_MODELS): {error.cause}", remedy) from None
