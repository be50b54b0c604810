"""Try a new version of an endpoint: one request to each model and to each adapter."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from worker import extra_models
from worker.deploy import answers, records
from worker.deploy import variables as endpoint_variables
from worker.deploy.answers import Body, Refused, Send
from worker.deploy.command import DeployError
from worker.deploy.variables import Variables


class Tried(NamedTuple):
    request: answers.Answered  # The request that the model accepted.
    rows: answers.Rows  # The question and each answer, for the user.


def run(
    send: Send,
    variables: Variables,
    components: Mapping[str, Send] | None = None,
    *,
    replays: bool = False,
    model_data: str | None = None,
) -> Tried:
    """Ask the models, the adapters in its `variables`, and those that are SageMaker `components`.

    With `replays`, their training records are replayed too. `model_data` is SageMaker's.
    """
    request, rows = answers.first_request(send)
    listed = endpoint_variables.adapters(variables) or ()
    adapters = {one.name: _to_model(send, one.name) for one in listed} | dict(components or {})
    rows += [_answer_row("adapter", name, to_adapter) for name, to_adapter in adapters.items()]
    for extra in endpoint_variables.extras(variables):
        for name in (extra_models.name_of(extra), *(one.name for one in extra.lora_modules)):
            rows.append(_answer_row("model", name, _to_model(send, name)))
    if replays:
        rows += records.hold_deployment(send, variables, model_data)
    return Tried(request, rows)


def _answer_row(kind: str, name: str, send: Send) -> tuple[str, str]:
    try:
        return name, dict(answers.first_request(send)[1])["Answer"]
    except Refused as refusal:
        raise DeployError(f"The {kind} {name} does not answer: {refusal}") from None


def _to_model(send: Send, model: str) -> Send:
    def send_with_name(route: str | None, body: Body) -> Iterable[bytes]:
        return send(route, body | {"model": model})

    return send_with_name
