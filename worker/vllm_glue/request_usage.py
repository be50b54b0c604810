"""Tell the request log what the engine did for each request.

vLLM's answers do not always say so: a stream has no usage unless its caller asks, and a request
that was given up has no answer. So the figures come from the state that vLLM keeps for each
sequence in our process. Nothing here runs for each token.
"""

import functools
from collections.abc import Callable
from typing import Any

from worker import request_log
from worker.vllm_glue import patches


def report(app_state: Any) -> None:
    """Make the engine behind vLLM's app report each sequence to the request's log entry."""

    def replace(target: str, original: Any) -> Callable[..., Any]:
        processor = app_state.engine_client.output_processor
        wrapper = _add if target.endswith(".add_request") else _finish
        return functools.partial(wrapper, original.__get__(processor), processor)

    patches.apply(patches.REQUEST_USAGE, replace, app_state)


def _add(add: Callable[..., None], processor: Any, request: Any, *more: Any, **named: Any) -> None:
    """Add a sequence. vLLM calls this on a task of the request, so the entry is the current one."""
    add(request, *more, **named)
    entry, state = request_log.current.get(), processor.request_states.get(request.request_id)
    if entry and state:
        state.log_finish = entry.follow(functools.partial(_usage, state))


def _finish(finish: Callable[..., None], _: Any, state: Any, reason: Any, *more: Any) -> None:
    finish(state, reason, *more)
    if log_finish := vars(state).pop("log_finish", None):
        log_finish(str(reason))


def _usage(state: Any) -> request_log.Usage:
    stats = state.stats  # None with DISABLE_LOG_STATS.
    generates = state.detokenizer is not None
    is_first = state.request_index == 0  # With `n`, the sequences share one prompt.
    has_run = stats and stats.scheduled_ts and stats.first_token_ts
    has_token = has_run and generates
    return request_log.Usage(
        id=state.parent_req.external_req_id if state.parent_req else state.external_req_id,
        prompt_tokens=state.prompt_len if is_first else 0,
        cached_tokens=(state.num_cached_tokens or 0) if is_first else 0,
        completion_tokens=state.detokenizer.num_output_tokens() if generates else 0,
        queue_seconds=stats.scheduled_ts - stats.queued_ts if has_run else None,
        first_token_at=stats.arrival_time + stats.first_token_latency if has_token else None,
    )
