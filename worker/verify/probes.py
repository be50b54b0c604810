"""Make the test prompts (probes) that verify gives both to the worker and to transformers.

The prompts are either built in or read from the user's file.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.config.sources import read_text
from worker.errors import SettingsError

MAX_PROMPTS = 200
PLAIN = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_TURNS = [
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello Ada, how can I help?"},
    {"role": "user", "content": "What is my name?"},
]
_NON_LATIN = "你好世界。 Привет, мир! こんにちは 🙂"
_FORMS = 'Give one prompt a line, or JSON with texts, {"prompt": ...} or {"messages": [...]}.'

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Probe:
    name: str
    prompt: str | Messages


@dataclass(frozen=True)
class Example:
    """One of the user's prompts. A training example also has the answer that it was to teach."""

    prompt: str | Messages
    answer: str = ""


def built_in(added: dict[str, list[str]], start: str, *, chats: bool) -> list[Probe]:
    """Return the built-in probes. `chats` says whether the model has a chat template.

    `added` comes from `Reference.added_tokens`. `start` is the start token's text, or "".
    """
    probes = [Probe("plain", PLAIN), Probe("non-Latin text", _NON_LATIN)]
    if chats:
        probes += [Probe("chat", QUESTION), Probe("several turns", _TURNS)]
    if start:
        probes.append(Probe("start token spelled out", start + PLAIN))
    for kind, tokens in added.items():
        probes += [Probe(kind, f"See {' and '.join(tokens)}. {PLAIN}")] if tokens else []
    return probes


def from_prompts(prompts: list[str | Messages], *, chats: bool) -> list[Probe]:
    """Return probes for the user's prompts. With `chats`, each text is also sent as a message."""
    probes = []
    for number, prompt in enumerate(prompts, 1):
        probes.append(Probe(f"prompt {number}", prompt))
        if chats and isinstance(prompt, str):
            chat = [{"role": "user", "content": prompt}]
            probes.append(Probe(f"prompt {number} as a chat", chat))
    return probes


def read(path: Path) -> list[str | Messages]:
    """Return the prompts in the file of `--prompts`, without their answers."""
    return [one.prompt for one in read_examples(path)]


def read_examples(path: Path) -> list[Example]:
    """Read the file of `--prompts`: plain lines, JSON lines, or one JSON array."""
    text = read_text(path, "--prompts")
    kind = path.suffix.lower()
    if kind == ".json":
        parsed = _parsed(text, str(path))
        items = parsed if isinstance(parsed, list) and not _is_chat(parsed) else [parsed]
        entries = [(f"item {number} of {path}", item) for number, item in enumerate(items, 1)]
    else:
        entries = []
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            if line := line.strip():
                where = f"line {number} of {path}"
                is_json = kind in (".jsonl", ".ndjson") or line.startswith(('{"', '[{"'))
                entries.append((where, _parsed(line, where) if is_json else line))
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise SettingsError(f"{path} has {len(entries)} prompts.", f"Give 1 to {MAX_PROMPTS}.")
    return [_example(item, where) for where, item in entries]


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--prompts: {where} is not valid JSON: {error}.", _FORMS) from None


def _example(item: Any, where: str) -> Example:
    answer: Any = ""
    if isinstance(item, dict):
        fields = {key.lower(): value for key, value in item.items()}
        item, answer = fields.get("messages") or fields.get("prompt"), fields.get("completion")
    if isinstance(item, str) and item:
        return Example(item, answer if isinstance(answer, str) else "")
    if _is_chat(item):
        item = item + answer if _is_chat(answer) else item
        if len(item) > 1 and item[-1]["role"] == "assistant":
            return Example(item[:-1], item[-1]["content"])
        return Example(item)
    raise SettingsError(f"--prompts: {where} is neither a text nor messages with text.", _FORMS)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and all(map(_is_message, item))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))
