"""Put several tokens into one stream event while this process is busy.

An event costs far more CPU than a token, and a GPU can give more tokens than one core can send as
events. vLLM's own `stream_interval` counts tokens, so it would slow a stream on an idle worker too,
and could hold a token for any length of time. Here a timer decides.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from worker.vllm_glue import patches

HOLD_SECONDS = 0.08  # The longest that a token is held back.
# The process counts as busy from this many tokens a second, over all its streams. As single events,
# they would take about a quarter of a core.
BUSY_TOKENS_PER_SECOND = 1500


def pace(app_state: Any, may_join: Callable[[], bool]) -> None:
    """Pace the streams of the engine behind vLLM's app. `may_join` is asked for each request."""
    processor, pacer = app_state.engine_client.output_processor, Pacer()

    def add(original: Callable[..., None], request: Any, *more: Any, **named: Any) -> None:
        original(request, *more, **named)
        state, sampling = processor.request_states.get(request.request_id), request.sampling_params
        is_stream = state and sampling and sampling.output_kind.name == "DELTA"
        if is_stream and sampling.logprobs is None and not sampling.stream_interval and may_join():
            state.make_request_output = _Stream(pacer, state)

    def replace(_: str, original: Any) -> Callable[..., None]:
        # Bind the method to the processor, unless the request log has wrapped and bound it.
        is_bound = isinstance(original, functools.partial)
        return functools.partial(add, original if is_bound else original.__get__(processor))

    patches.apply(patches.STREAM_PACING, replace, app_state)


class Pacer:
    """Counts the streams' tokens, and sends those that are held at the end of each period."""

    def __init__(self) -> None:
        self.is_busy = False
        self.streams: dict[_Stream, int] = {}  # Each stream's tokens in this period.
        self._has_timer = False

    def count(self, stream: "_Stream", tokens: int) -> None:
        self.streams[stream] = self.streams.get(stream, 0) + tokens
        if not self._has_timer:
            self._has_timer = True
            loop = asyncio.get_running_loop()
            loop.call_later(HOLD_SECONDS, self._end_period, loop.time())

    def _end_period(self, began: float) -> None:
        streams, self.streams = self.streams, {}
        loop = asyncio.get_running_loop()
        rate = sum(streams.values()) / (loop.time() - began)
        self.is_busy = len(streams) > 1 and rate >= BUSY_TOKENS_PER_SECOND
        if streams:
            loop.call_later(HOLD_SECONDS, self._end_period, loop.time())
        self._has_timer = bool(streams)
        for stream in streams:
            stream.send_held()


class _Stream:
    """Takes the place of `make_request_output` on vLLM's state of one sequence.

    vLLM calls that method with each step's new tokens, after it has decoded them and looked for
    stop strings. It sends what the method returns, and nothing for None.
    """

    def __init__(self, pacer: Pacer, state: Any) -> None:
        self._pacer, self._state, self._make = pacer, state, state.make_request_output
        self._held: list[int] = []
        self._has_text = False

    def __call__(
        self,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        self._held += new_token_ids
        if finish_reason is None:
            self._pacer.count(self, len(new_token_ids))
            if self._pacer.is_busy and self._has_text:
                return None
        else:
            del self._state.make_request_output  # Breaks the cycle of references with the state.
        ids, self._held = self._held, []
        output = self._make(ids, pooling_output, finish_reason, *more, **named)
        self._has_text = self._has_text or bool(output and output.outputs[0].text)
        return output

    def send_held(self) -> None:
        ids, self._held = self._held, []
        if ids and (output := self._make(ids, None, None, None)):
            self._state.queue.put(output)
