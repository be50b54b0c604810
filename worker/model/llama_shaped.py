"""Convert architectures that are Llama under another name, and their adapters, to plain Llama.

The converted copy is kept in the cache, and none of the model's code runs. To add an architecture,
give it a row in `ARCHITECTURES`.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.errors import ModelError
from worker.log import logger
from worker.model import dropped
from worker.settings import Settings
from worker.storage import files
from worker.storage.source import Source
from worker.weights import adapter, model_json, repair, weight_files

Config = Mapping[str, Any]

_FORMAT = 1  # Part of the cache key. Increase it when the conversion changes.
_HEAD = re.compile(r"(.*\.)?lm_head(\.(modules_to_save|original_module)(\.\w+)?)?\.weight")
# The keys of adapter_config.json that name layers.
_LAYER_KEYS = "target_modules exclude_modules modules_to_save rank_pattern alpha_pattern".split()
# With these values of `init_lora_weights`, peft changes the base model's matrix when it loads the
# adapter. It would change the three parts of a split matrix differently than the fused one.
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq", re.IGNORECASE)


@dataclass(frozen=True)
class Differences:
    """How an architecture differs from Llama."""

    # Maps a fused layer to the Llama layers that are stacked in its rows, all of the same size.
    fused: Mapping[str, Sequence[str]]
    normalises_head: Callable[[Config], bool] = lambda _: False
    # Returns why a model of this architecture cannot be converted, or None if it can.
    obstacle: Callable[[Config], str | None] = lambda _: None


def _alibi(config: Config) -> str | None:
    """Return why a Baichuan model of 13B cannot be converted to Llama, or None for one of 7B.

    The 13B models use ALiBi instead of RoPE. They have the same class name as the 7B models and
    their config does not mention ALiBi, so other keys have to tell them apart.
    """
    is_13b = "max_position_embeddings" not in config or config.get("hidden_size") == 5120
    return "uses ALiBi, as every Baichuan of 13B does" if is_13b else None


_W_PACK = {"W_pack": ("q_proj", "k_proj", "v_proj")}
ARCHITECTURES = {
    "BaiChuanForCausalLM": Differences(_W_PACK, obstacle=_alibi),
    # This is Baichuan 2, which normalises its head. Some copies of Baichuan 1 use the same name,
    # and are recognised by their 64,000 tokens.
    "BaichuanForCausalLM": Differences(
        _W_PACK, normalises_head=lambda config: config.get("vocab_size") != 64000, obstacle=_alibi
    ),
}


def convert(settings: Settings, base: Source, adapters: Sequence[Source]) -> bool:
    """Point `base` and `adapters` at Llama copies if the base model is in `ARCHITECTURES`.

    Returns whether it is.
    """
    config = base.json("config.json")
    name = next((one for one in config.get("architectures") or () if one in ARCHITECTURES), None)
    if not name or settings.engine.get("hf_config_path"):
        return False
    differences = ARCHITECTURES[name]
    if obstacle := differences.obstacle(config):
        raise dropped.refusal(base.name, name, f"Nor is it a Llama: it {obstacle}.")
    if quantization := model_json.quantization_of(config):
        raise ModelError(
            f"{base.name} is served by rewriting its {name} as a Llama, which its quantized "
            f"weights ({quantization}) do not allow.",
            "Use the unquantized model. QUANTIZATION=fp8 shrinks that as it loads.",
        )
    normalises = differences.normalises_head(config)

    def rewrite(source: Source, weights: list[str], file: str, content: Config) -> None:
        key, contents = (_FORMAT, name, normalises), {file: json.dumps(content, indent=2).encode()}
        as_llama = functools.partial(_as_llama, fused=differences.fused, normalises=normalises)
        repair.apply(settings, source, weights, key=key, contents=contents, convert=as_llama)

    logger.info("Serving the %s of %s as a Llama.", name, base.name)
    llama = {key: value for key, value in config.items() if key != "auto_map"}
    llama |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    rewrite(base, weight_files.weight_names(base, settings), "config.json", llama)
    for source in adapters:
        own = _adapter_config(source, differences.fused)
        rewrite(source, files.adapter_weights(source.listing), "adapter_config.json", own)
    return True


def _as_llama(
    tensors: dict[str, Any], fused: Mapping[str, Sequence[str]], *, normalises: bool
) -> dict[str, Any]:
    """Split the fused layers and normalise the head, in a model's tensors or an adapter's."""
    import torch

    result = {}
    for name, tensor in tensors.items():
        if layer := next((one for one in fused if f".{one}." in name), None):
            parts = fused[layer]
            # Each layer that is split off gets the same LoRA A matrix. Every other tensor has one
            # row per output, and is split by rows.
            pieces = [tensor] * len(parts) if ".lora_A." in name else tensor.chunk(len(parts))
            for part, piece in zip(parts, pieces, strict=False):
                result[name.replace(f".{layer}.", f".{part}.")] = piece
        elif normalises and _HEAD.fullmatch(name):
            # The result stays in float32, so that it is rounded only once, to the served dtype.
            result[name] = torch.nn.functional.normalize(tensor.detach().float())
        elif not name.endswith("rotary_emb.inv_freq"):
            result[name] = tensor
    return result


def _adapter_config(source: Source, fused: Mapping[str, Sequence[str]]) -> Config:
    """Return the adapter's config with each fused layer replaced by its parts."""
    config = adapter.config_of(source)
    method, init = config.get("peft_type", "LORA"), str(config.get("init_lora_weights"))
    for layer, parts in fused.items():
        can_be_split = method == "LORA" and not _CHANGES_THE_BASE.match(init)
        if not can_be_split and layer in json.dumps(config.get("target_modules")):
            raise ModelError(
                f"The adapter {source.name} ({init if method == 'LORA' else method}) cannot be "
                f"split like the {layer} that it adapts.",
                "Merge it with peft's merge_and_unload, and serve the merged model.",
            )
        for key in _LAYER_KEYS:
            if config.get(key):
                config[key] = _with_parts(config[key], layer, parts)
    return config


def _with_parts(names: Any, layer: str, parts: Sequence[str]) -> Any:
    """Replace `layer` by its `parts` in `names`: a regular expression, a list or a dict's keys."""
    if isinstance(names, str):
        return names.replace(layer, f"(?:{'|'.join(parts)})")
    # Training scripts often list Llama's layer names too. Those matched nothing during training, so
    # they are dropped.
    kept = [name for name in names if name.rpartition(".")[2] not in parts]
    old_names = {name.replace(layer, part): name for name in kept for part in parts}
    if isinstance(names, dict):
        return {new: names[old] for new, old in old_names.items()}
    return list(old_names)
