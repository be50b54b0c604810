"""Read the finished answers out of a response or a stream, on each route that generates text."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Answer:
    text: str = ""
    calls: dict[int, list[str]] = field(default_factory=dict)  # Each call's name and arguments.
    cut_by_stop: bool = False  # Whether one of the request's stop strings ended it.

    def add_to_call(self, index: int, name: str | None, arguments: str | None) -> None:
        call = self.calls.setdefault(index, ["", ""])
        call[0] += name or ""
        call[1] += arguments or ""


class Reader:
    """Takes one response or the chunks of one stream. An answer that hit its limit is left out."""

    def __init__(self) -> None:
        self._answers: defaultdict[int, Answer] = defaultdict(Answer)

    def finished(self, part: dict[str, Any]) -> Iterator[Answer]:
        """Yield the answers that this response or chunk completes."""
        if "choices" in part:
            return self._openai(part["choices"])
        if "output" in part or part.get("type") == "response.completed":
            return self._responses(part.get("response") or part)
        return self._anthropic(part)

    def _openai(self, choices: list[dict[str, Any]]) -> Iterator[Answer]:
        for choice in choices:
            answer = self._answers[choice["index"]]
            message = choice.get("message") or choice.get("delta") or {}
            answer.text += choice.get("text") or message.get("content") or ""
            for position, call in enumerate(message.get("tool_calls") or ()):
                function = call.get("function") or {}
                index = call.get("index", position)
                answer.add_to_call(index, function.get("name"), function.get("arguments"))
            if choice.get("finish_reason") in ("stop", "tool_calls"):
                answer.cut_by_stop = isinstance(choice.get("stop_reason"), str)
                yield answer

    def _responses(self, response: dict[str, Any]) -> Iterator[Answer]:
        answer = Answer()
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                answer.add_to_call(index, item["name"], item["arguments"])
            elif item["type"] == "message":
                answer.text += "".join(part.get("text", "") for part in item["content"])
        if response.get("status") == "completed":
            yield answer

    def _anthropic(self, part: dict[str, Any]) -> Iterator[Answer]:
        answer, delta = self._answers[0], part.get("delta")
        delta = delta if isinstance(delta, dict) else {}
        for index, block in enumerate(part.get("content") or ()):
            answer.text += block.get("text") or ""
            if block["type"] == "tool_use":
                answer.add_to_call(index, block["name"], json.dumps(block["input"]))
        answer.text += delta.get("text") or ""
        name, arguments = part.get("content_block", {}).get("name"), delta.get("partial_json")
        if name or arguments:
            answer.add_to_call(part["index"], name, arguments)
        ending = part.get("stop_reason") or delta.get("stop_reason")
        if ending in ("end_turn", "tool_use", "stop_sequence"):
            answer.cut_by_stop = ending == "stop_sequence"
            yield answer
