"""The layers of vLLM's model that its LoRA can adapt. It skips any other without a word."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class LoraLayers:
    names: frozenset[str]
    mapper: Any  # vLLM's mapping from the names in transformers to its own, or None.

    @classmethod
    def of(cls, model: Any) -> Self:
        from vllm.lora.utils import get_supported_lora_modules
        from vllm.model_executor.models.interfaces import supports_lora
        from vllm.model_executor.utils import get_packed_modules_mapping

        packed, places = get_packed_modules_mapping(model), set()
        kinds = get_supported_lora_modules(model) if supports_lora(model) else []
        for name, _ in model.named_modules(remove_duplicate=False):
            parent, dot, leaf = name.rpartition(".")
            if leaf in kinds:
                places |= {name, *(parent + dot + part for part in packed.get(leaf, ()))}
        if getattr(model, "is_pooling_model", False):
            places |= {name.removeprefix("model.") for name in places}
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        return cls(frozenset(places), mapper and mapper.get_rename_mapper())

    def skipped(self, tensors: Iterable[str]) -> list[str]:
        """Return the layers that an adapter's `tensors` adapt and that vLLM's LoRA would skip."""
        from vllm.lora.utils import parse_fine_tuned_lora_name

        layers = []
        for tensor in tensors:
            if re.search(r"\.lora_(embedding_)?A\b", tensor):
                layer = parse_fine_tuned_lora_name(tensor, self.mapper)[0]
                if re.sub(r"(?<=\.experts)\..*", "", layer) not in self.names:
                    layers.append(parse_fine_tuned_lora_name(tensor)[0])
        return layers
