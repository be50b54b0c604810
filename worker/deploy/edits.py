"""Work out an endpoint's next variables: all of them for `deploy`, the named ones for `update`."""

import argparse
import json
import os
from dataclasses import dataclass, replace

from worker import terminal
from worker.deploy import variables as endpoint_variables
from worker.deploy.command import DeployError
from worker.deploy.variables import Variables, setting_of, value_of, without
from worker.errors import did_you_mean

_HARDWARE_FLAGS = ("gpu", "gpu_count", "instance_type")
_GPU_SPLIT = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


@dataclass(frozen=True)
class Edit:
    variables: Variables  # All of the endpoint's next variables, so far.
    # What an `update` names: variables, their settings, and flags by their argparse `dest`. None
    # for `deploy`, which describes the whole endpoint.
    named: frozenset[str] | None = None
    variables_named: bool = True

    @property
    def is_update(self) -> bool:
        return self.named is not None

    @property
    def moves(self) -> bool:
        """Whether the model or the hardware may change, so that what depends on both may too."""
        return self.touches("model", "extra_models", "model_data", "concurrency", *_HARDWARE_FLAGS)

    def touches(self, *names: str) -> bool:
        return self.named is None or not self.named.isdisjoint(names)

    def with_variables(self, variables: Variables) -> "Edit":
        return replace(self, variables=variables)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make a parser that has the flags of `deploy` into that of `update`."""
    for flag in parser._actions:
        flag.required = flag.required and not flag.option_strings
        flag.help = (flag.help or "").partition("; default: ")[0]
        flag.help = "default: as it is" if flag.help.startswith("default: ") else flag.help
        flag.help = "the same as --diff" if flag.dest == "dry_run" else flag.help
    text = "remove this variable"
    parser.add_argument("--unset", action="append", default=[], metavar="NAME", help=text)


def for_deploy(options: argparse.Namespace, given: Variables, live: Variables | None) -> Edit:
    """Return the `given` variables, and the `live` value of each secret that the shell lacks."""
    kept = {}
    for name in endpoint_variables.missing(options, given):
        if name not in (live or {}):
            raise DeployError(f"Set {name} in this shell: {options.endpoint_file.path} names it.")
        terminal.say(f"{name} is not set in this shell, so the endpoint keeps its value.")
        kept[name] = (live or {})[name]
    return Edit(given | kept)


def for_update(options: argparse.Namespace, live: Variables) -> Edit:
    """Return the `live` variables with -e and --unset applied, less those that this outdates."""
    given = endpoint_variables.read(options)
    if both := given.keys() & options.unset:
        raise DeployError(f"{min(both)} is both set and unset.")
    variables = live
    for name in options.unset:
        if not endpoint_variables.is_name(name):
            raise DeployError("--unset takes only a variable's name.")
        rest = without(variables, setting_of(name) or "")
        rest.pop(name, None)
        if rest == variables:
            terminal.say(f"Warning: the endpoint has no variable {name}.{did_you_mean(name, live)}")
        variables = rest
    variables = endpoint_variables.overlaid(variables, given)
    names = {*given, *options.unset}
    named = names | set(filter(None, map(setting_of, names)))
    flags = vars(options).items()
    named |= {flag for flag, value in flags if value not in (None, []) and value is not False}

    def changes(setting: str) -> bool:
        return value_of(live, setting) != value_of(variables, setting)

    outdated = {f"{one}_revision" for one in ("base_model", "tokenizer") if changes(one)}
    if changes("model"):
        outdated.add("revision")
        outdated |= {f"{k}_revision" for k in ("base_model", "tokenizer") if not value_of(live, k)}
        if live.get("SERVED_MODEL_NAME") == json.dumps([value_of(live, "model"), options.name]):
            outdated.add("served_model_name")
    if named.intersection(_HARDWARE_FLAGS):
        outdated.update(_GPU_SPLIT)
    return Edit(without(variables, *outdated - named), frozenset(named), bool(names))


def require_model(
    options: argparse.Namespace, variables: Variables, live: Variables | None
) -> None:
    """Refuse an endpoint that would have no model, where that is probably an oversight."""
    if options.baked_model or getattr(options, "model_data", None) or _names_model(variables):
        return
    remedy = "If the image holds the model, add --baked-model."
    if live and _names_model(live):
        raise DeployError(
            f"{options.name} would have no model. `deploy` replaces all variables; to change only "
            f"some, use `llm-worker update`. {remedy}"
        )
    in_shell = [name for name, value in os.environ.items() if value and setting_of(name) == "model"]
    if in_shell and live is None:
        raise DeployError(
            f"The endpoint would have no model: it does not get this shell's variables. Add "
            f"`-e {in_shell[0]}`. {remedy}"
        )


def _names_model(variables: Variables) -> bool:
    """Whether the variables name a model, or something that may name one."""
    arguments = variables.get("VLLM_EXTRA_ARGS", "").split()
    in_arguments = arguments and (
        not arguments[0].startswith("-")
        or any(word.partition("=")[0] in ("--model", "--model-id") for word in arguments)
    )
    has_file = not endpoint_variables.has_no_config_file(variables)
    elsewhere = has_file or in_arguments or value_of(variables, "model_dir")
    return bool(value_of(variables, "model") or elsewhere)
