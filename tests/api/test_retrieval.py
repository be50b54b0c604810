"""Embeddings, rerank and classification on the real engine, against sentence-transformers."""

import json

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.harness import architectures, bodies, models, references
from tests.harness.task_examples import run_example

pytestmark = pytest.mark.engine

TEXTS = ["Cats purr.", "Paris is the capital of France."]
QUERY = "capital of France"
# TEXTS in cl100k_base, as LangChain's OpenAIEmbeddings sends them by default.
OPENAIS_IDS = [[34, 1900, 4087, 81, 13], [60704, 374, 279, 6864, 315, 9822, 13]]
LONG = " ".join(f"Sentence number {number} is about rivers." for number in range(200))


def close(expected):
    import numpy

    return pytest.approx(numpy.asarray(expected), abs=1e-3)


@pytest.fixture(scope="module")
def library():
    return references.sentence_transformers()


@pytest.fixture(scope="module")
def fine_tune(library, tmp_path_factory):
    """A model with its own pooling, a dense layer, prompts, a short limit and no normalising."""
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(models.snapshot(models.EMBEDDING_MODEL)), max_seq_length=48)
    model = library.SentenceTransformer(
        modules=[body, modules.Pooling(384, "lasttoken"), modules.Dense(384, 64)],
        prompts={"query": "query: ", "document": "passage: "},
        default_prompt_name="query",
        device="cpu",
    )
    model.save(str(folder := tmp_path_factory.mktemp("fine-tune")))
    return folder, model


class TestEmbeddings:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, workers, fine_tune):
        with workers.http({"HF_MODEL_ID": fine_tune[0], "MAX_BATCH_INPUTS": 3}) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def encode(cls, fine_tune):
        defaults = {"prompt": "", "normalize_embeddings": True}
        return lambda texts, **options: fine_tune[1].encode(texts, **defaults | options)

    def test_embed_and_inputs_give_normalised_vectors(self, server, encode):
        for path in ("/embed", "/", "/invocations"):
            assert server.http.post(path, json={"inputs": TEXTS}).json() == close(encode(TEXTS))
        assert server.http.post("/embed", json={"inputs": QUERY}).json() == close(encode([QUERY]))
        raw = server.http.post("/embed", json={"inputs": TEXTS, "normalize": False}).json()
        assert raw == close(encode(TEXTS, normalize_embeddings=False))
        cut = server.http.post("/embed", json={"inputs": TEXTS, "dimensions": 8}).json()
        assert cut == close(encode(TEXTS, truncate_dim=8))

    def test_the_inference_client(self, server, encode):
        client = InferenceClient(server.url)
        expected = encode([QUERY], prompt="passage: ")
        assert client.feature_extraction(QUERY, prompt_name="document") == close(expected)
        assert run_example("Retrieval", server.url) == close(encode(TEXTS) @ encode(QUERY))

    def test_long_texts_are_cut_as_the_library_cuts_them(
        self, server, encode, fine_tune, monkeypatch
    ):
        body = {"inputs": [LONG, QUERY], "prompt_name": "query"}
        expected = encode([LONG, QUERY], prompt="query: ")
        assert server.http.post("/embed", json=body).json() == close(expected)
        monkeypatch.setattr(fine_tune[1].tokenizer, "truncation_side", "left")
        left = server.http.post("/embed", json=body | {"truncation_direction": "Left"}).json()
        assert left == close(encode([LONG, QUERY], prompt="query: "))
        assert left != close(expected)
        whole = server.http.post("/embed", json=body | {"truncate": False})
        assert (whole.status_code, whole.json()["error_type"]) == (422, "Validation")
        assert '"truncate": true' in whole.json()["error"]

    def test_vllms_routes_add_and_cut_nothing_unasked(self, server, encode):
        def vectors(path, **body):
            answer = server.http.post(path, json={"input": TEXTS} | body).json()
            return [item["embedding"] for item in answer["data"]]

        assert vectors("/invocations") == close(encode(TEXTS, normalize_embeddings=False))
        prompted = encode(TEXTS, prompt="query: ", normalize_embeddings=False)
        assert vectors("/v1/embeddings", prompt_name="query") == close(prompted)
        assert "DEFAULT_PROMPT_NAME=query" in server.log
        refusal = server.http.post("/v1/embeddings", json={"input": LONG}).json()["error"]
        assert "truncate_prompt_tokens" in refusal["message"]
        assert "AUTO_TRUNCATE" in refusal["message"]

    def test_ids_from_openais_tokenizer_are_refused(self, server):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        for ids in OPENAIS_IDS:  # Only the second list has ids outside the vocabulary.
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                client.embeddings.create(model="tgi", input=[ids])

    def test_the_models_own_ids_are_served(self, server, encode, fine_tune):
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").embeddings.create
        ids = fine_tune[1].tokenizer(TEXTS)["input_ids"]
        vectors = [item.embedding for item in create(model="tgi", input=ids).data]
        assert vectors == close(encode(TEXTS, normalize_embeddings=False))
        bare = [one[1:-1] for one in ids]
        by_hand = server.http.post("/v1/embeddings", json={"input": bare}).json()["data"]
        meant = create(model="tgi", input=bare, extra_body={"add_special_tokens": False}).data
        assert [item.embedding for item in meant] == close([one["embedding"] for one in by_hand])

    def test_too_many_inputs_are_refused(self, server):
        for path, key, status in (("/invocations", "input", 400), ("/embed", "inputs", 422)):
            answer = server.http.post(path, json={key: TEXTS * 2})
            assert (answer.status_code, "MAX_BATCH_INPUTS" in answer.text) == (status, True)


def test_jobs_for_an_uncased_model_with_a_default_prompt(workers, library):
    model = library.SentenceTransformer(str(models.snapshot(models.EMBEDDING_MODEL)), device="cpu")
    expected = model.encode([QUERY, LONG], prompt="query: ")
    env = {"MODEL_NAME": models.EMBEDDING_MODEL, "DEFAULT_PROMPT": "query: ", "AUTO_TRUNCATE": "1"}
    routed = {"openai_route": "/v1/embeddings", "openai_input": {"input": [QUERY, LONG]}}
    with workers.queue(env) as queue:
        for job in ({"input": [QUERY, LONG]}, routed):
            (result,) = queue.submit(job).output()
            assert [item["embedding"] for item in result["data"]] == close(expected)
        (result,) = queue.submit({"query": QUERY, "docs": TEXTS, "return_docs": True}).output()
        assert [one["document"] for one in result["results"]] == TEXTS[::-1]
        empty = queue.submit({"query": QUERY, "docs": [], "return_docs": True})
        assert empty.error()["code"] == 400
        assert "Tokenizer:" not in queue.log


def test_an_endpoint_moved_from_lmi_gives_a_bare_list_of_vectors(workers, library):
    model = library.SentenceTransformer(str(models.snapshot(models.EMBEDDING_MODEL)), device="cpu")
    env = {"OPTION_MODEL_ID": models.EMBEDDING_MODEL, "OPTION_TASK": "text-embedding"}
    with workers.http(env) as server:
        for inputs, texts in ((TEXTS, TEXTS), (QUERY, [QUERY])):
            answer = server.http.post("/invocations", json={"inputs": inputs})
            assert answer.json() == close(model.encode(texts, normalize_embeddings=True))
        refusal = server.http.post("/invocations", json={"inputs": LONG})
        assert (refusal.status_code, refusal.json()["code"]) == (424, 424)


def test_a_masked_language_model_embeds_when_a_pooling_is_set(workers, library, tmp_path):
    folder = architectures.build(tmp_path, "BertForMaskedLM")
    models.edit_json(folder / "tokenizer_config.json", chat_template=None)
    expected = library.SentenceTransformer(str(folder), device="cpu").encode(
        QUERY, normalize_embeddings=True
    )
    with workers.http({"MODEL_NAME": folder, "POOLING": "mean"}) as server:
        assert server.http.post("/embed", json={"inputs": QUERY}).json() == close([expected])


@pytest.mark.parametrize(
    ("modules", "env", "served"),
    [
        ((), {}, "BertForMaskedLM"),
        ((), {"OPTION_TASK": "text-embedding"}, "BertModel"),
        ((), {"POOLING": "cls", "REPAIR_MODEL": "0"}, "BertForMaskedLM"),
        (("Transformer", "Pooling"), {}, "BertModel"),
        (("MLMTransformer", "SpladePooling"), {"CONVERT": "embed"}, "BertForMaskedLM"),
    ],
)
def test_a_masked_language_model_loses_its_head_only_to_embed(plan, tmp_path, modules, env, served):
    folder = architectures.build(tmp_path / "model", "BertForMaskedLM")
    if modules:
        listed = [{"type": f"sentence_transformers.{kind}", "path": ""} for kind in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
    # The cached result of this check must not be reused under other settings.
    plan(MODEL_NAME=folder).check_tensors()
    assert plan(MODEL_NAME=folder, **env).check_tensors().config["architectures"] == [served]


@pytest.mark.contract
def test_a_reranker_scores_as_the_cross_encoder(workers, library):
    import torch

    model = library.CrossEncoder(str(models.snapshot(models.RERANK_MODEL)), device="cpu")
    texts = [*TEXTS, LONG]
    logits = model.predict([(QUERY, text) for text in texts])
    order = list(logits.argsort()[::-1])
    with workers.http({"MODEL_NAME": models.RERANK_MODEL}) as server:
        body = {"query": QUERY, "texts": texts}
        raw = server.http.post("/rerank", json=body | {"raw_scores": True}).json()
        assert [rank["index"] for rank in raw] == order
        assert [rank["score"] for rank in raw] == close(logits[order])
        best = server.http.post("/invocations", json=body | {"return_text": True}).json()[0]
        chance = torch.tensor(logits[1]).sigmoid().item()
        assert best == {"index": 1, "score": close(chance), "text": TEXTS[1]}
        pair = server.http.post("/predict", json={"inputs": [QUERY, TEXTS[1]]}).json()
        assert pair == [{"label": "LABEL_0", "score": close(chance)}]

        body = {"query": QUERY, "documents": texts}
        assert "truncate_prompt_tokens" in server.http.post("/rerank", json=body).text
        cut = server.http.post("/rerank", json=body | {"truncate_prompt_tokens": -1}).json()
        assert [one["relevance_score"] for one in cut["results"]] == close(logits[order])

        # Both texts are cut to half of the context, whatever their length beyond that.
        expected, before = model.predict([(LONG, LONG)])[0], server.peak_memory()
        body = {"query": LONG * 14, "texts": [LONG * 14], "raw_scores": True}
        assert server.http.post("/rerank", json=body).json()[0]["score"] == close(expected)
        assert server.peak_memory() - before < 200 * 2**20
        body = {"query": LONG, "documents": TEXTS, "max_tokens_per_doc": 5}
        assert server.http.post("/rerank", json=body).status_code == 400
        assert bodies.servers_faults(server.http, bodies.POOLING, 40) == []


def test_a_classifier_scores_texts_and_pairs(workers, library, tmp_path):
    import torch
    import transformers

    labels = ["against", "neutral", "for"]
    transformers.RobertaTokenizer.from_pretrained(
        models.snapshot(models.PLAIN_MODEL),
        **{f"{name}_token": "<|endoftext|>" for name in ("cls", "sep", "pad", "mask")},
        model_max_length=64,
    ).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.RobertaConfig(
        **sizes,
        num_hidden_layers=1,
        type_vocab_size=1,
        initializer_range=0.2,
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(0)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-classification", str(tmp_path), top_k=None, device="cpu")
    pair = library.CrossEncoder(str(tmp_path), device="cpu").predict((QUERY, LONG))

    def like(results):
        return [{"label": one["label"], "score": close(one["score"])} for one in results]

    with workers.http({"MODEL_NAME": tmp_path}) as server:
        expected = [like(pipeline(text)[0]) for text in TEXTS]
        assert server.http.post("/invocations", json={"inputs": TEXTS[0]}).json() == expected[0]
        batch = {"inputs": [[text] for text in TEXTS]}
        assert server.http.post("/predict", json=batch).json() == expected
        found = InferenceClient(server.url).text_classification(TEXTS[0], top_k=2)
        assert [{"label": one.label, "score": one.score} for one in found] == expected[0][:2]
        raw = server.http.post("/predict", json={"inputs": [QUERY, LONG], "raw_scores": True})
        scores = {one["label"]: one["score"] for one in raw.json()}
        assert [scores[label] for label in labels] == close(pair)
        longest = server.http.post("/classify", json={"input": LONG, "truncate_prompt_tokens": -1})
        assert longest.json()["usage"]["prompt_tokens"] == 510
