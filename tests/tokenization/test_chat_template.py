"""Chat templates that were damaged by escaping or by an editor are repaired."""

import html
import json

import jinja2
import pytest

from worker.errors import ModelError
from worker.tokenization import chat_template

TEMPLATE = """{% for m in messages %}<|{{ m["role"] }}|>
{{ m.content + '\\n' }}{% endfor %}<|assistant|>
"""


def render(template):
    try:
        parsed = jinja2.Environment(keep_trailing_newline=True).from_string(template)
        return parsed.render(messages=[{"role": "user", "content": "Hi"}])
    except jinja2.TemplateError:
        return ""


@pytest.mark.parametrize(
    "spoil",
    [
        json.dumps,
        lambda text: json.dumps(text)[1:-1],
        lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
        lambda text: json.dumps(text)[1:-1].replace("<", "\\u003c"),
        html.escape,
        lambda text: "\ufeff" + text,
    ],
)
def test_a_mangled_template_gives_the_prompt_of_the_clean_one(spoil):
    text, damage = chat_template.repaired(spoil(TEMPLATE), render)
    assert render(text) == "<|user|>\nHi\n<|assistant|>\n"
    assert damage


@pytest.mark.parametrize("text", [TEMPLATE, "{{ messages[0].content + '\\n' }}"])
def test_a_clean_template_is_left_alone(text):
    assert chat_template.repaired(text, render) == (text, "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_given_file_may_be_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "mine.jinja"
    path.write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    assert render(chat_template.find(tmp_path, str(path)).text) == render(TEMPLATE)


def test_a_models_own_file_in_utf_16_is_refused_by_name(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(TEMPLATE.encode("utf-16"))
    with pytest.raises(ModelError, match=r"chat_template\.jinja is not UTF-8"):
        chat_template.find(tmp_path)


def test_a_template_that_only_the_processor_has_is_found(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert chat_template.find(tmp_path).text == TEMPLATE
