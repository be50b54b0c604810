"""EXTRA_MODELS on the real engine. Every answer is judged against transformers."""

import json
import re
import shutil

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import manual, models
from tests.harness.openai_route import OpenAIRoute
from tests.harness.processes import ROOT, eventually
from tests.harness.task_examples import run_example

pytestmark = pytest.mark.engine

QUERY, TEXTS = "What is the capital of France?", ["Cats purr.", "Paris is the capital of France."]
EMBEDDER, RERANKER = models.EMBEDDING_MODEL, models.RERANK_MODEL
SPEECH = ROOT / "tests/harness/speech/english.ogg"


@pytest.fixture(scope="module")
def vector():
    import transformers

    folder = models.snapshot(EMBEDDER)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(QUERY, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(folder)(**tokens).last_hidden_state[0].mean(0)
    return pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def best_score():
    import transformers

    folder = models.snapshot(RERANKER)
    pair = transformers.AutoTokenizer.from_pretrained(folder)(QUERY, TEXTS[1], return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return pytest.approx(model(**pair).logits.item(), abs=1e-2)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.tiny_llama(tmp_path_factory.mktemp("tiny"), initializer_range=0.2)


def entry(name, folder, **variables):
    return {"MODEL_NAME": str(folder), "SERVED_MODEL_NAME": name, "DTYPE": "float32"} | variables


def beside(main, *entries):
    return {"MODEL_NAME": main, "SERVED_MODEL_NAME": "chat", "EXTRA_MODELS": json.dumps(entries)}


@pytest.mark.contract
def test_the_manuals_search_on_the_queue(workers, reference, vector, best_score):
    for name in (models.CHAT_MODEL, EMBEDDER, RERANKER):
        models.snapshot(name)
    with (
        workers.queue(manual.example_variables("several-models.md")) as queue,
        OpenAIRoute(queue) as route,
    ):
        answer = run_example("A whole search on one endpoint", route.url, "several-models.md")
        assert answer == reference([{"role": "user", "content": f"{TEXTS[1]} {QUERY}"}])[2]
        (embedded,) = queue.submit({"input": QUERY}).output()
        assert embedded["data"][0]["embedding"] == pytest.approx(vector.expected, abs=2e-3)
        (ranked,) = queue.submit({"query": QUERY, "docs": TEXTS}).output()
        assert (ranked["model"], ranked["results"][0]["index"]) == (RERANKER, 1)
        assert queue.submit({"input": [], "model": EMBEDDER}).error()["code"] == 400


class TestOverHttp:
    @pytest.fixture(scope="class")
    def server(self, workers, tiny):
        env = beside(
            models.snapshot(),
            entry("embedder", models.snapshot(EMBEDDER)),
            entry("reranker", models.snapshot(RERANKER)),
            entry("guard", tiny, KV_CACHE_MEMORY_BYTES="64M"),
            entry("whisper", models.snapshot("openai/whisper-tiny"), KV_CACHE_MEMORY_BYTES="256M"),
        )
        with workers.http(env | {"API_KEY": "the-key"}) as server:
            server.http.headers["authorization"] = "Bearer the-key"
            server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="the-key")
            yield server

    def test_each_route_finds_its_model(self, server, vector, best_score):
        def post(path, body):
            return server.http.post(path, json=body).raise_for_status().json()

        assert post("/v1/embeddings", {"input": QUERY})["data"][0]["embedding"] == vector
        assert post("/invocations", {"input": QUERY})["data"][0]["embedding"] == vector
        assert post("/embed", {"inputs": QUERY}) == post("/", {"inputs": [QUERY]}) == [vector]
        scores = post("/rerank", {"query": QUERY, "texts": TEXTS, "raw_scores": True})
        assert scores[0] == {"index": 1, "score": best_score}
        assert post("/v1/rerank", {"query": QUERY, "documents": TEXTS})["model"] == "reranker"
        assert post("/invocations", {"prompt": "a", "max_tokens": 1})["model"] == "chat"
        heard = server.client.audio.transcriptions.create(model="whisper-1", file=SPEECH).text
        bare = server.http.post("/invocations", content=SPEECH.read_bytes())
        assert bare.json()["text"] == heard != ""

    def test_a_name_wins_and_an_unknown_one_is_refused(self, server, tiny):
        chunks = server.client.completions.create(
            model="guard", prompt=QUERY, temperature=0, max_tokens=12, stream=True
        )
        text = "".join(chunk.choices[0].text for chunk in chunks)
        assert text == models.greedy(*models.load(tiny), QUERY)[2]
        body = {"query": QUERY, "documents": TEXTS, "model": "embedder"}
        assert server.http.post("/v1/rerank", json=body).json()["model"] == "embedder"
        for path in ("/v1/embeddings", "/invocations"):
            refused = server.http.post(path, json={"input": QUERY, "model": "embeder"})
            assert (refused.status_code, "embedder, reranker" in refused.text) == (404, True)
        assert httpx.post(f"{server.url}/v1/embeddings", json={"input": "a"}).status_code == 401

    def test_a_batch_with_a_record_for_each(self, server, vector):
        records = [{"input": QUERY}, {"prompt": "a", "max_tokens": 1}, {"input": []}]
        lines = "\n".join(map(json.dumps, records))
        headers = {"content-type": "application/jsonlines"}
        answer = server.http.post("/invocations", content=lines, headers=headers)
        embedded, completed, failed = map(json.loads, answer.text.splitlines())
        assert embedded["data"][0]["embedding"] == vector
        assert (completed["model"], failed["error"]["code"]) == ("chat", 400)

    def test_models_metrics_and_the_log_cover_all(self, server):
        names = ["chat", "embedder", "reranker", "guard", "whisper"]
        assert [model.id for model in server.client.models.list()] == names
        answer = server.http.post("/v1/embeddings", json={"input": QUERY, "nonsense": 1})
        assert answer.headers["x-ignored-parameters"] == "nonsense"
        line = server.logged_request(answer.headers["x-request-id"])
        assert (line["model"], line["status"]) == ("embedder", 200)
        assert line["prompt_tokens"] == answer.json()["usage"]["prompt_tokens"]
        families = list(text_string_to_metric_families(server.http.get("/metrics").text))
        (tokens,) = (one for one in families if one.name == "vllm:prompt_tokens")
        assert [sample.labels["model_name"] for sample in tokens.samples] == names

    def test_a_caller_who_leaves_frees_the_extra_model(self, server):
        body = {"model": "guard", "prompt": "a", "max_tokens": 2000, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as answer:
            next(answer.iter_lines())
        line = server.logged_request(answer.headers["x-request-id"])
        assert (line["status"], line["finish_reason"]) == (499, "abort")


@pytest.mark.parametrize("victim", ["engine", "process"])
def test_the_death_of_one_ends_the_worker_with_its_cause(workers, tiny, victim):
    env = beside(tiny, entry("guard", tiny, KV_CACHE_MEMORY_BYTES="64M"))
    body = {"model": "guard", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with workers.http(env) as server:
        family = (main := workers.process()).children(recursive=True)
        engines = map(int, set(re.findall(r"EngineCore\w* pid=(\d+)", workers.log(both=True))))
        (engine,) = (one for one in map(psutil.Process, engines) if one.ppid() != main.pid)
        with server.http.stream("POST", "/v1/completions", json=body) as answer:
            next(lines := answer.iter_lines())
            (engine if victim == "engine" else engine.parent()).kill()
            assert "SIGKILL" in "".join(lines)
        assert eventually(lambda: not main.is_running(), 30)
        assert re.search(r"guard \(EXTRA_MODELS\): .* by SIGKILL", workers.log().splitlines()[-1])
        assert not [
            one for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE
        ]


def test_trust_does_not_carry_over(workers, tiny, custom_model, tmp_path):
    env = {"TRUST_REMOTE_CODE": 1, "MODEL_CODE_MARKER": tmp_path / "ran"}
    custom = entry("custom", custom_model("harbour"))
    result, _ = workers.job(beside(tiny, custom) | env, {"prompt": "a"})
    assert re.search(r"custom \(EXTRA_MODELS\): .*TRUST_REMOTE_CODE.*its entry", result["error"])
    assert not (tmp_path / "ran").exists()

    status, stdout, _ = workers.run(beside(tiny, custom | {"TRUST_REMOTE_CODE": 1}), "check")
    assert (status, bool(re.search(r"Tokenizer +HarbourTokenizer", stdout))) == (0, True)
    assert workers.run(beside(tiny, custom) | env, "check")[0] == 1


def test_verify_covers_every_model(workers, tiny):
    env = beside(tiny, entry("embedder", models.snapshot(EMBEDDER)))
    status, stdout, _ = workers.run(env, "verify", "--json")
    report = json.loads(stdout)
    assert (status, {one["model"] for one in report["probes"]}) == (0, {"chat", "embedder"})


def test_a_baked_image_serves_every_model_without_their_source(
    workers, tiny, vector, aws, tmp_path
):
    import boto3

    (s3 := boto3.client("s3")).create_bucket(Bucket="models")
    folder = shutil.copytree(models.snapshot(EMBEDDER), tmp_path / "embedder")
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        s3.upload_file(path, "models", str(path.relative_to(tmp_path)))
    baked = {"BAKED_DIR": tmp_path / "baked", "CACHE_DIR": None}
    env = beside(tiny, entry("embedder", "s3://models/embedder"))
    assert workers.run(env | aws | baked, "prepare", "--bake")[0] == 0
    unreachable = aws | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "DOWNLOAD_RETRY_WINDOW": 0}
    result, _ = workers.job(baked | unreachable, {"input": QUERY})
    assert result["output"][0]["data"][0]["embedding"] == vector
