"""Read the sizes in a model's config.json under one set of names.

In transformers each model family has its own key names and defaults. This module lists those that
affect a size.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

_OTHER_NAMES = {
    "num_hidden_layers": "decoder_layers n_layer n_layers num_layers",
    "num_attention_heads": "decoder_attention_heads n_head n_heads",
    "num_key_value_heads": """n_head_kv num_kv_heads n_kv_heads multi_query_group_num
        num_attention_groups""",
    "hidden_size": "n_embd d_model dim n_embed",
    "intermediate_size": "n_inner ffn_hidden_size decoder_ffn_dim ffn_dim hidden_dim",
    "head_dim": "attention_head_dim kv_channels",
    "vocab_size": "padded_vocab_size",
    "num_experts": "n_routed_experts num_local_experts moe_num_experts",
    "layer_types": "layers_block_type",
}
_LLAMA = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
# The default values of each model type. They are needed because a config that is nested in another
# is often saved without them.
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window": 4096},
    "gemma": _GEMMA,
    "gemma2": _GEMMA2 | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA2
    | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "gemma4_text": _GEMMA2 | {"sliding_window_pattern": 6, "global_head_dim": 512},
    "gpt_oss": {"sliding_window_pattern": 2, "sliding_window": 128, "head_dim": 64},
    "cohere2": {"sliding_window_pattern": 4},
    "olmo3": {"sliding_window_pattern": 4},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"full_attention_interval": 4},
    "llama4_text": {"attention_chunk_size": 8192},
}
_LENGTHS = """max_position_embeddings n_positions max_seq_len seq_length max_target_positions
    max_sequence_length max_seq_length seq_len""".split()
_MAX_LAYERS, _MAX_SIZE = 10_000, 2**31
_ROPE_THAT_DOES_NOT_EXTEND = ("su", "longrope", "llama3", "yarn", "deepseek_yarn")


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config, with standard key names and defaults."""
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(inner := config.get(name), dict):
            return text_config(inner)
    found = dict(config)
    for name, others in _OTHER_NAMES.items():
        for other in others.split():
            if found.get(name) is None and config.get(other) is not None:
                found[name] = config[other]
    # transformers saves the head sizes of Gemma 4's full-attention layers in `per_layer_config`.
    for own in _mapping(config.get("per_layer_config")).values():
        found["global_head_dim"] = own.get("head_dim")
        found["num_global_key_value_heads"] = own.get("num_key_value_heads")
    for name, value in _mapping(config.get("linear_attn_config")).items():
        found[f"linear_{name}"] = value
    return {**_DEFAULTS.get(str(config.get("model_type")), {}), **found}


class Shape:
    """A model's sizes. `shape[key]` is 0 if the config lacks the key or has no plausible number."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.text = text = text_config(config)
        self.family = str(text.get("model_type", ""))
        self.layers = self["num_hidden_layers"] or len(text.get("layer_types") or ())
        self.heads = self["num_attention_heads"]
        self.hidden = self["hidden_size"]
        self.vocabulary = self["vocab_size"]
        self.head_size = self["head_dim"] or self.hidden // max(self.heads, 1)
        one_for_all = text.get("multi_query") and not text.get("new_decoder_architecture")
        self.kv_heads = 1 if one_for_all else self["num_key_value_heads"] or self.heads
        self.tied = bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings")))
        self.quantization = _mapping(
            config.get("quantization_config")
            or text.get("quantization_config")
            or config.get("compression_config")
        )
        self._rope = _mapping(text.get("rope_parameters") or text.get("rope_scaling"))
        self._rope_type = self._rope.get("rope_type") or self._rope.get("type")

    def __getitem__(self, name: str) -> int:
        value = self.text.get(name)
        # Some configs list one value for each layer.
        values = value if isinstance(value, list) else [value]
        limit = _MAX_LAYERS if name == "num_hidden_layers" else _MAX_SIZE
        plausible = (int(n) for n in values if isinstance(n, int | float) and 0 < n < limit)
        return max(plausible, default=0)

    @property
    def max_length(self) -> int:
        """The context length that vLLM chooses for the model when there is enough memory."""
        if self._rope_type in ("su", "longrope") and self["original_max_position_embeddings"]:
            return self["original_max_position_embeddings"]
        return min(self.length_limit or 2048, 2**31)

    @property
    def length_limit(self) -> int:
        """The longest context that vLLM accepts; 0 if it accepts any."""
        lengths = filter(None, (self[name] for name in _LENGTHS))
        length = self["model_max_length"] or min(lengths, default=0)
        if self._rope_type in _ROPE_THAT_DOES_NOT_EXTEND or "gemma3" in self.family:
            return length
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return int(length * float(self._rope.get("factor") or 1))  # It may be saved as text.
        return length

    @property
    def generates(self) -> bool:
        """False for an encoder such as BERT, which keeps no KV cache."""
        return "bert" not in self.family and self.family not in ("mpnet", "new", "gte", "electra")


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
