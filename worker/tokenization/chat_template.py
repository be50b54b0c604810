"""Find the chat template, and undo damage from JSON or HTML escaping or from an editor."""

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
    """Return the template that a setting gives as text or as a path, else the one in `folder`.

    Returns None if there is no template, or if `given` names one of the templates that vLLM ships.
    """
    if given and "{" in given:
        return Template(given)
    if given:
        file = Path(given)
        return Template(read_text(file, "CHAT_TEMPLATE"), file) if file.is_file() else None
    if (file := folder / FILE).is_file():
        try:
            # Decode the file as strict UTF-8, as transformers does.
            return Template(file.read_text(encoding="utf-8"), file)
        except UnicodeDecodeError:
            raise ModelError(f"{file} is not UTF-8.", "Save it as UTF-8.") from None
    text = files.read_json(folder / "tokenizer_config.json").get("chat_template")
    text = text or files.read_json(folder / PROCESSORS_FILE).get("chat_template")
    return Template(text) if text else None


def sign_of_escaping(rendered: str) -> str | None:
    """Return the first JSON or HTML escape sequence in a rendered prompt, or None.

    If the messages were plain text, such a sequence shows that the template itself was escaped.
    """
    return found[0] if (found := _SIGNS_OF_ESCAPING.search(rendered)) else None


def without_blank_lines(text: str) -> str:
    """Remove the blank lines that an editor adds before the first tag or after the last statement.

    A newline after plain text is kept, because it may be part of the prompt.
    """
    return re.sub(r"\A\s*\n(?=\{)|(?<=%\})\s+\Z", "", text)


def repaired(text: str, render: Callable[[str], str]) -> tuple[str, str]:
    """Return the template as its author wrote it, and a description of the damage ("" if none).

    `render` returns a template's prompt for plain messages, or "" if the template fails.
    """
    damage = "began with a byte order mark" if text.startswith("\ufeff") else ""
    text = text.lstrip("\ufeff")
    quoted = text.strip()[:1] == text.strip()[-1:] == '"'
    if quoted or not (prompt := render(text)) or sign_of_escaping(prompt):
        for candidate, escaping in _unescaped(text.strip()[1:-1] if quoted else text):
            if (prompt := render(candidate)) and not sign_of_escaping(prompt):
                return candidate, f"was escaped for {escaping}"
    return text, damage


def _unescaped(text: str) -> Iterator[tuple[str, str]]:
    """Yield each way to unescape the text, with the name of the format that escaped it."""
    unescaped = text
    for _ in range(2):  # A template that passed through two JSON files is escaped twice.
        if "\n" not in unescaped.strip():  # Escaping leaves no real line break.
            unescaped = _ESCAPE.sub(
                lambda m: "'" if m[1] == "'" else json.loads(f'"{m[0]}"'), unescaped
            )
            yield unescaped, "JSON"
    yield html.unescape(text), "HTML"
