"""Choose a tool parser and a reasoning parser by a round trip.

The chat template writes a known tool call or thought, and a parser is chosen only if it reads
exactly that back. No parser is better than a wrong one: a wrong tool parser loses calls, and a
wrong reasoning parser empties answers.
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
    # The template's switch for thinking, with its default. The reasoning parser must be told it.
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
    else:  # The template shows no sign of thinking, so try only the tool parser's namesake.
        names = [name for name in reasoning_names if name == tool]
    reasoning = _reasoning_parser(loaded, for_tools, plain, names, tool)
    return Choice(tool, reasoning, shows_tools, thinking if reasoning else {})


def for_mistral(instructions: str) -> Choice:
    """The parsers for a Mistral model with this chat template or system prompt.

    Every newer Mistral has a `[THINK]` token, so a model counts as thinking only if the text tells
    it to use that token, or has a `reasoning_effort` option.
    """
    thinks = re.search(r"\[THINK\]\w|reasoning_effort", instructions)
    return Choice("mistral", "mistral" if thinks else None, shows_tools=True)


def _in_order(names: Sequence[str], first: Sequence[str | None]) -> list[str]:
    """Sort the names: those in `first` as they stand there, and then the rest by the alphabet."""
    order = [*first, *sorted(names)]
    return sorted(names, key=order.index)


def _tool_parser(loaded: Any, template: Template, names: list[str]) -> str | None:
    """The first parser that reads two calls in one turn, or else the first that reads one call."""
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
    """The first parser that works with thinking on, with thinking off, and with the tool parser."""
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
