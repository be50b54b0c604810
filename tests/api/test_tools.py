"""Tool calls on the real engine, with no parser set by hand.

The model's tool call markers are all special tokens.
"""

import itertools
import json

import anthropic
import openai
import pytest

from tests.harness.queue import events
from tests.harness.scripted_model import scripted
from tests.harness.task_examples import run_example

pytestmark = pytest.mark.engine

ARGUMENTS = {"city": "Paris", "days": 2}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}, "days": {"type": "integer", "enum": [2]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "The forecast", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]
REPORT, ANSWER, THOUGHT = "18 degrees", "It is mild.", "I should look it up."

_JSON = json.dumps(ARGUMENTS)
_XML = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
CALLS = {
    "qwen3": f"<think>\n{THOUGHT}\n</think>\n\n"  # Hermes' format, from a model that thinks.
    f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>',
    "llama3_1": f'<|python_tag|>{{"name": "get_weather", "parameters": {_JSON}}}',
    "mistral_medium_3_5": f"[TOOL_CALLS]get_weather[ARGS]{_JSON}",
    "qwen3_coder": _XML,
}
SERVERS = list(itertools.product(CALLS, ["http", "behind_a_queue"]))


def script(call):
    off_schema = call.replace("Paris", "Rome")
    return {REPORT: ANSWER, "in Paris?": call, "in Rome?": off_schema}


@pytest.fixture(scope="class", params=SERVERS, ids="-".join)
def server(workers, request, tmp_path_factory):
    family, platform = request.param
    env = scripted(tmp_path_factory.mktemp("model"), family, script(CALLS[family]))
    with getattr(workers, platform)(env | {"SERVED_MODEL_NAME": "m"}) as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="unused")
        yield server


def chat(server, stream, **request):
    if not stream:
        return server.openai.chat.completions.create(model="m", **request).choices[0]
    with server.openai.chat.completions.stream(model="m", **request) as chunks:
        return chunks.get_final_completion().choices[0]


def respond(server, stream, **request):
    answer = server.openai.responses.create(model="m", stream=stream, **request)
    return list(answer)[-1].response if stream else answer


def message(server, stream, **request):
    if not stream:
        return server.anthropic.messages.create(model="m", max_tokens=200, **request)
    with server.anthropic.messages.stream(model="m", max_tokens=200, **request) as chunks:
        return chunks.get_final_message()


class TestEachFamily:
    def test_the_manuals_loop(self, server):
        assert run_example("Tools", server.url).content == ANSWER

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_loop_on_the_chat_route(self, server, stream):
        first = chat(server, stream, messages=ASKED, tools=CHAT_TOOLS)
        (call,) = first.message.tool_calls
        assert first.finish_reason == "tool_calls"
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            ARGUMENTS,
        )
        report = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
        second = chat(server, stream, messages=[*ASKED, first.message, report], tools=CHAT_TOOLS)
        assert (second.message.content, second.finish_reason) == (ANSWER, "stop")

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_loop_on_the_responses_route(self, server, stream):
        tools = [{"type": "function", **FUNCTION}]
        first = respond(server, stream, input=ASKED, tools=tools)
        (call,) = (item for item in first.output if item.type == "function_call")
        assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
        report = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
        second = respond(server, stream, input=[*ASKED, *first.output, report], tools=tools)
        assert second.output_text == ANSWER

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_loop_on_anthropics_route(self, server, stream):
        tools = [{"name": "get_weather", "input_schema": SCHEMA}]
        first = message(server, stream, messages=ASKED, tools=tools)
        (call,) = (block for block in first.content if block.type == "tool_use")
        assert (call.name, call.input, first.stop_reason) == ("get_weather", ARGUMENTS, "tool_use")
        report = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
        turns = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [report]},
        ]
        second = message(server, stream, messages=ASKED + turns, tools=tools)
        assert [block.text for block in second.content] == [ANSWER]

    @pytest.mark.parametrize("stream", [False, True])
    def test_without_tools_the_text_is_not_parsed(self, server, stream):
        raw = server.http.post("/v1/completions", json={"prompt": ASKED[0]["content"]})
        written = raw.json()["choices"][0]["text"]
        assert "get_weather" in written
        assert chat(server, stream, messages=ASKED).message.content == written
        assert respond(server, stream, input=ASKED).output_text == written
        assert [block.text for block in message(server, stream, messages=ASKED).content] == [
            written
        ]

    def test_a_forced_call_fits_its_schema(self, server):
        asked = [{"role": "user", "content": "And in Rome?"}]
        request = {
            "tools": CHAT_TOOLS,
            "tool_choice": "required",
            "temperature": 0,
            "max_tokens": 200,
        }
        reply = chat(server, False, messages=asked, **request)
        calls = [json.loads(call.function.arguments) for call in reply.message.tool_calls or ()]
        # vLLM's grammar for Qwen's XML allows spaces around a value.
        assert [call["city"].strip() for call in calls] == ["Paris"], reply
        tools, named = (
            [{"type": "function", **FUNCTION}],
            {"type": "function", "name": "get_weather"},
        )
        output = respond(server, True, input=asked, tools=tools, tool_choice=named).output
        (call,) = (item for item in output if item.type == "function_call")
        assert json.loads(call.arguments)["city"].strip() == "Paris"
        tools = [{"name": "get_weather", "input_schema": SCHEMA}]
        blocks = message(server, False, messages=asked, tools=tools, tool_choice={"type": "any"})
        assert blocks.content[-1].input["city"].strip() == "Paris"


def test_jobs_with_the_reasoning_split_off(workers, tmp_path):
    """The template turns thinking off by default, which the reasoning parser cannot know."""
    written = {"Think": f"{THOUGHT}\n</think>\n\n{_XML}", "Paris?": _XML, "Hello": ANSWER}
    env = scripted(tmp_path, "qwen3_5_nothink", written) | {"REASONING_PARSER": "auto"}
    thinking = {
        "messages": [{"role": "user", "content": "Think"}],
        "chat_template_kwargs": {"enable_thinking": True},
        "tools": CHAT_TOOLS,
    }
    with workers.queue(env) as queue:

        def reply(job):
            return queue.submit(job).output()[0]["choices"][0]["message"]

        assert reply({"messages": [{"role": "user", "content": "Hello"}]})["content"] == ANSWER
        (call,) = reply({"messages": ASKED, "tools": CHAT_TOOLS})["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == ARGUMENTS
        whole = reply(thinking)
        assert (whole["reasoning"].strip(), len(whole["tool_calls"])) == (THOUGHT, 1)
        job = {"openai_route": "/v1/chat/completions", "openai_input": thinking | {"stream": True}}
        deltas = [one["choices"][0]["delta"] for one in events(queue.submit(job).output())]
        assert "".join(delta.get("reasoning") or "" for delta in deltas).strip() == THOUGHT
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert json.loads("".join(call.get("arguments") or "" for call in calls)) == ARGUMENTS
