"""Print the report of `verify`, as a table or as JSON."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, TextIO

from worker import terminal
from worker.errors import excerpt
from worker.verify.findings import Finding


def rows(model: str, findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [{"model": model} | dataclasses.asdict(one) for one in findings]


def show(report: dict[str, Any], verdict: str, file: TextIO, *, as_json: bool) -> None:
    """Print the report. `verdict` is its last line, unless it holds an error."""
    if as_json:
        print(json.dumps(report, indent=2), file=file, flush=True)
        return
    several = len({one["model"] for one in report["probes"]}) > 1

    def name(one: dict[str, Any]) -> str:
        return f"{one['model']}: {one['probe']}" if several else one["probe"]

    table: list[tuple[str, ...]] = [
        (
            name(one),
            ("warning" if one["first_difference"] else "ok") if one["ok"] else "DIFFERS",
            _number(one["difference"], ".2g"),
            one["first_difference"],
            one["cause"],
        )
        for one in report["probes"]
    ]
    if table:
        header = ("Probe", "Result", "Difference", "First difference", "Likely cause")
        width = 5 if any(row[3] for row in table) else 3
        terminal.table([row[:width] for row in table], header[:width], file=file)
    if examples := report.get("examples"):
        table = [
            (
                name(one),
                *(_number(one[key], ".2f") for key in ("loss", "base_loss")),
                *(excerpt(one[key], 60) for key in ("answer", "expected")),
            )
            for one in examples
        ]
        terminal.table(table, ("Example", "Loss", "Base's loss", "Answer", "Expected"), file=file)
    if error := report.get("error"):
        verdict = f"Not verified: {error['cause']} {error['remedy']}".strip()
    print("\n".join([*report["notes"], verdict]), file=file, flush=True)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
