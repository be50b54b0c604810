"""On every route, prompts start and turns end as in training. Uses a fine-tune with many faults."""

import shutil

import anthropic
import pytest

from tests.harness import damage, models

pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
TEXT = "The capital of France is"
START, TURN_END, OTHER = "<|im_start|>", "<|im_end|>", "<filename>"


@pytest.fixture(scope="module")
def server(tmp_path_factory, adapters, workers):
    """The configs name the wrong end token, and the tokenizer opens and closes every text."""
    root = tmp_path_factory.mktemp("messy")
    folder = damage.closing_prompts(damage.with_wrong_end(models.copy_of(root / "model")))
    adapter = shutil.copytree(adapters("plain")[0], root / "adapter")
    damage.rename(adapter, lambda name: name.replace("model.model.", "model."))
    defaults = '{"top_k": 1, "eos_token_id": [0, 28], "max_new_tokens": 3}'
    (adapter / "generation_config.json").write_text(defaults)
    env = {
        "MODEL_NAME": folder,
        "CHAT_TEMPLATE": damage.ESCAPED_TEMPLATE,
        "LORA_MODULES": f"own={adapter}",
        "ALLOW_ADAPTER_ROUTES": 1,
    }
    with workers.http(env) as process:
        process.root = root
        yield process


def post(server, path, **body):
    answer = server.http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def complete(server, **body):
    body = {"prompt": TEXT, "max_tokens": 12, "temperature": 0, "return_token_ids": True} | body
    return post(server, "/v1/completions", **body)["choices"]


def test_a_chat_has_the_trained_prompt_and_ends_with_its_turn(server, reference):
    prompt_ids, ids, text = reference(CHAT, 40)
    assert ids[-1] == 2
    body = {"messages": CHAT, "temperature": 0, "max_tokens": 40}
    chat = post(server, "/v1/chat/completions", **body, return_token_ids=True)
    assert (chat["prompt_token_ids"], chat["choices"][0]["token_ids"]) == (prompt_ids, ids)

    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    message = client.messages.create(model="tgi", messages=CHAT, max_tokens=40, extra_body=body)
    assert (message.content[0].text, message.stop_reason) == (text, "end_turn")
    response = post(server, "/v1/responses", input=CHAT, temperature=0, max_output_tokens=40)
    assert response["output"][0]["content"][0]["text"] == text
    assert "was escaped for JSON" in server.log


def test_a_special_token_in_stop_stops_in_every_dialect(server, reference):
    tokenizer = models.load()[1]
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    _, ids, text = reference(CHAT, 40)
    assert len(complete(server, prompt=prompt, max_tokens=40)[0]["token_ids"]) > len(ids)
    assert complete(server, prompt=prompt, max_tokens=40, stop=TURN_END)[0]["token_ids"] == ids
    parameters = {"max_new_tokens": 40, "stop": [TURN_END], "details": True}
    tgi = post(server, "/generate", inputs=prompt, parameters=parameters)
    assert tgi["details"]["generated_tokens"] == len(ids)
    assert tgi["generated_text"].startswith(text)
    job = {"prompt": prompt, "max_tokens": 40, "temperature": 0, "stop": [TURN_END]}
    assert post(server, "/invocations", **job)["choices"][0]["text"] == text

    other = tokenizer.convert_tokens_to_ids(OTHER)
    forced = {"messages": CHAT, "max_tokens": 5, "logit_bias": {other: 100}}
    counts = [
        post(server, "/v1/chat/completions", **forced, stop=stop)["usage"]["completion_tokens"]
        for stop in ([], [OTHER], [OTHER * 2])
    ]
    assert counts == [5, 1, 2]


@pytest.mark.parametrize("prompt", [TEXT, START + TEXT])
def test_a_prompt_has_one_start_and_no_end_on_every_route(server, reference, prompt):
    ids = [1, *reference(TEXT)[0]]
    assert complete(server, prompt=prompt)[0]["prompt_token_ids"] == ids
    batch = complete(server, prompt=[prompt, TEXT])
    assert [choice["prompt_token_ids"] for choice in batch] == [ids, ids]
    assert post(server, "/tokenize", prompt=prompt)["tokens"] == ids
    assert [token["id"] for token in post(server, "/tokenize", inputs=prompt)] == ids
    parameters = {"max_new_tokens": 1, "decoder_input_details": True}
    details = post(server, "/generate", inputs=prompt, parameters=parameters)["details"]
    assert [token["id"] for token in details["prefill"]] == ids


def adapted_ids(adapters):
    ids = adapters("plain")[1](START + TEXT)[1]
    return ids[: ids.index(28) + 1] if 28 in ids else ids


def test_an_adapters_generation_config_counts_without_a_merge(server, adapters):
    """The adapter's defaults allow only the likeliest token, and end the answer at a comma."""
    (choice,) = complete(server, model="own", temperature=None)
    assert choice["token_ids"] == adapted_ids(adapters)
    assert complete(server, model="own", logit_bias={28: 100})[0]["token_ids"] == [28]
    assert len(complete(server, logit_bias={28: 100})[0]["token_ids"]) == 12
    chat = post(server, "/v1/chat/completions", model="own", messages=CHAT, logit_bias={50: 100})
    assert chat["usage"]["completion_tokens"] == 3


def test_an_adapter_registered_at_run_time_is_repaired_or_refused(server, adapters):
    post(server, "/adapters", name="late", src=str(server.root / "adapter"))
    assert complete(server, model="late", temperature=None)[0]["token_ids"] == adapted_ids(adapters)
    partial = damage.remove(damage.copy(adapters("plain")[0], server.root / "partial"), "layers.3.")
    refusal = server.http.post("/adapters", json={"name": "partial", "src": str(partial)})
    assert refusal.status_code == 400
    assert "layers.3" in refusal.text
