"""What the gateway's list of rules guarantees as a whole, on a scripted app."""

import copy

import pytest

from tests.harness.tiny_app import Letters, TinyApp, gateway
from worker.api import request_rules, routes
from worker.api.as_trained import Training
from worker.errors import RequestError

pytestmark = pytest.mark.anyio


async def test_the_rules_leave_the_callers_body_unchanged():
    tiny = gateway(app := TinyApp())
    tiny.served.tokenizer = Letters()
    tiny.served.training = Training(start_text="^", special_tokens={"<end>": 7})
    body = {"prompt": "^Hi", "stop": ["<end>"], "stop_token_ids": [5]}
    before = copy.deepcopy(body)
    await tiny.json("POST", routes.COMPLETIONS, body)
    assert body == before
    added = {"model": "tiny", "add_special_tokens": False, "max_tokens": 1024}
    assert app.requests[0][1] == body | added | {"stop_token_ids": [5, 7]}


async def test_a_body_that_is_encoded_to_be_counted_has_every_rule_applied():
    tiny = gateway(app := TinyApp(), MAX_JSON_VALUES=100)
    await tiny.json("POST", routes.COMPLETIONS, {"prompt": [1] * 50})
    assert app.requests[0][1] == {"prompt": [1] * 50, "model": "tiny", "max_tokens": 1024}


async def test_an_added_rule_sees_the_earlier_rules_work_and_can_refuse(monkeypatch):
    async def refuse(request):
        raise RequestError(f"Not for {request.body['model']}.")

    monkeypatch.setattr(request_rules, "RULES", (*request_rules.RULES, refuse))
    with pytest.raises(RequestError, match="Not for tiny"):
        await gateway(app := TinyApp()).json("POST", routes.COMPLETIONS, {"prompt": "Hi"})
    assert app.requests == []
