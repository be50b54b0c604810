"""Decide whether a request's stream may carry several tokens in one event."""

from contextvars import ContextVar
from typing import Any

from worker.api import routes

# The engine reads this as it adds the current request.
may_join_tokens = ContextVar("may_join_tokens", default=False)


def decide(path: str, body: dict[str, Any], *, parses_every_chat: bool) -> None:
    """Set `may_join_tokens` for this request.

    A parser of tool calls or of reasoning can split a text differently when it gets larger pieces.
    TGI's and LMI's streams and RunPod's token batches need one event for each token. They are
    recognized here by asking for token ids or for usage in every event.
    """
    is_parsed = path != routes.COMPLETIONS and (parses_every_chat or body.get("tools"))
    options = body.get("stream_options")
    counts = isinstance(options, dict) and options.get("continuous_usage_stats")
    is_plain = not (is_parsed or counts or body.get("return_token_ids"))
    may_join_tokens.set(path in routes.GENERATING and is_plain)
