"""Find the chat template."""

from dataclasses import dataclass
from pathlib import Path

from worker.model import files

FILE = "chat_template.jinja"


@dataclass(frozen=True)
class Template:
    text: object  # Jinja, or a list of named templates.
    file: Path | None = None


def find(folder: Path, given: str | None = None) -> Template | None:
    """The template that a setting gives as text or as a path, else the one in this folder.

    None too for the name of a template that vLLM ships.
    """
    if given and "{" in given:
        return Template(given)
    if (file := Path(given or folder / FILE)).is_file():
        return Template(file.read_text(), file)
    text = None if given else files.read_json(folder / "tokenizer_config.json").get("chat_template")
    return Template(text) if text else None
