"""Finding a model's route, and reading its answer in each shape that a platform gives it."""

import argparse
import json

import pytest

from worker.deploy import answers
from worker.deploy.command import DeployError

NO_TEMPLATE = answers.Refused(
    '{"error": {"message": "This model has no chat template.", "code": 400}}'
)


def model_with(route, refusal=None):
    def send(asked, body):
        if asked != route:
            raise (
                refusal if refusal and asked == answers.CHAT else answers.Refused("No route.", 404)
            )
        yield b'{"data": [1]}'

    return send


@pytest.mark.parametrize("route", [answers.EMBEDDINGS, "/v1/rerank", "/classify", answers.SPEECH])
def test_the_first_request_takes_the_route_that_the_model_has(route):
    answered, rows = answers.first_request(model_with(route))
    assert (answered.route, dict(rows)["Answer"]) == (route, '{"data": [1]}')


def test_only_a_missing_template_turns_a_chat_into_a_prompt(capsys):
    assert answers.ask(model_with(answers.COMPLETIONS, NO_TEMPLATE), "Hi", {}).body == {
        "prompt": "Hi"
    }
    assert "sent as a prompt" in capsys.readouterr().err
    with pytest.raises(DeployError, match="Too long"):
        answers.ask(model_with(answers.COMPLETIONS, answers.Refused("Too long.", 400)), "Hi", {})


def test_a_stream_is_read_however_it_is_split_and_its_error_is_not_lost(capsys):
    events = [
        {"choices": [{"delta": {"reasoning": "Hm."}}]},
        {"choices": [{"delta": {"content": "Zoë"}}]},
        {"token": {"text": " TGI"}},
        {"choices": [{"tokens": [" a", " batch"]}]},
        {"error": {"message": 'The engine "died".'}},
    ]
    data = "\n\n".join(f"data: {json.dumps(one, ensure_ascii=False)}" for one in events).encode()
    options = argparse.Namespace(text="Hi", stream=True, route=None, max_tokens=9, json=False)
    with pytest.raises(DeployError, match=r'^The engine "died"\.$'):
        answers.invoke(lambda *_: (bytes([byte]) for byte in data), options)
    assert tuple(capsys.readouterr()) == ("Zoë TGI a batch", "Hm.")
