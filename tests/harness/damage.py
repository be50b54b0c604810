"""Do to a saved model or adapter what training and copying really do."""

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
