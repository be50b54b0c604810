"""Use a model's chat template to predict what the model writes for a known tool call or thought."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.tokenization.turns import ANSWER, QUESTION
from worker.vllm_glue.parsers import failures

THOUGHT = "Several rivers come to mind"
_PROPERTIES = {"river": {"type": "string"}, "count": {"type": "integer"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["river"]}
_FUNCTION = {"name": "measure_river", "description": "Measures a river", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _FUNCTION}]
Call = tuple[str, dict[str, Any]]
CALL: Call = "measure_river", {"river": "Blue Nile", "count": 3}
OTHER_CALL: Call = "measure_river", {"river": "Amazon", "count": 12}

_SWITCHES = ("enable_thinking", "thinking")
_ASKED = [{"role": "user", "content": QUESTION}]
_OPENER = r"<(?P<name>[\w:|]*think\w*\|?)>"
_AS_JSON = json.dumps({"name": CALL[0], "arguments": CALL[1]})
# For templates that cannot render a call as the model writes it: a pattern that reveals the format
# in the template's text, and our sample call in that format.
_KNOWN_FORMATS = {
    r"<tool_call>(\s|\\n)*\{.{,80}arguments": f"<tool_call>\n{_AS_JSON}\n</tool_call>",
    r"<\|tool_call\|>": f"<|tool_call|>[{_AS_JSON}]",
    r"<\|tool_calls_section_begin\|>": "<|tool_calls_section_begin|><|tool_call_begin|>functions."
    f"{CALL[0]}:0<|tool_call_argument_begin|>{json.dumps(CALL[1])}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
}


@dataclass(frozen=True)
class Sample:
    """A prompt, what the model writes after it, and what a parser must make of that."""

    prompt: str
    output: str
    options: Mapping[str, Any]  # The keyword arguments that the template was rendered with.
    thought: str = ""
    answer: str = ""
    calls: Sequence[Call] = ()
    with_tools: bool = False


class Template:
    """Makes `Sample`s by rendering a chat template. `defaults` are keyword arguments for it."""

    def __init__(self, loaded: Any, text: str, defaults: Mapping[str, Any]) -> None:
        self._loaded = loaded
        self.text = text
        self._defaults = dict(defaults)

    def shows_tools(self) -> bool:
        return CALL[0] in self._render(None, tools=TOOLS)

    def answer(self, **options: Any) -> Sample:
        """Return a sample in which the model answers in plain text."""
        prompt = self._render(None, **options)
        return self._sample(prompt, ANSWER, options, answer=ANSWER)

    def answer_when_told_not_to_think(self) -> Sample | None:
        """Return a sample that answers a `/no_think` chat, if the template knows that command."""
        prompt = self._render(None, "/no_think") if "/no_think" in self.text else ""
        return self._sample(prompt, ANSWER, {}, answer=ANSWER) if prompt else None

    def call(self, *calls: Call) -> Sample | None:
        """Return a sample in which the model makes these tool calls and writes nothing else."""
        prompt = self._render(None, tools=TOOLS)
        head, _, tail = self._render({"content": ANSWER}, tools=TOOLS).rpartition(ANSWER)
        for encode in (dict, json.dumps):
            functions = [{"name": name, "arguments": encode(given)} for name, given in calls]
            listed = [  # Mistral's templates insist on an id of nine characters.
                {"id": f"call0000{number}", "type": "function", "function": function}
                for number, function in enumerate(functions)
            ]
            turn = self._render({"content": "", "tool_calls": listed}, tools=TOOLS)
            # Skip what the template puts before every answer, such as an empty thought.
            start = head if head and turn.startswith(head) else prompt
            output = _without_end(_after(turn, start), tail)
            output = re.sub(r"\[CALL_ID\]\w+", "", output)  # The model writes no call id.
            if all(name in output and given["river"] in output for name, given in calls):
                return self._sample(prompt, output, {"tools": TOOLS}, calls=calls)
        for sign, output in _KNOWN_FORMATS.items():
            if calls == (CALL,) and re.search(sign, self.text):
                return self._sample(prompt, output, {"tools": TOOLS}, calls=calls)
        return None

    def switch(self) -> str | None:
        """Return the name of the template's option that turns thinking on and off, if any."""
        for name in _SWITCHES:
            if self._render(None, **{name: True}) != self._render(None, **{name: False}):
                return name
        return None

    def thinks_by_default(self, switch: str) -> bool:
        return self._render(None) != self._render(None, **{switch: False})

    def opens_thought(self) -> bool:
        return bool(re.search(rf"{_OPENER}\s*\Z", self._render(None)))

    def thought(self, **options: Any) -> Sample | None:
        """Return a sample in which the model thinks and then answers."""
        prompt = self._render(None, **options)
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
        output = ""
        for message in (fields | {"content": ANSWER}, {"content": parts}):
            written = _after(self._render(message, **options), prompt).rpartition(ANSWER)[0]
            # A template that expects text prints the list of parts as Python would.
            if THOUGHT in written and "'type'" not in written:
                output = output or written
        # Many templates drop the thoughts of past turns. Their tags still show, because they open a
        # thought at the end of the prompt, or leave an empty thought in the past turn.
        turn = _after(self._render({"content": ANSWER}, **options), prompt)
        if opened := re.search(rf"{_OPENER}\s*\Z", prompt):
            output = f"{THOUGHT}\n</{opened['name']}>\n"
        elif not output and (empty := re.search(rf"({_OPENER})\s*(</(?P=name)>)", turn)):
            output = empty[1] + THOUGHT + empty[3]
        # Gemma's format. Its template renders a thought only in a turn with a tool call.
        elif not output and "<|channel>thought" in self.text:
            output = f"<|channel>thought\n{THOUGHT}\n<channel|>"
        if not output:
            return None
        return self._sample(prompt, output + ANSWER, options, thought=THOUGHT, answer=ANSWER)

    def thought_and_call(self, **options: Any) -> Sample | None:
        if not (thought := self.thought(**options)) or not (call := self.call(CALL)):
            return None
        options |= {"tools": TOOLS}
        output = thought.output.removesuffix(ANSWER) + call.output
        prompt = self._render(None, **options)
        return self._sample(prompt, output, options, thought=THOUGHT, calls=call.calls)

    def _sample(self, prompt: str, output: str, options: dict[str, Any], **parts: Any) -> Sample:
        others = self._defaults | {name: one for name, one in options.items() if name != "tools"}
        return Sample(prompt, output, others, with_tools="tools" in options, **parts)

    def _render(self, message: dict[str, Any] | None, system: str = "", /, **options: Any) -> str:
        """Render a chat that asks QUESTION, with `message` as the reply if given.

        Returns an empty text if the template fails.
        """
        messages = _ASKED + ([{"role": "assistant", **message}] if message else [])
        messages[:0] = [{"role": "system", "content": system}] if system else []
        for form in (messages, list(map(_in_parts, messages))):
            try:
                text = self._loaded.apply_chat_template(
                    form,
                    chat_template=self.text,
                    add_generation_prompt=not message,
                    tokenize=False,
                    **self._defaults | options,
                )
            except Exception as error:  # A chat template may raise anything.
                failures.note(error)
                continue
            if QUESTION in text:
                return str(text)
        return ""


def _without_end(output: str, end_of_answer: str) -> str:
    """Remove the token that ends the turn, which a parser never sees.

    Some models end a turn of tool calls with another token than they end an answer with.
    """
    output, end = output.strip(), end_of_answer.strip()
    if end and output.endswith(end):
        return output.removesuffix(end).rstrip()
    return re.sub(r"<\|(eom_id|tool_response|observation)\|?>\Z", "", output)


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message["content"]
    parts = [{"type": "text", "text": text}] if isinstance(text, str) else text
    return message | {"content": parts}


def _after(chat: str, start: str) -> str:
    """Return the text after QUESTION in `chat`, minus the prefix that it shares with `start`."""
    turn = chat.partition(QUESTION)[2]
    shared = os.path.commonprefix([turn, start.partition(QUESTION)[2]])  # noqa: RUF071
    # If the shared text ends inside a marker such as `<think>`, return the entire marker.
    return turn[len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)) :]
