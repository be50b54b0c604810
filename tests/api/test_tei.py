"""TEI's routes and plain pooling jobs on a scripted app, and reading a model's pooling config."""

import json
import math
import re
from types import SimpleNamespace

import httpx
import pytest

from tests.harness.tiny_app import Letters, TinyApp, gateway
from worker.api.dialects import job
from worker.api.http_app import HttpApp
from worker.api.pooling_requests import Pooling
from worker.errors import StartupError
from worker.model import pooling_config
from worker.model.resolve import Model
from worker.settings import Settings

pytestmark = pytest.mark.anyio

VECTORS = {"data": [{"embedding": [0.6, 0.8]}]}
LEFT_OF_HALF_A_PAIR = {"inputs": "a\ud800", "truncation_direction": "left"}
MODELS = {
    "embedder": ("embed", Pooling(7, prompts={"query": "q: "})),
    "instructor": ("embed", Pooling(7, prompts={"query": "q: "}, pools_prompt=False)),
    "reranker": ("classify", Pooling(7, ["score"])),
    "decoder": ("classify", Pooling(800, ["score"], needs_its_end=True)),
    "classifier": ("classify", Pooling(7, ["no", "yes"])),
    "tagger": ("classify", Pooling(7, ["no", "yes"], "multi_label_classification")),
    "marker": ("token_classify", Pooling(7, ["no", "yes"])),
    "writer": ("generate", None),
}


class TypedLetters(Letters):
    async def fitted(self, texts, longest, side):
        return [1] * len(texts), list(range(len(texts)))


def behind(app, kind, **env):
    result = gateway(app, **env)
    task, result.served.pooling = MODELS[kind]
    result.served.tasks, result.served.tokenizer = (task,), TypedLetters()
    return result


async def post(app, kind, path, body, **env):
    transport = httpx.ASGITransport(HttpApp(behind(app, kind, **env)))
    return await httpx.AsyncClient(transport=transport).post(
        f"http://w{path}", content=json.dumps(body)
    )


@pytest.mark.parametrize(
    ("kind", "path", "body", "status", "error_type", "words"),
    [
        ("embedder", "/embed", {"inputs": []}, 400, "Empty", "inputs"),
        ("embedder", "/", {"inputs": ["a", ""]}, 400, "Empty", "inputs"),
        ("embedder", "/embed", LEFT_OF_HALF_A_PAIR, 422, "Validation", "surrogate"),
        ("embedder", "/embed", {}, 422, "Validation", "inputs"),
        ("embedder", "/embed", {"inputs": "a", "prompt_name": "x"}, 422, "Validation", "query"),
        ("embedder", "/embed", {"inputs": [1], "prompt_name": "query"}, 422, "Validation", "text"),
        ("embedder", "/embed", {"inputs": "a", "dimensions": 3}, 422, "Validation", "has 2"),
        ("embedder", "/embed", {"inputs": "a", "truncate": 5}, 422, "Validation", "truncate"),
        ("embedder", "/predict", {"inputs": "a"}, 424, "Backend", "embed"),
        ("instructor", "/", {"inputs": "a", "prompt_name": "query"}, 422, "Validation", "include_"),
        ("marker", "/invocations", {"inputs": "a"}, 424, "Backend", "/pooling"),
        ("writer", "/embed", {"inputs": "a"}, 424, "Backend", "generate"),
        ("reranker", "/rerank", {"query": "a", "texts": []}, 400, "Empty", "texts"),
        ("reranker", "/predict", {"inputs": [["a"], ["b", "c"]]}, 422, "Validation", "pairs"),
        ("classifier", "/rerank", {"query": "a", "texts": ["b"]}, 424, "Backend", "/predict"),
        ("classifier", "/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation", "batch"),
        ("classifier", "/predict", {"inputs": ["a", "b"]}, 424, "Backend", "token types"),
    ],
)
async def test_refusals_have_teis_shape(kind, path, body, status, error_type, words):
    answer = await post(TinyApp(whole=VECTORS), kind, path, body)
    assert (answer.status_code, answer.json()["error_type"]) == (status, error_type)
    assert words in answer.json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "env", "kept"),
    [
        ("/embed", {"inputs": "a"}, {}, 7),
        ("/embed", {"inputs": "a"}, {"AUTO_TRUNCATE": "false"}, None),
        ("/embed", {"inputs": "a", "truncate": False}, {"AUTO_TRUNCATE": "true"}, None),
        ("/invocations", {"inputs": "a"}, {"INPUTS_DIALECT": "lmi"}, None),
        ("/v1/embeddings", {"input": "a"}, {}, None),
        ("/v1/embeddings", {"input": "a"}, {"AUTO_TRUNCATE": "true"}, 7),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 3}, {"AUTO_TRUNCATE": "1"}, 3),
    ],
)
async def test_texts_are_cut_where_the_client_expects_it(path, body, env, kept):
    app = TinyApp(whole=VECTORS)
    assert (await post(app, "embedder", path, body, **env)).status_code == 200
    assert app.requests[0][1].get("truncate_prompt_tokens") == kept


async def test_a_decoder_that_reranks_keeps_the_end_of_its_template():
    app = TinyApp(whole={"data": [{"score": 0.0}]})
    await post(app, "decoder", "/rerank", {"query": "a", "texts": ["b"]}, AUTO_TRUNCATE="true")
    sent = app.requests[0][1]
    assert (sent["max_tokens_per_doc"], sent["truncate_prompt_tokens"]) == (700, None)


async def test_lmi_gets_a_list_of_vectors_and_its_own_errors():
    app, env = TinyApp(whole=VECTORS), {"OPTION_TASK": "text-embedding"}
    assert (await post(app, "embedder", "/invocations", {"inputs": "a"}, **env)).json() == [
        [0.6, 0.8]
    ]
    assert app.requests[0][1]["use_activation"] is True
    await post(app, "embedder", "/", {"inputs": "a", "parameters": {"normalize": False}}, **env)
    assert app.requests[1][1]["use_activation"] is False
    assert (await post(app, "embedder", "/invocations", {"inputs": 5}, **env)).json()["code"] == 424


@pytest.mark.parametrize(
    ("kind", "scores"), [("classifier", [0.75, 0.25]), ("tagger", [0.75, 0.5])]
)
async def test_labels_are_scored_as_in_training(kind, scores):
    app = TinyApp(whole={"data": [{"probs": [0.0, math.log(3)]}]})
    answer = (await post(app, kind, "/predict", {"inputs": "a"})).json()
    assert [one["label"] for one in answer] == ["yes", "no"]
    assert [one["score"] for one in answer] == pytest.approx(scores)


@pytest.mark.parametrize(
    ("given", "document"),
    [
        ({"documents": ["a"]}, {"document": {"text": "a"}}),
        ({"docs": ["a"]}, {}),
        ({"docs": ["a"], "return_docs": True}, {"document": "a"}),
    ],
)
async def test_a_plain_job_reranks(given, document):
    ranked = {"index": 0, "relevance_score": 0.5}
    app = TinyApp(whole={"results": [ranked | {"document": {"text": "a"}}]})
    outputs = [one async for one in job.run(behind(app, "reranker"), {"query": "q"} | given)]
    assert outputs == [{"results": [ranked | document]}]
    sent = {"query": "q", "documents": ["a"], "truncate_prompt_tokens": 7, "model": "tiny"}
    assert app.requests == [("/v1/rerank", sent)]


async def test_a_job_of_no_known_shape_is_told_this_models_shapes():
    (output,) = [one async for one in job.run(behind(TinyApp(), "embedder"), {"prompt": "a"})]
    assert "query with documents or docs" in output["error"]


def check(folder, mode, more=(), **env):
    kinds = ["Transformer", "Pooling", *more]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "q: "}}')
    if mode:
        (folder / "Pooling").mkdir(exist_ok=True)
        (folder / "Pooling/config.json").write_text(json.dumps(mode))
    model = Model("m", folder, folder, {}, {}, None, None, has_weights=True)
    pooling_config.check(Settings(environ=env), model, SimpleNamespace(runner_type="pooling"))


MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


@pytest.mark.parametrize(
    ("mode", "more", "env", "words"),
    [
        ({"pooling_mode_max_tokens": True}, (), {}, "by max,.*POOLING"),
        ({"pooling_mode": "weightedmean"}, (), {}, "weightedmean"),
        (MEAN | {"pooling_mode_cls_token": True}, (), {}, "mean and cls"),
        (None, (), {}, "config.json"),
        (MEAN, ["LayerNorm"], {}, "LayerNorm"),
        (MEAN, ["Dense"], {}, "lacks the files"),
        (MEAN, (), {"DEFAULT_PROMPT_NAME": "querry"}, "Did you mean query"),
        (MEAN | {"include_prompt": False}, (), {"DEFAULT_PROMPT_NAME": "query"}, "include_prompt"),
    ],
)
def test_vectors_that_would_differ_from_training_stop_the_start(tmp_path, mode, more, env, words):
    with pytest.raises(StartupError, match=words):
        check(tmp_path, mode, more, **env)
    check(tmp_path, MEAN if env else mode, more, POOLING="mean")


def test_a_masked_language_model_is_told_how_to_embed(tmp_path, caplog):
    config = {"architectures": ["BertForMaskedLM"]}
    served = SimpleNamespace(runner_type="pooling", attn_type="encoder_only", **config)
    pooling_config.check(
        Settings(environ={}), Model("m", tmp_path, tmp_path, config, {}, None, None), served
    )
    (warning,) = caplog.messages
    assert re.search("only /pooling.*POOLING=mean", warning)


class LowerCase(Letters):
    """Adds no special tokens, and never gives the id of a capital."""

    async def encode(self, text):
        return await super().encode(text.lower())


@pytest.mark.parametrize(
    ("given", "refused"),
    [
        ({"input": [list(b"own"), list(b"ids" * 200)]}, False),
        ({"input": [list(b"own"), list(b"Foreign")]}, True),
        ({"input": [list(b"Foreign" * 200)]}, True),
        ({"input": [[2**40]]}, True),
        ({"input": [list(b"own")], "model": "text-embedding-ada-002"}, True),
        ({"input": ["Text"], "model": "text-embedding-ada-002"}, False),
        ({"input": [list(b"Meant")], "add_special_tokens": False}, False),
        ({"input": [list(b"Meant")], "encoding_format": "float"}, False),
    ],
)
async def test_foreign_ids_are_known_without_special_tokens_too(given, refused):
    served = behind(app := TinyApp(whole=VECTORS), "embedder")
    served.served.tokenizer = LowerCase()
    routed = {"route": "/v1/embeddings", "body": {"encoding_format": "base64"} | given}
    (output,) = [one async for one in job.run(served, routed)]
    assert ("check_embedding_ctx_length" in output.get("error", "")) == refused
    assert [body["input"] for _, body in app.requests] == ([] if refused else [given["input"]])
