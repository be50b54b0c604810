"""Choose an endpoint's GPUs. RunPod rents pools, and a pool mixes cards of unequal memory."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from worker import terminal
from worker.deploy import preflight
from worker.deploy.command import DeployError
from worker.deploy.runpod.api import Json
from worker.sizing import cards, rentals
from worker.sizing.rentals import Option

# A dry run uses this list in place of RunPod's catalogue, whose format it has.
KNOWN_CARDS = [{"id": id, "pool": card.pool} for card in cards.CARDS for id in card.gpu_ids]


@dataclass(frozen=True)
class Choice:
    request: Json  # The endpoint's `gpu` field: `pools`, `excludedTypes` and `count`.
    fit: Option | None  # How the model fits on the smallest chosen card, if that is known.


def choose(
    options: argparse.Namespace,
    sized: Sequence[Option] | None,
    catalogue: list[Json],
    present: Json | None,
    data_center: str | None,
) -> Choice:
    """Choose the GPUs: those of --gpu, else the endpoint's own, else the smallest pool that fits.

    `sized` says how the model fits on each machine, and is None if the model could not be read.
    `present` is the `gpu` field of the existing endpoint, which is kept only if the model fits.
    Pools in stock are preferred, in `data_center` if a volume ties the endpoint to one.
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
        if all(one.fits for one in fits):
            request = {"pools": present["pools"], "excludedTypes": left_out, "count": count}
            return Choice(request, fits[0] if fits else None)
        terminal.say("The model does not fit on the endpoint's GPUs, so it gets others.")
    if not sized:
        raise DeployError("Give --gpu: without the model's files no GPU can be chosen.")
    rentals.smallest(sized)  # Raises if the model fits on no machine.
    pool_of = {card["id"]: card["pool"] for card in catalogue}
    in_stock = {card["id"] for card in catalogue if _is_in_stock(card, data_center)}
    for ids in (in_stock, {*pool_of}):
        for option in sized:
            if option.fits and (found := sorted(ids & {*option.gpu_ids})):
                pool = _in_pools([pool_of[found[0]]], catalogue)
                return _among([pool], option.count, sized, catalogue)
        terminal.say("Warning: RunPod has no fitting GPU free now, so the first start may wait.")
    raise DeployError("RunPod's catalogue has none of the GPUs that the model fits on.")


def describe(choice: Choice, catalogue: list[Json]) -> str:
    """Name the chosen GPUs for the user, with their highest price if RunPod lists one."""
    count, pools = choice.request["count"], choice.request["pools"]
    text = f"{count} x {' or '.join(pools)}"
    if left_out := choice.request["excludedTypes"]:
        text += f" without {', '.join(left_out)}"
    prices = [
        card.get("price", {}).get("serverless") for card in catalogue if card["pool"] in pools
    ]
    if price := max(filter(None, prices), default=None):
        text += f"; a running worker costs up to ${price * count:.2f} an hour"
    return text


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
    pools = list(dict.fromkeys(card["pool"] for card in catalogue if card["id"] in wanted))
    left_out = sorted(_in_pools(pools, catalogue) - wanted)
    return Choice({"pools": pools, "excludedTypes": left_out, "count": count}, fit)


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
