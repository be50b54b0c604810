"""`serve` on the real engine, with real clients: the hosting contract, OpenAI and TGI."""

import json
import re
import shlex
import socket
import sys

import anthropic
import boto3
import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub import errors as hub_errors

from tests.harness import bodies, models
from tests.harness.manual import example_curls
from tests.harness.models import CHAT_MODEL
from tests.harness.processes import (
    AWS_CREDENTIALS,
    ROOT,
    Process,
    eventually,
    http_worker,
)
from tests.harness.queue import events, streamed_text
from tests.harness.sagemaker_runtime import SageMakerRuntime

pytestmark = pytest.mark.engine

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(adapters):
    models.snapshot()
    env = {
        "HF_MODEL_ID": CHAT_MODEL,
        "SM_NUM_GPUS": 1,
        "MAX_TOTAL_TOKENS": 4096,
        "MAX_INPUT_LENGTH": 100,
        "LORA_ADAPTERS": f"plain={adapters('plain')[0]}",
        "ALLOW_ADAPTER_ROUTES": 1,
        "VLLM_SERVER_DEV_MODE": 1,
    }
    with http_worker(env) as server:
        yield server


@pytest.fixture(scope="module")
def runtime(server):
    with SageMakerRuntime(server.url) as front:
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        yield boto3.client("sagemaker-runtime", "us-east-1", endpoint_url=front.url, **keys)


def tgi(server, path="/generate", inputs=PROMPT, **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters}
    return server.http.post(path, json=body)


def invocation(body, **more):
    return {"EndpointName": "e", "ContentType": "application/json", "Body": json.dumps(body)} | more


def test_health_info_and_metrics(server):
    for method, path in (("GET", "/ping"), ("POST", "/ping"), ("GET", "/health"), ("GET", "/")):
        answer = server.http.request(method, path)
        assert (answer.status_code, answer.content) == (200, b"")
    info = server.http.get("/info").json()
    limits = (info["model_id"], info["max_input_tokens"], info["max_total_tokens"])
    assert limits == (CHAT_MODEL, 100, 4096)
    assert "vllm:num_requests_running" in server.http.get("/metrics").text
    assert server.http.get("/execution-parameters").json()["MaxConcurrentTransforms"] > 1


def test_the_engines_process_does_not_keep_the_listening_socket(server):
    port = httpx.URL(server.url).port
    assert [c for c in server.engine().net_connections() if c.laddr.port == port] == []


def test_openai_and_anthropic_clients(server, reference):
    text = reference(MESSAGES)[2]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for model in (CHAT_MODEL, "", "tgi"):
        answer = client.chat.completions.create(model=model, messages=MESSAGES, **GREEDY)
        assert answer.choices[0].message.content == text
    stream = client.completions.create(model="", prompt=PROMPT, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in stream) == reference(PROMPT)[2]
    with pytest.raises(openai.NotFoundError, match="GET /v1/models lists its adapters"):
        client.completions.create(model="typo", prompt=PROMPT)

    claude = anthropic.Anthropic(base_url=server.url, api_key="none")
    request = {"model": "", "messages": MESSAGES, "max_tokens": 12, "extra_body": GREEDY}
    assert claude.messages.create(**request).content[0].text == text
    with claude.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == text


def test_the_manuals_example_requests(server):
    assert len(example_curls()) >= 3
    for command in example_curls():
        _, url, _, body = shlex.split(command)
        answer = server.http.post(httpx.URL(url).path, content=body)
        assert answer.status_code == 200
        if json.loads(body).get("stream"):
            text = streamed_text([answer.text])
        else:
            text = answer.json().get("generated_text") or answer.json()["choices"][0]["text"]
        assert text.strip()


def test_the_inference_client(server, reference):
    _, ids, text = reference(PROMPT)
    generate = InferenceClient(base_url=server.url).text_generation
    assert generate(PROMPT, max_new_tokens=12, return_full_text=False) == text
    assert "".join(generate(PROMPT, max_new_tokens=12, stream=True)) == text
    details = generate(PROMPT, max_new_tokens=12, details=True).details
    assert [token.id for token in details.tokens] == ids
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, None)
    with pytest.raises(hub_errors.ValidationError, match="typical_p"):
        generate(PROMPT, typical_p=0.9)


def test_list_or_object_and_the_full_text(server, reference):
    text = reference(PROMPT)[2]
    assert tgi(server).json() == {"generated_text": text}
    assert tgi(server).headers["x-prompt-tokens"] == "5"
    for path in ("/", "/invocations"):
        assert tgi(server, path).json() == [{"generated_text": PROMPT + text}]
        assert tgi(server, path, return_full_text=False).json() == [{"generated_text": text}]


def test_logprobs_of_prompt_and_answer_are_transformers(server, reference):
    import torch

    prompt_ids, new_ids, _ = reference(PROMPT)
    ids = prompt_ids + new_ids
    scores = models.load()[0](torch.tensor([ids])).logits[0].log_softmax(-1)
    details = tgi(server, decoder_input_details=True, top_n_tokens=2).json()["details"]
    first, *rest = details["prefill"] + details["tokens"]
    assert first == {"id": ids[0], "text": "The", "logprob": None}
    expected = [scores[position, token].item() for position, token in enumerate(ids[1:])]
    assert [token["logprob"] for token in rest] == pytest.approx(expected, abs=2e-2)
    runners_up = scores[len(prompt_ids) - 1].topk(2).indices.tolist()
    assert [token["id"] for token in details["top_tokens"][0]] == runners_up


def test_token_events_end_with_the_eos_token_and_no_done(server, reference):
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    prompt_ids, ids, text = reference(prompt, 200)
    stream = tgi(server, "/generate_stream", prompt, max_new_tokens=None, details=True).text
    *earlier, last = received = events([stream])
    assert [event["token"]["id"] for event in received] == ids
    assert [event["index"] for event in received] == list(range(1, len(ids) + 1))
    assert {(event["generated_text"], event["details"]) for event in earlier} == {(None, None)}
    assert (last["token"]["text"], last["token"]["special"]) == ("<|im_end|>", True)
    assert last["generated_text"] == text
    assert last["details"]["finish_reason"] == "eos_token"
    assert last["details"]["input_length"] == len(prompt_ids)
    assert "[DONE]" not in stream


def test_a_character_split_over_tokens_arrives_whole(server):
    stream = tgi(server, "/generate_stream", grammar={"type": "regex", "value": "🦜é"}).text
    texts = [event["token"]["text"] for event in events([stream]) if not event["token"]["special"]]
    assert "".join(texts) == "🦜é"
    assert "" in texts


def test_stop_truncate_grammar_and_seed(server, reference):
    text = reference(PROMPT)[2]
    stopped = tgi(server, stop=["."], details=True).json()
    assert stopped["generated_text"] == text[: text.index(".") + 1]
    assert stopped["details"]["finish_reason"] == "stop_sequence"

    long = "word " * 500 + "\n" + PROMPT
    assert tgi(server, inputs=long).status_code == 422
    assert tgi(server, inputs=long, truncate=5).json() == {"generated_text": text}

    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    grammar = {"type": "json", "value": schema | {"additionalProperties": False}}
    assert list(
        json.loads(tgi(server, grammar=grammar, max_new_tokens=40).json()["generated_text"])
    ) == ["ok"]

    sampled = tgi(server, temperature=1.5, details=True).json()
    again = tgi(server, temperature=1.5, seed=sampled["details"]["seed"]).json()
    assert again["generated_text"] == sampled["generated_text"]
    assert (
        len(
            tgi(server, do_sample=True, best_of=2, details=True).json()["details"][
                "best_of_sequences"
            ]
        )
        == 1
    )


def test_tokenize_gives_byte_offsets(server, reference):
    tokens = server.http.post("/tokenize", json={"inputs": "café au lait"}).json()
    assert [token["id"] for token in tokens] == reference("café au lait", 1)[0]
    spans = ["café au lait".encode()[token["start"] : token["stop"]].decode() for token in tokens]
    assert spans == [token["text"] for token in tokens]


def test_every_way_to_choose_an_adapter(server, runtime, adapters):
    text = adapters("plain")[1](PROMPT)[2]
    body = {"prompt": PROMPT, **GREEDY}
    assert tgi(server, adapter_id="plain").json()["generated_text"] == text
    for request in (
        invocation(body | {"model": "plain"}),
        invocation(body | {"adapters": ["plain"]}),
        invocation(body, InferenceComponentName="plain"),
    ):
        assert json.load(runtime.invoke_endpoint(**request)["Body"])["choices"][0]["text"] == text


def test_adapters_come_and_go(server, adapters):
    folder, expected = adapters("wide")
    assert server.http.post("/adapters", params={"name": "ic", "src": str(folder)}).is_success
    assert tgi(server, adapter_id="ic").json()["generated_text"] == expected(PROMPT)[2]
    listed = {one["name"]: one["src"] for one in server.http.get("/adapters").json()["adapters"]}
    assert listed == {"plain": str(adapters("plain")[0]), "ic": str(folder)}
    assert server.http.delete("/adapters/ic").is_success
    assert tgi(server, adapter_id="ic").status_code == 422
    merged = server.http.post(
        "/adapters", json={"name": "x", "src": str(adapters("added-tokens")[0])}
    )
    assert "Serve it as MODEL_NAME" in merged.text
    assert server.http.post("/adapters", json={"name": "x"}).status_code == 400


def test_boto3_invokes_and_streams(runtime, reference):
    def stream(body):
        request = invocation(body | {"stream": True})
        parts = runtime.invoke_endpoint_with_response_stream(**request)["Body"]
        return [b"".join(part["PayloadPart"]["Bytes"] for part in parts).decode()]

    chat = {"messages": MESSAGES, **GREEDY}
    answer = json.load(runtime.invoke_endpoint(**invocation(chat))["Body"])
    assert answer["choices"][0]["message"]["content"] == reference(MESSAGES)[2]
    assert streamed_text(stream(chat)) == reference(MESSAGES)[2]
    tokens = events(stream({"inputs": PROMPT, "parameters": {"max_new_tokens": 12}}))
    assert "".join(event["token"]["text"] for event in tokens) == reference(PROMPT)[2]

    routed = invocation({"prompt": PROMPT}, CustomAttributes="route=/tokenize")
    assert json.load(runtime.invoke_endpoint(**routed)["Body"])["tokens"] == reference(PROMPT)[0]
    with pytest.raises(runtime.exceptions.ModelError) as caught:
        runtime.invoke_endpoint(**invocation({"prompt": "word " * 5000, "max_tokens": 5}))
    assert caught.value.response["OriginalStatusCode"] == 400
    assert "context length" in caught.value.response["OriginalMessage"][:100]


@pytest.mark.parametrize("stream", [[], ["--stream"]])
def test_the_invoke_script(runtime, reference, stream):
    env = AWS_CREDENTIALS | {"AWS_ENDPOINT_URL": runtime.meta.endpoint_url}
    body = json.dumps({"messages": MESSAGES, **GREEDY})
    with Process([sys.executable, ROOT / "sagemaker/invoke.py", "e", body, *stream], env) as script:
        assert script.wait() == 0
        assert reference(MESSAGES)[2] in script.stdout


def test_a_batch_keeps_its_order_and_survives_bad_records(server, reference):
    records = [
        json.dumps({"prompt": PROMPT, **GREEDY}),
        '{"prompt": "cut',
        json.dumps({"inputs": PROMPT, "parameters": {"temperature": 0}}),
        json.dumps({"messages": MESSAGES, **GREEDY}),
    ]
    headers = {"content-type": "application/jsonlines"}
    answer = server.http.post(
        "/invocations", content="\r\n".join(records) + "\n\n", headers=headers
    )
    first, broken, refused, last = map(json.loads, answer.text.splitlines())
    assert first["choices"][0]["text"] == reference(PROMPT)[2]
    assert "not valid JSON" in broken["error"]["message"]
    assert refused["error_type"] == "validation"
    assert last["choices"][0]["message"]["content"] == reference(MESSAGES)[2]


def test_no_body_gives_a_500(server):
    assert bodies.servers_faults(server.http, bodies.OPENAI + bodies.INPUTS, 200) == []


def test_vllm_stops_at_the_first_bad_message(server):
    answer = server.http.post("/v1/chat/completions", json={"messages": [{}] * 5000})
    assert int(re.match(r"(\d+) validation errors", answer.json()["error"]["message"])[1]) < 50


def raw_request(server, target, body):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    data = json.dumps(body)
    head = f"POST {target} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return connection


def test_admin_routes_are_out_of_reach_by_any_spelling(server):
    admin = ["/sleep", "/pause/", "//pause", "/v1/../pause", "/%70ause", "/v1/load_lora_adapter"]
    for target in [*admin, "/v1/models/%2e%2e/%2e%2e/pause", "/scale_elastic_ep?x=/v1/completions"]:
        with raw_request(server, target, {}) as connection:
            assert connection.recv(12) == b"HTTP/1.1 404"
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "route=/pause"}
    assert server.http.post("/invocations", json={}, headers=headers).status_code == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_engine(server, stream):
    def running():
        return re.search(
            r"^vllm:num_requests_running\S* (\d+)", server.http.get("/metrics").text, re.M
        )[1]

    endless = {"prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    with raw_request(server, "/invocations", endless):
        assert eventually(lambda: running() == "1", 30)
    assert eventually(lambda: running() == "0", 10)  # It would run for minutes.


def test_a_request_is_logged_with_the_engines_figures(server):
    body = {"messages": MESSAGES, "model": "plain", "n": 2, "max_tokens": 5, "ignore_eos": True}
    answer = server.http.post("/invocations", json=body)
    line, usage = server.logged_request(answer.json()["id"]), answer.json()["usage"]
    assert line["id"] == answer.headers["x-request-id"]
    assert (line["route"], line["model"], line["status"]) == ("/v1/chat/completions", "plain", 200)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (usage["prompt_tokens"], 10)
    assert line["finish_reason"] == "length"
    assert 0 <= line["queue_ms"] < line["time_to_first_token_ms"] < line["duration_ms"]

    # This stream reports no usage, and its caller leaves.
    endless = {"inputs": PROMPT, "parameters": {"max_new_tokens": 900}, "stream": True}
    with server.http.stream("POST", "/", json=endless, headers={"x-request-id": "left"}) as stream:
        next(stream.iter_lines())
    line = server.logged_request("left")
    assert (line["status"], line["finish_reason"], line["prompt_tokens"]) == (499, "abort", 5)
    assert line["completion_tokens"] >= 1 and line["model"] == CHAT_MODEL
    assert "France" not in server.log


def test_last_of_all_sigterm_ends_every_process(server):
    server.popen.terminate()
    assert server.wait(30) == 0
    assert server.family() == []
