"""Encode speech requests as the form that vLLM takes, and adapt vLLM's transcript streams."""

import base64
import io
import json
import re
import wave
from collections.abc import Awaitable, Callable
from typing import Any

from worker.api import sse
from worker.errors import RequestError, excerpt

TRANSCRIPTIONS, TRANSLATIONS = ROUTES = "/v1/audio/transcriptions", "/v1/audio/translations"
KEYS = ("audio", "audio_base64", "audio_url", "file")  # The fields that can hold the audio.
TOO_LARGE = "The audio file is larger than VLLM_MAX_AUDIO_CLIP_FILESIZE_MB allows (25 unless set)."
Fetch = Callable[[str], Awaitable[bytes]]


async def form(body: dict[str, Any], fetch: Fetch) -> tuple[bytes, str]:
    """Return the body as a multipart form, and its media type. `file` is bytes, base64 or a URL."""
    import urllib3

    parts: list[tuple[str, Any]] = []
    for key, value in body.items():
        if key.startswith("timestamp_granularities") and "word" in str(value):
            message = 'vLLM gives no times for words; ask for "segment".'
            raise RequestError(message, param="timestamp_granularities")
        if key != "file" and value is not None:
            items = value if isinstance(value, list) else [value]
            parts += [(key, one if isinstance(one, str) else json.dumps(one)) for one in items]
    parts.append(("file", ("audio", await _content(body.get("file"), fetch))))
    try:
        return urllib3.encode_multipart_formdata(parts)
    except UnicodeEncodeError:
        raise RequestError("The request holds half of a UTF-16 surrogate pair.") from None


class Transcript:
    """Adapts one streamed transcript for OpenAI's clients.

    vLLM streams a transcript as chat chunks, but those clients read `transcript.text.*` events.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def for_openais_clients(self, events: list[str]) -> list[str]:
        """Add OpenAI's `type` and `delta` to each chunk, and the full text before `[DONE]`."""
        results = []
        for event in events:
            chunk = sse.payload(event)
            if chunk and "choices" in chunk:
                piece = "".join(one["delta"].get("content") or "" for one in chunk["choices"])
                self._pieces.append(piece)
                event = sse.encode(chunk | {"type": "transcript.text.delta", "delta": piece})
            elif event.startswith("data: [DONE]"):
                done = {"type": "transcript.text.done", "text": "".join(self._pieces)}
                results.append(sse.encode(done | {"choices": [{"delta": {"content": ""}}]}))
            results.append(event)
        return results


def silence() -> bytes:
    """Return one second of silence as a WAV file."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    return file.getvalue()


async def _content(given: object, fetch: Fetch) -> bytes:
    """Return the audio's bytes, downloading or decoding them if needed."""
    if isinstance(given, bytes) and given:
        return given
    if not isinstance(given, str) or not given:
        raise RequestError("The request has no audio; send it as `file`.", param="file")
    if re.match(r"\s*https?://", given, re.IGNORECASE):
        return await fetch(given.strip())
    try:
        encoded = given.partition(";base64,")[2] if given.startswith("data:") else given
        return base64.b64decode(encoded.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        message = f"The audio must be base64 or an http(s) URL, not {excerpt(given, 40)}."
        raise RequestError(message, param="file") from None
