"""Put the chosen parsers into effect, in vLLM's config and in its app."""

import json
from typing import Any

from worker import ignored
from worker.settings import Settings
from worker.vllm_glue import patches
from worker.vllm_glue.parsers.selection import Parsers, splits_reasoning


def configure(settings: Settings, verdict: Parsers, args: Any, config: Any) -> None:
    """Write the parsers into vLLM's arguments and config. Call this before the engine starts.

    The engine needs the reasoning parser too: it applies a grammar only once a thought has ended.
    """
    from vllm.config import ReasoningConfig

    if verdict.tool:
        args.tool_call_parser, args.enable_auto_tool_choice = verdict.tool, True
    if verdict.reasoning and splits_reasoning(settings):
        stated = args.default_chat_template_kwargs or {}
        args.default_chat_template_kwargs = verdict.found.thinking | stated
        args.structured_outputs_config.reasoning_parser = verdict.reasoning
        config.structured_outputs_config.reasoning_parser = verdict.reasoning
        config.reasoning_config = config.reasoning_config or ReasoningConfig()
        config.reasoning_config.reasoning_parser = verdict.reasoning
        config.reasoning_config.initialize_token_ids(config.model_config)


def fit_to_requests(settings: Settings, verdict: Parsers, state: Any) -> None:
    """Replace the parser class in the `state` of vLLM's app by one that adapts to each request.

    The new class parses tool calls only if the request has tools, makes a forced tool call
    follow the tool's schema, and allows a call beside a schema for the answer.
    """
    from vllm.parser.abstract_parser import DelegatingParser
    from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

    if not (parser := getattr(getattr(state, "openai_serving_chat", None), "parser_cls", None)):
        if verdict.tool or verdict.reasoning:
            patches.report(patches.PARSER_CLASSES, "the app has no parser where we expect it")
        return
    named = settings.engine.get("tool_call_parser") == verdict.tool
    as_in_vllm = named and settings.engine.get("enable_auto_tool_choice")
    chosen = (verdict.tool and not named) or (verdict.reasoning and splits_reasoning(settings))

    class Fitted(parser):  # type: ignore[misc,valid-type]
        def adjust_request(self, request: Any) -> Any:
            forced = request.tool_choice not in (None, "none", "auto")
            if forced and "tool_strict_level" not in settings.engine:
                self.tool_strict_level = ToolStrictLevel.PARAMETER
            # With a schema for the answer, vLLM allows a call only if calls have a grammar too.
            either = request.tool_choice == "auto" and request.tools and self.tool_parser_cls
            either = either and request.extract_structured_outputs()
            if either and "tool_strict_level" not in settings.engine:
                self.tool_strict_level = ToolStrictLevel.FUNCTION
            has_template = hasattr(self.model_tokenizer, "get_chat_template")
            if forced and has_template and verdict.tool == "mistral":
                _force_mistral_call(request, self.model_tokenizer)
            request = super().adjust_request(request)
            if either and request.extract_structured_outputs() == either:
                ignored.report("tools", "cannot be called beside this schema, with this model.")
            # We tested these parsers on text that includes special tokens, so keep those tokens.
            if chosen and has_template:
                request.skip_special_tokens = False
            return request

    class OnlyReasoning(Fitted):
        tool_parser_cls = None

    def by_request(target: str, _: object) -> type:
        # For a request with nothing to parse, the renderer and the batch server still need a parser
        # object. The other servers take None.
        idle = DelegatingParser if "batch" in target or "renderer" in target else None
        without_tools = OnlyReasoning if parser.reasoning_parser_cls else idle

        class ByRequest(Fitted):
            def __new__(cls, tokenizer: Any, tools: Any = None, *args: Any, **kwargs: Any) -> Any:
                if tools or as_in_vllm:
                    return super().__new__(cls)
                return without_tools and without_tools(tokenizer, tools, *args, **kwargs)

        return ByRequest

    patches.apply(patches.PARSER_CLASSES, by_request, state)


def _force_mistral_call(request: Any, tokenizer: Any) -> None:
    """Constrain the answer to a tool call in Mistral's format.

    With a Hugging Face tokenizer, vLLM forces no call, or one that its own parser cannot read.
    """
    from vllm.sampling_params import StructuredOutputsParams

    if "[ARGS]" in tokenizer.get_vocab():
        begin, end = "[TOOL_CALLS]{}[ARGS]", ""
    else:
        begin, end = '[TOOL_CALLS][{{"name": "{}", "arguments": ', "}]"
    # A chat request has each tool under `function`; the Responses API has it at the top.
    choice, *tools = (
        getattr(one, "function", one) for one in (request.tool_choice, *request.tools)
    )
    calls = []
    for tool in tools:
        if hasattr(tool, "parameters") and getattr(choice, "name", tool.name) == tool.name:
            opening = begin.format(tool.name)
            schema = {"type": "json_schema", "json_schema": tool.parameters or {"type": "object"}}
            calls.append({"type": "tag", "begin": opening, "content": schema, "end": end})
    if calls:
        grammar = {"type": "structural_tag", "format": {"type": "or", "elements": calls}}
        request.structured_outputs = StructuredOutputsParams(structural_tag=json.dumps(grammar))
        setattr(request, "text" if hasattr(request, "text") else "response_format", None)
