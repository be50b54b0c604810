"""Schemas, grammars and fields without effect, on the real engine with a scripted model."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.harness import schemas

pytestmark = [pytest.mark.contract, pytest.mark.engine]

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SCRIPT = {"Sunny": "Nice.", "weather?": CALL, "Twice": "[1, 1]", "Say": '"elloouringreal"'}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
OK = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def said(answer):
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"][0]["message"]


def serving(workers, folder, **env):
    from tests.harness.scripted_model import scripted

    return workers.http(scripted(folder, "qwen3", SCRIPT) | {"SERVED_MODEL_NAME": "m"} | env)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, workers, tmp_path_factory):
        with serving(workers, tmp_path_factory.mktemp("model"), MAX_GRAMMAR_SECONDS=1) as server:
            server.chat = lambda body: server.http.post(CHAT, json={"max_tokens": 150} | body)
            server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
            yield server

    def test_a_forced_call_after_a_first_schema_that_needs_guidance(self, server):
        word = said(server.chat(asking("Say", response_format=formatted(schemas.SHORT_WORD))))
        jsonschema.validate(json.loads(word["content"]), schemas.SHORT_WORD)
        forced = said(server.chat(asking("weather?", tools=TOOLS, tool_choice="required")))
        assert json.loads(forced["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}

    def test_seeded_schemas_hold_in_any_order(self, server):
        def ask(schema):
            body = asking("Say", response_format=formatted(schema), temperature=1, seed=1)
            jsonschema.validate(json.loads(said(server.chat(body))["content"]), schema)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, schemas.seeded(24)))

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ["chat", "text", "responses", "anthropic", "tgi"])
    def test_an_answer_that_breaks_a_keyword_without_a_grammar_fails(self, server, route, stream):
        schema = {"not": {"const": [1, 1]}, "type": "array", "items": {"type": "integer"}}
        wanted = {"type": "json_schema", "schema": schema}
        grammar = {"grammar": {"type": "json", "value": schema}}
        path, body = {
            "chat": (CHAT, asking("Twice", response_format=formatted(schema))),
            "text": (TEXT, {"prompt": "Twice", "structured_outputs": {"json": schema}}),
            "responses": (
                "/v1/responses",
                {"input": "Twice", "text": {"format": wanted | {"name": "a"}}},
            ),
            "anthropic": (
                "/v1/messages",
                asking("Twice", max_tokens=50, output_config={"format": wanted}),
            ),
            "tgi": ("/", {"inputs": "Twice", "parameters": grammar}),
        }[route]
        answer = server.http.post(path, json=body | {"stream": stream})
        assert "broke its schema: `not`" in answer.text
        assert stream or answer.is_client_error

    def test_a_reference_that_leads_out_of_the_schema_is_not_taken_for_anything(self, server):
        answer = server.chat(asking("Say", response_format=formatted({"$ref": "other.json"})))
        assert (answer.status_code, "other.json" in answer.text) == (400, True)

    def test_a_forced_call_that_breaks_its_schema_fails(self, server):
        other = {"type": "object", "properties": {"city": {"not": {"const": "Oslo"}}}}
        tools = [{"type": "function", "function": FUNCTION | {"parameters": other}}]
        answer = server.chat(asking("weather?", tools=tools, tool_choice="required"))
        assert (answer.status_code, "call of weather broke" in answer.text) == (400, True)

    @pytest.mark.parametrize(
        ("constraint", "words"),
        [
            ({"json": {"type": "string", "pattern": ".?" * 2000}}, "MAX_GRAMMAR_SECONDS"),
            ({"grammar": "root ::= root"}, "no text fits"),
            ({"json": {"$ref": "#"}}, "no text fits"),
            ({"regex": "("}, "cannot be enforced"),
        ],
        ids=["costly", "grammar", "reference", "malformed"],
    )
    def test_a_hopeless_constraint_is_refused_and_others_go_on(self, server, constraint, words):
        answer = server.chat(asking("Say", structured_outputs=constraint))
        assert (answer.status_code, words in answer.text) == (400, True), answer.text
        after = server.chat(asking("Say", structured_outputs={"choice": [words]}))
        assert said(after)["content"] == words

    def test_a_costly_pattern_in_a_forced_tool_is_refused(self, server):
        costly = CITY | {"properties": {"city": {"type": "string", "pattern": ".?" * 500}}}
        tools = [{"type": "function", "function": FUNCTION | {"parameters": costly}}]
        answer = server.chat(asking("weather?", tools=tools, tool_choice="required"))
        assert (answer.status_code, "MAX_GRAMMAR_SECONDS" in answer.text) == (400, True), (
            answer.text
        )

    def test_a_pattern_that_one_back_end_fails_on_is_answered(self, server):
        schema = {"type": "string", "pattern": r"^(\w+\s?){1,200}$"}
        answer = server.chat(asking("Say", response_format=formatted(schema)))
        assert said(answer)["content"] == SCRIPT["Say"]

    def test_a_schema_with_an_integer_past_64_bits(self, server):
        schema = {"enum": ["a"], "examples": [2**70]}
        body = {"prompt": "a", "structured_outputs": {"json": schema}, "max_tokens": 20}
        answer = server.http.post("/v1/completions", json=body).raise_for_status()
        assert json.loads(answer.json()["choices"][0]["text"]) == "a"

    def test_a_choice_that_the_allowed_tokens_exclude(self, server):
        body = asking("Say", structured_outputs={"choice": ["red"]}, allowed_token_ids=[5])
        answer = server.chat(body)
        assert (answer.status_code, "allowed_token_ids" in answer.text) == (400, True)

    def test_tools_beside_a_schema_allow_a_call_or_an_answer(self, server):
        both = {"tools": TOOLS, "response_format": formatted(OK)}
        assert said(server.chat(asking("weather?", **both)))["tool_calls"]
        answer = server.chat(asking("Twice", **both))
        message = said(answer)
        assert message.get("tool_calls") or json.loads(message["content"]) == {"ok": True}
        assert "x-warning" not in answer.headers
        narrow = both | {"response_format": formatted(schemas.SHORT_WORD)}
        assert "`tools` cannot be" in server.chat(asking("weather?", **narrow)).json()["warning"]

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            ({"extra_body": {"stop": "our"}}, '"ello'),
            ({"stop_sequences": ["our"]}, '"ello'),
            ({"guided_choice": ["red"]}, "red"),
            ({"regex": "blue"}, "blue"),
            ({"response_format": {"type": "json_object", "schema": {"const": 5}}}, "5"),
        ],
        ids=lambda value: str(value)[:20],
    )
    def test_other_servers_fields_are_honoured(self, server, fields, text):
        answer = server.chat(asking("Say", **fields))
        assert (said(answer)["content"], answer.headers.get("x-warning")) == (text, None)

    @pytest.mark.parametrize("stream", [False, True])
    def test_openais_old_functions(self, server, stream):
        def ask(messages):
            reply = server.openai.chat.completions.create(
                model="m", messages=messages, functions=[FUNCTION], stream=stream
            )
            if stream:
                return [(one.choices[0].delta, one.choices[0].finish_reason) for one in reply]
            return [(reply.choices[0].message, reply.choices[0].finish_reason)]

        parts = ask(messages := asking("weather?")["messages"])
        calls = [part.function_call for part, _ in parts if part.function_call]
        arguments = "".join(call.arguments or "" for call in calls)
        assert (calls[0].name, json.loads(arguments)) == ("weather", {"city": "Oslo"})
        assert parts[-1][1] == "function_call"
        made = {"role": "assistant", "function_call": {"name": "weather", "arguments": arguments}}
        result = {"role": "function", "name": "weather", "content": "Sunny"}
        assert "".join(part.content or "" for part, _ in ask([*messages, made, result])) == "Nice."

    @pytest.mark.parametrize(
        ("path", "body", "name"),
        [
            (CHAT, asking("Say", mirostat=2), "mirostat"),
            (CHAT, {"messages": [{"role": "user", "content": "Say", "x": 1}]}, "messages.x"),
            (CHAT, asking("Say", max_tokens=50, max_completion_tokens=3), "max_tokens"),
            (CHAT, asking("Say", max_new_tokens=10**6), "max_new_tokens"),
            (CHAT, asking("Say", chat_template_kwargs={"mood": 1}), "chat_template_kwargs.mood"),
            (CHAT, asking("Say", stop="our", guided_json={"type": "string"}), "stop"),
            (
                CHAT,
                asking(
                    "weather?", tools=TOOLS, tool_choice="required", response_format=formatted(OK)
                ),
                "response_format",
            ),
            (TEXT, {"prompt": "Say", "best_of": 3}, "best_of"),
            (TEXT, {"prompt": "Say", "tools": TOOLS}, "tools"),
            ("/v1/responses", {"input": "Say", "conversation_id": "1"}, "conversation_id"),
            ("/v1/messages", asking("Say", max_tokens=50, seed=1), "seed"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_field_without_effect_is_named(self, server, path, body, name):
        answer = server.http.post(path, json=body)
        assert answer.headers["x-ignored-parameters"] == name, answer.text
        assert f"`{name}`" in answer.json()["warning"]
        stream = server.http.post(path, json=body | {"stream": True}).text
        assert sum(f"`{name}`" in line for line in stream.splitlines()) == 1

    def test_what_clients_send_by_default_draws_no_warning(self, server):
        raw = server.openai.with_raw_response
        first = raw.chat.completions.create(model="m", tools=TOOLS, **asking("weather?"))
        made = first.parse().choices[0].message
        result = {"role": "tool", "tool_call_id": made.tool_calls[0].id, "content": "Sunny"}
        messages = [*asking("weather?")["messages"], made.model_dump(), result]
        second = raw.chat.completions.create(model="m", messages=messages, tools=TOOLS, store=False)
        tools = [{"type": "function", **FUNCTION}]
        third = raw.responses.create(model="m", input="weather?", tools=tools)
        items = [{"role": "user", "content": "Sunny"}, *third.parse().output]
        fourth = raw.responses.create(model="m", input=items, tools=tools)
        assert [one.headers.get("x-warning") for one in (first, second, third, fourth)] == [
            None
        ] * 4


def test_a_spawned_engine_keeps_a_back_end_for_each_schema(workers, tmp_path):
    from vllm.v1.structured_output import StructuredOutputManager

    if hasattr(StructuredOutputManager, "_get_backend"):
        pytest.skip("This vLLM needs no patch in its engine.")
    with serving(workers, tmp_path, VLLM_WORKER_MULTIPROC_METHOD="spawn") as server:
        for schema in ({"type": "boolean"}, schemas.SHORT_WORD):
            body = asking("Say", response_format=formatted(schema), max_tokens=30)
            answer = said(server.http.post(CHAT, json=body))
            jsonschema.validate(json.loads(answer["content"]), schema)
