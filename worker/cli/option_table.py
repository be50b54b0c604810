"""Write the installed vLLM's option table: `python -m worker.cli.option_table [PATH]`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from worker.config import table
from worker.host import environment
from worker.vllm_glue import registry, vllm_config

# Our kind of value for each of vLLM's argparse converters, by the converter's name. An option with
# any other converter takes text, which vLLM then validates itself.
_KINDS = {
    "int": "integer",
    "float": "number",
    "human_readable_int": "size",
    "human_readable_int_or_auto": "size_or_auto",
    "loads": "json",
    "_parse_type": "json",
    "parse_dataclass": "json",
    "union_dict_and_str": "json_or_text",
}


def survey() -> dict[str, Any]:
    """Return the installed vLLM's options and registered names, in the format of table.json."""
    environment.use_no_gpu()
    options = {}
    for action in vllm_config.serve_parser()._actions:
        long = [flag for flag in action.option_strings if flag.startswith("--")]
        if long and long[0] != "--help":
            options[long[0][2:].replace("-", "_")] = _describe(action, long[0])
    return {
        "versions": table.versions(),
        "options": dict(sorted(options.items())),
        "names": {key: sorted(set(names)) for key, names in registry.registered_names().items()},
    }


def _describe(action: argparse.Action, flag: str) -> dict[str, Any]:
    spec: dict[str, Any] = {"kind": _kind(action)}
    choices = [str(choice) for choice in action.choices or () if choice is not None]
    if choices and "cpu" not in choices:  # The devices on offer differ by machine.
        spec["choices"] = choices
    negations = (f"--no-{flag[2:]}", flag.replace("--enable-", "--disable-", 1))
    if spellings := [other for other in action.option_strings if other not in (flag, *negations)]:
        spec["spellings"] = spellings
    return spec


def _kind(action: argparse.Action) -> str:
    if isinstance(action, argparse.BooleanOptionalAction):
        return "boolean"
    if action.nargs == 0:
        return "switch"
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    if action.nargs in ("+", "*") or isinstance(action.nargs, int):
        return "items"
    convert: Any = action.type
    if getattr(convert, "__name__", "") == "_optional_type":
        convert = convert.__closure__[0].cell_contents
    return _KINDS.get(getattr(convert, "__name__", ""), "text")


def render(data: dict[str, Any]) -> str:
    """Format the table as JSON with one option or one list of names per line, for clear diffs."""
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in entries.items())
        + "\n}"
        for section, entries in data.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main() -> None:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else table.SHIPPED
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    partial.write_text(render(survey()))
    partial.replace(path)


if __name__ == "__main__":
    main()
