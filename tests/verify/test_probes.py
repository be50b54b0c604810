"""Reading the file of `verify --prompts`, in the formats and encodings that people save."""

import json

import pytest

from worker.errors import SettingsError
from worker.verify import probes

CHAT = [{"role": "user", "content": "Hi"}]
ANSWERED = [*CHAT, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", ["[INST] 你好", "", json.dumps({"messages": CHAT}), ""]),
        ("A.JSONL", ['{"Prompt": "[INST] 你好"}', json.dumps({"messages": ANSWERED})]),
        ("a.json", json.dumps(["[INST] 你好", CHAT], indent=2).splitlines()),
    ],
)
def test_each_form_gives_the_same_prompts(tmp_path, name, lines, newline, encoding):
    (tmp_path / name).write_bytes(newline.join(lines).encode(encoding))
    assert probes.read(tmp_path / name) == ["[INST] 你好", CHAT]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\n\n", "0 prompts"),
        ("a\n" * 201, "201 prompts"),
        ('a\n{"prompt": "b"', "line 2.*not valid JSON"),
        ('{"text": "b"}', "line 1.*neither"),
        ('{"messages": [{"role": "user"}]}', "line 1.*neither"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, said):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(SettingsError, match=said):
        probes.read(tmp_path / "a.txt")
