"""Shorten each pair of long texts before vLLM's cross-encoder tokenizes it."""

import inspect
from typing import Any

from worker.tokenization import pairs
from worker.vllm_glue import patches

_QUERY_TOO_LONG = "The query leaves no room for the document. Send max_tokens_per_query too."


def bound_pairs() -> None:
    from vllm.entrypoints.pooling.scoring.io_processor import ScoringIOProcessor

    patches.apply(patches.LONG_PAIRS, _shortening)
    if hasattr(ScoringIOProcessor, "_validate_text_length"):  # From vLLM 0.35 on.
        patches.apply(patches.PAIR_LENGTH_CHECK, lambda *_: lambda *_: None)


def _shortening(_: str, original: Any) -> Any:
    original = inspect.unwrap(original)  # A second engine in this process patches it again.

    def get_score_prompt(processor: Any, data_1: Any, data_2: Any, **options: Any) -> Any:
        texts = [_text(data_1), _text(data_2)]
        if texts[0] and texts[1]:
            short = pairs.shortened(
                processor.tokenizer, texts, processor.model_config.max_model_len
            )
            if short is not texts:
                data_1, data_2 = short
        try:
            return original(processor, data_1, data_2, **options)
        except Exception as error:  # The tokenizers package raises no narrower type.
            if str(error).startswith("Truncation error"):
                raise ValueError(_QUERY_TOO_LONG) from None
            raise

    get_score_prompt.__wrapped__ = original  # type: ignore[attr-defined]
    return get_score_prompt


def _text(data: Any) -> str:
    """Return one side of a pair as text, or "" if it has other parts than text."""
    if isinstance(data, str):
        return data
    parts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in data]
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else ""
