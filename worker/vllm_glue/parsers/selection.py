"""Select a model's parsers: those that the settings name, or else the cached automatic choice."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.config import table
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files
from worker.vllm_glue.parsers import choice, failures, trial
from worker.vllm_glue.parsers.choice import Choice
from worker.vllm_glue.parsers.samples import TOOLS, Template

# This version is part of the cache key. Increase it when a change to our code may change which
# parsers are chosen.
_METHOD = 1
_FILE = "choice.json"


@dataclass(frozen=True)
class Parsers:
    found: Choice = dataclasses.field(default_factory=Choice)  # The automatic choice.
    tool: str | None = None  # The tool parser in use.
    reasoning: str | None = None  # The reasoning parser in use.


def splits_reasoning(settings: Settings) -> bool:
    """Whether REASONING_PARSER is `auto`, which asks us to choose the reasoning parser."""
    return _is_auto(settings.engine.get("reasoning_parser"))


def options(settings: Settings) -> dict[str, Any]:
    """Return the user's vLLM options without any parser set to `auto`, which vLLM does not know.

    Automatic tool choice is on by default if a tool parser is named, and is left out otherwise.
    """
    auto = [k for k in ("tool_call_parser", "reasoning_parser") if _is_auto(settings.engine.get(k))]
    result = {key: value for key, value in settings.engine.items() if key not in auto}
    if result.get("tool_call_parser"):
        result.setdefault("enable_auto_tool_choice", True)
    else:
        result.pop("enable_auto_tool_choice", None)
    return result


def select(settings: Settings, model_config: Any, given_template: str | None) -> Parsers:
    """Return the tool parser and the reasoning parser to use for this model.

    `given_template` is the chat template that we pass to vLLM, if any.
    """
    if model_config.runner_type != "generate":
        return Parsers()
    found, named = _find(settings, model_config, given_template), options(settings)
    tool = named.get("tool_call_parser") or found.tool
    if settings.engine.get("enable_auto_tool_choice") is False:
        tool = None
    elif settings.engine.get("enable_auto_tool_choice") and not tool:
        logger.warning(
            "ENABLE_AUTO_TOOL_CHOICE is on, but no parser fits this model's chat template. Set "
            "TOOL_CALL_PARSER or CHAT_TEMPLATE."
        )
    reasoning = found.reasoning if splits_reasoning(settings) else named.get("reasoning_parser")
    return Parsers(found, tool, reasoning)


def _is_auto(value: object) -> bool:
    return str(value).lower() == "auto"


def _find(settings: Settings, model_config: Any, given_template: str | None) -> Choice:
    model_type, folder = model_config.hf_config.model_type, Path(model_config.tokenizer)
    for kind in (model_config.tokenizer_mode, model_type):
        if kind in choice.WITHOUT_TEMPLATE:
            return Choice(*choice.WITHOUT_TEMPLATE[kind], shows_tools=True)
    loaded = trial.tokenizer(model_config)
    if not hasattr(loaded, "get_chat_template"):  # Mistral's own tokenizer, which has no template.
        texts = (folder / name for name in ("chat_template.jinja", "SYSTEM_PROMPT.txt"))
        instructions = "".join(path.read_text(errors="replace") for path in texts if path.is_file())
        return choice.for_mistral(instructions)

    defaults = settings.engine.get("default_chat_template_kwargs") or {}
    for_tools = trial.template(loaded, model_config, given_template, TOOLS)
    plain = trial.template(loaded, model_config, given_template, None)
    if not (for_tools or plain):
        return Choice()

    vocabulary = type(loaded).__name__, len(loaded), loaded.get_added_vocab()
    versions = _METHOD, table.versions()
    key = cache.digest(versions, model_type, for_tools, plain, defaults, vocabulary)
    if stored := _stored(settings, key):
        return stored

    with failures.collected() as failed:
        with_tools = Template(loaded, for_tools or plain, defaults)
        found = choice.choose(loaded, with_tools, Template(loaded, plain, defaults), model_type)
    # A parser that needs an optional package cannot undo the choice of one that has passed.
    if failed := [e for e in failed if not (found.tool and isinstance(e, ImportError))]:
        logger.warning(
            "Not every parser could be tried (%s: %s). The tool parser is %s and the reasoning "
            "parser %s, and the next start chooses again. TOOL_CALL_PARSER and REASONING_PARSER "
            "override the choice.",
            type(failed[0]).__name__,
            str(failed[0])[:300],
            found.tool or "none",
            found.reasoning or "none",
        )
        return found
    content = {_FILE: json.dumps(dataclasses.asdict(found)).encode()}
    cache.build_once(
        settings, f"parsers/{key}-settled", lambda folder: cache.write_files(folder, content)
    )
    return found


def _stored(settings: Settings, key: str) -> Choice | None:
    """Return the cached choice, or None.

    The release 17182f6 also stored a choice without a tool parser if the trial had failed. Such a
    choice is therefore trusted only under a name that that release did not use.
    """
    for suffix in ("-settled", ""):
        if folder := cache.find(settings, f"parsers/{key}{suffix}"):
            found = Choice(**files.read_json(folder / _FILE))
            if suffix or found.tool or not found.shows_tools:
                return found
    return None
