"""Logging for the whole process: secrets are masked and each message stays on one line.

Both changes are made in the log record factory and not in a handler, because vLLM replaces its
handlers in every process.
"""

import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

logger = logging.getLogger("llm-worker")

MASK = "***"
SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|_KEY|API_KEYS|OTLP\w*_HEADERS)(_?\d+)?$", re.IGNORECASE
)
_SECRET_FORMS = re.compile(
    r"""(?ix)
    ( ://[^/\s:@]+: ) [^/\s@]+ (?=@)                                         # URL password
    | ( (?:secret|password|access_key|api_key|[a-z]_token)[\w-]*["']\s*:\s*["'] ) [^"']+  # JSON
    | ( --(?:hf|api)[-_](?:token|key)[=\s]+ ) \S+                            # argument
    """
)
# The characters that end a line or that a terminal takes for a command: all of C0 but the tab, DEL,
# C1, and Unicode's two separators.
_CONTROLS = (*range(9), *range(10, 32), *range(0x7F, 0xA0), 0x2028, 0x2029)
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROLS}
_secrets: set[str] = set()
_subject = ""


def set_subject(name: str) -> None:
    """Begin each of the worker's messages with `name`, in this process and in its later forks."""
    global _subject
    _subject = f"{name}: "


def hide(secret: str) -> None:
    """Mask `secret` in all later output, unless it has under 6 characters and could be a word."""
    if len(secret) >= 6:
        _secrets.add(secret)


def mask(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _SECRET_FORMS.sub(lambda found: found[found.lastindex or 0] + MASK, text)


def masked_json(value: Any, key: str = "") -> Any:
    """Return a copy of nested dicts and lists, with their secrets masked."""
    if isinstance(value, dict):
        return {name: masked_json(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked_json(inner, key) for inner in value]
    return (MASK if SECRET_NAME.search(key) else mask(value)) if isinstance(value, str) else value


def one_line(text: str) -> str:
    """Escape line breaks and other control characters, so that the text stays one plain line."""
    return text.translate(_ESCAPES)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each error in the chain that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def configure(on_error: Callable[[BaseException], None] = lambda error: None) -> None:
    """Set up this process's logging. `on_error` gets each exception that is logged as an error."""

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = logging.LogRecord(*args, **kwargs)
        if record.name == "uvicorn.access":  # uvicorn's access formatter needs the raw arguments.
            return record
        try:
            subject = _subject if record.name == logger.name else ""
            record.msg, record.args = one_line(mask(subject + record.getMessage())), None
        except (TypeError, ValueError):  # A malformed logging call, which the handler will report.
            return record
        if record.exc_info and (error := record.exc_info[1]):
            record.exc_text = _format_traceback(error)
            if record.levelno >= logging.ERROR:
                on_error(error)
        return record

    logging.setLogRecordFactory(make_record)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [llm-worker] %(message)s"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False  # vLLM's SageMaker layer silences the root logger.


def _format_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error)).rstrip()
    for message in map(str, causes(error)):
        if message.strip():
            text = text.replace(message, one_line(message))
    return mask(text)
