"""`llm-worker plan`: say which GPUs to rent and at what price, without downloading any weights."""

import argparse
import dataclasses
import functools
import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from worker import log, terminal
from worker.deploy import live_prices
from worker.deploy.command import DeployError
from worker.deploy.runpod import api_requests, gpus
from worker.deploy.runpod.api import Json
from worker.errors import StartupError, gib
from worker.log import logger, mask
from worker.settings import Settings
from worker.sizing import ranking, rentals
from worker.sizing.rentals import Option

_TITLES = {"runpod": "RunPod", "sagemaker": "SageMaker", None: "Your own machine"}
_BEST_FEW = 5
_IMAGES_CUDA = max(api_requests.MIN_CUDA.values())
_Stock = Callable[[int], list[Json]]  # Returns RunPod's catalogue for workers of that many GPUs.


def main(options: argparse.Namespace, flags: Sequence[str]) -> NoReturn:
    log.configure()
    concurrency, show_all = vars(options).get("concurrency"), vars(options).get("all")
    try:
        settings = Settings(flags)
        logger.setLevel(settings.log_level if "log_level" in settings.origins else "WARNING")
        for warning in settings.warnings:
            logger.warning("%s", warning)
        stock = functools.cache(functools.partial(gpus.read_catalogue, None, _IMAGES_CUDA))
        live = {
            **live_prices.of_runpod(stock(1)),
            **live_prices.of_sagemaker(vars(options).get("region")),
        }
        found = rentals.options(
            settings,
            gpu=options.gpu,
            count=options.gpu_count,
            context=options.context,
            concurrency=concurrency,
            prices=live,
        )
    except StartupError as error:
        if options.json:
            problem = {"cause": mask(error.cause), "remedy": error.remedy}
            print(json.dumps({"options": [], "error": problem}, indent=2))
        sys.exit(f"Cannot plan: {mask(str(error))}")
    offers = {platform: [one for one in found if one.platform == platform] for platform in _TITLES}
    offers = {platform: offered for platform, offered in offers.items() if offered}
    choices = {key: _choose(offered, options, stock) for key, offered in offers.items()}
    if options.json:
        listed = [_as_json(one, offers[one.platform], choices[one.platform]) for one in found]
        report = {"model": settings.model, "concurrency": concurrency or rentals.CONCURRENCY}
        print(json.dumps(report | {"options": listed}, indent=2))
        sys.exit(0)
    print(f"{settings.model}: {gib(found[0].disk_bytes)} on disk")
    if most := max(option.extra_models_bytes for option in found):
        _wrapped(f"That includes EXTRA_MODELS, which take up to {gib(most)} of the first GPU.")
    tokens = max(option.request_tokens for option in found)
    _wrapped(
        f"Ranked by price, for {concurrency or rentals.CONCURRENCY} requests of {tokens:,} tokens "
        "at once (--concurrency)."
    )
    for platform, offered in offers.items():
        print(f"\n{_TITLES[platform]}{_price_note(offered)}")
        _show(offered, choices[platform], every=bool(options.gpu or show_all))
    if any(choices.values()):
        print("\n* is what `deploy` chooses for a new endpoint, and + a fallback for it.")
    sys.exit(0)


def _choose(offered: Sequence[Option], options: argparse.Namespace, stock: _Stock) -> list[Option]:
    """Return what `deploy` would take of one platform's machines, and then its fallbacks."""
    platform, best_first = offered[0].platform, ranking.ranked(offered)
    if not (platform and best_first):
        return []
    if options.gpu:
        return [min(best_first, key=lambda option: option.count)]
    if platform == "sagemaker" or stock(1) is gpus.KNOWN_CARDS:
        return ranking.with_fallbacks(best_first)
    try:
        choice = gpus.choose(options, offered, stock(1), None, None, stock)
    except DeployError as error:
        terminal.say(str(error))
        return []
    assert choice.fit
    gpu = choice.request
    return [choice.fit] + [
        option
        for option in best_first
        if option is not choice.fit
        and (option.count == gpu["count"] and option.pool in gpu["pools"])
        and {*option.gpu_ids} - {*gpu["excludedTypes"]}
    ]


def _as_json(option: Option, offered: Sequence[Option], chosen: list[Option]) -> dict[str, object]:
    best_first = ranking.ranked(offered)
    return dataclasses.asdict(option) | {
        "rank": best_first.index(option) + 1 if option.fits else None,
        "chosen": option in chosen[:1],
        "fallback": option in chosen[1:],
    }


def _price_note(offered: Sequence[Option]) -> str:
    if not (date := next(filter(None, (option.price_date for option in offered)), None)):
        return ""
    where = " in us-east-1" if offered[0].platform == "sagemaker" else ""
    return ", at today's prices" if date == "live" else f", at the prices of {date}{where}"


def _show(offered: Sequence[Option], chosen: list[Option], every: bool) -> None:
    """Print the best few machines of a platform, or `every` one that the model fits on."""
    if not (rows := ranking.ranked(offered)):
        _wrapped(f"No safe fit, even on {offered[-1].label}: {offered[-1].reason}.")
        return
    if not every:  # Show a pool or an instance type once: as it is chosen, or else at its best.
        once = {option.rented_as: option for option in reversed([*chosen, *rows])}
        rows = [option for option in rows if once[option.rented_as] is option]
        rows = [one for place, one in enumerate(rows) if place < _BEST_FEW or one in chosen]
    cells = [
        (
            f"{'*' if one in chosen[:1] else '+' if one in chosen else ' '} {one.rented_as}",
            f"{one.count} x {one.gpu}",
            f"{one.usd_per_hour:.2f}" if one.usd_per_hour else "?",
            f"{one.requests_at_once:,}",
            f"{one.longest_context:,}",
        )
        for one in rows
    ]
    terminal.table(cells, ("  Rent", "GPUs", "$/hour", "At once", "Longest context"))
    if not any(option.has_room for option in rows):
        _wrapped("None has room for that many requests; plan for fewer, and run more workers.")
    needs: dict[str, list[Option]] = {}
    for option in (one for one in rows if one.variables):
        needs.setdefault(" ".join(map("=".join, option.variables.items())), []).append(option)
    for variables, options in needs.items():
        names = ", ".join(dict.fromkeys(f"{one.count} x {one.gpu}" for one in options))
        _wrapped(f"{'Set' if len(options) == len(rows) else f'On {names}, set'} {variables}")
    below = offered[: offered.index((chosen or rows)[0])]
    if smaller := next((one for one in reversed(below) if not one.has_room), None):
        reason = smaller.reason or f"it has room for {smaller.requests_at_once} requests"
        _wrapped(f"The next smaller, {smaller.label}: {reason}.")


def _wrapped(text: str) -> None:
    """Print a paragraph. On a terminal it is broken between words, and never inside a variable."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else len(text)
    breaks: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    print(textwrap.fill(text, width, subsequent_indent="  ", **breaks))
