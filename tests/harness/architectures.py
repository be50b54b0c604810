"""Tiny models of popular architectures, with random weights and a real tokenizer."""

import shutil

from tests.harness import models

VOCABULARY = 49216
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_HEAD = {"head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NO_KV = {"num_key_value_heads": None}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 1}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}

TEXT = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {},
    "Qwen2ForCausalLM": {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": _HEAD,
    "Gemma2ForCausalLM": _HEAD,
    "Gemma3ForCausalLM": _HEAD,
    "Phi3ForCausalLM": {},
    "GraniteForCausalLM": {},
    "CohereForCausalLM": {},
    "Glm4ForCausalLM": _HEAD,
    "GPT2LMHeadModel": _NO_KV,
    "GPTNeoXForCausalLM": _NO_KV,
    "OPTForCausalLM": _NO_KV | {"ffn_dim": 128},
    "MixtralForCausalLM": _LOCAL_EXPERTS,
    "Qwen2MoeForCausalLM": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "Qwen3MoeForCausalLM": _EXPERTS | _HEAD,
    "GptOssForCausalLM": _LOCAL_EXPERTS | _HEAD,
    "DeepseekV3ForCausalLM": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 64,
    },
    "BertModel": _NO_KV,
    "XLMRobertaForSequenceClassification": _NO_KV | {"num_labels": 3},
}
RARE = {
    "BloomForCausalLM": _NO_KV | {"max_position_embeddings": None},
    "BertForMaskedLM": _NO_KV,
}
VISION = {
    "Gemma3ForConditionalGeneration": {
        "text_config": _TEXT | _HEAD,
        "vision_config": _TOWER | {"num_attention_heads": 1, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": _TEXT | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 128},
    },
    "Qwen3VLForConditionalGeneration": {
        "text_config": _TEXT | _HEAD | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 128, "deepstack_visual_indexes": [0]},
    },
    "Idefics3ForConditionalGeneration": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"num_attention_heads": 1},
        "pad_token_id": 2,
    },
}


def build(folder, architecture="LlamaForCausalLM", shard_size="1GB", **changes):
    import torch
    import transformers

    values = (VISION.get(architecture) or _TEXT | (TEXT | RARE)[architecture]) | changes
    loader = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = loader(loader.config_class(**{k: v for k, v in values.items() if v is not None}))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(".bias"):  # They start as zeros, and would change nothing.
                weight.normal_(std=0.1)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(models.snapshot() / name, folder / name)
    return folder
