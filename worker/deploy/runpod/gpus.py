"""Choose an endpoint's GPUs. RunPod rents pools, and a pool mixes cards of unequal memory."""

import argparse
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from worker import terminal
from worker.deploy import live_prices, overview, preflight
from worker.deploy.command import DeployError
from worker.deploy.runpod.api import GPUS, Api, Json
from worker.sizing import cards, prices, ranking, rentals
from worker.sizing.rentals import Option

# A dry run uses this list in place of RunPod's catalogue, whose format it has.
KNOWN_CARDS = [{"id": id, "pool": card.pool} for card in cards.CARDS for id in card.gpu_ids]


@dataclass(frozen=True)
class Choice:
    request: Json  # The endpoint's `gpu` field: `pools`, `excludedTypes` and `count`.
    fit: Option | None  # How the model fits on the smallest chosen card, if that is known.


def read_catalogue(api: Api | None, cuda: str, count: int) -> list[Json]:
    """Return RunPod's catalogue, with the stock for workers of `count` GPUs.

    A dry run and `plan` have no `api`. They ask once if there is a key, and else get KNOWN_CARDS.
    """
    query = {"include": "AVAILABILITY", "product": "SERVERLESS", "count": count}
    query |= {"minCudaVersion": cuda} if cuda else {}
    if api:
        return api.listed(GPUS, **query)
    if os.environ.get("RUNPOD_API_KEY"):
        try:
            return Api(retries=0).listed(GPUS, **query)
        except DeployError as error:
            terminal.say(f"Warning: today's prices and stock are not known. {error}")
    return KNOWN_CARDS


def choose(
    options: argparse.Namespace,
    sized: Sequence[Option] | None,
    catalogue: list[Json],
    present: Json | None,
    data_center: str | None,
    stock: Callable[[int], list[Json]] | None = None,
    *,
    moves: bool = True,
) -> Choice:
    """Choose the GPUs: those of --gpu, else the endpoint's own, else the best that are in stock.

    `sized` says how the model fits on each machine, and is None if the model could not be read.
    `present` is the `gpu` field of the existing endpoint. If the model does not fit there, the
    endpoint `moves`, or this function raises. `stock(n)` returns the catalogue for workers of n
    GPUs. A volume ties the endpoint to the stock of its `data_center`.
    """
    catalogue = [card for card in catalogue if card["pool"]]
    if options.gpu:
        groups = [_named(name, catalogue) for names in options.gpu for name in names.split(",")]
        count = options.gpu_count or (None if sized else (present or {}).get("count", 1))
        return _among(groups, count, sized, catalogue)
    if present:
        count, left_out = options.gpu_count or present["count"], present.get("excludedTypes") or []
        ids = _in_pools(present["pools"], catalogue) - {*left_out}
        fits = [one for one in sized or () if one.count == count and ids & {*one.gpu_ids}]
        if not (too_small := [one for one in fits if not one.fits]):
            request = {"pools": present["pools"], "excludedTypes": left_out, "count": count}
            return Choice(request, _first(fits, present["pools"]))
        if not moves:
            raise DeployError(
                f"The model would not fit safely on {too_small[0].label}: {too_small[0].reason}. "
                "Add --gpu; `llm-worker plan` shows the choices."
            )
        terminal.say("The model does not fit on the endpoint's GPUs, so it gets others.")
    if not sized:
        raise DeployError("Give --gpu: without the model's files no GPU can be chosen.")
    rentals.smallest(sized)  # Raises if the model fits on no machine.
    return _best(sized, catalogue, data_center, stock or (lambda count: catalogue))


def label(gpu: Json) -> str:
    """Name an endpoint's `gpu` field for the user."""
    left_out = sorted(gpu.get("excludedTypes") or ())
    without = f" without {', '.join(left_out)}" if left_out else ""
    return f"{gpu['count']} x {' or '.join(gpu['pools'])}{without}"


def price(gpu: Json, catalogue: list[Json]) -> tuple[float | None, str | None]:
    """Return the dollars an hour for a worker in the first pool, and the date of that price."""
    live = live_prices.of_runpod(catalogue)
    if not (each := (live or prices.TABLE).get(gpu["pools"][0])):
        return None, None
    return round(each * gpu["count"], 4), "live" if live else prices.DATES["runpod"]


def describe(choice: Choice, catalogue: list[Json]) -> str:
    """Name the chosen GPUs for the user, with their prices and their room for requests."""
    request, text = choice.request, label(choice.request)
    first, date = price(request, catalogue)
    if first:
        text += f"; a running worker costs {overview.price(first, date)}"
        others = [price(request | {"pools": [pool]}, catalogue)[0] for pool in request["pools"]]
        if (highest := max(filter(None, others))) > first:
            text += f", or up to ${highest:.2f} in a later pool"
    return text + preflight.room(choice.fit)


def _best(
    sized: Sequence[Option],
    catalogue: list[Json],
    data_center: str | None,
    stock: Callable[[int], list[Json]],
) -> Choice:
    """Choose the best pool that is in stock, and further pools for when it is sold out."""
    pool_of = {card["id"]: card["pool"] for card in catalogue}

    def is_offered(option: Option, cards: list[Json]) -> bool:
        return any(
            card["id"] in option.gpu_ids
            and option.count <= (card.get("maxCount") or {}).get("secure", option.count)
            for card in cards
        )

    def is_free(option: Option) -> bool:
        cards = stock(option.count)
        return is_offered(option, [card for card in cards if _is_in_stock(card, data_center)])

    if not (offered := [one for one in ranking.ranked(sized) if is_offered(one, catalogue)]):
        raise DeployError("RunPod's catalogue has none of the GPUs that the model fits on.")
    if not (from_free := list(itertools.dropwhile(lambda one: not is_free(one), offered))):
        terminal.say("Warning: RunPod has no fitting GPU free now, so the first start may wait.")
    elif from_free[0].label != offered[0].label:
        terminal.say(f"The first choice, {offered[0].label}, is sold out.")
    best = (from_free or offered)[0]
    # The cards of the best pool that rank before the best card may come back into stock.
    passed_over = [one for one in offered if one.pool == best.pool and one not in from_free]
    chosen = ranking.with_fallbacks([best, *passed_over, *(from_free or offered)[1:]])
    wanted = [id for option in chosen for id in option.gpu_ids if id in pool_of]
    return Choice(_request(wanted, best.count, catalogue), best)


def _request(wanted: list[str], count: int | None, catalogue: list[Json]) -> Json:
    """Return the `gpu` field for these cards. Their order gives that of the pools."""
    pool_of = {card["id"]: card["pool"] for card in catalogue}
    pools = list(dict.fromkeys(pool_of[id] for id in wanted))
    left_out = sorted(_in_pools(pools, catalogue) - {*wanted})
    return {"pools": pools, "excludedTypes": left_out, "count": count}


def _first(fits: list[Option], pools: list[str]) -> Option | None:
    """Return how the model fits on the smallest card of the first pool."""
    return next((one for one in fits if one.pool == pools[0]), fits[0] if fits else None)


def _among(
    groups: list[set[str]], count: int | None, sized: Sequence[Option] | None, catalogue: list[Json]
) -> Choice:
    """Choose those cards of the groups that the model fits on. Raises if a group has none.

    A group is the set of GPU ids that one name in --gpu, or one pool, stands for.
    """
    wanted, fit = set().union(*groups), None
    if sized:
        counted = [option for option in sized if count in (None, option.count)]
        by_group = [[one for one in counted if group & {*one.gpu_ids}] for group in groups]
        if not all(by_group):
            raise DeployError("The size of that --gpu is not known here; add --skip-model-check.")
        count = max(preflight.require_fit(found, "--gpu").count for found in by_group)
        fits = [o for o in counted if o.fits and o.count == count and wanted & {*o.gpu_ids}]
        wanted, fit = wanted & {id for option in fits for id in option.gpu_ids}, fits[0]
    in_order = [id for group in groups for id in sorted(group & wanted)]
    return Choice(_request(in_order, count, catalogue), fit)


def _named(name: str, catalogue: list[Json]) -> set[str]:
    """Return the GPU ids that `name` stands for. It may be a pool, a GPU id or a card's name."""
    name = name.strip()
    ids = {card["id"] for card in catalogue if name == card["id"] or name.upper() == card["pool"]}
    if not ids and not re.fullmatch(r"[A-Z]+_\d+\w*", name):
        known = {id for card in cards.named(name) for id in card.gpu_ids}
        ids = known & {card["id"] for card in catalogue}
    if not ids:
        pools = ", ".join(dict.fromkeys(card["pool"] for card in catalogue))
        raise DeployError(f"RunPod has no serverless {name}. Its pools are {pools}.")
    return ids


def _in_pools(pools: list[str], catalogue: list[Json]) -> set[str]:
    return {card["id"] for card in catalogue if card["pool"] in pools}


def _is_in_stock(card: Json, data_center: str | None) -> bool:
    if "availability" not in card or not data_center:
        return card.get("availability") != "NONE"
    places = card.get("dataCenters") or ()
    return any(one["id"] == data_center and one["availability"] != "NONE" for one in places)
