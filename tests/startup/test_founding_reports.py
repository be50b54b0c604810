"""The reports that this project was founded on, each launched as its reporter launched it.

The models are tiny, and have the files of the real ones.
"""

import json
import subprocess

import boto3
import pytest

from tests.harness import old_models
from tests.harness.hub import Hub
from tests.harness.old_tokenizers import ASSISTANT, USER, VocabularyHost
from tests.harness.processes import http_worker, run_command
from tests.harness.sagemaker_runtime import SageMakerRuntime
from tests.harness.server import free_port
from tests.platforms.test_http_launches import FIRST_LAUNCH, SECOND_LAUNCH

pytestmark = pytest.mark.engine

PROMPT = "Hello 你好,  the object"


def tgi_request(prompt):
    return {"inputs": prompt, "parameters": {"max_new_tokens": 12, "decoder_input_details": True}}


def ids_in(answer):
    return tuple([token["id"] for token in answer["details"][key]] for key in ("prefill", "tokens"))


def test_baichuan2_7b_from_a_folder_with_tgis_flags(tmp_path):
    folder, port = tmp_path / "baichuan2-7b", free_port()
    expected = old_models.baichuan(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    env = {"USE_PREFIX_CACHING": 0, "ATTENTION": "paged"}
    arguments = [
        "--model-id",
        folder,
        *(port if flag == "12359" else flag for flag in SECOND_LAUNCH),
    ]
    with http_worker(env, *arguments, port=port, stdin=subprocess.PIPE) as server:
        answer = server.http.post("/generate", json=tgi_request(PROMPT)).json()
        assert ids_in(answer) == expected.greedy(PROMPT)

        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好"}]
        chat = {"messages": messages, "temperature": 0, "max_tokens": 12, "return_token_ids": True}
        answer = server.http.post("/v1/chat/completions", json=chat).json()
        prompt = [*expected.encode("Be brief."), USER, *expected.encode("你好"), ASSISTANT]
        ids = answer["prompt_token_ids"], answer["choices"][0]["token_ids"]
        assert ids == expected.greedy(prompt)
        assert "[y/N]" not in server.log
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_xgen_7b_8k_open_instruct_on_sagemaker(aws, tmp_path):
    repos = {
        "VMware/xgen-7b-8k-open-instruct": tmp_path / "instruct",
        "Salesforce/xgen-7b-8k-base": tmp_path / "base",
    }
    with VocabularyHost() as host, Hub(repos) as hub:
        expected = old_models.xgen(*repos.values(), host)
        env = {
            "HF_MODEL_ID": "VMware/xgen-7b-8k-open-instruct",
            "HF_MODEL_TRUST_REMOTE_CODE": "true",
            "SM_NUM_GPUS": 1,
            "SAGEMAKER_BIND_TO_PORT": (port := free_port()),
            "HF_ENDPOINT": hub.url,
            "DOWNLOAD_DIR": tmp_path / "hub",
            "CACHE_DIR": tmp_path / "cache",
        }
        status, _, log = run_command(env, "prepare")
        assert status == 0, log
        hub.outage, host.is_up = 503, False
        hub.requests.clear()
        with http_worker(env, port=port) as server, SageMakerRuntime(server.url) as runtime:
            client = boto3.client("sagemaker-runtime", endpoint_url=runtime.url)

            def invoke(body):
                request = {"Body": json.dumps(body), "ContentType": "application/json"}
                return json.load(client.invoke_endpoint(EndpointName="xgen", **request)["Body"])

            (answer,) = invoke(tgi_request(PROMPT))
            assert ids_in(answer) == expected.greedy(PROMPT)

            def repeated(token):
                body = {"prompt": PROMPT, "max_tokens": 3, "logit_bias": {token: 100}}
                return invoke(body | {"temperature": 0})["choices"][0]["text"]

            (the,), (part_of_a_character, *_) = expected.encode(" the"), expected.encode("你")
            assert repeated(part_of_a_character).strip("\ufffd") == ""
            assert repeated(2303) == ""  # A spare row.
            assert repeated(the) == " the the the"
        assert (hub.requests, host.downloads) == ([], 1)


def test_komodo_7b_chat_adapter_with_added_tokens_and_tgis_flags(tmp_path):
    name = "jan-hq/komodo-7b-chat-adapter"
    repos = {"meta-llama/Llama-2-7b-hf": tmp_path / "base", name: tmp_path / "adapter"}
    base = old_models.llama2(tmp_path / "base")
    words = [f"kata{number:04}" for number in range(3000)]
    expected = old_models.with_new_words(tmp_path / "adapter", base, next(iter(repos)), words)
    with Hub(repos) as hub:
        hub.gated = dict.fromkeys(repos, "hf_opens_both")
        env = {"HUGGING_FACE_HUB_TOKEN": "hf_opens_both", "HF_ENDPOINT": hub.url}
        env |= {"DOWNLOAD_DIR": tmp_path / "hub"}
        with http_worker(env, "--model-id", name, *FIRST_LAUNCH) as server:
            answer = server.http.post("/generate", json=tgi_request("kata0001kata2999 is")).json()
            prompt, new = ids_in(answer)
            assert (prompt, new) == expected.greedy("kata0001kata2999 is")
            assert prompt[:3] == [1, 1001, 3999]
            # As in transformers 4.31, which saved its tokenizers in this form.
            for text in ("it kata0002 is", "itkata0002is"):
                answer_to_it = server.http.post("/generate", json=tgi_request(text)).json()
                assert ids_in(answer_to_it)[0][2:] == [1002, prompt[3]]
            assert words[max(new) - 1000] in answer["generated_text"]
            assert "kata" not in server.log
