"""What each layer of a model keeps in the KV cache of one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from worker.sizing.shape import Shape

# The families whose layers tests/contract compares with vLLM's. Others are estimated alike, but no
# start is refused on that estimate.
VERIFIED = frozenset(
    """llama mistral mixtral qwen2 qwen3 qwen3_moe phi3 gemma2 gemma3_text gpt_oss deepseek_v2
    deepseek_v3 qwen3_next qwen3_5_text nemotron_h granitemoehybrid falcon_h1 jamba lfm2""".split()
)
_PATTERN = {"M": "mamba", "*": "attention"}
_WITH_STATE = ("mamba", "linear_attention", "conv", "hybrid")
_WITHOUT_ATTENTION = ("mamba", "linear_attention", "conv", "mlp", "moe")


@dataclass(frozen=True)
class Layer:
    kind: Literal["full", "sliding", "chunked", "cross", "state"]
    size: int  # Bytes of one token, or of one state.
    span: int = 0  # The tokens of a window, a chunk or the encoder's output; a request's states.


def of(shape: Shape, engine: Mapping[str, Any], width: int, tensor_parallel: int) -> list[Layer]:
    """`engine` has vLLM's options, and `width` is the bytes of a number in the running dtype."""
    if not shape.generates:
        return []
    kinds = _kinds(shape)
    caches_prefixes = engine.get("enable_prefix_caching", True)
    found = []
    for kind in kinds[: len(kinds) - shape["num_kv_shared_layers"]]:
        if kind in _WITH_STATE:
            size = _state_bytes(shape, engine, width, tensor_parallel)
            # For the prefix cache a request keeps the state before too, and Mamba 2 one more.
            cached = 3 if _mamba_groups(shape) else 2
            found.append(Layer("state", size, cached if caches_prefixes else 1))
        if kind in _WITHOUT_ATTENTION:
            continue
        size = _token_bytes(shape, kind, _cache_width(shape, engine, width), tensor_parallel)
        if kind == "sliding_attention" and not engine.get("disable_sliding_window"):
            found.append(Layer("sliding", size, shape["sliding_window"]))
        elif kind == "chunked_attention":
            found.append(Layer("chunked", size, shape["attention_chunk_size"]))
        else:
            found.append(Layer("full", size))
        if shape.family == "whisper":
            found.append(Layer("cross", size, shape["max_source_positions"]))
    return [layer for layer in found if layer.size]  # Else the config has other names for it.


def _kinds(shape: Shape) -> list[str]:
    """transformers' `layer_types`, which older configs leave to each family's own rule."""
    text, numbers = shape.text, range(shape.layers)
    window = shape["sliding_window"] if text.get("use_sliding_window", True) else 0
    local = "sliding_attention" if window else "attention"

    def every(period: int, others: str, offset: int = -1) -> list[str]:
        return ["attention" if (n - offset) % period == 0 else others for n in numbers]

    if shape.family == "falcon_h1":
        return ["hybrid"] * shape.layers
    if listed := text.get("layer_types"):
        return [local if kind == "sliding_attention" else kind for kind in listed]
    if pattern := text.get("hybrid_override_pattern"):
        return [_PATTERN.get(letter, "mlp") for letter in pattern]
    if "full_attn_idxs" in text:
        return ["attention" if n in text["full_attn_idxs"] else "conv" for n in numbers]
    if linear := text.get("linear_kda_layers"):
        return ["linear_attention" if n + 1 in linear else local for n in numbers]
    if period := shape["attn_layer_period"]:
        return every(period, "mamba", shape["attn_layer_offset"])
    if period := shape["full_attention_interval"]:
        return every(period, "linear_attention")
    if "mamba" in shape.family:
        return ["mamba"] * shape.layers
    if shape.family == "llama4_text" and shape["attention_chunk_size"]:
        return every(shape["no_rope_layer_interval"] or 4, "chunked_attention")
    letters = text.get("sliding_window_pattern")  # A number, or letters such as LLLG.
    if period := len(letters) if isinstance(letters, str) else shape["sliding_window_pattern"]:
        return every(period, local)
    if "max_window_layers" in text and not text.get("use_sliding_window"):
        return ["attention"] * shape.layers
    return [local] * shape.layers


def _cache_width(shape: Shape, engine: Mapping[str, Any], width: int) -> float:
    dtype = engine.get("kv_cache_dtype", "auto")
    if dtype == "auto":  # A checkpoint that was calibrated for an FP8 cache gets one.
        scheme = shape.quantization.get("quantization") or shape.quantization
        return 1 if scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo") else width
    if "16" in dtype:
        return 2
    return 1 if "8" in dtype else 9 / 16  # Four bits, and their scales.


def _token_bytes(shape: Shape, kind: str, width: float, tensor_parallel: int) -> int:
    if shape.family == "minicpm3":  # vLLM expands its MLA before the cache.
        size = shape["qk_nope_head_dim"] + shape["qk_rope_head_dim"]
        return int(shape.heads // tensor_parallel * 2 * size * width)
    if rank := shape["kv_lora_rank"]:  # MLA keeps one compressed vector, whole on every GPU.
        index = shape["index_head_dim"]  # Sparse attention's keys: a byte each, and scales.
        return int((rank + shape["qk_rope_head_dim"]) * width) + index + index // 32
    heads, size = shape.kv_heads, shape.head_size
    if kind != "sliding_attention" and shape["global_head_dim"]:
        heads, size = shape["num_global_key_value_heads"] or heads, shape["global_head_dim"]
    return int(max(heads // tensor_parallel, 1) * (size + (shape["v_head_dim"] or size)) * width)


def _state_bytes(shape: Shape, engine: Mapping[str, Any], width: int, tensor_parallel: int) -> int:
    """A layer of Mamba or linear attention keeps its convolution's input, and a recurrent state."""
    text = shape.text
    asked = engine.get("mamba_ssm_cache_dtype", "auto")
    own = text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype")
    if inner := shape["linear_num_heads"] * shape["linear_head_dim"]:  # Kimi's delta attention.
        channels, state = 3 * inner, inner * shape["linear_head_dim"]
        kernel, own = shape["linear_short_conv_kernel_size"] or 4, "float32"
    elif kernel := shape["linear_conv_kernel_dim"]:
        values = shape["linear_num_value_heads"] * shape["linear_value_head_dim"]
        channels = values + 2 * shape["linear_num_key_heads"] * shape["linear_key_head_dim"]
        state = values * shape["linear_key_head_dim"]
    elif kernel := shape["conv_L_cache"]:
        channels, state = shape["conv_dim"] or shape.hidden, 0
    else:
        kernel = shape["mamba_d_conv"] or shape["conv_kernel"]
        size = shape["mamba_d_state"] or shape["ssm_state_size"] or shape["state_size"]
        inner = shape["mamba_d_ssm"] or shape["mamba_num_heads"] * shape["mamba_head_dim"]
        inner = inner or (shape["mamba_expand"] or shape["expand"]) * shape.hidden
        groups = _mamba_groups(shape)
        groups = tensor_parallel if groups % tensor_parallel else groups
        channels, state = inner + 2 * groups * size, inner * size
        own = own or ("float32" if shape.family == "nemotron_h" else None)
    width = 4 if engine.get("mamba_cache_dtype") == "float32" else width
    state_width = {"float32": 4, "float16": 2, "bfloat16": 2}.get(
        str(own if asked == "auto" else asked), width
    )
    return int(channels * max(kernel - 1, 0) * width + state * state_width) // tensor_parallel


def _mamba_groups(shape: Shape) -> int:
    """Only Mamba 2 has any."""
    return shape["mamba_n_groups"] or shape["mamba_ngroups"] or shape["n_groups"]
