"""Jobs from a loopback queue, through the real SDK, to the real engine."""

import json
import re

import httpx
import pytest

from tests.harness import bodies, models
from tests.harness.console import CONSOLE_DEFAULTS
from tests.harness.manual import example_jobs
from tests.harness.models import CHAT_MODEL, answer_of, greedy_job
from tests.harness.processes import SMALL_ENGINE, eventually, worker
from tests.harness.properties import examples
from tests.harness.queue import Queue, events, streamed_text
from tests.harness.server import free_port

pytestmark = pytest.mark.engine

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
TOKEN = "hf_dummyTokenThatMustStayHidden"
ENDLESS = {"prompt": "1 2 3", "max_tokens": 4000, "ignore_eos": True}


def openai_job(route, **body):
    return {"openai_route": route, "openai_input": body}


class TestChatModel:
    @pytest.fixture(scope="class")
    @classmethod
    def queue(cls, adapters):
        modules = [{"name": kind, "path": str(adapters(kind)[0])} for kind in ("plain", "wide")]
        env = {
            "MODEL_NAME": CHAT_MODEL,
            "HF_TOKEN": TOKEN,
            "VLLM_API_KEY": "guards-http-only",
            "LORA_MODULES": json.dumps(modules),
            "ENABLE_LORA": "false",
            "MAX_LORA_RANK": "16",
            "ENABLE_AUTO_TOOL_CHOICE": "true",
            "VLLM_EXTRA_ARGS": "--tool-call-parser hermes",
            "DEFAULT_MAX_TOKENS": "40",
            "VLLM_LOG_STATS_INTERVAL": "0.2",
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",
            "VLLM_SERVER_DEV_MODE": "1",
        }
        models.snapshot()
        with Queue() as queue, worker(env | queue.env) as queue.worker:
            queue.worker.wait_for_log("Taking up to")
            yield queue

    def test_a_plain_prompt_has_both_audiences_shapes(self, queue, reference):
        output = queue.submit(greedy_job(PROMPT)).output()
        prompt_ids, _, text = expected = reference(PROMPT)
        assert answer_of(output) == expected
        assert output[0]["choices"][0]["text"] == text
        usage = output[0]["usage"]
        assert (usage["input"], usage["output"]) == (len(prompt_ids), usage["completion_tokens"])

    def test_every_way_to_ask_for_the_template_gives_the_same_ids(self, queue, reference):
        templated = greedy_job(MESSAGES[0]["content"]) | {"apply_chat_template": True}
        listed = greedy_job(PROMPT) | {"prompt": MESSAGES}
        for job in queue.submit_all([greedy_job(MESSAGES), templated, listed]):
            assert answer_of(job.output()) == reference(MESSAGES)

    def test_a_stream_is_whole_events_and_the_result_is_their_sum(self, queue, reference):
        job = queue.submit(greedy_job(MESSAGES) | {"stream": True})
        assert job.output() == job.chunks
        assert all(chunk.startswith("data: ") and chunk.endswith("\n\n") for chunk in job.chunks)
        assert job.chunks[-1].endswith("data: [DONE]\n\n")
        assert streamed_text(job.chunks) == reference(MESSAGES)[2]

    def test_concurrent_jobs_each_get_their_own_answer(self, queue, reference):
        prompts = [f"The number after {number} is" for number in range(10)]
        jobs = queue.submit_all([greedy_job(prompt, 6) for prompt in prompts])
        assert [answer_of(job.output()) for job in jobs] == [reference(p, 6) for p in prompts]

    def test_a_completion_without_a_limit_is_not_cut_at_sixteen(self, queue):
        body = {"prompt": PROMPT, "ignore_eos": True}
        for job in queue.submit_all([body, openai_job("/v1/completions", **body)]):
            assert job.output()[0]["usage"]["completion_tokens"] == 40
            assert job.output()[0]["choices"][0]["finish_reason"] == "length"

    def test_openai_routes(self, queue, reference):
        prompt_ids, _, text = reference(MESSAGES)

        def call(route, **body):
            return queue.submit(openai_job(route, **body)).output()[0]

        greedy = {"temperature": 0, "max_tokens": 12}
        chat = call("/v1/chat/completions", model=CHAT_MODEL, messages=MESSAGES, **greedy)
        assert chat["choices"][0]["message"]["content"] == text
        assert call("/v1/messages", messages=MESSAGES, **greedy)["content"][0]["text"] == text
        response = call("/v1/responses", input=MESSAGES, temperature=0, max_output_tokens=12)
        assert response["output"][0]["content"][0]["text"] == text
        assert call("/tokenize", messages=MESSAGES)["tokens"] == prompt_ids
        assert [model["id"] for model in call("/v1/models")["data"]] == [
            CHAT_MODEL,
            "plain",
            "wide",
        ]
        routed = queue.submit({"route": "/detokenize", "body": {"tokens": reference(PROMPT)[0]}})
        assert routed.output()[0]["prompt"] == PROMPT

    def test_the_manuals_example_jobs(self, queue, reference):
        jobs = queue.submit_all(example_jobs())
        assert len(jobs) >= 4
        for job in jobs:
            if job.input.get("stream"):
                assert streamed_text(job.output()).strip()
            elif job.input.get("route") == "/tokenize":
                assert job.output()[0]["tokens"] == reference(job.input["body"]["prompt"], 1)[0]
            else:
                (result,) = job.output()
                (choice,) = result["choices"]
                assert (choice.get("text") or choice["message"]["content"]).strip()
                assert 0 < result["usage"]["completion_tokens"] <= 8

    def test_json_schema_and_tool_calls(self, queue):
        schema = {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        }
        chat = {"messages": MESSAGES, "temperature": 0, "max_tokens": 60}
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
        tool = {
            "type": "function",
            "function": {"name": "visit", "parameters": schema, "strict": True},
        }
        named = {"type": "function", "function": {"name": "visit"}}
        shaped, called = (
            queue.submit(openai_job("/v1/chat/completions", **chat, **more)).output()[0]
            for more in ({"response_format": shape}, {"tools": [tool], "tool_choice": named})
        )
        places = ({"city": "Paris"}, {"city": "Rome"})
        assert json.loads(shaped["choices"][0]["message"]["content"]) in places
        function = called["choices"][0]["message"]["tool_calls"][0]["function"]
        assert function["name"] == "visit"
        assert json.loads(function["arguments"]) in places

    def test_adapters_beyond_the_consoles_limits_answer_as_peft(self, queue, adapters, reference):
        answers = [reference(PROMPT)]
        for kind in ("plain", "wide"):
            answers.append(answer_of(queue.submit(greedy_job(PROMPT, model=kind)).output()))
            assert answers[-1] == adapters(kind)[1](PROMPT)
        assert len({text for _, _, text in answers}) == 3
        error = queue.submit(greedy_job(PROMPT, model="typo")).error()
        assert error["code"] == 404
        assert "plain" not in error["message"]  # It may be another customer's.

    def test_vllms_errors_keep_status_type_and_message(self, queue):
        error = queue.submit({"prompt": PROMPT, "sampling_params": {"temperature": -1}}).error()
        assert (error["code"], error["type"]) == (400, "BadRequestError")
        assert "temperature" in error["message"]
        wrong = queue.submit({"prompt": PROMPT, "sampling_params": {"top_p": "high"}}).error()
        assert "top_p" in wrong["message"]
        assert 'File "' not in wrong["message"]
        assert (
            "generate" in queue.submit(openai_job("/v1/embeddings", input="x")).error()["message"]
        )

    def test_no_body_gives_a_500(self, queue):
        jobs = queue.submit_all(examples(bodies.jobs(bodies.JOBS), 100))
        failed = [job for job in jobs if "error" in job.result()]
        assert 0 < len(failed) < len(jobs)
        assert [(job.input, job.error()) for job in failed if job.error()["code"] >= 500] == []

    def test_admin_routes_are_out_of_reach_even_in_dev_mode(self, queue):
        paths = ["/sleep", "/v1/../sleep", "//pause", "/%73leep", "/v1/models/../../pause"]
        jobs = queue.submit_all([{"route": path, "body": {"level": 1}} for path in paths])
        assert {job.error()["code"] for job in jobs} == {404}

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_cancelled_job_frees_the_engine(self, queue, stream):
        def last_report():
            return re.findall(r"Running: (\d+) reqs", "".join(queue.worker.lines[-30:]))[-1:]

        job = queue.submit(ENDLESS | {"stream": stream})
        assert eventually(lambda: last_report() == ["1"], 30)
        queue.cancel(job)
        assert eventually(lambda: last_report() == ["0"], 10)  # It would run for minutes.
        assert job.results == []

    def test_the_log_has_settings_and_phases_but_no_secret_or_prompt(self, queue):
        queue.submit(greedy_job("A very private remark")).output()
        queue.submit({"prompt": "A very private remark", "top_p": "x\nERROR forged"}).error()
        log = queue.worker.log + queue.worker.stdout
        assert "tool_call_parser = hermes (--tool-call-parser in VLLM_EXTRA_ARGS)" in log
        assert re.search(r"Ready in [\d.]+ s \(settings [\d.]+, checks .* warm-up [\d.]+\)", log)
        commands = str([process.cmdline() for process in queue.worker.family()])
        for private in (TOKEN, "guards-http-only", "very private", "\nERROR forged"):
            assert private not in log + commands

    def test_a_job_is_logged_under_its_id_and_can_fetch_the_metrics(self, queue):
        job = queue.submit({"prompt": PROMPT, "max_tokens": 7, "ignore_eos": True, "stream": True})
        job.output()
        line = queue.worker.logged_request(job.id)
        assert (line["prompt_tokens"], line["completion_tokens"], line["status"]) == (5, 7, 200)
        (output,) = queue.submit({"route": "/metrics"}).output()
        assert "vllm:num_requests_running" in output["metrics"]

    def test_the_heartbeat_can_be_stopped_without_harm(self, queue, reference):
        assert queue.pinged.wait(10)
        family = queue.worker.family()
        heartbeat = max(family, key=lambda process: process.create_time())
        heartbeat.terminate()
        assert eventually(lambda: heartbeat not in queue.worker.family(), 10)
        assert answer_of(queue.submit(greedy_job(PROMPT)).output()) == reference(PROMPT)

    def test_last_of_all_sigterm_ends_every_process(self, queue):
        queue.worker.popen.terminate()
        assert queue.worker.wait(30) == 0
        assert queue.worker.family() == []


def test_the_sdks_test_server_and_the_old_stream_formats():
    port = free_port()
    env = {
        "MODEL_NAME": models.PLAIN_MODEL,
        "STREAM_FORMAT": "tokens",
        "RAW_OPENAI_OUTPUT": "false",
    }
    _, _, text = models.greedy(*models.load(models.snapshot(models.PLAIN_MODEL)), PROMPT)
    arguments = ["--rp_serve_api", "--rp_api_host", "127.0.0.1", "--rp_api_port", port]
    with worker(env, *arguments) as process:
        process.wait_for_log("Uvicorn running")

        def run(job_input):
            url = f"http://127.0.0.1:{port}/runsync"
            return httpx.post(url, json={"input": job_input}, timeout=60).json()["output"]

        batches = run(greedy_job(PROMPT) | {"stream": True})
        assert "".join(piece for b in batches for piece in b["choices"][0]["tokens"]) == text
        assert batches[-1]["usage"] == {"input": 5, "output": 12}
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12, "stream": True}
        lists = run(openai_job("/v1/completions", **body))
        assert "".join(chunk["choices"][0]["text"] for part in lists for chunk in part) == text
        assert "CHAT_TEMPLATE" in run({"messages": MESSAGES})[0]["error"]
        process.popen.terminate()
        process.wait(30)
        assert process.family() == []


def test_the_consoles_defaults_and_a_byte_level_tokenizer_labelled_llama(
    reference, tmp_path, workers
):
    from transformers import AutoTokenizer

    folder = models.copy_of(tmp_path)
    # Without the second key, transformers 4 gives this class a start token.
    label = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}
    models.edit_json(folder / "tokenizer_config.json", **label)
    mislabelled = AutoTokenizer.from_pretrained(folder)
    loses_spaces = " " not in mislabelled.decode(mislabelled.encode(PROMPT))
    # The transformers of vLLM 0.32 believes the label. Newer releases correct it themselves.
    assert loses_spaces or type(mislabelled).__name__ == "TokenizersBackend"
    env = dict.fromkeys(SMALL_ENGINE) | CONSOLE_DEFAULTS | {"MODEL_NAME": folder}
    # ENFORCE_EAGER=false costs minutes of C++ compilation on a CPU, so torch is told not to.
    env["TORCH_COMPILE_DISABLE"] = 1
    clear = "January, February, March, April,"  # No near tie that bfloat16 could turn.
    result, log = workers.job(env, greedy_job(clear))
    assert answer_of(result["output"]) == reference(clear)
    warnings = re.findall(r"^WARNING .*\[llm-worker\] (.*)", log, re.M)
    assert ["has no effect" in warning for warning in warnings[:2]] == [True, True]
    assert ["tokenizer.json" in warning for warning in warnings[2:]] == [True] * loses_spaces


def test_tensor_parallel_size_two_answers_as_transformers():
    folder = models.snapshot(models.PLAIN_MODEL)
    env = {"MODEL_NAME": folder, "TENSOR_PARALLEL_SIZE": 2, "VLLM_CPU_OMP_THREADS_BIND": "0|1"}
    with Queue() as queue, worker(env | queue.env) as process:
        if "this worker has 1" in process.wait_for_log("Taking up to|Failing jobs.*|The sett.*")[0]:
            pytest.skip("needs two GPUs")
        job = queue.submit(greedy_job(PROMPT) | {"stream": True})
        assert streamed_text(job.output()) == models.greedy(*models.load(folder), PROMPT)[2]
        assert events(job.chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert len(process.engine_pids()) == 3
        process.popen.kill()
        assert eventually(lambda: process.family() == [], 10)


def test_a_model_without_its_tokenizer_takes_ids(reference, workers):
    prompt_ids, new_ids, _ = reference(PROMPT)
    job = greedy_job(PROMPT) | {"prompt": prompt_ids}
    result, _ = workers.job({"MODEL_NAME": CHAT_MODEL, "SKIP_TOKENIZER_INIT": "1"}, job)
    assert result["output"][0]["choices"][0]["token_ids"] == new_ids
