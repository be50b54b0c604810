"""Check each finished answer against the request's JSON schemas.

No grammar can express every keyword, such as `not` or `uniqueItems`, and some back ends skip those
without a word. So an answer that breaks its schema fails the request.
"""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from worker import ignored
from worker.api import answers, limits, routes, tools
from worker.errors import RequestError

# Takes a schema and an answer, both as JSON. Returns how the answer breaks the schema, or None.
Misfit = Callable[[str, str], Awaitable[str | None]]
_SCHEMA_PLACES = (
    "response_format json_schema schema",
    "text format schema",
    "output_config format schema",
    "structured_outputs json",
)
# In a text completion, the model's reasoning stays in the text, and the grammar begins after it.
_REASONING = re.compile(r"\A[^{\[].*(</\w*think>|\[/THINK\]|<\|message\|>|<channel\|>)", re.DOTALL)


def at(value: Any, keys: str) -> Any:
    """Follow the keys, which are separated by spaces, through nested objects. None if one lacks."""
    for key in keys.split():
        value = value.get(key) if isinstance(value, dict) else None
    return value


class SchemaCheck:
    """The check of one request's answers. It is false if the request has no schema to check."""

    def __init__(self, path: str, body: dict[str, Any], misfit: Misfit, all_forced: bool) -> None:
        """`all_forced` says whether a forced call follows its schema even without `strict`."""
        self._misfit, self._reader = misfit, answers.Reader()
        self._schema: object = None
        self._tools: dict[str, object] = {}
        self._has_stop = bool(body.get("stop")) and path == "/v1/responses"
        # With these fields, the text holds more than the answer.
        padded = any(limits.is_on(body.get(key)) for key in ("echo", "include_stop_str_in_output"))
        if path not in routes.GENERATING or padded:
            return
        forced = tools.forces_a_call(body)
        if not forced:
            self._schema = next(filter(None, (at(body, keys) for keys in _SCHEMA_PLACES)), None)
        for tool in body["tools"] if isinstance(body.get("tools"), list) else ():
            function = at(tool, "function") or tool
            schema = at(function, "parameters") or at(function, "input_schema")
            if schema and (at(function, "strict") or (forced and all_forced)):
                self._tools[str(function.get("name"))] = schema

    def __bool__(self) -> bool:
        return bool(self._schema or self._tools)

    async def feed(self, part: dict[str, Any]) -> None:
        """Take a response or a stream's next chunk. Raises if it ends an answer that misfits."""
        for answer in self._reader.finished(part):
            for name, arguments in answer.calls.values():
                # Arguments that are not JSON were cut by the limit on tokens.
                if name in self._tools and _is_json(arguments):
                    await self._check_call(name, arguments)
            if self._schema and not answer.calls:
                await self._check_text(answer)

    async def _check_text(self, answer: answers.Answer) -> None:
        text = answer.text if _is_json(answer.text) else _REASONING.sub("", answer.text)
        problem = await self._problem(self._schema, text) if _is_json(text) else "it is not JSON"
        if problem and (answer.cut_by_stop or self._has_stop):
            ignored.report("stop", "ended the answer before it fitted the schema.")
        elif problem:
            _refuse("The answer", problem)

    async def _check_call(self, name: str, arguments: str) -> None:
        if problem := await self._problem(self._tools[name], arguments):
            # vLLM's grammar for calls in XML allows spaces around a value, which its parser keeps.
            stripped = json.dumps(json.loads(arguments, object_hook=_stripped))
            if await self._problem(self._tools[name], stripped):
                _refuse(f"The call of {name[:100]}", problem)
            ignored.report("tools", "got a call that fits only without the spaces around a value.")

    async def _problem(self, schema: object, text: str) -> str | None:
        return await self._misfit(schema if isinstance(schema, str) else json.dumps(schema), text)


def _stripped(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: one.strip() if isinstance(one, str) else one for key, one in fields.items()}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(subject: str, problem: str) -> NoReturn:
    raise RequestError(
        f"{subject} broke its schema: {problem}. vLLM cannot enforce that while the model writes; "
        "state the rule with other keywords, or describe it in the prompt and ask again."
    )
