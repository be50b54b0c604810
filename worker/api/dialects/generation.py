"""A completion seen token by token, which is how TGI and LMI report it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.api import cost, limits, routes, sse
from worker.api.gateway import Gateway, Tokenizer
from worker.errors import RequestError

_CONTEXT_TOKENS = 6  # Enough for a tokenizer to know whether a word needs a space before it.
_LONGEST_CHARACTER = 8  # In tokens. Longer runs of broken UTF-8 are given as they are.


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float | None
    special: bool
    alternatives: Sequence["Token"] = ()

    def as_dict(self) -> dict[str, Any]:
        return {"id": self.id, "text": self.text, "logprob": self.logprob, "special": self.special}


class Detokenizer:
    """Gives each token the text that it adds. A character goes to the token that completes it."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._done = list(context[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def add(self, token: int, *, last: bool = False) -> str:
        decode = self._tokenizer.decode
        if token in self._tokenizer.special_ids:
            return decode([token])
        self._pending.append(token)
        text = decode(self._done + self._pending)
        if text.endswith("\ufffd") and not last and len(self._pending) < _LONGEST_CHARACTER:
            return ""
        before = decode(self._done)
        self._done, self._pending = self._pending, []
        return text[len(before) :]


def tokenizer_of(gateway: Gateway) -> Tokenizer:
    if "generate" not in gateway.served.tasks:
        raise RequestError('This model does not generate text; for embeddings send "input".')
    if gateway.served.tokenizer is None:
        raise RequestError("`inputs` needs a tokenizer, and SKIP_TOKENIZER_INIT is set.")
    return gateway.served.tokenizer


def input_limit(gateway: Gateway) -> int:
    longest = gateway.served.max_model_len - 1
    return min(gateway.settings.max_input_tokens or longest, longest)


async def prompt_ids(gateway: Gateway, text: str, keep_last: int | None = None) -> list[int]:
    tokenizer, limit = tokenizer_of(gateway), input_limit(gateway)
    if keep_last:  # What lies further back cannot be among the last tokens.
        text = text[-(keep_last + 1) * tokenizer.max_chars_per_token :]
    too_long = len(text) > limit * tokenizer.max_chars_per_token
    if keep_last or not (
        too_long or await cost.is_far_beyond(await cost.measure(text), limit, tokenizer.encode)
    ):
        limits.require_tokenizable(len(text))
        ids = await tokenizer.encode(text)
        if keep_last and len(ids) > keep_last:  # As in TGI, the start token stays and counts.
            start = gateway.served.training.start_ids[: keep_last - 1]
            ids = start + ids[len(start) - keep_last :]
        if len(ids) <= limit:
            return ids
        given = str(len(ids))
    else:
        given = f"{len(text)} characters"
    raise RequestError(f"`inputs` must have at most {limit} tokens. Given: {given}", param="inputs")


@dataclass
class Generation:
    prompt: list[int]
    request: dict[str, Any]  # For /v1/completions.
    stop_at_token_end: Sequence[str] = ()  # TGI's rule: only where a token ends, and kept.
    tokens: list[Token] = field(default_factory=list)
    prefill: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    _engine_text: list[str] = field(default_factory=list)
    _tail: str = ""

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if not token.special)

    @property
    def engine_text(self) -> str:
        """The text as vLLM cuts it at its own `stop`."""
        return "".join(self._engine_text)

    async def run(
        self, gateway: Gateway, on_tokens: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        """`on_tokens` gets the index of the first token that it has not seen."""
        tokenizer = tokenizer_of(gateway)
        detokenizer = Detokenizer(tokenizer, self.prompt)
        body = self.request | {
            "prompt": self.prompt,
            "stream": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        async with gateway.call("POST", routes.COMPLETIONS, body) as call:
            async for events in gateway.events(call):
                seen = len(self.tokens)
                for chunk in filter(None, map(sse.payload, events)):
                    if chunk["choices"] and not self.finish_reason:
                        self._add(chunk["choices"][0], tokenizer, detokenizer)
                if on_tokens and len(self.tokens) > seen:
                    await on_tokens(seen)
                if self.finish_reason:
                    return
        raise RequestError("The generation ended early.", 500, "InternalServerError")

    def _add(self, choice: dict[str, Any], tokenizer: Tokenizer, detokenizer: Detokenizer) -> None:
        ids = choice["token_ids"]
        scores = choice.get("logprobs") or {}
        logprobs = scores.get("token_logprobs") or [None] * len(ids)
        tops = scores.get("top_logprobs") or [None] * len(ids)
        if echoed := len(logprobs) - len(ids):
            self.prefill = [
                _lone_token(tokenizer, token, logprob)
                for token, logprob in zip(self.prompt, logprobs, strict=False)
            ]
        self._engine_text.append(choice["text"])
        wanted = self.request.get("logprobs") or 0
        for index, token in enumerate(ids):
            ended = choice["finish_reason"] if index == len(ids) - 1 else None
            best = sorted((tops[echoed + index] or {}).items(), key=lambda item: -item[1])[:wanted]
            text = detokenizer.add(token, last=bool(ended))
            alternatives = [_lone_token(tokenizer, int(k.partition(":")[2]), v) for k, v in best]
            special = token in tokenizer.special_ids
            self.tokens.append(Token(token, text, logprobs[echoed + index], special, alternatives))
            self.finish_reason = self._finish_reason(text, ended, choice.get("stop_reason"))
            if self.finish_reason:
                return

    def _finish_reason(self, text: str, ended: str | None, stop_reason: object) -> str | None:
        if ended == "length" or len(self.tokens) == self.request["max_tokens"]:
            return "length"
        if ended and ended != "stop":
            raise RequestError(
                f"The engine ended the request: {ended}.", 500, "InternalServerError"
            )
        if ended:
            asked = text in (self.request.get("stop") or ())  # For a special token.
            return "stop_sequence" if asked or isinstance(stop_reason, str) else "eos_token"
        if self.stop_at_token_end:
            self._tail = (self._tail + text)[-max(map(len, self.stop_at_token_end)) :]
            if self._tail.endswith(tuple(self.stop_at_token_end)):
                return "stop_sequence"
        return None


def _lone_token(tokenizer: Tokenizer, token: int, logprob: float | None) -> Token:
    return Token(token, tokenizer.decode([token]), logprob, token in tokenizer.special_ids)
