"""Pick the parsers that give back exactly what a template says the model writes.

In doubt there is none: a wrong tool parser loses calls; a wrong reasoning parser empties answers.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.vllm_glue.parsers import trial
from worker.vllm_glue.parsers.samples import CALL, OTHER_CALL, TOOLS, Template

# vLLM renders these in Python, whatever the template says.
WITHOUT_TEMPLATE = {
    "gpt_oss": ("openai", "openai_gptoss"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41"),
    "kimi_k3": ("kimi_k3", "kimi_k3"),
    "inkling": ("inkling", "inkling"),
}
# Many parsers read the same text. The one made for the model's family goes first, then the usual.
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
    # The template's own default, which the reasoning parser knows only if it is stated.
    thinking: dict[str, bool] = field(default_factory=dict)


def choose(loaded: Any, for_tools: Template, plain: Template, model_type: str) -> Choice:
    family = next((v for k, v in _FAMILIES.items() if model_type.startswith(k)), (None, None))
    tool_names, reasoning_names = trial.names()
    if not (shows_tools := for_tools.shows_tools()):
        # Its way to write calls may be left over from the model that it was copied from.
        tool_names = [name for name in tool_names if model_type and name.startswith(model_type)]
    names = _in_order(tool_names, [model_type, family[0], *_USUAL_TOOL])
    tool = _tool_parser(loaded, for_tools, names)
    if tool == "mistral":
        return for_mistral(plain.text)
    switch = plain.switch()
    thinking = {switch: plain.thinks_by_default(switch)} if switch else {}
    if switch or plain.opens_thought():
        names = _in_order(reasoning_names, [model_type, family[1], tool, *_USUAL_REASONING])
    else:  # Nothing shows that it thinks, so only its own family's parser is safe.
        names = [name for name in reasoning_names if name == tool]
    reasoning = _reasoning_parser(loaded, for_tools, plain, names, tool)
    return Choice(tool, reasoning, shows_tools, thinking if reasoning else {})


def for_mistral(instructions: str) -> Choice:
    """All of Mistral's newer models know `[THINK]`. Those that use it are told to, or can be."""
    thinks = re.search(r"\[THINK\]\w|reasoning_effort", instructions)
    return Choice("mistral", "mistral" if thinks else None, shows_tools=True)


def _in_order(names: Iterable[str], first: Sequence[str | None]) -> list[str]:
    return sorted(
        names, key=lambda name: (first.index(name) if name in first else len(first), name)
    )


def _tool_parser(loaded: Any, template: Template, names: list[str]) -> str | None:
    """The first that also reads two calls in a turn, else the first that reads one."""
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
    # One parser with two names, of which vLLM's manual gives this one for the older layout.
    return "glm45" if chosen == "glm47" and "\n<arg_key>" in one.output else chosen


def _reasoning_parser(
    loaded: Any, for_tools: Template, plain: Template, names: list[str], tool: str | None
) -> str | None:
    """The first that fits with thinking on, with thinking off, and beside the tool parser."""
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
