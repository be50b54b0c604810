"""Give vLLM our audio decoder, admit speech by its decoded size, and keep a transcript's end."""

import asyncio
import functools
import io
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from worker.host import audio
from worker.vllm_glue import media_budget, patches

_BYTES_PER_SAMPLE = 8  # A float, and about as much again for the model's features.
_SECONDS_PER_TIMESTAMP, _WINDOW_SECONDS = 0.02, 30  # Whisper's.
_measuring = ThreadPoolExecutor(2, "measure-audio")
_seconds = ContextVar[float]("seconds")  # The length of the current request's audio.


def use_our_decoder() -> None:
    patches.apply(patches.AUDIO_DECODER, lambda *_: _load_audio)


def guard(state: Any) -> None:
    """Patch the two speech routes in the `state` of vLLM's app."""

    def replace(target: str, original: Any) -> Any:
        server = getattr(state, target.partition(":")[2].partition(".")[0])
        if target.endswith("_get_verbose_segments"):
            return functools.partial(_with_last_segment, original.__get__(server), server)
        return functools.partial(_when_admitted, original, server.asr_config.sample_rate)

    patches.apply(patches.SPEECH_ADMISSION, replace, state)
    patches.apply(patches.LAST_SEGMENT, replace, state)


async def measure(data: bytes) -> tuple[float, int]:
    """Like `audio.measure`, within vLLM's limits and off the event loop."""
    from vllm import envs

    limits = envs.VLLM_MAX_AUDIO_DECODE_DURATION_S, envs.VLLM_MAX_AUDIO_DECODE_BYTES
    return await asyncio.wrap_future(_measuring.submit(audio.measure, data, *limits))


def _load_audio(
    path: io.BytesIO | Path | str,
    *,
    sr: float | None = 22050,
    max_duration_s: float | None = None,
    max_decode_bytes: int | None = None,
    **_: object,
) -> tuple[Any, int]:
    data = path.getvalue() if isinstance(path, io.BytesIO) else Path(path).read_bytes()
    return audio.decode(data, sr, max_duration_s, max_decode_bytes)


async def _when_admitted(decode: Any, rate: float, data: bytes) -> Any:
    seconds, _ = await measure(data)
    _seconds.set(seconds)
    if lease := media_budget.current.get():
        await lease.reserve(int(seconds * rate * _BYTES_PER_SAMPLE))
    return await decode(data)


def _with_last_segment(
    segments: Any, server: Any, *, tokens: tuple[int, ...], log_probs: Any, **named: Any
) -> Any:
    """Close a last segment that lacks its timestamp, at the end of the audio or of its window."""
    from vllm.logprobs import Logprob

    first = server.tokenizer.encode("<|0.00|>", add_special_tokens=False)[0]
    written = tokens[:-1] if tokens[-1] == server.tokenizer.eos_token_id else tokens
    if not written:
        return []
    if written[-1] < first:
        left = min(_seconds.get() - named.get("start_time", 0), _WINDOW_SECONDS)
        end = max(first + int(left / _SECONDS_PER_TIMESTAMP), *written)
        tokens, log_probs = (*written, end), [*list(log_probs)[: len(written)], {end: Logprob(0)}]
    return segments(tokens=tokens, log_probs=log_probs, **named)
