"""LORA_SOURCE on the real engine. Every answer is judged against peft."""

import functools
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anthropic
import boto3
import openai
import pytest

from tests.harness import damage, manual, models
from tests.harness.openai_route import OpenAIRoute
from tests.harness.processes import eventually
from tests.harness.task_examples import run_example
from worker.record import record

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

PROMPT = "The capital of France is " * 30  # Longer than a block of the prefix cache.
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
ROOM, WEIGHTS = 2, "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.tiny_llama(tmp_path_factory.mktemp("base"), initializer_range=0.2)


@pytest.fixture(scope="module")
def source(base, tmp_path_factory):
    """The folder of adapters. `train` saves one there, and gives peft's greedy answer from it."""
    folder = tmp_path_factory.mktemp("source")

    def train(name, seed, *, recorded=False, **lora):
        model, tokenizer = models.adapter(folder / name, base=base, seed=seed, r=8, **lora)
        if recorded:
            record(model, tokenizer, folder / name)
        return functools.cache(
            lambda chat=False: models.greedy(model, tokenizer, QUESTION if chat else PROMPT)
        )

    return SimpleNamespace(folder=folder, train=train, acme=train("acme", 1))


def settings(base, place):
    env = {"MODEL_NAME": base, "SERVED_MODEL_NAME": "base", "LORA_SOURCE": place}
    return env | {"MAX_CPU_LORAS": ROOM, "MAX_LORAS": ROOM, "MAX_LORA_RANK": 16, "LORA_REFRESH": 0}


def complete(server, model, **more):
    body = {"model": model, "prompt": PROMPT, "return_token_ids": True} | GREEDY | more
    return server.http.post("/v1/completions", json=body)


def ids(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def failure(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.contract
class TestFromAFolder:
    @pytest.fixture(scope="class")
    def server(self, workers, base, source, tmp_path_factory):
        cache = tmp_path_factory.mktemp("cache")
        env = settings(base, source.folder) | {"MAX_ADAPTER_BYTES": "1M", "CACHE_DIR": cache}
        with workers.http(env) as server:
            # Unlike `rglob`, `os.walk` lets a folder disappear.
            server.copies = lambda: [
                Path(at) for at, _, names in os.walk(cache) if WEIGHTS in names
            ]
            yield server

    def test_an_adapter_and_the_base_side_by_side(self, server, base, source):
        plain = models.greedy(*models.load(base), PROMPT)[1]
        assert ids(complete(server, "base")) == plain
        answer = complete(server, "acme")
        assert ids(answer) == source.acme()[1] != plain
        assert answer.json()["model"] == server.logged_request(answer.json()["id"])["model"]
        assert answer.json()["model"] == "acme"

    def test_every_dialect(self, server, source):
        text, reply, post = source.acme()[2], source.acme(True)[2], server.http.post
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        chunks = chat.chat.completions.create(
            model="acme", messages=QUESTION, stream=True, **GREEDY
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply
        options = {"model": "acme", "temperature": 0, "max_output_tokens": 12}
        assert chat.responses.create(input=QUESTION, **options).output_text == reply
        messages = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
        answer = messages.create(
            model="acme", messages=QUESTION, max_tokens=12, extra_body={"temperature": 0}
        )
        assert (answer.model, answer.content[0].text) == ("acme", reply)

        inputs = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12}}
        by_id = inputs | {"parameters": inputs["parameters"] | {"adapter_id": "acme"}}
        header = {"x-amzn-sagemaker-adapter-identifier": "acme"}
        for answer in (
            post("/generate", json=by_id),
            post("/generate", json=inputs | {"model": "acme"}),
            post("/invocations", json=inputs | {"adapters": ["acme"]}),
            post("/invocations", json=inputs, headers=header),
            post("/invocations", json={"model": "acme", "prompt": PROMPT} | GREEDY),
        ):
            assert f'{json.dumps(text)[1:-1]}"' in json.dumps(answer.json())

    def test_a_new_version_reads_no_cache_of_the_old_and_pins_hold(self, server, source):
        first = source.train("moving", 2)
        answer = complete(server, "moving")
        assert ids(answer) == first()[1]
        old = server.logged_request(answer.json()["id"])["adapter_version"]
        shutil.copytree(source.folder / "moving", source.folder / "moving/v1")
        second = source.train("moving", 3)
        answer = complete(server, "moving")
        assert ids(answer) == second()[1] != first()[1]
        line = server.logged_request(answer.json()["id"])
        assert (line["cached_tokens"], line["adapter_version"] != old) == (0, True)
        assert ids(complete(server, f"moving@{old}")) == first()[1]
        assert ids(complete(server, "moving@v1")) == first()[1]
        assert failure(complete(server, "moving@v2"))[0] == 404

    def test_more_adapters_at_once_than_there_is_room_for(self, server, source):
        expected = {f"t{n}": source.train(f"t{n}", 10 + n)()[1] for n in range(5)}
        assert len({*map(tuple, expected.values())}) == 5
        with ThreadPoolExecutor(15) as pool:
            answers = pool.map(lambda name: ids(complete(server, name)), [*expected] * 3)
        assert list(answers) == [*expected.values()] * 3
        assert eventually(lambda: len(server.copies()) <= ROOM, 60)

    def test_no_caller_learns_of_another_tenant(self, server, source):
        ids(complete(server, "acme"))
        status, message = failure(complete(server, "acm"))
        assert (status, "acme" in message) == (404, False)
        assert [one["id"] for one in server.http.get("/v1/models").json()["data"]] == ["base"]
        for path in ("/metrics", "/info"):
            assert "acme" not in server.http.get(path).text
        (copy, *_) = server.copies()
        for name in (f"on-demand:{copy.parent.name}", str(source.folder / "acme")):
            assert failure(complete(server, name))[0] == 404

    @pytest.mark.parametrize(
        ("lora", "config", "cause"),
        [
            ({"rank_pattern": {"q_proj": 32}}, {}, "MAX_LORA_RANK"),
            ({"use_dora": True}, {}, "(?i)dora"),
            ({"modules_to_save": ["lm_head"]}, {}, "MAX_ADAPTER_BYTES"),
            ({"recorded": True}, {"lora_alpha": 8}, "training record"),
        ],
    )
    def test_a_bad_adapter_fails_with_the_cause(self, server, source, request, lora, config, cause):
        source.train(name := f"bad-{request.node.callspec.indices['lora']}", 4, **lora)
        damage.configure(source.folder / name, **config)
        status, message = failure(complete(server, name))
        assert (status, "on-demand" in message) == (400, False)
        assert re.search(cause, message)
        assert ids(complete(server, "acme")) == source.acme()[1]

    def test_an_adapter_is_repaired_and_held_to_its_record(self, server, source):
        expected = source.train("compiled", 5, recorded=True)
        damage.edit_tensors(
            source.folder / "compiled",
            lambda old: {
                k.replace("model.model.", "model._orig_mod.model."): v for k, v in old.items()
            },
        )
        assert ids(complete(server, "compiled")) == expected()[1]

    def test_half_an_upload_is_not_served(self, server, source):
        expected = source.train("late", 6)
        whole = (weights := source.folder / "late/adapter_model.safetensors").read_bytes()
        weights.unlink()
        assert failure(complete(server, "late"))[0] == 503
        weights.write_bytes(whole[:-100])
        assert failure(complete(server, "late"))[0] == 503
        weights.write_bytes(whole)
        assert ids(complete(server, "late")) == expected()[1]


def test_the_manuals_customers_on_the_queue_from_s3(workers, base, source, aws):
    env = manual.example_variables("adapters.md")
    bucket, _, prefix = env["LORA_SOURCE"].removeprefix("s3://").partition("/")
    (s3 := boto3.client("s3")).create_bucket(Bucket=bucket)
    with workers.queue(env | aws | {"MODEL_NAME": base}) as queue, OpenAIRoute(queue) as route:
        assert queue.submit({"model": "nobody", "prompt": "Hi"}).error()["code"] == 404
        for path in (source.folder / "acme").iterdir():
            s3.upload_file(path, bucket, f"{prefix}/acme/{path.name}")
        answer = run_example("Many customers on one endpoint", route.url, "adapters.md")
        assert answer == source.acme(True)[2]
        job = queue.submit(models.greedy_job(PROMPT) | {"model": "acme"})
        assert models.answer_of(job.output()) == source.acme()
