"""Send the probes of a training record or of `verify` through a running worker's gateway."""

import asyncio
from typing import Any

from worker.api.gateway import Gateway
from worker.api.on_demand import Key
from worker.verify.replay import Target


def target_for(gateway: Gateway, loop: asyncio.AbstractEventLoop, name: str) -> Target:
    """Return the way for a thread to send probes to the model or adapter `name`."""
    served = gateway.served

    def post(route: str, body: dict[str, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(gateway.json("POST", route, body), loop).result()

    is_beside = isinstance(name, Key) or name in served.adapters
    return Target(
        post,
        name,
        served.max_model_len,
        base=served.names[0] if is_beside else served.base_name,
        # With this option, asking for a prompt's log-probabilities ends vLLM's engine.
        scores_prompts=not gateway.settings.engine.get("kv_sharing_fast_prefill"),
    )
