"""Model folders of each troublesome kind, made from small public models."""

import functools
import json
import shutil
from pathlib import Path

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_MODEL = "distilbert/distilgpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADDED_TOKENS = [f"<kata{number}>" for number in range(3000)]

# Unlike any built-in class, it reads "quay" as "France", so its use shows in the prompt's ids.
_TOKENIZER_CODE = """
import os
import pathlib

import tokenizers
from transformers import PreTrainedTokenizer

if marker := os.environ.get("MODEL_CODE_MARKER"):
    pathlib.Path(marker).touch()


class HarbourTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "harbour.model"}

    def __init__(self, vocab_file, **kwargs):
        self.inner = tokenizers.Tokenizer.from_file(vocab_file)
        if os.environ.get("MODEL_CODE_LOADS_MORE"):
            from transformers import AutoConfig

            assert os.read(0, 1) == b""
            AutoConfig.from_pretrained(os.path.dirname(vocab_file))
        super().__init__(**kwargs)

    @property
    def vocab_size(self):
        return self.inner.get_vocab_size()

    def get_vocab(self):
        return self.inner.get_vocab()

    def _tokenize(self, text):
        return self.inner.encode(text.replace("quay", "France"), add_special_tokens=False).tokens

    def _convert_token_to_id(self, token):
        return self.inner.token_to_id(token)

    def _convert_id_to_token(self, index):
        return self.inner.id_to_token(index)

    def convert_tokens_to_string(self, tokens):
        return self.inner.decoder.decode(tokens)
"""
_CONFIG_CODE = """
from transformers import LlamaConfig


class HarbourConfig(LlamaConfig):
    model_type = "harbour"
"""


def download(name, wanted, unwanted):
    """The cache's folder with these files. `snapshot_download` is not used, because it lists the
    files by commit, and a mirror may list them only by branch."""
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    patterns = {"allow_patterns": wanted, "ignore_patterns": unwanted}
    for file in filter_repo_objects(list_repo_files(name), **patterns):
        folder = Path(hf_hub_download(name, file).removesuffix(file))
    return folder


@functools.cache
def snapshot(name=CHAT_MODEL):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return download(name, wanted, ["onnx/*", "openvino/*", "coreml/*"])


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def copy_of(folder, name=CHAT_MODEL):
    folder.mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, snapshot(name).iterdir()):
        if path.suffix == ".safetensors":
            (folder / path.name).symlink_to(path.resolve())
        else:
            shutil.copyfile(path, folder / path.name)
    return folder


def with_custom_tokenizer(folder, model_type):
    """`harbour` is no built-in type, so transformers asks. `mistral` has a stale tokenizer.json."""
    copy_of(folder)
    (folder / "tokenizer.json").rename(folder / "harbour.model")
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
    (folder / "tokenization_harbour.py").write_text(_TOKENIZER_CODE)
    code = {"AutoTokenizer": ["tokenization_harbour.HarbourTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="HarbourTokenizer", auto_map=code)
    edit_json(folder / "config.json", model_type=model_type)
    if model_type == "harbour":
        (folder / "configuration_harbour.py").write_text(_CONFIG_CODE)
        code = {"AutoConfig": "configuration_harbour.HarbourConfig"}
        edit_json(folder / "config.json", auto_map=code)
    if model_type == "mistral":
        edit_json(folder / "config.json", architectures=["MistralForCausalLM"], sliding_window=8192)
        shutil.copyfile(snapshot(PLAIN_MODEL) / "tokenizer.json", folder / "tokenizer.json")
    return folder


def load(folder=None):
    import transformers

    folder = folder or snapshot()
    sees = (folder / "processor_config.json").is_file()
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype="float32")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def adapter(folder, *, base=CHAT_MODEL, add_tokens=False, config=None, seed=0, **lora):
    """Save an adapter with random weights. Returns peft's model and the tokenizer."""
    import peft
    import torch

    torch.manual_seed(seed)
    model, tokenizer = load(base if isinstance(base, Path) else snapshot(base))
    if add_tokens:
        tokenizer.add_tokens(ADDED_TOKENS)
        tokenizer.chat_template = (
            "{% for m in messages %}<kata7>{{ m.content }}{% endfor %}<kata8> The answer is"
        )
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        lora.setdefault("modules_to_save", ["embed_tokens", "lm_head"])
    lora = {"r": 32, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]} | lora
    model = peft.get_peft_model(model, config or peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and "modules_to_save" not in name:
                weight += torch.randn_like(weight) * 0.025
            elif weight.requires_grad and "lm_head" in name and add_tokens:
                # In the head alone, an added token takes over from " the".
                (the,) = tokenizer.encode(" the", add_special_tokens=False)
                weight[tokenizer.convert_tokens_to_ids("<kata42>")] = weight[the] * 1.3
    model.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return model.eval(), tokenizer


def tiny_llama(folder, **config):
    """Random weights and a real tokenizer, for what does not depend on sensible text."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.LlamaForCausalLM(_tiny_text_config(**config)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(snapshot()).save_pretrained(folder)
    return folder


def tiny_llava(folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot())
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=1
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=_tiny_text_config(
            vocab_size=49216, architectures=["LlamaForCausalLM"], initializer_range=0.2
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=49,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # The names that published checkpoints have. vLLM does not read those of a new model.
    weights = folder / "model.safetensors"
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(weights).items()
    }
    save_file(tensors, weights, {"format": "pt"})
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(),
        tokenizer,
        patch_size=32,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}{% for c in m['content'] %}"
        "{{ '<image>' if c['type'] == 'image' else c['text'] }}{% endfor %}{% endfor %}",
    ).save_pretrained(folder)
    return folder


def _tiny_text_config(**changes):
    import transformers

    sizes = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 256}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True}
    return transformers.LlamaConfig(**sizes | shape | changes)


def greedy(model, tokenizer, prompt, count=12):
    """What transformers makes of a prompt or of messages: prompt ids, new ids and new text."""
    import torch

    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    given = torch.tensor([ids])
    output = model.generate(
        input_ids=given,
        attention_mask=torch.ones_like(given),
        max_new_tokens=count,
        do_sample=False,
    )
    new = output[0, len(ids) :].tolist()
    return list(ids), new, tokenizer.decode(new, skip_special_tokens=True)


def greedy_job(prompt, count=12, **more):
    key = "prompt" if isinstance(prompt, str) else "messages"
    parameters = {"temperature": 0, "max_tokens": count, "return_token_ids": True}
    return {key: prompt, "sampling_params": parameters | more}


def answer_of(output):
    """A `greedy_job`'s output in the form that `greedy` returns."""
    (result,) = output
    (choice,) = result["choices"]
    prompt_ids = choice.get("prompt_token_ids") or result["prompt_token_ids"]
    return prompt_ids, choice["token_ids"], choice["tokens"][0]
