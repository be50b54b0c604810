"""Put adapters into a running engine, and take them out again.

vLLM's own routes for this keep a lock for every name for ever, and never free an adapter's memory.
"""

import asyncio
from pathlib import Path
from typing import Any

from worker.errors import ModelError, excerpt
from worker.vllm_glue import patches

_POLL_SECONDS = 0.01


class LoraTable:
    """The adapters that were loaded on demand. A request names one by its `key`."""

    def __init__(self, app_state: Any) -> None:
        self._client, self._models = app_state.engine_client, app_state.openai_serving_models
        self._names: dict[str, str] = {}  # The name that answers give as `model`, by key.

        def with_callers_name(_: str, model_name: Any) -> Any:
            def name(lora_request: Any = None) -> str:
                own: str = model_name(self._models, lora_request)
                return self._names.get(own, own)

            return name

        patches.apply(patches.ADAPTER_NAMES, with_callers_name, app_state)
        for stats in getattr(self._client.logger_manager, "stat_loggers", ()):
            if type(stats).__name__ == "PrometheusStatLogger":
                patches.apply(patches.ADAPTER_GAUGE, lambda *_: None, stats)

    async def add(self, key: str, name: str, folder: Path) -> Any:
        """Load an adapter, and return the handle for `remove`. `key` must never have been used.

        vLLM puts the key into the hashes of its prefix cache, so no other adapter reads its blocks.
        """
        from vllm.lora.request import LoRARequest

        lora = LoRARequest(key, self._models.lora_id_counter.inc(1), str(folder))
        try:
            await self._client.add_lora(lora)
        except Exception as error:  # The engine's errors all arrive as `Exception`.
            if self._client.errored:
                raise
            reason = str(error).removeprefix("Call to add_lora method failed: ")
            raise ModelError(
                f"vLLM cannot load the adapter {name}: {excerpt(reason, 400)}"
            ) from None
        self._models.lora_requests[key], self._names[key] = lora, name
        return lora

    async def remove(self, lora: Any) -> None:
        """Free an adapter's memory, once the engine has dropped its cancelled requests.

        A request that the engine still ran would make it read the adapter's folder again.
        """
        self._models.lora_requests.pop(lora.lora_name, None)
        self._names.pop(lora.lora_name, None)
        states = self._client.output_processor.request_states
        while any(state.lora_request == lora for state in states.values()):
            await asyncio.sleep(_POLL_SECONDS)
        await self._client.remove_lora(lora.lora_int_id)
