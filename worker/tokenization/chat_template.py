"""Find the chat template, and undo what escaping or an editor did to it."""

import html
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.config.sources import read_text
from worker.errors import ModelError
from worker.storage import files

FILE = "chat_template.jinja"
PROCESSORS_FILE = "chat_template.json"
_ESCAPE = re.compile(r"""\\(["'\\/nrt]|u[0-9a-fA-F]{4})""")
_SIGNS_OF_ESCAPING = re.compile(r'\\n|\\"|\\u00[0-9a-fA-F]{2}|&lt;\S+&gt;')


@dataclass(frozen=True)
class Template:
    text: Any  # Jinja, or a list of named templates.
    file: Path | None = None


def find(folder: Path, given: str | None = None) -> Template | None:
    """The template that a setting gives as text or as a path, else the one in this folder.

    None too for the name of a template that vLLM ships.
    """
    if given and "{" in given:
        return Template(given)
    if given:
        file = Path(given)
        return Template(read_text(file, "CHAT_TEMPLATE"), file) if file.is_file() else None
    if (file := folder / FILE).is_file():
        try:
            return Template(file.read_text(encoding="utf-8"), file)  # As transformers reads it.
        except UnicodeDecodeError:
            raise ModelError(f"{file} is not UTF-8.", "Save it as UTF-8.") from None
    text = files.read_json(folder / "tokenizer_config.json").get("chat_template")
    text = text or files.read_json(folder / PROCESSORS_FILE).get("chat_template")
    return Template(text) if text else None


def sign_of_escaping(rendered: str) -> str | None:
    """Text that no prompt for plain messages holds, unless its template was escaped."""
    return found[0] if (found := _SIGNS_OF_ESCAPING.search(rendered)) else None


def without_blank_lines(text: str) -> str:
    """A newline after text may be part of the prompt; one before the first tag or after the last
    statement is an editor's."""
    return re.sub(r"\A\s*\n(?=\{)|(?<=%\})\s+\Z", "", text)


def repaired(text: str, render: Callable[[str], str]) -> tuple[str, str]:
    """The template as it was written, and what had happened to it, if anything.

    `render` gives a template's prompt for plain messages, or nothing if it fails.
    """
    damage = "began with a byte order mark" if text.startswith("\ufeff") else ""
    text = text.lstrip("\ufeff")
    quoted = text.strip()[:1] == text.strip()[-1:] == '"'
    if quoted or not (prompt := render(text)) or sign_of_escaping(prompt):
        for other, escaping in _unescaped(text.strip()[1:-1] if quoted else text):
            if (prompt := render(other)) and not sign_of_escaping(prompt):
                return other, f"was escaped for {escaping}"
    return text, damage


def _unescaped(text: str) -> Iterator[tuple[str, str]]:
    once = text
    for _ in range(2):  # A template that passed through two JSON files is escaped twice.
        if "\n" not in once.strip():  # Escaping leaves no real line break.
            once = _ESCAPE.sub(lambda m: "'" if m[1] == "'" else json.loads(f'"{m[0]}"'), once)
            yield once, "JSON"
    yield html.unescape(text), "HTML"
