"""Print what `status` has found, in the same form for both platforms."""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from worker import terminal
from worker.deploy import changes, pins
from worker.deploy import variables as endpoint_variables
from worker.deploy.variables import Variables


@dataclass(frozen=True)
class Status:
    platform: str
    name: str
    id: str
    managed: bool  # Whether llm-worker created the endpoint, or took it over.
    state: str
    workers: dict[str, int]  # How many are `running`, and the `min` and `max` of autoscaling.
    hardware: str
    usd_per_hour: float | None  # For one running worker.
    price_date: str | None  # "live", or the month of the table.
    image: str | None
    url: str | None
    variables: Variables
    can_roll_back: bool = False
    adapters: dict[str, str] = field(default_factory=dict)  # Those that no variable lists.
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        shown = changes.shown_variables(self.variables)
        listed = endpoint_variables.adapters(self.variables) or ()
        return dataclasses.asdict(self) | {
            "model": endpoint_variables.value_of(shown, "model"),
            "commits": pins.commits(self.variables),
            "adapters": {one.name: one.path for one in listed} | self.adapters,
            "variables": shown,
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make a parser that has the endpoint's name into that of `status`."""
    (name,) = (action for action in parser._actions if action.dest == "name")
    name.nargs, name.required, name.help = "?", False, "an endpoint; default: list them all"
    parser.add_argument("--json", action="store_true", help="print JSON")


def price(usd_per_hour: float | None, date: str | None) -> str:
    if usd_per_hour is None:
        return "not known"
    return f"${usd_per_hour:.2f} an hour" + ("" if date == "live" else f" (as of {date})")


def show_one(status: Status, *, as_json: bool) -> None:
    found = status.as_json()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    each = " for each running worker" if status.usd_per_hour else ""
    rows = [
        ("Endpoint", status.name + (f" ({status.id})" if status.platform == "runpod" else "")),
        ("State", status.state),
        ("Workers", _workers(status)),
        ("Hardware", status.hardware),
        ("Price", price(status.usd_per_hour, status.price_date) + each),
        ("Image", status.image),
        ("URL", status.url),
        ("Model", found["model"]),
        *(("Adapter", f"{name}: {path}") for name, path in found["adapters"].items()),
        *(("Commit", f"{name}: {commit}") for name, commit in found["commits"].items()),
        *(("Variable", f"{name}={value}") for name, value in sorted(found["variables"].items())),
        ("Rollback", "possible" if status.can_roll_back else "no previous version"),
        *(("Note", note) for note in status.notes),
    ]
    print(terminal.columns([row for row in rows if row[1]]))  # A table would break the URL.


def show_all(statuses: Sequence[Status], also_billed: Sequence[str], *, as_json: bool) -> None:
    """List endpoints. `also_billed` describes what else `deploy` has made that costs money."""
    if as_json:
        listed = [status.as_json() for status in statuses]
        print(json.dumps({"endpoints": listed, "also_billed": also_billed}, indent=2))
        return
    rows = [
        (
            one.platform,
            one.name + ("" if one.managed else "*"),
            one.state,
            _workers(one),
            one.hardware,
            "?" if one.usd_per_hour is None else f"{one.usd_per_hour:.2f}",
        )
        for one in statuses
    ]
    if rows:
        terminal.table(rows, ("Platform", "Name", "State", "Workers", "Hardware", "$/h each"))
    lines = [f"Also billed: {text}." for text in also_billed]
    lines += ["* Not made by llm-worker."] if not all(one.managed for one in statuses) else []
    for line in lines if rows else ["There are no endpoints.", *lines]:
        print(line)


def _workers(status: Status) -> str:
    counts = status.workers
    limits = f" ({counts['min']} to {counts['max']})" if "max" in counts else ""
    return f"{counts['running']}{limits}"
