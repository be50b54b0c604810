"""Tiny models with random weights, in the files that the models of 2023 were published in.

Each builder returns a `Reference`, which computes with transformers and peft.
"""

import copy
import json
from typing import Any, NamedTuple

import peft
import torch
import transformers

from tests.harness import old_tokenizers
from tests.harness.models import edit_json
from tests.harness.old_tokenizers import ASSISTANT, USER, write_json

_SHAPE = {
    "hidden_act": "silu",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_NEVER_RUN = "raise SystemExit('The modelling code was run.')\n"


class Reference(NamedTuple):
    model: Any
    encode: Any

    def logits(self, ids):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids])).logits[0]

    def greedy(self, prompt, count=12):
        """The ids of a prompt, given as text or as ids, and of the answer."""
        given = self.encode(prompt) if isinstance(prompt, str) else prompt
        new = []
        while len(new) < count:
            new.append(int(self.logits(given + new)[-1].argmax()))
        return given, new


class _Third(torch.nn.Module):
    """Stands where Llama has a projection, and takes it from `W_pack`."""

    def __init__(self, attention, position):
        super().__init__()
        self.of, self.position = [attention], position  # In a list, so that it is no submodule.

    def forward(self, states):
        return self.of[0].W_pack(states).chunk(3, -1)[self.position]


class _UnitRows(torch.nn.Linear):
    def forward(self, states):
        return states @ (self.weight / self.weight.norm(dim=1, keepdim=True)).T


def _llama(vocab_size):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=vocab_size, initializer_range=0.2, **_SHAPE)
    return transformers.LlamaForCausalLM(config).eval()


def _save(folder, model, *, pickles=True, **config):
    """Two shards and an index, with the rotary buffers that were saved then."""
    from safetensors.torch import save_file

    tensors = dict(model.state_dict())
    for layer in range(_SHAPE["num_hidden_layers"]):
        buffer = model.model.rotary_emb.inv_freq.clone()
        tensors[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = buffer
    stem, suffix = ("pytorch_model", "bin") if pickles else ("model", "safetensors")
    shards = {name: f"{stem}-0000{1 + ('.1.' in name)}-of-00002.{suffix}" for name in tensors}
    for shard in set(shards.values()):
        part = {name: tensor for name, tensor in tensors.items() if shards[name] == shard}
        (torch.save if pickles else save_file)(part, folder / shard)
    write_json(folder / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": shards})
    common = {"vocab_size": model.config.vocab_size, "max_position_embeddings": 8192}
    common |= {"torch_dtype": "float32", "transformers_version": "4.29.2"}
    common |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    write_json(folder / "config.json", _SHAPE | common | llama | config)


def baichuan(folder, *, second=True, pickles=True):
    """Baichuan2-7B-Chat, or else Baichuan-7B."""
    encode = old_tokenizers.baichuan(folder)
    model = _llama(1000)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.W_pack = torch.nn.Linear(128, 3 * 128, bias=False)
        torch.nn.init.normal_(attention.W_pack.weight, std=0.2)
        for position, name in enumerate(("q_proj", "k_proj", "v_proj")):
            setattr(attention, name, _Third(attention, position))
    if second:
        model.lm_head = _UnitRows(128, 1000, bias=False)
        model.lm_head.weight.data *= torch.rand(1000, 1) * 20 + 1
        sampling = {"temperature": 0.3, "top_k": 5, "top_p": 0.85, "do_sample": True}
        roles = {"user_token_id": USER, "assistant_token_id": ASSISTANT, "eos_token_id": 2}
        write_json(folder / "generation_config.json", sampling | roles | {"max_new_tokens": 2048})
    name = "Baichuan" if second else "BaiChuan"
    code = {
        "AutoConfig": f"configuration_baichuan.{name}Config",
        "AutoModelForCausalLM": f"modeling_baichuan.{name}ForCausalLM",
    }
    for module in ("configuration_baichuan", "modeling_baichuan"):
        (folder / f"{module}.py").write_text(_NEVER_RUN)
    config = {"architectures": [f"{name}ForCausalLM"], "model_type": "baichuan", "auto_map": code}
    _save(folder, model, pickles=pickles, max_position_embeddings=4096, **config)
    return Reference(model, encode)


def xgen(folder, code_folder, host):
    """A fine-tune of XGen: it names the tokenizer code of its base, and has spare rows."""
    encode = old_tokenizers.xgen(folder, host)
    code_folder.mkdir()
    (folder / "tokenization_xgen.py").rename(code_folder / "tokenization_xgen.py")
    code = ["Salesforce/xgen-7b-8k-base--tokenization_xgen.XgenTokenizer", None]
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": code})
    _save(folder, model := _llama(2304), eos_token_id=2000)
    return Reference(model, encode)


def llama2(folder):
    folder.mkdir()
    _write_llama_tokenizer(folder)
    _save(folder, model := _llama(1000), pickles=False)
    return Reference(model, None)


def with_new_words(folder, base, base_name, words):
    """An adapter of `llama2` with a larger vocabulary, and so with whole matrices for it."""
    folder.mkdir()
    _write_llama_tokenizer(folder)
    write_json(folder / "added_tokens.json", {word: n for n, word in enumerate(words, 1000)})
    model = copy.deepcopy(base.model)
    model.resize_token_embeddings(1000 + len(words), mean_resizing=False)
    larger = Reference(model, transformers.LlamaTokenizer.from_pretrained(folder).encode)
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    return adapter(folder, larger, base_name, **options)


def _write_llama_tokenizer(folder):
    vocabulary = old_tokenizers.sentencepiece_model(add_dummy_prefix=True, user_defined_symbols=())
    (folder / "tokenizer.model").write_bytes(vocabulary)
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(folder / "special_tokens_map.json", special)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(folder / "tokenizer_config.json", config | special)


def adapter(folder, base, base_name, *, pickles=False, **lora):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"task_type": "CAUSAL_LM", "r": 8, "target_modules": ["W_pack"]} | lora
    )
    model = peft.get_peft_model(copy.deepcopy(base.model), config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder, safe_serialization=not pickles, save_embedding_layers=False)
    saved = json.loads((folder / "adapter_config.json").read_text())
    write_json(folder / "adapter_config.json", saved | {"base_model_name_or_path": str(base_name)})
    return Reference(model, base.encode)
