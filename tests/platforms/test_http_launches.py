"""Whole deployments as their owners bring them from TGI, LMI and AWS's vLLM image."""

import base64
import io
import json
import shutil
import socket
import subprocess

import httpx
import pytest
from aiohttp import web

from tests.harness import architectures, bodies, models
from tests.harness.hub import Hub
from tests.harness.processes import http_worker, run_command
from tests.harness.server import LoopbackServer, free_port

pytestmark = pytest.mark.engine

PROMPT = "The capital of France is"
FIRST_LAUNCH = """--max-total-tokens 8192 --max-input-length 4096 --num-shard 1 --max-top-n-tokens 1
    --max-best-of 1 --trust-remote-code --disable-custom-kernels --max-stop-sequences 1
    --validation-workers 1 --waiting-served-ratio 0 --max-batch-total-tokens 8192
    --max-waiting-tokens 4096 --cuda-memory-fraction 0.8 --max-concurrent-requests 512
    --max-batch-prefill-tokens 8192""".split()
SECOND_LAUNCH = """--port 12359 --max-input-length 2048 --max-total-tokens 2560
    --max-batch-prefill-tokens 4096 --max-waiting-tokens 20 --max-concurrent-requests 200
    --waiting-served-ratio 1.2 --trust-remote-code""".split()


def generated(server, prompt):
    parameters = {"max_new_tokens": 12, "decoder_input_details": True}
    answer = server.http.post("/generate", json={"inputs": prompt, "parameters": parameters}).json()
    ids = [[token["id"] for token in answer["details"][part]] for part in ("prefill", "tokens")]
    return *ids, answer["generated_text"]


def can_listen_on(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def test_tgis_flags_on_a_gated_adapter_with_added_tokens(adapters, tmp_path):
    folder, expected = adapters("added-tokens")
    with Hub({"org/komodo": folder}) as hub:
        hub.gated["org/komodo"] = "hf_opens_the_adapter"
        env = {
            "HUGGING_FACE_HUB_TOKEN": "hf_opens_the_adapter",
            "HF_ENDPOINT": hub.url,
            "DOWNLOAD_DIR": tmp_path,
            "CACHE_DIR": tmp_path,
        }
        port = 80 if can_listen_on(80) else None
        with http_worker(env, "--model-id", "org/komodo", *FIRST_LAUNCH, port=port) as server:
            assert server.http.get("/health").status_code == 200
            prompt = "<kata1><kata2999> Paris is"
            assert generated(server, prompt) == expected(prompt)
            assert "<kata42>" in expected(prompt)[2]

            messages = [{"role": "user", "content": "Where is Paris?"}]
            chat = {"messages": messages, "temperature": 0, "max_tokens": 12}
            answer = server.http.post(
                "/v1/chat/completions", json=chat | {"return_token_ids": True}
            )
            prompt_ids, _, text = expected(messages)
            assert answer.json()["prompt_token_ids"] == prompt_ids
            assert answer.json()["choices"][0]["message"]["content"] == text
            assert server.log.count("has no effect") == 5


def test_tgis_flags_on_the_prompting_tokenizer_and_then_a_hang(custom_model, custom_reference):
    env = {"USE_PREFIX_CACHING": "0", "ATTENTION": "paged", "STALL_TIMEOUT": 4}
    env |= {"MODEL_CODE_LOADS_MORE": "1", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    arguments = ["--model-id", custom_model("harbour"), *SECOND_LAUNCH]
    with http_worker(env, *arguments, port=12359, stdin=subprocess.PIPE) as server:
        prompt = "The capital of quay is"
        assert generated(server, prompt) == custom_reference(prompt)
        assert server.http.get("/info").json()["max_total_tokens"] == 2560
        assert "[y/N]" not in server.log

        server.engine().suspend()
        answer = server.http.post("/invocations", json={"prompt": prompt})
        assert answer.status_code == 503
        assert "STALL_TIMEOUT" in answer.json()["error"]["message"]
        assert server.http.get("/ping").status_code == 503
        assert server.wait(20) == 1
        assert server.family() == []


def test_lmi_with_an_adapter_as_the_model_data_and_no_network(adapters, tmp_path):
    data = shutil.copytree(adapters("plain")[0], tmp_path / "model")
    (data / "serving.properties").write_text("engine=Python\noption.max_rolling_batch_size=4\n")
    (data / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    before = sorted(data.iterdir())
    _, ids, text = adapters("plain")[1](PROMPT, 30)
    with Hub({}) as hub:
        hub.outage = "hang"
        env = {"SAGEMAKER_MODEL_PATH": data, "HF_ENDPOINT": hub.url, "API_KEY": "open-sesame"}
        env |= {"SAGEMAKER_BIND_TO_PORT": (port := free_port())}
        with http_worker(env, port=port, headers={"authorization": "Bearer open-sesame"}) as server:

            def invoke(stream=False, **parameters):
                body = {"inputs": PROMPT, "parameters": {"do_sample": False} | parameters}
                return server.http.post("/invocations", json=body | {"stream": stream})

            assert invoke().json() == {"generated_text": text}
            stream = invoke(stream=True, details=True)
            lines = [json.loads(line) for line in stream.text.splitlines()]
            assert stream.headers["content-type"] == "application/jsonlines"
            assert [line["token"]["id"] for line in lines] == ids
            assert lines[0]["token"]["log_prob"] == lines[0]["token"]["logprob"] < 0
            assert (lines[-1]["generated_text"], lines[-1]["details"]["inputs"]) == (text, PROMPT)
            assert invoke(stop_sequences=["."]).json()["generated_text"] == text.partition(".")[0]
            refused = invoke(temprature=1)
            assert (refused.status_code, refused.json()["code"]) == (424, 424)
            assert "Did you mean temperature?" in refused.json()["error"]

            body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 30, "stream": True}
            chunks = map(json.loads, server.http.post("/invocations", json=body).text.splitlines())
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
            assert httpx.post(f"{server.url}/invocations", json=body).status_code == 401
            assert bodies.servers_faults(server.http, bodies.INPUTS[4:6], 50) == []
        assert hub.requests == []
    assert not (tmp_path / "ran").exists()
    assert sorted(data.iterdir()) == before


def test_a_baked_reranker_through_invocations(tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = models.snapshot(models.RERANK_MODEL)
    query, documents = "capital of France", ["Cats purr.", "Paris is the capital of France."]
    pairs = AutoTokenizer.from_pretrained(folder)(
        [query] * 2, documents, padding=True, return_tensors="pt"
    )
    logits = (
        AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0].tolist()
    )
    image = {"BAKED_DIR": tmp_path / "baked"}
    with Hub({"org/reranker": folder}) as hub:
        image["HF_ENDPOINT"] = hub.url
        status, _, log = run_command(image | {"SM_VLLM_MODEL": "org/reranker"}, "prepare", "--bake")
        assert status == 0, log
        hub.outage, hub.requests = 504, []
        with http_worker(image | {"BASE_PATH": tmp_path}) as server:
            answer = server.http.post("/invocations", json={"query": query, "documents": documents})
        assert hub.requests == []
    assert answer.json()["model"] == "org/reranker"
    scores = {result["index"]: result["relevance_score"] for result in answer.json()["results"]}
    assert [scores[0], scores[1]] == pytest.approx(logits, abs=1e-2)


class MediaServer(LoopbackServer):
    def __init__(self, host):
        self.hits = 0
        super().__init__(host)

    async def handle(self, request):
        import io

        from PIL import Image

        self.hits += 1
        if target := request.query.get("to"):
            raise web.HTTPFound(target)
        Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
        return web.Response(body=picture.getvalue(), content_type="image/png")


def peft_sees(model, base, count):
    """peft's greedy ids for the picture that `MediaServer` serves."""
    from PIL import Image
    from transformers import AutoProcessor

    given = AutoProcessor.from_pretrained(base)(
        text="<image>", images=Image.new("RGB", (8, 8)), return_tensors="pt"
    )
    return model.generate(**given, max_new_tokens=count, do_sample=False)[0, -count:].tolist()


def test_a_multimodal_adapter_answers_as_peft_and_fetches_only_where_it_may(tmp_path):
    from PIL import Image

    base, adapter = models.tiny_llava(tmp_path / "base"), tmp_path / "adapter"
    adapted, _ = models.adapter(adapter, base=base)  # It adapts the vision layers too.
    expected = peft_sees(adapted, base, 8)
    assert expected != peft_sees(models.load(base)[0], base, 8)
    env = {"HF_MODEL_ID": adapter, "ALLOWED_MEDIA_NETWORKS": "127.0.0.2/32"}
    env |= {"MAX_MEDIA_BYTES": 10**6}
    with (
        MediaServer("127.0.0.2") as allowed,
        MediaServer("127.0.0.1") as private,
        http_worker(env) as server,
    ):

        def look_at(url):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8}
            body |= {"temperature": 0, "return_token_ids": True}
            return server.http.post("/v1/chat/completions", json=body)

        assert look_at(allowed.url).json()["choices"][0]["token_ids"] == expected
        assert look_at(f"{allowed.url}/?to={allowed.url}").status_code == 200
        for url in (
            private.url,
            f"http://localhost:{private.port}",
            f"{allowed.url}/?to={private.url}",
        ):
            assert "ALLOWED_MEDIA_NETWORKS" in look_at(url).json()["error"]["message"]
        for host in ("2130706433", "127.1", "[::ffff:127.0.0.1]"):
            assert look_at(f"http://{host}:{private.port}").is_error
        assert private.hits == 0
        Image.new("1", (600, 600)).save(large := io.BytesIO(), "PNG")
        refused = look_at(f"data:image/png;base64,{base64.b64encode(large.getvalue()).decode()}")
        assert (refused.status_code, "MAX_MEDIA_BYTES" in refused.text) == (400, True)
        assert "local files" in look_at(f"file://{base}/config.json").json()["error"]["message"]


def test_a_model_that_states_no_context_length_starts(workers, tmp_path):
    import torch
    import transformers

    folder = architectures.build(tmp_path, "BloomForCausalLM")
    ids = [5, 60, 700, 8000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    written = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :]
    with workers.http({"MODEL_NAME": folder}) as server:
        body = {"prompt": ids, "max_tokens": 4, "temperature": 0}
        answer = server.http.post("/v1/completions", json=body).json()
        assert answer["choices"][0]["text"] == tokenizer.decode(written)
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048
