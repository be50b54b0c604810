"""The requests that a vLLM release must answer correctly before we call it supported.

`make contract` sends them through the official wheel of each supported release.
"""

import json

import openai
import pytest

from tests.harness import models

pytestmark = [pytest.mark.contract, pytest.mark.engine]

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


@pytest.fixture(scope="class")
def server(workers, adapters):
    env = {"MODEL_NAME": models.snapshot(), "SERVED_MODEL_NAME": "base"}
    modules = [{"name": "tuned", "path": str(adapters("plain")[0])}]
    with workers.http(env | {"LORA_MODULES": json.dumps(modules)}) as server:
        yield server


class TestAChatModelWithAnAdapter:
    def test_a_completion(self, server, reference):
        answer = client(server).completions.create(model="base", prompt=PROMPT, **GREEDY)
        assert answer.choices[0].text == reference(PROMPT)[2]

    def test_a_streamed_chat(self, server, reference):
        chat = client(server).chat.completions
        chunks = chat.create(model="base", messages=QUESTION, stream=True, **GREEDY)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert "".join(pieces) == reference(QUESTION)[2]
        assert len(pieces) > 1

    @pytest.mark.parametrize("city", ["Oslo", "Lima"])
    def test_a_schema(self, server, city):
        """The schema allows only a wrong answer, which the model would never give by itself."""
        schema = {"type": "object", "properties": {"city": {"enum": [city]}}, "required": ["city"]}
        schema["additionalProperties"] = False
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        answer = client(server).chat.completions.create(
            model="base", messages=QUESTION, response_format=wanted, temperature=0, max_tokens=40
        )
        assert json.loads(answer.choices[0].message.content) == {"city": city}

    def test_an_adapter(self, server, reference, adapters):
        answer = client(server).completions.create(model="tuned", prompt=PROMPT, **GREEDY)
        assert answer.choices[0].text == adapters("plain")[1](PROMPT)[2] != reference(PROMPT)[2]

    def test_the_request_log(self, server):
        answer = client(server).completions.create(model="tuned", prompt=PROMPT, n=2, max_tokens=3)
        line, usage = server.logged_request(answer.id), answer.usage
        assert line["prompt_tokens"] == usage.prompt_tokens
        assert line["completion_tokens"] == usage.completion_tokens
        assert {*line["finish_reason"].split(",")} == {one.finish_reason for one in answer.choices}
        assert 0 <= line["queue_ms"] < line["time_to_first_token_ms"] < line["duration_ms"]

    def test_the_prompts_log_probabilities_in_tgis_details(self, server):
        import torch

        model, tokenizer = models.load()
        ids = tokenizer.encode(PROMPT)
        scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        expected = [scores[position, token].item() for position, token in enumerate(ids[1:])]
        parameters = {"max_new_tokens": 1, "decoder_input_details": True}
        answer = server.http.post("/generate", json={"inputs": PROMPT, "parameters": parameters})
        first, *rest = [token["logprob"] for token in answer.json()["details"]["prefill"]]
        assert (first, rest) == (None, pytest.approx(expected, abs=2e-2))


def test_an_adapter_is_merged_if_vllm_has_no_lora_for_its_architecture(workers, tmp_path):
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    adapted = models.adapter(tmp_path, base=models.PLAIN_MODEL, **options)
    result, log = workers.job({"MODEL_NAME": tmp_path}, models.greedy_job(PROMPT))
    assert models.answer_of(result["output"]) == models.greedy(*adapted, PROMPT)
    assert "Merging the adapter instead" in log


def test_a_tool_call(workers, tmp_path):
    from tests.harness.scripted_model import scripted

    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    env = scripted(tmp_path, "qwen3", {"France": f"<think>\nAsk.\n</think>\n\n{call}"})
    with workers.http(env | {"SERVED_MODEL_NAME": "m"}) as server:
        answer = client(server).chat.completions.create(model="m", messages=QUESTION, tools=tools)
    (made,) = answer.choices[0].message.tool_calls
    assert made.function.name == "get_weather"
    assert json.loads(made.function.arguments) == {"city": "Paris"}


def test_an_embedding(workers):
    import transformers

    folder = models.snapshot(models.EMBEDDING_MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0].mean(0)
    with workers.http({"MODEL_NAME": folder, "SERVED_MODEL_NAME": "m"}) as server:
        answer = client(server).embeddings.create(model="m", input=PROMPT)
        line = server.logged_request(answer.id)
    assert (line["prompt_tokens"], line["status"]) == (len(tokens["input_ids"][0]), 200)
    assert answer.data[0].embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
