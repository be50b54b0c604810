"""`invoke` with one message, and in a conversation."""

import io
import json
import sys

import pytest

from tests.deploy.endpoints import ChatServer
from tests.harness.commands import BASE_INSTALL, run
from tests.harness.pseudo_terminal import on_terminal


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server


def invoke(server, *arguments):
    return run("invoke", "--url", server.url, *arguments)


@pytest.mark.parametrize("saved", [b"two\nlines\n", b"\xef\xbb\xbftwo\r\nlines\r\n", b"two\nlines"])
def test_a_message_comes_from_stdin_or_a_file(server, saved, tmp_path, monkeypatch):
    (path := tmp_path / "my message").write_bytes(saved)
    for given in ([], ["-"], [f"@{path}"]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
        assert invoke(server, *given).stdout == "TWO\nLINES\n"
    assert invoke(server, "--stream", "@alice hello").stdout == "@ALICE HELLO\n"


def test_the_model_and_the_system_message_are_sent(server):
    invoke(server, "--model=sql", "--system", "Be brief.", "Hi")
    invoke(server, '{"model": "other", "messages": [{"content": "Hi"}]}', "--model=sql")
    assert [body["model"] for body in server.bodies] == ["sql", "sql"]
    assert server.bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["@missing.json"], "Cannot read missing.json"),
        ([], "The message is empty"),
        (['{"a": 1}\n{"a": 2}'], "use --batch"),
        (["--route=rerank", "{}"], "give a path"),
        (["--output=x"], "needs --batch"),
        (["Hello", "there"], "put a message in quotes"),
    ],
)
def test_bad_input_is_named_and_nothing_is_sent(server, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n")))
    result = invoke(server, *arguments)
    assert result.error and message in result.all
    assert server.bodies == []


def test_a_missing_endpoint_is_asked_for():
    assert "begin with `runpod NAME`" in run("invoke", "chat", "Hello").stderr


def test_control_characters_in_an_answer_stay_text(server):
    text = "A\x1b]0;T\x07\x9b2J\rB\n\tC"
    for stream in ([], ["--stream"]):
        assert invoke(server, text, *stream).stdout == r"A\x1b]0;T\x07\x9b2J\rB" + "\n\tC\n"
    printed = invoke(server, text, "--json").stdout
    assert printed.removesuffix("\n").isprintable()
    assert json.loads(printed)["choices"][0]["message"]["content"] == text


def test_a_terminal_holds_a_conversation(server):
    server.faults["bad"] = [400]
    typed = ["one\n", "bad\n", "\n", "two\n", "/clear\n", "three\n", "\x04"]
    status, drawn = on_terminal([*BASE_INSTALL, "invoke", "--url", server.url], typed=typed)
    assert status == 0
    assert all(text in drawn for text in ("ONE", "Error: Fault 400.", "TWO", "THREE"))
    assert [[turn["content"] for turn in body["messages"]] for body in server.bodies] == [
        ["one"],
        ["one", "ONE", "bad"],
        ["one", "ONE", "two"],
        ["three"],
    ]
