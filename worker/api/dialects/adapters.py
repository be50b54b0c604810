"""SageMaker's `/adapters` routes."""

import asyncio
from typing import Any

from worker.api import limits
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError


async def manage(gateway: Gateway, exchange: Exchange) -> None:
    """SageMaker registers an inference component's adapter here."""
    served = gateway.served
    if not gateway.settings.allow_adapter_routes:
        raise RequestError("/adapters is off; set ALLOW_ADAPTER_ROUTES=1.", 404, "NotFoundError")
    defaults: dict[str, Any] = {}
    if exchange.method == "DELETE":
        name = exchange.path.removeprefix("/adapters/")
        if name not in served.adapters:
            raise RequestError(f"No adapter is named {name!r}.", 404, "NotFoundError")
        path, body = "/v1/unload_lora_adapter", {"lora_name": name}
    else:
        given = exchange.query | limits.parse(exchange.body or b"{}", gateway.settings)
        name, source = given.get("name", ""), given.get("src", "")
        if exchange.path != "/adapters" or not all(
            v and isinstance(v, str) for v in (name, source)
        ):
            raise RequestError("POST /adapters needs `name` and `src`.")
        if name in (*served.names, served.base_name):
            raise RequestError(f"{name!r} is the model's own name.", param="name")
        checked = await asyncio.to_thread(served.check_adapter, source)
        source, defaults = checked or (source, {})
        path, body = "/v1/load_lora_adapter", {"lora_name": name, "lora_path": source}
    async with gateway.own_call("POST", path, body):
        served.adapters = [other for other in served.adapters if other != name]
        served.adapters += [name] if exchange.method == "POST" else []
        served.training.defaults[name] = defaults
    done = "registered" if exchange.method == "POST" else "unregistered"
    await exchange.reply({"status": f"Adapter {name} {done}"})
