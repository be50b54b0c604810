"""Turn the error responses of vLLM's app into `RequestError`s that tell the caller what to do."""

import json
from typing import Any

from worker.api import audio, pooling_requests
from worker.errors import RequestError


def parse(data: bytes) -> Any:
    """Return the JSON of an error response. Any other text becomes the error's message."""
    try:
        return json.loads(data)
    except ValueError:
        return {"message": data.decode(errors="replace")}


def translate(status: int, content: dict[str, Any], *, pooling: bool) -> RequestError:
    """Turn the JSON of vLLM's error response or error event into a `RequestError`.

    Some messages are reworded to say what to change. `pooling` says whether the model is a pooling
    model, whose callers are told how to truncate a text that is too long.

    A status code inside the error object wins over `status`.
    """
    inner = content.get("error") or content
    inner = inner if isinstance(inner, dict) else {"message": inner}
    status = inner["code"] if isinstance(inner.get("code"), int) else status
    message = str(inner.get("message") or inner.get("detail") or f"HTTP {status}")
    if len(message) > 4000:  # Validation errors quote the entire input.
        message = f"{message[:4000]}..."
    if "must provide a chat template" in message:
        message = "This model has no chat template. Set CHAT_TEMPLATE, or send a prompt."
    elif pooling and "maximum context length" in message:
        message = f"{message} {pooling_requests.TOO_LONG_REMEDY}"
    elif inner.get("param") == "audio_filesize_mb":
        message = audio.TOO_LARGE
    return RequestError(message, status, inner.get("type") or "Error", inner.get("param"))
