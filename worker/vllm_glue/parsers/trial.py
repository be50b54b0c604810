"""Try one of vLLM's parsers on a sample, the way that its server would use it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from worker.vllm_glue.parsers import failures
from worker.vllm_glue.parsers.samples import TOOLS, Sample


def names() -> tuple[list[str], list[str]]:
    """Return the names of vLLM's tool parsers, and the names of its reasoning parsers."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    return ToolParserManager.list_registered(), ReasoningParserManager.list_registered()


def tokenizer(model_config: Any) -> Any:
    from vllm.tokenizers.registry import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config)


def template(loaded: Any, model_config: Any, given: str | None, tools: object) -> str:
    """Return the chat template that vLLM would use for a request with these tools, or ""."""
    from vllm.renderers.chat_utils import load_chat_template
    from vllm.renderers.hf import resolve_chat_template

    if not given and loaded.chat_template:  # Avoids vLLM's search, which loads a processor.
        with suppress(ValueError):  # Raised for named templates of which none is the default.
            return str(loaded.get_chat_template(None, tools))
    text = load_chat_template(given)
    return resolve_chat_template(loaded, text, tools, model_config=model_config) or ""


def passes(loaded: Any, sample: Sample, tool: str | None, reasoning: str | None = None) -> bool:
    """Whether these parsers read the sample correctly, both as one text and token by token."""
    expected = sample.thought, sample.answer, list(sample.calls)
    with _silence():
        try:
            return all(found == expected for found in _results(loaded, sample, tool, reasoning))
        except Exception as error:  # A parser's marker is not in the vocabulary, for example.
            failures.note(error)
            return False


def _results(loaded: Any, sample: Sample, tool: str | None, reasoning: str | None) -> Iterator[Any]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    parser_class = ParserManager.get_parser(tool, reasoning, enable_auto_tools=bool(tool))
    options = {"chat_template_kwargs": dict(sample.options)}
    tools = {"tools": TOOLS} if sample.with_tools else {}
    request = ChatCompletionRequest(messages=[], **tools, **options)
    request = parser_class(loaded, request.tools, **options).adjust_request(request)
    prompt = loaded.encode(sample.prompt, add_special_tokens=False)
    ids = loaded.encode(sample.output, add_special_tokens=False)

    def text(count: int) -> str:
        return str(loaded.decode(ids[:count], skip_special_tokens=False))

    parser = parser_class(loaded, request.tools, **options)
    parser.set_prompt_token_ids(prompt)
    thought, answer, calls = parser.parse(text(len(ids)), request, bool(tool), ids)
    yield _tidy(thought, answer, [(call.name, call.arguments) for call in calls or ()])

    parser = parser_class(loaded, request.tools, **options)
    parser.set_prompt_token_ids(prompt)
    thought, answer, seen = "", "", ""
    pieces: dict[int, tuple[str, str]] = {}
    for count, token in enumerate(ids, 1):
        now = text(count).rstrip("\ufffd")
        delta = parser.parse_delta(
            now[len(seen) :], [token], request, prompt, finished=count == len(ids)
        )
        seen = now
        if delta:
            thought, answer = thought + (delta.reasoning or ""), answer + (delta.content or "")
            for call in filter(lambda call: call.function, delta.tool_calls):
                name, arguments = pieces.get(call.index, ("", ""))
                more = call.function
                pieces[call.index] = name + (more.name or ""), arguments + (more.arguments or "")
    yield _tidy(thought, answer, list(pieces.values()))


def _tidy(thought: str | None, answer: str | None, calls: list[tuple[str, str]]) -> Any:
    try:
        parsed = [(name, json.loads(arguments)) for name, arguments in calls]
    except json.JSONDecodeError:  # The parser has misread the call.
        return None
    return (thought or "").strip(), (answer or "").strip(), parsed


@contextmanager
def _silence() -> Iterator[None]:
    """Turn logging off, because a parser that does not fit the model logs tracebacks."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
