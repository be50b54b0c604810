"""The endpoint's variables: those that the user gives, and the few that `deploy` adds."""

import argparse
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from worker import extra_models, log, terminal
from worker.config import aliases, table, values
from worker.config.sources import read_text
from worker.deploy.command import DeployError
from worker.errors import SettingsError
from worker.settings import Settings

Variables = dict[str, str]
_FILES_IN_THE_CONTAINER = ("VLLM_CONFIG_FILE", "SM_VLLM_CONFIG")
_REFERENCE = re.compile(r"\{\{\s*RUNPOD_SECRET_\S+?\s*\}\}")
_UNEXPANDED = re.compile(r"\$\{[^}\n]{1,100}\}+|\A\$[A-Z_][A-Z0-9_]{1,100}\Z")
# A word that marks a secret anywhere in a name, unless the name's end says what else it holds.
_SECRET_WORD = re.compile(
    r"(?i)(\A|_)(TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|API_?KEYS?|KEY|CREDENTIALS?|AUTH|DSN|PAT)"
    r"(?![a-z])(?!\w*_(IDS?|PATH|FILE|DIR|URI|URL)\Z)"
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|rpa_|sk-|ghp_)[A-Za-z0-9_-]{30}|(?i:\bauthorization\s*[=:]|[?&](token|sig\w*)=)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, text = parser.add_argument, "a setting; NAME alone takes the value from this shell"
    add("-e", "--env", action="append", default=[], metavar="NAME=VALUE", help=text)
    text = "settings, one NAME=VALUE a line"
    add("--env-file", type=Path, action="append", metavar="FILE", help=text)


def read(options: argparse.Namespace) -> Variables:
    """Read the endpoint file's variables, each --env-file and then -e. A later one wins.

    The secrets among them are registered for masking. See also `missing`.
    """
    variables: Variables = {}
    if file := getattr(options, "endpoint_file", None):
        named = {name: os.environ.get(name, "").strip() for name in file.variables}
        variables = {k: v for k, v in named.items() if v}
        variables |= {k: v for k, v in file.variables.items() if v is not None}
    # Callers of earlier releases give one path.
    paths = options.env_file if isinstance(options.env_file, list) else [options.env_file]
    for path in filter(None, paths):
        variables = overlaid(variables, dict(_from_file(Path(path))))
    variables = overlaid(variables, dict(_from_flags(options.env)))
    for name, value in variables.items():
        if (has_secret_name(name) or (file and name in file.secrets)) and not is_reference(value):
            log.hide(values.clean(value))
    return variables


def missing(options: argparse.Namespace, given: Variables) -> list[str]:
    """Return the variables that the endpoint file takes from the shell, and the shell lacks."""
    file = getattr(options, "endpoint_file", None)
    return sorted(overlaid(file.variables if file else {}, given).keys() - given.keys())


def overlaid(weaker: Mapping[str, str], stronger: Variables) -> Variables:
    """Merge two sets of variables. A stronger one also replaces the other names of its setting."""
    settings = set(filter(None, map(setting_of, stronger)))
    return {k: v for k, v in weaker.items() if setting_of(k) not in settings} | stronger


def setting_of(name: str) -> str | None:
    """Return the setting that a variable sets, such as `model` for HF_MODEL_ID, or None."""
    bare = re.sub("^(SM_VLLM_|OPTION_)", "", name)
    if bare == "LORA_ADAPTERS":
        return "lora_modules"
    is_option = bare.lower() in table.load().options or bare.lower() in Settings.model_fields
    if bare.isupper() and is_option and name not in aliases.NOT_READ_BARE:
        return bare.lower()
    return aliases.RENAMED.get(bare)


def without(variables: Variables, *settings: str) -> Variables:
    """Return the variables that set none of these settings."""
    return {name: value for name, value in variables.items() if setting_of(name) not in settings}


def value_of(variables: Mapping[str, str], setting: str) -> str | None:
    """Return the value that the variables give a setting, under any of its names."""
    found = (values.clean(v) for name, v in variables.items() if setting_of(name) == setting)
    return next(filter(None, found), None)


def adapters(variables: Variables) -> tuple[values.LoraModule, ...] | None:
    """Return the adapters that the variables list, or None if the list cannot be parsed here."""
    listing = {name: v for name, v in variables.items() if setting_of(name) == "lora_modules"}
    try:
        return Settings(environ=listing).lora_modules if listing else ()
    except SettingsError:
        return None


def extras(variables: Variables) -> list[Settings]:
    """Return the settings of the variables' EXTRA_MODELS, as far as they can be parsed here."""
    try:
        listing = value_of(variables, "extra_models")
        return extra_models.of(Settings(environ={"EXTRA_MODELS": listing})) if listing else []
    except SettingsError:
        return []


def _from_flags(entries: Sequence[str]) -> Iterator[tuple[str, str]]:
    for number, entry in enumerate(entries, 1):
        name, equals, value = entry.partition("=")
        name = name.strip()
        if not is_name(name) or not (equals or name in os.environ):
            # The entry is not quoted, because it may be a token whose name was left out.
            raise DeployError(
                f"-e number {number} is not NAME=value with a valid name, nor the name of a "
                "variable of this shell."
            )
        if has_secret_name(name) and _UNEXPANDED.fullmatch(value):
            raise DeployError(f"The shell did not expand the value of {name}. Write `-e {name}`.")
        value = value if equals else os.environ[name]
        yield name, value if is_template(name) else value.strip()


def _from_file(path: Path) -> Iterator[tuple[str, str]]:
    from dotenv.parser import parse_stream  # `dotenv_values` would skip a bad line.

    for entry in parse_stream(io.StringIO(read_text(path, "--env-file"), newline=None)):
        name, value, text = entry.key, entry.value, entry.original.string
        blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
        where = f"Line {entry.original.line + blank_lines} of {path}"
        if entry.error or (name and (value is None or not is_name(name))):
            raise DeployError(f"{where} is not NAME=value.")
        if not name or value is None:
            continue
        written = text.partition("=")[2].lstrip().rstrip("\n")
        if is_template(name) and value and written[0] not in "'\"" and written != value:
            raise DeployError(
                f"{where}: {name} ends in a space or a `#` comment, which may be part of the "
                "template. Put the template in quotes."
            )
        if not is_template(name) and unexpanded(value) and written[0] != "'":
            raise DeployError(
                f"{where}: {name} refers to a variable, which is not expanded. Remove the line and "
                f"give `-e {name}`, or put the value in single quotes to send it as it is."
            )
        yield name, value


def unexpanded(text: str) -> str | None:
    """Return a reference to a shell's variable in the text, such as `${HOME}`, or None."""
    found = _UNEXPANDED.search(text)
    return found and found[0]


def is_name(name: str) -> bool:
    return re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]{0,1023}", name) is not None


def is_template(name: str) -> bool:
    return name.endswith("CHAT_TEMPLATE")


def is_reference(value: str) -> bool:
    """Whether the value only refers to a secret in RunPod's store."""
    return _REFERENCE.fullmatch(value) is not None


def validated(variables: Variables) -> Settings:
    """Parse the variables as the container will, and print the warnings.

    A config file that the variables name is not read, because it exists only in the container.
    """
    given = {name: v for name, v in variables.items() if name not in _FILES_IN_THE_CONTAINER}
    settings = Settings(environ=given)
    for one in (settings, *extra_models.of(settings)):
        for warning in one.warnings:
            terminal.say(f"Warning: {warning}")
    return settings


def has_no_config_file(variables: Variables) -> bool:
    """Whether the variables name no config file.

    `deploy` adds settings only then, because an added variable would override the file's value.
    """
    return not variables.keys() & _FILES_IN_THE_CONTAINER


def with_served_name(
    variables: Variables, settings: Settings, endpoint: str, before: Variables | None
) -> Variables:
    """Add the endpoint's name to SERVED_MODEL_NAME. Clients such as LiteLLM send it as `model`.

    `before` holds the variables of the endpoint that is being updated, and is None for a new one.
    """
    origin = settings.origins.get("served_model_name")
    names = [*filter(None, settings.served_names)]
    if not names and before is not None and "SERVED_MODEL_NAME" not in before:
        # Existing callers may send the name of the model in the image. That name is unknown here,
        # and setting the variable would replace it.
        return variables
    others = (name for one in extra_models.of(settings) for name in one.served_model_name)
    taken = endpoint in (*names, *others, *(module.name for module in settings.lora_modules))
    if taken or not has_no_config_file(variables) or (origin and origin not in variables):
        return variables
    rest = {name: value for name, value in variables.items() if name != origin}
    return rest | {"SERVED_MODEL_NAME": json.dumps([*names, endpoint])}


def with_reasoning_parser(
    variables: Variables, settings: Settings, before: Variables | None
) -> Variables:
    """Add REASONING_PARSER=auto, which separates the model's reasoning from its answer.

    An existing endpoint, whose variables are `before`, gets the variable only if it already had it,
    so that an update does not change the format of its answers.
    """
    wanted = before is None or before.get("REASONING_PARSER") == "auto"
    given = "REASONING_PARSER" in variables or "reasoning_parser" in settings.origins
    if wanted and not given and has_no_config_file(variables):
        return variables | {"REASONING_PARSER": "auto"}
    return variables


def has_secret_name(name: str) -> bool:
    if log.SECRET_NAME.search(name):
        return True
    is_known = setting_of(name) or name in table.load().variables or name.startswith("HF_HUB_")
    return bool(_SECRET_WORD.search(name)) and not is_known


def is_secret(name: str, value: str) -> bool:
    """Whether a variable has a secret's name, or holds one as VLLM_EXTRA_ARGS or a URL can."""
    return bool(value) and (has_secret_name(name) or _masked(name, value) != value)


def masked(variables: Variables) -> Variables:
    return {name: _masked(name, value) for name, value in variables.items()}


def _masked(name: str, value: str) -> str:
    holds_one = _SECRET_VALUE.search(value) and not is_template(name)
    return log.MASK if has_secret_name(name) or holds_one else log.mask(value)
