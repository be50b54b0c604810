"""Compare an endpoint with what it should become, show the changes, and report the result."""

import argparse
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from worker import log, terminal
from worker.deploy import pins
from worker.deploy import variables as endpoint_variables
from worker.deploy.command import DeployError
from worker.deploy.variables import Variables

# An endpoint as one flat mapping. A key is a kind and a name: ("option", "image"), ("variable",
# "DTYPE"), ("adapter", "sql") or ("tag", "team").
Facts = dict[tuple[str, str], str]
_LONGEST_VALUE = 200


class Change(NamedTuple):
    kind: str
    name: str
    before: str | None  # Both values have their secrets masked.
    after: str | None

    def __str__(self) -> str:
        subject = self.name if self.kind in ("option", "variable") else f"{self.kind} {self.name}"
        before, after = (_shortened(value or "") for value in (self.before, self.after))
        if self.before is None or self.after is None:
            return f"{'+' if self.before is None else '-'} {subject}: {before}{after}"
        return f"~ {subject}: " + ("another value" if before == after else f"{before} -> {after}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--diff", action="store_true", help="only show what would change")
    add("-y", "--yes", action="store_true", help="do not ask before removing something")
    add("--force", action="store_true", help="replace the workers even if nothing has changed")
    add("--json", action="store_true", help="print the changes and the result as JSON")


def facts(options: Mapping[str, object], variables: Variables) -> Facts:
    """Describe an endpoint by its `options`, of which None means absent, and its variables."""
    found = {("option", name): str(value) for name, value in options.items() if value is not None}
    if (adapters := endpoint_variables.adapters(variables)) is not None:
        variables = endpoint_variables.without(variables, "lora_modules")
    for one in adapters or ():
        at = f"@{one.revision}" if one.revision else ""
        found["adapter", one.name] = one.path + at + (" (3D)" if one.is_3d_lora_weight else "")
    return found | {("variable", name): value for name, value in sorted(variables.items())}


def between(before: Facts, after: Facts) -> list[Change]:
    def shown(key: tuple[str, str], value: str | None) -> str | None:
        if value is None or key[0] != "variable":
            return value and log.mask(value)
        return shown_variables({key[1]: value})[key[1]]

    return [
        Change(*key, shown(key, before.get(key)), shown(key, after.get(key)))
        for key in after | before
        if before.get(key) != after.get(key)
    ]


def shown_variables(variables: Variables) -> Variables:
    """Mask the secrets, and the references to stored ones."""
    stored = {name: log.MASK for name, v in variables.items() if endpoint_variables.is_reference(v)}
    return endpoint_variables.masked(variables) | stored


def show(options: argparse.Namespace, changes: Sequence[Change], *, is_new: bool) -> None:
    if is_new and not options.diff:
        return
    heading = f"{options.name} is new:" if is_new else f"Changes to {options.name}:"
    lines = [heading, *(f"  {change}" for change in changes)] if changes else ["Nothing to change."]
    try:
        for line in lines:
            print(log.one_line(line), file=sys.stderr if options.json else sys.stdout, flush=True)
    except BrokenPipeError:  # As in `deploy | head`, which must not end as if it had succeeded.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def confirm(options: argparse.Namespace, changes: Sequence[Change]) -> None:
    """At a terminal, ask before an adapter is removed, or a variable that --unset does not name."""
    kinds = ("adapter",) if hasattr(options, "unset") else ("adapter", "variable")
    removed = [one.name for one in changes if one.after is None and one.kind in kinds]
    removed = [name for name in removed if name != pins.S3_VERSION]
    if not removed or options.yes or not _is_at_a_terminal():
        return
    print(log.one_line(f"Remove {', '.join(removed)}? [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise DeployError("Nothing was changed. `llm-worker update` keeps what it does not name.")


def say_commits(variables: Variables) -> None:
    for name, commit in pins.commits(variables).items():
        terminal.say(f"Pinned {name} to {commit}.")


def print_json(changes: Sequence[Change], *, applied: bool, **about: Any) -> None:
    """Print the result of `deploy`, `update` or `rollback` for --json."""
    listed = [change._asdict() for change in changes]
    print(json.dumps(about | {"changes": listed, "applied": applied}, indent=2), flush=True)


def _is_at_a_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def _shortened(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"{value[:_LONGEST_VALUE]}..."
