"""Choose a tool parser and a reasoning parser by a round trip.

The chat template renders a known tool call or thought, and a parser is chosen only if it reads
exactly that back. Having no parser is safer than having a wrong one: a wrong tool parser loses
calls, and a wrong reasoning parser empties answers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.vllm_glue.parsers import trial
from worker.vllm_glue.parsers.samples import CALL, OTHER_CALL, TOOLS, Template

# The tool and reasoning parsers of the models whose chats vLLM renders in Python, with no template.
WITHOUT_TEMPLATE = {
    "gpt_oss": ("openai", "openai_gptoss"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41"),
    "kimi_k3": ("kimi_k3", "kimi_k3"),
    "inkling": ("inkling", "inkling"),
}
# Several parsers can read the same text. Those made for the model's family are tried first, and
# then the most used ones.
_FAMILIES = {
    "glm4": ("glm47", "glm45"),
    "granitemoehybrid": ("granite4", None),
    "nemotron": ("qwen3_xml", "nemotron_v3"),
    "qwen3": (None, "qwen3"),
}
_USUAL_TOOL = "hermes qwen3_coder mistral glm47 lfm2 llama3_json granite pythonic".split()
_USUAL_REASONING = "deepseek_r1 qwen3 deepseek_v3 glm45".split()


@dataclass(frozen=True)
class Choice:
    tool: str | None = None
    reasoning: str | None = None
    shows_tools: bool = False
    # The name and the default of the template's option that turns thinking on. The reasoning parser
    # needs to be given this option.
    thinking: dict[str, bool] = field(default_factory=dict)


def choose(loaded: Any, for_tools: Template, plain: Template, model_type: str) -> Choice:
    family = next((v for k, v in _FAMILIES.items() if model_type.startswith(k)), (None, None))
    tool_names, reasoning_names = trial.names()
    if not (shows_tools := for_tools.shows_tools()):
        # A template that writes calls but never shows the tools may be a copy of another model's,
        # so only the parsers of this model's own family are tried.
        tool_names = [name for name in tool_names if model_type and name.startswith(model_type)]
    names = _in_order(tool_names, [model_type, family[0], *_USUAL_TOOL])
    tool = _tool_parser(loaded, for_tools, names)
    if tool == "mistral":
        return for_mistral(plain.text)
    switch = plain.switch()
    thinking = {switch: plain.thinks_by_default(switch)} if switch else {}
    if switch or plain.opens_thought():
        names = _in_order(reasoning_names, [model_type, family[1], tool, *_USUAL_REASONING])
    else:  # The template shows no sign of thinking. Try only a parser named like the tool parser.
        names = [name for name in reasoning_names if name == tool]
    reasoning = _reasoning_parser(loaded, for_tools, plain, names, tool)
    return Choice(tool, reasoning, shows_tools, thinking if reasoning else {})


def for_mistral(instructions: str) -> Choice:
    """Return the parsers for a Mistral model, given its chat template or system prompt.

    Every newer Mistral has a `[THINK]` token, so a model counts as thinking only if the text tells
    it to use that token, or has a `reasoning_effort` option.
    """
    thinks = re.search(r"\[THINK\]\w|reasoning_effort", instructions)
    return Choice("mistral", "mistral" if thinks else None, shows_tools=True)


def _in_order(names: Sequence[str], first: Sequence[str | None]) -> list[str]:
    """Sort `names`: those in `first` come first, in that order, and the rest alphabetically."""
    order = [*first, *sorted(names)]
    return sorted(names, key=order.index)


def _tool_parser(loaded: Any, template: Template, names: list[str]) -> str | None:
    """Return the first tool parser in `names` that reads two calls in one turn.

    If there is none, return the first that reads a single call.
    """
    if not (one := template.call(CALL)):
        return None
    needed, two = (one, template.answer(tools=TOOLS)), template.call(CALL, OTHER_CALL)
    chosen = None
    for name in names:
        if all(trial.passes(loaded, sample, name) for sample in needed):
            if not two or trial.passes(loaded, two, name):
                chosen = name
                break
            chosen = chosen or name
    # glm45 and glm47 are one parser. vLLM's manual calls it glm45 where calls have line breaks.
    return "glm45" if chosen == "glm47" and "\n<arg_key>" in one.output else chosen


def _reasoning_parser(
    loaded: Any, for_tools: Template, plain: Template, names: list[str], tool: str | None
) -> str | None:
    """Return the first reasoning parser in `names` that reads every sample correctly.

    The samples have thinking on, thinking off, and a thought before a call for the parser `tool`.
    """
    switch = plain.switch()
    on, off = ({switch: True}, {switch: False}) if switch else ({}, {})
    if not (thought := plain.thought(**on)):
        return None
    needed = [thought, plain.answer(**off) if switch else plain.answer_when_told_not_to_think()]
    with_call = for_tools.thought_and_call(**on) if tool else None
    for name in names:
        alone = all(trial.passes(loaded, sample, None, name) for sample in needed if sample)
        if alone and (not with_call or trial.passes(loaded, with_call, tool, name)):
            return name
    return None
