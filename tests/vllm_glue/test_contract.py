"""Every internal of vLLM, transformers and the RunPod SDK that the worker uses.

It starts no engine, so `make contract` can run it on the official CUDA wheels without a GPU.
"""

import argparse
import ast
import asyncio
import dataclasses
import importlib.util
import inspect
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.harness import architectures, models
from tests.harness.processes import ROOT, Process
from worker import engine, tokenizer
from worker.api import routes
from worker.cli import option_table
from worker.config import aliases, table
from worker.host import trust
from worker.model.resolve import find_model
from worker.settings import Settings, variable_fields
from worker.vllm_glue import diagnosis, engine_options, registry, vllm_config
from worker.weights.adapter import Adapter

pytestmark = [pytest.mark.contract, pytest.mark.engine]

_SAMPLES = {
    "boolean": ("off", False),
    "switch": ("yes", True),
    "integer": ("16", 16),
    "number": ("-0.5", -0.5),
    "size": ("2K", 2048),
    "size_or_auto": ("auto", -1),
    "items": ("1", None),
    "repeated": ("a,b", ["a", "b"]),
    "json": ("{}", None),
    "json_or_text": ('{"a": 1}', {"a": 1}),
    "text": ("1", None),
}


@pytest.fixture(scope="module", autouse=True)
def _without_a_gpu():
    with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
        vllm_config.import_vllm()
        engine.import_app()
        registry.inspect_models_here()
        yield


@pytest.fixture(scope="module")
def settings():
    return Settings(environ={"MODEL_NAME": str(models.snapshot()), "VLLM_TARGET_DEVICE": "cpu"})


@pytest.fixture(scope="module")
def configured(settings):
    adapters = (Adapter("a,b=c", Path("/adapter"), 48),)
    model = dataclasses.replace(find_model(settings).model, adapters=adapters)
    result = engine.Engine(engine_options.arguments(engine_options.options(settings, model)))
    # This hook fits a config to a CPU, with libraries that the CUDA wheels do not bring.
    with mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config"):
        result.configure()
    return result


def test_the_table_is_what_vllms_parser_says_now():
    surveyed = option_table.survey()
    assert set(surveyed["options"]) == set(table.load().options)
    plugin = importlib.util.find_spec("vllm_bnb_plugin")  # It adds a quantization.
    for shipped in (table.SHIPPED, table.SHIPPED_OLDEST):
        if json.loads(shipped.read_text())["versions"] == table.versions() and not plugin:
            assert option_table.render(surveyed) == shipped.read_text(), "run `make generated`"


def test_every_option_goes_from_its_variable_through_vllms_parser():
    parser = vllm_config.serve_parser()
    destinations = {action.option_strings[0]: action.dest for action in parser._actions[2:]}
    ours = {*variable_fields(), *aliases.UNSUPPORTED, *map(str.lower, aliases.NO_EFFECT), "config"}
    options = {name: option for name, option in table.load().options.items() if name not in ours}
    assert len(options) > 250
    for name, option in options.items():
        raw, expected = (option.choices[-1], None) if option.choices else _SAMPLES[option.kind]
        prefix = "SM_VLLM_" if name.upper() in aliases.NOT_READ_BARE else ""
        chosen = dict(Settings(environ={prefix + name.upper(): raw}).engine)
        assert list(chosen) == [name]
        if option.kind == "json" or name in ("mm_processor_device", "log_config_file"):
            assert engine_options.arguments(chosen)[0].partition("=")[0] in destinations
            continue  # What is inside is for vLLM to judge.
        parsed = parser.parse_args(engine_options.arguments(chosen), argparse.Namespace())
        value = getattr(parsed, destinations["--" + name.replace("_", "-")])
        assert value == expected if expected is not None else value is not None, name


def test_aliases_and_exported_variables_name_things_that_exist():
    known = {*table.load().options, *variable_fields()}
    targets = {*aliases.RENAMED.values(), *aliases.LMI_OPTIONS.values(), *aliases.ZERO_IS_UNSET}
    assert {target.partition(".")[0] for target in targets} <= known
    exported = """VLLM_CACHE_ROOT VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_ENGINE_READY_TIMEOUT_S
        VLLM_WORKER_MULTIPROC_METHOD VLLM_NO_USAGE_STATS VLLM_HOST_IP VLLM_MEDIA_CONNECTOR
        VLLM_ENABLE_V1_MULTIPROCESSING VLLM_DEEP_GEMM_WARMUP VLLM_TARGET_DEVICE""".split()
    assert set(exported) <= table.load().variables


def test_our_arguments_make_the_config_that_we_read(configured):
    config = configured.config
    assert config.model_config.get_vocab_size() == 49152
    assert config.model_config.runner_type == "generate"
    assert config.model_config.trust_remote_code is False
    assert config.lora_config.max_lora_rank == 64
    assert configured.args.lora_modules[0].name == "a,b=c"
    assert configured.max_sequences > 1
    assert configured.kv_cache_tokens is None  # Until the engine reports it.


def test_the_standalone_tokenizer_is_the_engines(settings, configured):
    from vllm.renderers import renderer_from_config

    loaded = tokenizer.load(settings, configured.config.model_config, None, 49152)
    renderer = renderer_from_config(configured.config)
    assert asyncio.run(loaded.encode("Hello there")) == renderer.tokenizer.encode("Hello there")
    assert loaded.max_chars_per_token > 1
    ids = renderer.tokenizer.encode("Hello 🦜")
    assert tokenizer.streamed(renderer.tokenizer, ids[:1], ids[1:]) == " 🦜"


def test_warming_the_caches_spares_the_app_a_load_of_the_processor(configured):
    from vllm.renderers import hf, renderer_from_config

    configured.warm_app_caches()
    model = configured.config.model_config
    with mock.patch.object(hf, "cached_get_processor") as load:
        renderers_own = renderer_from_config(configured.config).tokenizer
        assert "im_start" in hf.resolve_chat_template(renderers_own, None, None, model_config=model)
    load.assert_not_called()


@pytest.mark.parametrize("warmed", [True, False])
def test_the_tokenizer_is_made_thread_safe_after_the_fork(configured, warmed):
    from vllm.renderers import renderer_from_config
    from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

    made, safe = [], []

    def start(vllm_config, **_):
        made.append(renderer_from_config(vllm_config).tokenizer)
        safe.append(isinstance(made[0], ThreadSafeHFTokenizerMixin))  # vLLM forks here.
        if warmed:
            configured.warm_app_caches()
        safe.append(isinstance(made[0], ThreadSafeHFTokenizerMixin))
        return mock.AsyncMock(**{"get_supported_tasks.return_value": ("generate",)})

    with (
        mock.patch("vllm.v1.engine.async_llm.AsyncLLM.from_vllm_config", start),
        mock.patch.object(configured, "client"),
    ):
        asyncio.run(configured.load())
    assert safe == [False, warmed]
    assert isinstance(made[0], ThreadSafeHFTokenizerMixin)
    assert isinstance(renderer_from_config(configured.config).tokenizer, ThreadSafeHFTokenizerMixin)


def test_the_steps_of_a_start_take_what_we_pass():
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state
    from vllm.utils.system_utils import set_ulimit
    from vllm.v1.engine.async_llm import AsyncLLM

    passed = """vllm_config usage_context enable_log_requests aggregate_engine_logging
        disable_log_stats""".split()
    inspect.signature(AsyncLLM.from_vllm_config).bind(**dict.fromkeys(passed))
    inspect.signature(AsyncLLM.shutdown).bind("self", timeout=0)
    inspect.signature(init_app_state).bind("client", "state", "args", "tasks")
    inspect.signature(set_ulimit).bind()
    for name in ("reset_mm_cache", "get_supported_tasks", "is_sleeping"):
        assert inspect.iscoroutinefunction(getattr(AsyncLLM, name))
    assert isinstance(AsyncLLM.errored, property)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True},
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
    ],
    ids=lambda config: config["quant_method"],
)
def test_check_needs_no_gpu_for_a_gpus_model(quantization, tmp_path):
    folder = models.copy_of(tmp_path)
    models.edit_json(folder / "config.json", quantization_config=quantization)
    settings = Settings(environ={"MODEL_NAME": str(folder), "KV_CACHE_DTYPE": "fp8"})
    parsed = engine.Engine.from_settings(settings, find_model(settings).model, for_serving=False)
    assert (parsed.model_config().runner_type, parsed.tokenizer.report.size) == ("generate", 49152)


@pytest.mark.skipif(table.vllm_release() >= (0, 35), reason="Only older releases are given them.")
def test_the_fusion_limits_are_vllms_own():
    import vllm

    # Read, because the module imports only where there is a GPU.
    module = Path(vllm.__file__).parent / "compilation/passes/fusion/allreduce_rms_fusion.py"
    literal = re.search(
        r"^FI_ALLREDUCE_FUSION_MAX_SIZE_MB.*?= (.*?^})", module.read_text(), re.S | re.M
    )
    own = ast.literal_eval(literal[1])
    for capability, limits in engine_options.FUSION_LIMITS.items():
        assert limits.items() <= own[round(capability * 10)].items()


def test_vllms_refusals_of_an_adapter_are_recognised(tmp_path):
    """The start merges the adapter after either of these errors."""
    import torch
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    with pytest.raises(ValueError, match=diagnosis.NO_LORA):
        LoRAModelRunnerMixin().load_lora_model(torch.nn.Module(), None, None)
    models.adapter(tmp_path / "adapter", base=architectures.build(tmp_path / "base"))
    folder = str(tmp_path / "adapter")
    with pytest.raises(ValueError, match=diagnosis.NO_LORA):
        LoRAModel.from_local_checkpoint(folder, {"o_proj"}, PEFTHelper.from_local_dir(folder, 64))


def test_the_allowed_routes_exist_and_the_models_script_does_not_run(configured, tmp_path):
    from vllm.entrypoints.launchers.app import build_app

    from worker.host import environment

    (tmp_path / "model.py").write_text("raise SystemExit('model.py was run')")
    env = {"SAGEMAKER_MODEL_PATH": str(tmp_path), "ALLOW_ADAPTER_ROUTES": "1"}
    with mock.patch.dict(os.environ, env):
        environment.export(Settings(environ={"ALLOW_ADAPTER_ROUTES": "1"}))
        apps = [build_app(configured.args, ("generate",), configured.config.model_config)]
        for name, task in ((models.EMBEDDING_MODEL, "embed"), (models.RERANK_MODEL, "classify")):
            pooling = engine.Engine([f"--model={models.snapshot(name)}"])
            apps.append(build_app(pooling.args, (task,), pooling.model_config()))
        speech = engine.Engine([f"--model={models.snapshot('openai/whisper-tiny')}"])
        apps.append(build_app(speech.args, ("transcription",), speech.model_config()))
    found = {path for app in apps for path in app.openapi()["paths"]}
    own = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
    assert {*routes.ALLOWED, *own} - found == set()


def test_the_request_fields_that_the_dialects_send(configured):
    sent = """prompt max_tokens temperature top_p top_k min_p repetition_penalty seed logprobs echo
        structured_outputs return_token_ids return_tokens_as_token_ids stream_options stop
        ignore_eos truncate_prompt_tokens""".split()
    assert set(sent) <= configured.request_fields()[routes.COMPLETIONS]
    assert {"messages", "top_logprobs"} <= configured.request_fields()[routes.CHAT]


def test_media_goes_through_our_connector():
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

    from tests.harness.hub import Hub

    with mock.patch.dict(os.environ), Hub({}) as private:
        engine.guard_media(())
        connector = MEDIA_CONNECTOR_REGISTRY.load(os.environ["VLLM_MEDIA_CONNECTOR"])
        with pytest.raises(VLLMValidationError, match="private address"):
            connector.fetch_image(private.url)
        with pytest.raises(VLLMValidationError, match="private address"):
            asyncio.run(connector.fetch_image_async(private.url))
        assert private.requests == []


def test_transformers_raises_where_it_would_ask(monkeypatch):
    from transformers import dynamic_module_utils as loader

    monkeypatch.setattr("builtins.input", pytest.fail)
    question = {"has_local_code": False, "has_remote_code": True}
    trust.forbid_prompts(trusted=True)
    assert loader.resolve_trust_remote_code(None, "m", **question)
    trust.forbid_prompts(trusted=False)  # Trust in one model does not carry over to the next.
    with pytest.raises(ValueError, match="trust_remote_code"):
        loader.resolve_trust_remote_code(None, "m", **question)


def test_finished_requests_are_read_from_vllms_metrics(configured):
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    metrics = PrometheusStatLogger(configured.config)
    metrics.histogram_num_prompt_tokens_request[0].observe(30)
    metrics.histogram_num_generation_tokens_request[0].observe(12)
    assert engine.finished_totals() == (1, 42)


def test_the_jobs_that_the_sdk_holds_are_counted(tmp_path, monkeypatch):
    from runpod.serverless.modules.worker_state import JobsProgress

    from worker.platforms import runpod

    monkeypatch.chdir(tmp_path)  # Older releases of the SDK keep their jobs in a file.
    assert runpod._jobs_held() == 0
    JobsProgress().add("a-job")
    assert runpod._jobs_held() == 1
    JobsProgress().remove("a-job")
    assert runpod._jobs_held() == 0


def test_importing_the_sdk_does_not_wait_for_the_processors_name():
    script = """
import sys
from worker.platforms import runpod
sys.addaudithook(lambda event, details: event == "subprocess.Popen" and print(details[1]))
runpod.import_sdk()
import cpuinfo
print(cpuinfo.get_cpu_info.__module__)
"""
    with Process([sys.executable, "-c", script], {"PYTHONPATH": ROOT}) as process:
        assert process.wait() == 0, process.log
        assert "took no effect" not in process.log
        *commands, restored = process.stdout.splitlines()
    assert (restored, [one for one in commands if "cpuinfo" in one]) == ("cpuinfo.cpuinfo", [])
