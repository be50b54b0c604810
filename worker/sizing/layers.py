"""What each layer of a model keeps in the KV cache of one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from worker.config import table
from worker.sizing.shape import Shape

# The model families whose cache layout a contract test compares with vLLM's. Other families are
# estimated in the same way, but a start is never refused because of that estimate.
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
    size: int  # The bytes for one token, or for one recurrent state.
    # The tokens in a sliding window, in a chunk or in the encoder's output. For the kind "state",
    # the number of states that one request keeps.
    span: int = 0
    alignment: int = 1  # The layer needs a block size that is a multiple of this many tokens.


def of(
    shape: Shape, engine: Mapping[str, Any], width: int, tensor_parallel: int, capability: float = 9
) -> list[Layer]:
    """Return the model's layers that use the KV cache, with their sizes on one GPU.

    `engine` has vLLM's options, `width` is the bytes per value in the dtype that the model runs in,
    and `capability` is the GPU's compute capability.
    """
    if not shape.generates:
        return []
    kinds = _kinds(shape)
    found = []
    for kind in kinds[: len(kinds) - shape["num_kv_shared_layers"]]:
        if kind in _WITH_STATE:
            size = _state_bytes(shape, engine, width, tensor_parallel)
            found.append(_state_layer(shape, engine, size, capability))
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
    # A size of 0 means that the config gives the layer's dimensions under names that are unknown
    # here.
    return [layer for layer in found if layer.size]


def _state_layer(shape: Shape, engine: Mapping[str, Any], size: int, capability: float) -> Layer:
    """Return a Mamba or linear attention layer, with the number of states that a request keeps.

    Without prefix caching a request keeps one state. With it, a request keeps two, or three if the
    layer's kernel can save a state in the middle of a prompt, as Mamba 2's always can.
    """
    if not engine.get("enable_prefix_caching", True):
        return Layer("state", size, 1)
    # Qwen's linear attention can do so at multiples of 64 tokens: from vLLM 0.33 on Hopper and
    # newer GPUs, and from 0.35 on all.
    since = (0, 33) if capability >= 9 else (0, 35)
    if shape["linear_conv_kernel_dim"] and table.vllm_release() >= since:
        return Layer("state", size, 3, alignment=64)
    return Layer("state", size, 3 if _mamba_groups(shape) else 2)


def _kinds(shape: Shape) -> list[str]:
    """Return the kind of each layer, in the terms of transformers' `layer_types`.

    Older configs lack that key, and each model family then has its own rule.
    """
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
    """Return the bytes per value in the KV cache."""
    dtype = engine.get("kv_cache_dtype", "auto")
    if dtype == "auto":  # A checkpoint that was calibrated for an FP8 cache gets one.
        scheme = shape.quantization.get("quantization") or shape.quantization
        return 1 if scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo") else width
    if "16" in dtype:
        return 2
    return 1 if "8" in dtype else 9 / 16  # Four bits per value, plus the scales.


def _token_bytes(shape: Shape, kind: str, width: float, tensor_parallel: int) -> int:
    """Return the bytes that one token takes in one attention layer's cache on one GPU."""
    if shape.family == "minicpm3":  # vLLM caches this model's latent attention (MLA) uncompressed.
        size = shape["qk_nope_head_dim"] + shape["qk_rope_head_dim"]
        return int(shape.heads // tensor_parallel * 2 * size * width)
    # Latent attention (MLA) caches one compressed vector, and every GPU holds all of it.
    if rank := shape["kv_lora_rank"]:
        # Sparse attention also caches index keys: one byte per value, plus scales.
        index = shape["index_head_dim"]
        return int((rank + shape["qk_rope_head_dim"]) * width) + index + index // 32
    heads, size = shape.kv_heads, shape.head_size
    if kind != "sliding_attention" and shape["global_head_dim"]:
        heads, size = shape["num_global_key_value_heads"] or heads, shape["global_head_dim"]
    return int(max(heads // tensor_parallel, 1) * (size + (shape["v_head_dim"] or size)) * width)


def _state_bytes(shape: Shape, engine: Mapping[str, Any], width: int, tensor_parallel: int) -> int:
    """Return the bytes of one request's state in one Mamba or linear attention layer on one GPU.

    The state consists of the last inputs of the convolution, and the recurrent state.
    """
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
    state_dtype = str(own if asked == "auto" else asked)
    state_width = {"float32": 4, "float16": 2, "bfloat16": 2}.get(state_dtype, width)
    return int(channels * max(kernel - 1, 0) * width + state * state_width) // tensor_parallel


def _mamba_groups(shape: Shape) -> int:
    """Return the number of groups in a Mamba 2 layer, or 0 for any other model."""
    return shape["mamba_n_groups"] or shape["mamba_ngroups"] or shape["n_groups"]
