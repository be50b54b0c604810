"""Tell an exception by which a parser or a template declines a sample from one that is a failure.

A choice of parsers that was made despite a failure might be another one next time.
"""

import contextlib
import traceback
from collections.abc import Iterator
from contextvars import ContextVar

import jinja2

from worker.errors import is_transient, reraise_if_ours

_PARSER_MODULES = ("vllm.parser.", "vllm.tool_parsers.", "vllm.reasoning.")
_failures: ContextVar[list[Exception]] = ContextVar("failures")


@contextlib.contextmanager
def collected() -> Iterator[list[Exception]]:
    """Yield a list that gets the failures among the exceptions noted within this block."""
    failures: list[Exception] = []
    token = _failures.set(failures)
    try:
        yield failures
    finally:
        _failures.reset(token)


def note(error: Exception) -> None:
    """Record `error` if it is a failure. A bug of the worker's is raised again."""
    reraise_if_ours(error)
    if is_transient(error) or not _declines(error):
        _failures.get([]).append(error)


def _declines(error: Exception) -> bool:
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, jinja2.TemplateError) or "<template>" in modules:
        return True
    # A parser that is made for one class of tokenizer asks others for an attribute that they lack.
    if type(error) is AttributeError and modules[-1].startswith("transformers.tokenization"):
        return True
    # A parser raises these itself if its marker is not in the vocabulary, for example.
    is_refusal = type(error) in (RuntimeError, ValueError, NotImplementedError)
    return is_refusal and modules[-1].startswith(_PARSER_MODULES)
