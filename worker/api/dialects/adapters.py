"""The `/adapters` routes of SageMaker and LMI."""

import asyncio
import re
from typing import Any

from worker import ignored
from worker.api import failures, limits, routes
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError, excerpt

# LMI's paths may start with /models/NAME. The name is ignored, since we serve one model.
_PATH = re.compile(r"(?:/models/.+?)?/adapters(?:/(?P<name>.*?)(?P<update>/update)?)?", re.DOTALL)
_PAGE = 100


async def manage(gateway: Gateway, exchange: Exchange) -> None:
    """List, describe, register, update or delete adapters, by the method and the path.

    SageMaker calls these routes to register the adapter of an inference component.
    """
    if not gateway.settings.allow_adapter_routes:
        raise failures.not_found("/adapters is off; set ALLOW_ADAPTER_ROUTES=1.")
    found = _PATH.fullmatch(exchange.path)
    name = found["name"] if found else None
    if name and name not in gateway.served.adapters:
        raise failures.not_found(f"No adapter is named {excerpt(name)}.")
    given = exchange.query | await limits.read(exchange.body or b"{}", gateway.settings)
    match found and (exchange.method, bool(name), bool(found["update"])):
        case ("GET", False, False):
            await exchange.reply(_page(list((await _loaded_adapters(gateway)).values()), given))
        case ("GET", True, False):
            await exchange.reply((await _loaded_adapters(gateway))[name])
        case ("POST", False, False):
            name = await _register(gateway, given)
            await exchange.reply({"status": f"Adapter {name} registered"})
        case ("POST", True, True):
            await _update(gateway, exchange, str(name), given)
        case ("DELETE", True, False):
            async with gateway.own_call("POST", "/v1/unload_lora_adapter", {"lora_name": name}):
                served = gateway.served
                served.adapters = [other for other in served.adapters if other != name]
                served.training.defaults.pop(str(name), None)
                served.adapter_folders.pop(str(name), None)
            await exchange.reply({"status": f"Adapter {name} unregistered"})
        case _:
            raise failures.not_found(
                "Served: GET and POST /adapters, GET and DELETE /adapters/NAME, and "
                "POST /adapters/NAME/update."
            )


async def _register(gateway: Gateway, given: dict[str, Any]) -> str:
    """Check the adapter, load it into vLLM, and return its name."""
    served = gateway.served
    name, source = given.get("name"), given.get("src")
    if not (name and isinstance(name, str) and source and isinstance(source, str)):
        raise RequestError("POST /adapters needs `name` and `src`.")
    if name in (*served.names, served.base_name):
        raise RequestError(f"{name!r} is the model's own name.", param="name")
    if len(source) > 4096 or not source.isprintable():
        raise RequestError(f"src must be a folder, not {excerpt(source)}.", param="src")
    _report_others(given, "name", "src")
    checked = await asyncio.to_thread(served.check_adapter, source)
    folder, defaults = checked or (source, {})
    body = {"lora_name": name, "lora_path": folder}
    async with gateway.own_call("POST", "/v1/load_lora_adapter", body):
        served.adapters = [*(other for other in served.adapters if other != name), name]
        served.training.defaults[name] = defaults
        served.adapter_sources[name] = source
        if checked:
            served.adapter_folders[name] = folder
    return name


async def _update(gateway: Gateway, exchange: Exchange, name: str, given: dict[str, Any]) -> None:
    """Answer a request to update an adapter with success, but change nothing.

    In LMI an update sets `pin` and `preload`, but here vLLM decides which adapters stay on the GPU.
    """
    if given.get("src") not in (None, (await _loaded_adapters(gateway))[name]["src"]):
        raise RequestError("To change src, delete the adapter and register it anew.", param="src")
    _report_others(given, "src")
    await exchange.reply({"status": f"Adapter {name} updated"})


def _report_others(given: dict[str, Any], *used: str) -> None:
    # SageMaker sends `pin` and `preload` when it registers an adapter, so STRICT_REQUESTS must not
    # refuse them.
    ignored.current().strict &= not given.keys() <= {*used, "pin", "preload"}
    for key in given:
        if key not in used:
            ignored.report(key, "has no effect; vLLM decides which adapters stay loaded.")


async def _loaded_adapters(gateway: Gateway) -> dict[str | None, dict[str, Any]]:
    """Return LMI's description of each loaded adapter, by name."""
    served = gateway.served
    models = (await gateway.json("GET", routes.MODELS))["data"]
    sources = {model["id"]: model["root"] for model in models} | served.adapter_sources
    return {
        name: {"name": name, "src": sources.get(name), "pin": False} for name in served.adapters
    }


def _page(adapters: list[dict[str, Any]], given: dict[str, Any]) -> dict[str, Any]:
    numbers = [str(given.get("next_page_token", 0)), str(given.get("limit", _PAGE))]
    if not all(re.fullmatch(r"[0-9]{1,9}", number) for number in numbers):
        raise RequestError("limit and next_page_token must be whole numbers.")
    start, count = map(int, numbers)
    end = start + (count or _PAGE)
    following = {"nextPageToken": str(end)} if end < len(adapters) else {}
    return {"adapters": adapters[start:end]} | following
