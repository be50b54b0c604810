"""Pin the model and its adapters to commits, so that all workers serve one version.

A pin is written into the variables that users set themselves, such as MODEL_REVISION, so the images
of earlier releases obey it too. S3 has no commits. There, a digest of the objects' ETags goes into
a variable, which makes new objects a change of the endpoint.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping

from worker import extra_models, terminal
from worker.deploy import variables as endpoint_variables
from worker.deploy.edits import Edit
from worker.deploy.variables import Variables
from worker.errors import ModelError, StartupError
from worker.settings import Settings
from worker.storage import archive, cache, hub_address, hub_client, s3_client
from worker.storage.transfer import Retries

S3_VERSION = "LLM_WORKER_S3_VERSION"
# Each setting that names a repository, with the setting for its revision.
_REVISIONS = {
    "model": "revision",
    "base_model": "base_model_revision",
    "tokenizer": "tokenizer_revision",
}
_COMMIT = re.compile(r"[0-9a-f]{40}")


def of_model(edit: Edit, settings: Settings, base: tuple[str, str] | None) -> Variables:
    """Return the edit's variables with the model, its base and its tokenizer pinned.

    `base` is the name and commit of the base model, if the model is an adapter.
    """
    variables = edit.variables
    names = {setting: getattr(settings, setting) for setting in _REVISIONS}
    names["tokenizer"] = names["tokenizer"] or settings.model
    same_revision = settings.tokenizer_revision in (None, settings.revision)
    if names["tokenizer"] == settings.model and same_revision:  # It follows the model's pin.
        del names["tokenizer"]
        if edit.touches("model", "revision"):
            variables = endpoint_variables.without(variables, "tokenizer", "tokenizer_revision")
    for setting, name in names.items():
        revision = getattr(settings, revision_setting := _REVISIONS[setting])
        named = edit.touches(setting, revision_setting)
        if setting == "base_model" and base and not name:
            named, (name, revision) = named or edit.touches("model"), base
        if not (named and name and (found := _commit(settings, name, revision, setting))):
            continue
        # A revision within the name, as in hf://owner/name@main, would contradict the pin.
        pins = {revision_setting: found[1]} | ({setting: found[0]} if found[0] != name else {})
        if all(_is_set_by_variable(one, settings, variables) for one in pins):
            variables = variables | {settings.variable(one): pin for one, pin in pins.items()}
    return variables


def of_adapters(edit: Edit, settings: Settings, longest: float) -> Variables:
    """Return the edit's variables with each adapter of LORA_MODULES pinned, in `longest` bytes."""
    modules = list(settings.lora_modules if edit.touches("lora_modules") else ())
    for number, one in enumerate(modules):
        if found := _commit(settings, one.path, one.revision, "lora_modules"):
            modules[number] = dataclasses.replace(one, path=found[0], revision=found[1])
    unchanged = modules in ([], list(settings.lora_modules))
    if unchanged or not _is_set_by_variable("lora_modules", settings, edit.variables):
        return edit.variables
    listed = [{k: v for k, v in dataclasses.asdict(one).items() if v} for one in modules]
    forms = [json.dumps(listed, separators=(",", ":"))]
    if not any(
        one.is_3d_lora_weight or re.search(r"[\s,=]", one.name + one.path) for one in modules
    ):
        places = {m.name: _with_revision(m.path, m.revision) for m in modules}
        forms.append(",".join(map("=".join, places.items())))
    if not (short_enough := [text for text in forms if len(text.encode()) <= longest]):
        terminal.say(
            "Warning: the adapters are not pinned; their commits do not fit in a variable."
        )
        return edit.variables
    return endpoint_variables.overlaid(edit.variables, {"LORA_MODULES": short_enough[0]})


def of_extras(
    edit: Edit, settings: Settings, bases: Mapping[str, tuple[str, str]], longest: float
) -> Variables:
    """Return the edit's variables with each model of EXTRA_MODELS pinned, in `longest` bytes.

    `bases` has the name and commit of the base of each model that is an adapter.
    """
    entries = []
    for entry in settings.extra_models if edit.touches("extra_models") else ():
        extra = extra_models.of_entry(settings, entry)
        pinned = of_model(Edit(dict(entry)), extra, bases.get(extra_models.name_of(extra)))
        entries.append(of_adapters(Edit(pinned), extra, longest))
    unchanged = entries in ([], list(settings.extra_models))
    if unchanged or not _is_set_by_variable("extra_models", settings, edit.variables):
        return edit.variables
    if len((text := json.dumps(entries, separators=(",", ":"))).encode()) > longest:
        terminal.say("Warning: EXTRA_MODELS is not pinned; the commits do not fit in a variable.")
        return edit.variables
    return endpoint_variables.overlaid(edit.variables, {"EXTRA_MODELS": text})


def _with_revision(name: str, revision: str | None) -> str:
    address = hub_address.read(name, revision, "LORA_MODULES") if revision else None
    return address.uri() if address else name


def of_s3(edit: Edit, settings: Settings, model_data: str | None) -> Variables:
    """Return the edit's variables with the version of all that the worker reads from S3."""
    if not edit.touches(*_REVISIONS, "lora_modules", "extra_models", "model_data"):
        return edit.variables
    names = [model_data]
    for model in (settings, *extra_models.of(settings)):
        names += [getattr(model, setting) for setting in _REVISIONS]
        names += [one.path for one in model.lora_modules]
    version = s3_version(names)
    others = {name: value for name, value in edit.variables.items() if name != S3_VERSION}
    return others | ({S3_VERSION: version} if version else {})


def s3_version(names: Iterable[str | None]) -> str | None:
    """Return a digest of the objects at those `names` that are in S3 and can be listed."""
    listings = []
    for name in (name for name in names if name and name.startswith("s3://")):
        packed, inner = archive.split(name)  # The name may be that of a folder in an archive.
        bucket, _, key = (packed if inner else name).removeprefix("s3://").partition("/")
        client = s3_client.Client(bucket, name)
        read = functools.partial(client.list, key and key.rstrip("/") + "/")
        if key.endswith(archive.SUFFIXES):
            read = functools.partial(client.head, key)
        try:
            listings.append(sorted(Retries(2).call(read).items()))
        except StartupError:
            terminal.say(f"Warning: {name} cannot be listed, so new files there are not noticed.")
    return cache.digest(listings)[:12] if listings else None


def commits(variables: Variables) -> dict[str, str]:
    """Return the commit of each repository that the variables pin, by a name for people."""

    def value(setting: str) -> str:
        return endpoint_variables.value_of(variables, setting) or ""

    found: dict[str, str] = {}
    for setting, revision in _REVISIONS.items():
        found.setdefault(value(setting) or f"the {setting.replace('_', ' ')}", value(revision))
    for one in endpoint_variables.adapters(variables) or ():
        found[one.name] = one.revision or one.path.partition("@")[2].partition("/")[0]
    found |= {one.model: one.revision or "" for one in endpoint_variables.extras(variables)}
    return {name: commit for name, commit in found.items() if _COMMIT.fullmatch(commit)}


def is_possible(variables: Variables) -> bool:
    """Whether pins are safe. A config file may set a revision, and an offline worker has one."""
    offline = variables.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    return endpoint_variables.has_no_config_file(variables) and not offline


def _commit(
    settings: Settings, name: str, revision: str | None, setting: str
) -> tuple[str, str] | None:
    """Return the repository and the commit that a name stands for now, if it is on the Hub."""
    variable = settings.variable(setting)
    if not (address := hub_address.read(name, revision, variable)):
        return None
    repository, revision = address.name, address.revision or "main"
    if _COMMIT.fullmatch(revision):
        return repository, revision
    # The cache is not used, because its commit may be an old one.
    hub = hub_client.Client(settings, address.repo, variable)
    try:
        info, _ = Retries(settings.download_retry_window).call(
            lambda: hub.describe(revision, hub_client.TIMEOUT_SECONDS)
        )
    except ModelError as error:  # The name may be that of a folder in the image or the model data.
        terminal.say(f"Warning: {name} is not pinned. {error.cause}")
        return None
    return repository, info.sha


def _is_set_by_variable(setting: str, settings: Settings, variables: Variables) -> bool:
    """Whether a variable can pin the setting. Warns if a file or an argument sets it instead."""
    if (origin := settings.origins.get(setting)) is None or origin in variables:
        return True
    terminal.say(f"Warning: {origin} is not pinned to a commit. Give it as a variable.")
    return False
