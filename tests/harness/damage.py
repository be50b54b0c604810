"""Do to a saved model or adapter what training and copying really do."""

import json
import shutil

from tests.harness.models import edit_json


def weights_file(folder):
    return next(folder.glob("*model.safetensors"))


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and gives those to save."""
    from safetensors.torch import load_file, save_file

    path = weights_file(folder)
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    path.unlink()
    save_file(tensors, path, {"format": "pt"})
    return folder


def rename(folder, new_name):
    """A new name of None takes the tensor out."""
    return edit_tensors(folder, lambda old: {new_name(k): old[k] for k in old if new_name(k)})


def remove(folder, part):
    return rename(folder, lambda name: None if part in name else name)


def add(folder, name, *shape):
    import torch

    return edit_tensors(folder, lambda old: old | {name: torch.ones(shape)})


def configure(folder, **changes):
    edit_json(next(folder.glob("adapter_config.json"), folder / "config.json"), **changes)
    return folder


def as_pickle(folder, change=dict, **options):
    import torch
    from safetensors.torch import load_file

    path = weights_file(folder)
    name = "adapter_model.bin" if path.name.startswith("adapter") else "pytorch_model.bin"
    torch.save(change(load_file(path)), folder / name, **options)
    path.unlink()
    return folder


def copy(source, folder):
    return shutil.copytree(source, folder)


def contents(folder):
    return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir()}


def with_wrong_end(folder):
    """Every config names <|endoftext|>, while the template ends turns with <|im_end|>."""
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    for path in folder.glob("*token*_*.json"):
        edit_json(path, eos_token="<|endoftext|>")
    return folder


def closing_prompts(folder):
    """The tokenizer as it was set up for training: a start and an end token around every text."""
    from tokenizers import Tokenizer, processors

    end = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(token, tokenizer.token_to_id(token)) for token in ("<|im_start|>", end)]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"<|im_start|> $A {end}", special_tokens=special
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, add_eos_token=True)
    return folder


# The chat model's template, written with line breaks in its text, and then pasted from JSON.
ESCAPED_TEMPLATE = json.dumps("""<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{% for m in messages %}<|im_start|>{{ m["role"] }}
{{ m["content"] }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}""")[1:-1]
