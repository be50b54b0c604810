"""Well-known models without their data: the real config, and sparse files with real headers."""

import json
import math

_WIDTHS = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def _config(family, layers, heads, kv_heads, hidden, mlp, vocabulary, length=131072, **more):
    return {
        "model_type": family,
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    } | more


_TIED = {"tie_word_embeddings": True}
_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_LINEAR = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def _experts(count, active, width=None, name="num_local_experts"):
    own_width = {"moe_intermediate_size": width} if width else {}
    return {name: count, "num_experts_per_tok": active} | own_width


# fmt: off
CONFIGS = {
    "small": _config(
        "llama", 2, 16, 8, 1024, 2048, 49152, 8192, architectures=["LlamaForCausalLM"], **_TIED
    ),
    "llama-3.1-8b": _config("llama", 32, 32, 8, 4096, 14336, 128256),
    "llama-3.2-3b": _config("llama", 28, 24, 8, 3072, 8192, 128256, **_TIED),
    "llama-3.3-70b": _config("llama", 80, 64, 8, 8192, 28672, 128256),
    "codellama-7b": _config("llama", 32, 32, 32, 4096, 11008, 32016, 16384),
    "phi-4": _config("phi3", 40, 40, 10, 5120, 17920, 100352, 16384),
    "qwen2.5-1.5b": _config("qwen2", 28, 12, 2, 1536, 8960, 151936, 32768, **_TIED),
    "qwen2.5-7b": _config("qwen2", 28, 28, 4, 3584, 18944, 152064, 32768),
    "qwen2.5-72b": _config("qwen2", 80, 64, 8, 8192, 29568, 152064, 32768),
    "qwen3-1.7b": _config("qwen3", 28, 16, 8, 2048, 6144, 151936, 40960, head_dim=128, **_TIED),
    "qwen3-32b": _config("qwen3", 64, 64, 8, 5120, 25600, 151936, 40960, head_dim=128),
    "qwen3-30b-a3b": _config(
        "qwen3_moe", 48, 32, 4, 2048, 6144, 151936, 40960, head_dim=128,
        **_experts(128, 8, 768, "num_experts"),
    ),
    "qwen3-next-80b": _config(
        "qwen3_next", 48, 16, 2, 2048, 5120, 151936, 262144, head_dim=256, **_LINEAR,
        full_attention_interval=4, **_experts(512, 10, 512, "num_experts"),
    ),
    "gemma-2-2b": _config(
        "gemma2", 26, 8, 4, 2304, 9216, 256000, 8192, head_dim=256, sliding_window=4096, **_TIED
    ),
    "gemma-2-27b": _config(
        "gemma2", 46, 32, 16, 4608, 36864, 256000, 8192, head_dim=128, sliding_window=4096, **_TIED
    ),
    "granite-3.1-1b-a400m": _config(
        "granitemoe", 24, 16, 8, 1024, 512, 49155, **_experts(32, 8), **_TIED
    ),
    "mixtral-8x7b": _config("mixtral", 32, 32, 8, 4096, 14336, 32000, 32768, **_experts(8, 2)),
    "deepseek-v2-lite": _config(
        "deepseek_v2", 27, 16, 16, 2048, 10944, 102400, 163840, **_MLA, first_k_dense_replace=1,
        n_shared_experts=2, q_lora_rank=None, **_experts(64, 6, 1408, "n_routed_experts"),
    ),
    "gpt-oss-20b": _config(
        "gpt_oss", 24, 64, 8, 2880, 2880, 201088, head_dim=64, sliding_window=128,
        **_experts(32, 4),
    ),
}
# fmt: on
QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "mxfp4": {"quant_method": "mxfp4"},
    "bitsandbytes": {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
    },
}


def write(folder, name, quantization=None, *, dtype="BF16", extra=None, **changes):
    """`extra` has further tensors, as name to dtype and shape. Returns the folder."""
    config = CONFIGS[name] | changes
    if quantization:
        config["quantization_config"] = QUANTIZATIONS[quantization]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = dict(_tensors(CONFIGS[name], quantization, dtype)) | (extra or {})
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def write_tensors(path, tensors):
    header, end = {}, 0
    for tensor, (kind, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * _WIDTHS[kind]
        header[tensor] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def _tensors(config, quantization, dtype):
    hidden = config["hidden_size"]
    yield "model.embed_tokens.weight", (dtype, [config["vocab_size"], hidden])
    yield "model.norm.weight", (dtype, [hidden])
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", (dtype, [config["vocab_size"], hidden])
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{norm}.weight", (dtype, [hidden])
        for name, shape in _matrices(config, layer).items():
            plain = quantization == "mxfp4" and "experts" not in name
            for suffix, tensor in _stored(shape, None if plain else quantization, dtype).items():
                yield f"model.layers.{layer}.{name}.{suffix}", tensor


def _matrices(config, layer):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim") or hidden // heads
    found = {"self_attn.o_proj": [hidden, heads * size]}
    if rank := config.get("kv_lora_rank"):
        rope = config["qk_rope_head_dim"]
        found["self_attn.q_proj"] = [heads * (size + rope), hidden]
        found["self_attn.kv_a_proj_with_mqa"] = [rank + rope, hidden]
        found["self_attn.kv_b_proj"] = [2 * heads * size, rank]
    else:
        found["self_attn.q_proj"] = [heads * size, hidden]
        found |= {
            f"self_attn.{n}_proj": [config["num_key_value_heads"] * size, hidden] for n in "kv"
        }
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = max(config.get(name, 0) for name in names) + config.get("n_shared_experts", 0)
    prefix, count, width = "mlp", [], config["intermediate_size"]
    if experts and layer >= config.get("first_k_dense_replace", 0):
        prefix, count, width = "mlp.experts", [experts], config.get("moe_intermediate_size", width)
    found |= {f"{prefix}.{name}_proj": [*count, width, hidden] for name in ("gate", "up")}
    return found | {f"{prefix}.down_proj": [*count, hidden, width]}


def _stored(shape, quantization, dtype):
    *rows, columns = shape
    if quantization == "fp8":
        return {"weight": ("F8_E4M3", shape), "weight_scale": ("F32", [1])}
    if quantization in ("awq", "gptq"):
        groups = [*rows, columns // 128]
        return {"qweight": ("I32", [*rows, columns // 8]), "scales": ("F16", groups)}
    if quantization:
        return {"weight": ("U8", [*rows, columns // 2]), "scales": ("U8", [*rows, columns // 32])}
    return {"weight": (dtype, shape)}
