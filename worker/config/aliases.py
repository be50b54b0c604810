"""The names that other servers use for our settings.

Each table maps such a name to a setting, or to `setting.key` for one key of a JSON setting.
Launcher flags are looked up here too, in upper snake case.
"""

from collections.abc import Callable

from worker.config import values

WORKER_VLLM = {
    "MODEL_NAME": "model",
    "MODEL_REVISION": "revision",
    "MODEL_NAME_REVISION": "revision",
    "TOKENIZER_NAME": "tokenizer",
    "CUSTOM_CHAT_TEMPLATE": "chat_template",
    "OPENAI_RESPONSE_ROLE": "response_role",
    "MODEL_BASE_PATH": "base_path",
    "NUM_GPU_SHARD": "tensor_parallel_size",
    "MAX_MODEL_LENGTH": "max_model_len",
    "HUGGING_FACE_HUB_TOKEN": "hf_token",
    "DEFAULT_MIN_BATCH_SIZE": "min_batch_size",
    "DEFAULT_BATCH_SIZE_GROWTH_FACTOR": "batch_size_growth_factor",
    "VLLM_STARTUP_TIMEOUT": "startup_timeout",
    "SPECULATIVE_METHOD": "speculative_config.method",
    "SPECULATIVE_MODEL": "speculative_config.model",
    "SPECULATIVE_MODEL_REVISION": "speculative_config.revision",
    "SPECULATIVE_QUANTIZATION": "speculative_config.quantization",
    "SPECULATIVE_MAX_MODEL_LEN": "speculative_config.max_model_len",
    "SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE": "speculative_config.draft_tensor_parallel_size",
    "NUM_SPECULATIVE_TOKENS": "speculative_config.num_speculative_tokens",
    "NGRAM_PROMPT_LOOKUP_MAX": "speculative_config.prompt_lookup_max",
    "NGRAM_PROMPT_LOOKUP_MIN": "speculative_config.prompt_lookup_min",
}

TGI = {
    "HF_MODEL_ID": "model",
    "MODEL_ID": "model",
    "HF_MODEL_REVISION": "revision",
    "HF_MODEL_TRUST_REMOTE_CODE": "trust_remote_code",
    "SM_NUM_GPUS": "tensor_parallel_size",
    "NUM_SHARD": "tensor_parallel_size",
    "MAX_TOTAL_TOKENS": "max_model_len",
    "MAX_INPUT_LENGTH": "max_input_tokens",
    "MAX_BATCH_PREFILL_TOKENS": "max_num_batched_tokens",
    "MAX_BATCH_SIZE": "max_num_seqs",
    "MAX_CLIENT_BATCH_SIZE": "max_batch_inputs",
    "PAYLOAD_LIMIT": "max_body_bytes",
    "HF_API_TOKEN": "hf_token",
    "HUGGINGFACE_HUB_CACHE": "hf_hub_cache",
    "PREFIX_CACHING": "enable_prefix_caching",
    "USE_PREFIX_CACHING": "enable_prefix_caching",
}

LMI = {"HF_REVISION": "revision", "TENSOR_PARALLEL_DEGREE": "tensor_parallel_size"}

VLLM = {
    "VLLM_API_KEY": "api_key",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "allow_adapter_routes",
    "SAGEMAKER_MODEL_PATH": "model_dir",
    "SM_MODEL_DIR": "model_dir",
}

RENAMED = WORKER_VLLM | TGI | LMI | VLLM

# These names are accepted only with the prefix `OPTION_`, or as `option.x` in serving.properties.
LMI_OPTIONS = {
    "PIPELINE_PARALLEL_DEGREE": "pipeline_parallel_size",
    "MAX_ROLLING_BATCH_SIZE": "max_num_seqs",
    "MAX_ROLLING_BATCH_PREFILL_TOKENS": "max_num_batched_tokens",
    "CPU_OFFLOAD_GB_PER_GPU": "cpu_offload_gb",
    "TGI_COMPAT": "lmi_tgi_compat",
    "OUTPUT_FORMATTER": "lmi_output_formatter",
    "MODEL_LOADING_TIMEOUT": "startup_timeout",
}

# These names are accepted as flags but not as variables. The variable HOSTNAME, for example, holds
# the container's name.
FLAGS = {"--hostname": "HOST", "-p": "PORT"}


def _quantize(raw: str) -> dict[str, object]:
    method = raw.lower()
    if method in ("awq", "gptq", "marlin", "compressed-tensors"):
        return {}  # vLLM reads the method from the checkpoint, and then picks the fastest kernel.
    if method in ("eetq", "exl2"):
        raise ValueError("awq, gptq, fp8 or bitsandbytes; vLLM has neither eetq nor exl2")
    return {"quantization": "bitsandbytes" if method.startswith("bitsandbytes") else method}


def _cuda_graphs(raw: str) -> dict[str, object]:
    sizes = [values.integer(size) for size in values.items(raw)]
    return {"enforce_eager": True} if 0 in sizes else {"cudagraph_capture_sizes": sizes}


def _lora_adapters(raw: str) -> dict[str, object]:
    modules = []
    for item in values.items(raw):
        item, _, revision = item.partition("@")
        name, _, path = item.partition("=")
        modules.append({"name": name, "path": path or name, "revision": revision or None})
    return {"lora_modules": modules}


def _memory_fraction(raw: str) -> dict[str, object]:
    # TGI's default of 1.0 would leave vLLM no room for the CUDA context.
    return {"gpu_memory_utilization": raw} if values.number(raw) < 1 else {}


def _speculate(raw: str) -> dict[str, object]:
    count = values.integer(raw)
    config = {"method": "ngram", "num_speculative_tokens": count}
    return {"speculative_config": config} if count else {}


_TASKS: dict[str, dict[str, object]] = {
    "auto": {},
    "generate": {"runner": "generate"},
    "text-generation": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "text-embedding": {"runner": "pooling", "convert": "embed"},
    "feature-extraction": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
}


def is_known_task(raw: str) -> bool:
    """Whether a value of LMI's OPTION_TASK has an equivalent in vLLM."""
    return raw.lower().replace("_", "-") in _TASKS


def _pooling(raw: str) -> dict[str, object]:
    kinds = {"cls": "CLS", "mean": "MEAN", "last-token": "LAST"}
    if (kind := raw.lower().replace("_", "-")) not in kinds:
        raise ValueError(f"one of {', '.join(kinds)}")
    return {"pooler_config.seq_pooling_type": kinds[kind]}


# Names whose value must be converted. Each function returns the settings that the value stands for.
CONVERTED: dict[str, Callable[[str], dict[str, object]]] = {
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": lambda raw: {"served_model_name": raw.split(",")},
    "DISABLE_LOG_REQUESTS": lambda raw: {"enable_log_requests": not values.boolean(raw)},
    "SHARDED": lambda raw: {} if values.boolean(raw) else {"tensor_parallel_size": 1},
    "QUANTIZE": _quantize,
    "HF_MODEL_QUANTIZE": _quantize,
    "CUDA_GRAPHS": _cuda_graphs,
    "CUDA_MEMORY_FRACTION": _memory_fraction,
    "LORA_ADAPTERS": _lora_adapters,
    "SPECULATE": _speculate,
    "POOLING": _pooling,
    "OPTION_TASK": lambda raw: _TASKS[raw.lower().replace("_", "-")],
}

# For each setting, other spellings of its values. A spelling that maps to None unsets the setting.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"},
    "kv_cache_dtype": {"fp8_e4m3fn": "fp8_e4m3"},
    "tensor_parallel_size": {"max": None, "auto": None},
    "log_level": {"warn": "WARNING", "trace": "DEBUG"},
}

# For these settings a value of 0 is read as "not set". 0 is never valid for them, and web consoles
# send it for a number field that was left empty.
ZERO_IS_UNSET = frozenset(
    """max_model_len max_num_batched_tokens max_num_seqs max_cpu_loras block_size
    max_parallel_loading_workers num_gpu_blocks_override max_concurrency
    speculative_config.num_speculative_tokens speculative_config.prompt_lookup_max
    speculative_config.prompt_lookup_min speculative_config.max_model_len
    speculative_config.draft_tensor_parallel_size""".split()
)

# vLLM options that are not read from an unprefixed variable, because platforms and images set
# variables with these names for other purposes.
NOT_READ_BARE = frozenset(
    """UDS CONFIG HEADLESS GRPC GRPC_PORT ROOT_PATH MIDDLEWARE SSL_KEYFILE SSL_CERTFILE
    SSL_CA_CERTS SSL_CERT_REQS SSL_CIPHERS""".split()
)

# Options of the `vllm serve` launcher, which the worker does not run, each with its remedy.
UNSUPPORTED = {
    "headless": "For several hosts use DISTRIBUTED_EXECUTOR_BACKEND=ray.",
    "data_parallel_multi_port_external_lb": "Let the platform add workers instead.",
    **dict.fromkeys(("grpc", "grpc_port", "uds"), "The worker serves HTTP over TCP."),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile"), "End TLS in front of the worker."),
}

# Names that are ignored with a warning, grouped by the reason that the warning gives.
_NO_EFFECT = {
    "vLLM no longer has this option": """DEVICE SCHEDULER_DELAY_FACTOR SWAP_SPACE
        USE_V2_BLOCK_MANAGER NUM_LOOKAHEAD_SLOTS TOKENIZER_POOL_SIZE TOKENIZER_POOL_TYPE
        TOKENIZER_POOL_EXTRA_CONFIG LORA_EXTRA_VOCAB_SIZE LONG_LORA_SCALING_FACTORS
        ENABLE_LORA_BIAS PREEMPTION_MODE PREEMPTION_CHECK_PERIOD PREEMPTION_CPU_CAPACITY
        MAX_SEQ_LEN_TO_CAPTURE MAX_CONTEXT_LEN_TO_CAPTURE DISABLE_FRONTEND_MULTIPROCESSING
        DISABLE_MM_PREPROCESSOR_CACHE MAX_NUM_PARTIAL_PREFILLS MAX_LONG_PARTIAL_PREFILLS
        QUANTIZATION_PARAM_PATH ENABLE_MULTIMODAL_ENCODER_DATA_PARALLEL""",
    "worker-vllm dropped it": """USE_FULL_METRICS USE_TENSOR_PARALLEL ALLOW_OPENAI_FORMAT
        VLLM_BASE_URL""",
    'each job chooses with "stream"': "STREAMING",
    "use ENABLE_LOG_REQUESTS": "DISABLE_LOGGING_REQUEST",
    "use DISTRIBUTED_EXECUTOR_BACKEND=ray": "WORKER_USE_RAY",
    "use STRUCTURED_OUTPUTS_CONFIG": """GUIDED_DECODING_BACKEND GUIDED_DECODING_DISABLE_FALLBACK
        GUIDED_DECODING_DISABLE_ANY_WHITESPACE GUIDED_DECODING_DISABLE_ADDITIONAL_PROPERTIES""",
    "use SPECULATIVE_CONFIG": """SPEC_DECODING_ACCEPTANCE_METHOD SPECULATIVE_ENFORCE_EAGER
        SPECULATIVE_DISABLE_BY_BATCH_SIZE""",
    "use EPLB_CONFIG": """EPLB_LOG_BALANCEDNESS EPLB_STEP_INTERVAL EPLB_WINDOW_SIZE
        NUM_REDUNDANT_EXPERTS""",
    "use CUDAGRAPH_CAPTURE_SIZES": "CUDA_GRAPH_SIZES",
    "use LOGITS_PROCESSORS": "LOGITS_PROCESSOR_PATTERN",
    "use POOLER_CONFIG": "OVERRIDE_POOLER_CONFIG",
    "use HF_OVERRIDES": "ROPE_THETA",
    "use RUNNER and CONVERT": "TASK HF_TASK",
    "use TOKENIZER or CHAT_TEMPLATE": "TOKENIZER_CONFIG_PATH",
    "use OTLP_TRACES_ENDPOINT": "OTLP_ENDPOINT OTLP_SERVICE_NAME",
    "use ALLOWED_ORIGINS": "CORS_ALLOW_ORIGIN",
    "vLLM sizes its KV cache from GPU_MEMORY_UTILIZATION": "MAX_BATCH_TOTAL_TOKENS",
    "the request body picks the API": "MESSAGES_API_ENABLED",
    "it tunes TGI's internals": """WAITING_SERVED_RATIO MAX_WAITING_TOKENS VALIDATION_WORKERS
        DISABLE_CUSTOM_KERNELS JSON_OUTPUT USAGE_STATS ATTENTION USE_FLASH_ATTENTION
        SHARD_UDS_PATH WEIGHTS_CACHE_OVERRIDE DISABLE_GRAMMAR_SUPPORT ENABLE_PREFILL_LOGPROBS
        PREFILL_CHUNKING WATERMARK_GAMMA WATERMARK_DELTA PROMETHEUS_PORT NGROK NGROK_EDGE
        NGROK_AUTHTOKEN GRACEFUL_TERMINATION_TIMEOUT""",
    "it configures LMI's own server": """OPTION_ROLLING_BATCH OPTION_ASYNC_MODE OPTION_ENTRYPOINT
        OPTION_MPI_MODE OPTION_ENABLE_STREAMING OPTION_PAGED_ATTENTION""",
    "SageMaker ends a real-time call after 60 s whatever the container allows; stream the "
    "answer or use an asynchronous endpoint": "PREDICT_TIMEOUT OPTION_PREDICT_TIMEOUT",
    "custom handlers and a model's requirements.txt are never run": """CUSTOM_SCRIPT_FILENAME
        CUSTOM_FASTAPI_PING_HANDLER CUSTOM_FASTAPI_INVOCATION_HANDLER STANDARD_AUTO_INSTALL_REQ
        STANDARD_PIP_ARGS""",
    "a failed worker exits, and the platform replaces it": """PROCESS_AUTO_RECOVERY
        PROCESS_MAX_START_RETRIES""",
    "stateful sessions are not served": "SAGEMAKER_ENABLE_STATEFUL_SESSIONS",
    "the worker runs one HTTP server of its own": """API_SERVER_COUNT UVICORN_LOG_LEVEL
        DISABLE_UVICORN_ACCESS_LOG DISABLE_ACCESS_LOG_FOR_ENDPOINTS VLLM_USE_RUST_FRONTEND
        H11_MAX_INCOMPLETE_EVENT_SIZE H11_MAX_HEADER_COUNT""",
}
NO_EFFECT = {name: reason for reason, names in _NO_EFFECT.items() for name in names.split()}

# The flags that TGI's launcher has and vLLM does not. Any one of them sets `Settings.tgi_launch`.
TGI_FLAGS = frozenset(TGI) | frozenset(
    """MAX_INPUT_TOKENS MAX_BATCH_TOTAL_TOKENS MAX_CONCURRENT_REQUESTS MAX_BEST_OF SHARDED
    MAX_STOP_SEQUENCES MAX_TOP_N_TOKENS QUANTIZE CUDA_MEMORY_FRACTION CUDA_GRAPHS LORA_ADAPTERS
    DISABLE_CUSTOM_KERNELS JSON_OUTPUT""".split()
)
