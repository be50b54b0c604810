"""The choice of parsers, on real templates and vLLM's own parsers. It starts no engine.

The expected names are those of vLLM's manual and recipes, model-labelled.
"""

import json
import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.harness import models, templates
from worker.cli import check
from worker.engine import Engine
from worker.errors import StartupError
from worker.model.resolve import find_model
from worker.settings import Settings
from worker.storage import cache
from worker.vllm_glue import registry, vllm_config
from worker.vllm_glue.parsers import choice, failures, selection, serving, trial
from worker.vllm_glue.parsers.samples import Template

pytestmark = [pytest.mark.contract, pytest.mark.engine]

EXPECTED = """
    qwen2_5                  qwen2        hermes        -
    qwen2_5_vl               qwen2_5_vl   -             -
    qwen3                    qwen3        hermes        qwen3
    qwen3_instruct_2507      qwen3_moe    hermes        -
    qwen3_instruct_2507_v2   qwen3        hermes        -
    qwen3_thinking_2507      qwen3        hermes        qwen3
    qwen3_coder              qwen3_moe    qwen3_coder   -
    qwen3_vl                 qwen3_vl     hermes        -
    qwen3_5_think            qwen3_5      qwen3_coder   qwen3
    qwen3_5_nothink          qwen3_5      qwen3_coder   qwen3
    llama3                   llama        -             -
    llama3_1                 llama        llama3_json   -
    llama3_2                 llama        llama3_json   -
    mistral_medium_3_5       mistral3     mistral       mistral
    gemma3                   gemma3       -             -
    gemma4                   gemma4       gemma4        gemma4
    gemma4_v10               gemma4       gemma4        gemma4
    deepseek_r1_distill      qwen2        -             deepseek_r1
    deepseekv3               deepseek_v3  deepseek_v3   deepseek_r1
    glm4moe                  glm4_moe     glm45         glm45
    glm4_7                   glm4_moe     glm47         glm45
    phi4_mini                phi3         -             -
    nemotron_3_super         nemotron_h   qwen3_xml     nemotron_v3
    olmo3_instruct           olmo3        olmo3         -
    lfm2_2_5_v2              lfm2         lfm2          -
    smollm2                  llama        -             -
"""


@pytest.fixture(scope="module", autouse=True)
def _without_a_gpu():
    with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
        vllm_config.import_vllm()
        registry.inspect_models_here()
        yield


def choose(text, model_type, special=False):
    loaded = templates.tokenizer(text, special=special)
    template = Template(loaded, text, {})
    return choice.choose(loaded, template, template, model_type)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("row", EXPECTED.strip().splitlines(), ids=lambda row: row.split()[0])
def test_each_family_gets_its_parsers(row, special):
    name, model_type, *expected = row.split()
    found = choose(templates.template(name), model_type, special)
    assert [found.tool or "-", found.reasoning or "-"] == expected


@pytest.mark.parametrize("special", [False, True])
def test_a_format_of_its_own_gets_no_parser(special):
    found = choose(templates.template("qwen2_5").replace("tool_call>", "act>"), "qwen2", special)
    assert (found.tool, found.shows_tools) == (None, True)


def test_the_names_in_our_tables_are_vllms():
    tool_names, reasoning_names = trial.names()
    tools, reasonings = zip(
        *choice.WITHOUT_TEMPLATE.values(), *choice._FAMILIES.values(), strict=True
    )
    assert {*tools, *choice._USUAL_TOOL} <= {*tool_names, None}
    assert {*reasonings, *choice._USUAL_REASONING} <= {*reasoning_names, None}


@pytest.fixture(scope="module")
def engine_for(tmp_path_factory):
    folder = models.copy_of(tmp_path_factory.mktemp("model"))
    models.edit_json(folder / "tokenizer_config.json", chat_template=templates.template("qwen3"))
    common = {"MODEL_NAME": str(folder), "CACHE_DIR": str(folder / "cache")}

    def make(**env):
        settings = Settings(environ=common | env)
        return Engine.from_settings(settings, find_model(settings).model, for_serving=False)

    return make


@pytest.mark.parametrize(
    ("env", "tool", "reasoning"),
    [
        ({}, "hermes", None),
        ({"REASONING_PARSER": "Auto", "TOOL_CALL_PARSER": "auto"}, "hermes", "qwen3"),
        ({"ENABLE_AUTO_TOOL_CHOICE": "true"}, "hermes", None),
        ({"ENABLE_AUTO_TOOL_CHOICE": "false"}, None, None),
        ({"TOOL_CALL_PARSER": "xlam", "REASONING_PARSER": "olmo3"}, "xlam", "olmo3"),
        ({"CHAT_TEMPLATE": str(templates.FOLDER / "qwen3_coder.jinja")}, "qwen3_coder", None),
    ],
)
def test_a_setting_wins(engine_for, env, tool, reasoning):
    engine = engine_for(**env)
    assert (engine.parsers.tool, engine.parsers.reasoning) == (tool, reasoning)
    assert engine.args.enable_auto_tool_choice == (
        tool == "xlam"
    )  # Until the engine is configured.


def test_check_shows_both_choices_and_suggests_auto(engine_for):
    settings = engine_for().made_from[0]
    report = check.check(lambda: settings)
    assert (report["tool_parser"], report["reasoning_parser"]) == ("hermes", "qwen3")
    assert "REASONING_PARSER=auto" in check.readable(report)


def test_a_second_start_tries_no_parser_and_tells_the_engine(engine_for):
    first = engine_for().parsers.found
    with mock.patch.object(choice, "choose", side_effect=AssertionError):
        engine = engine_for(REASONING_PARSER="auto")
        with mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config"):
            engine.configure()
    assert engine.parsers.found == first
    assert engine.config.structured_outputs_config.reasoning_parser == "qwen3"
    assert engine.config.reasoning_config.enabled
    assert engine.args.default_chat_template_kwargs == {"enable_thinking": True}


def test_a_bug_of_ours_in_the_trial_is_raised_and_nothing_is_cached(engine_for, tmp_path):
    with mock.patch.object(trial, "_tidy", None), pytest.raises(TypeError):
        engine_for(CACHE_DIR=str(tmp_path))
    assert engine_for(CACHE_DIR=str(tmp_path)).parsers.tool == "hermes"


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("vllm.parser.ParserManager.get_parser", MemoryError("no memory")),
        ("vllm.parser.ParserManager.get_parser", RuntimeError("a passing fault")),
        ("transformers.PreTrainedTokenizerBase.apply_chat_template", OSError("a passing fault")),
    ],
)
def test_an_exception_in_the_trial_is_logged_and_not_cached(
    engine_for, tmp_path, caplog, target, error
):
    engine = engine_for()
    settings = engine.made_from[0].model_copy(update={"cache_dir": tmp_path})
    logging.getLogger("llm-worker").addHandler(caplog.handler)
    with (
        mock.patch.object(cache, "find", return_value=None),
        mock.patch(target, side_effect=error),
    ):
        assert selection.select(settings, engine.model_config(), None).tool is None
    assert str(error) in caplog.text
    assert list(tmp_path.rglob("choice.json")) == []


def test_no_tool_parser_in_an_earlier_releases_cache_is_not_trusted(engine_for, tmp_path):
    engine_for(CACHE_DIR=str(tmp_path))
    (file,) = tmp_path.rglob("choice.json")
    file.write_text(json.dumps({"shows_tools": True}).ljust(file.stat().st_size))
    file.parent.rename(str(file.parent).removesuffix("-settled"))
    assert engine_for(CACHE_DIR=str(tmp_path)).parsers.tool == "hermes"


def test_parsers_that_decline_a_model_are_no_failure():
    with failures.collected() as failed:
        assert choose(templates.template("llama3_1"), "llama").tool == "llama3_json"
    assert failed == []


def test_a_request_without_tools_gets_only_the_reasoning_parser(engine_for):
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.parser import ParserManager
    from vllm.renderers.online_renderer import OnlineRenderer

    def with_parser(kind, attribute):
        server = object.__new__(kind)
        setattr(server, attribute, ParserManager.get_parser("hermes", "qwen3", True))
        return server

    chat = with_parser(OpenAIServingChat, "parser_cls")
    state = SimpleNamespace(
        openai_serving_chat=chat,
        openai_serving_chat_batch=with_parser(OpenAIServingChat, "parser_cls"),
        anthropic_serving_messages=with_parser(OpenAIServingChat, "parser_cls"),
        openai_serving_responses=with_parser(OpenAIServingResponses, "parser"),
        online_renderer=with_parser(OnlineRenderer, "parser"),
    )
    engine = engine_for(REASONING_PARSER="auto")
    serving.fit_to_requests(Settings(environ={}), engine.parsers, state)
    without_tools = chat.parser_cls(trial.tokenizer(engine.model_config()), None)
    assert (without_tools.tool_parser, bool(without_tools.reasoning_parser)) == (None, True)
    assert hasattr(without_tools, "tool_strict_level")


def test_whisper_without_decoders_is_refused(engine_for, monkeypatch):
    monkeypatch.setattr("worker.vllm_glue.tasks._DECODERS", ["absent_decoder"])
    with pytest.raises(StartupError, match="pip install absent_decoder"):
        engine_for(MODEL_NAME=str(models.snapshot("openai/whisper-tiny")))
