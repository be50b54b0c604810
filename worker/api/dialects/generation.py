"""Run a text completion and collect it token by token, as TGI and LMI report it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.api import cost, failures, limits, routes, sse
from worker.api.gateway import Gateway
from worker.api.tokenizer_types import Tokenizer
from worker.errors import RequestError

# With this many earlier tokens, a tokenizer knows whether a word needs a space before it.
_CONTEXT_TOKENS = 6
# The most tokens to hold back for an incomplete UTF-8 character. After that, the text is returned
# with replacement characters.
_LONGEST_CHARACTER = 8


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
    """Finds the text that each token adds.

    A character that is split over several tokens goes to the token that completes it.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._done = list(context[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def add(self, token: int, *, last: bool = False) -> str:
        """Return the text that this token adds. With `last`, nothing is held back."""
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
    """Return the tokenizer, or raise `RequestError` if the model cannot serve `inputs`."""
    if "generate" not in gateway.served.tasks:
        raise RequestError('This model does not generate text; for embeddings send "input".')
    if gateway.served.tokenizer is None:
        raise RequestError("`inputs` needs a tokenizer, and SKIP_TOKENIZER_INIT is set.")
    return gateway.served.tokenizer


def input_limit(gateway: Gateway) -> int:
    """Return the most tokens that `inputs` may have."""
    longest = gateway.served.max_model_len - 1
    return min(gateway.settings.max_input_tokens or longest, longest)


async def prompt_ids(gateway: Gateway, text: str, keep_last: int | None = None) -> list[int]:
    """Tokenize `inputs`, truncated to its last `keep_last` tokens. Raises if it is too long."""
    tokenizer, limit = tokenizer_of(gateway), input_limit(gateway)
    if keep_last:  # Earlier characters cannot be in the last tokens, so do not tokenize them.
        text = text[-(keep_last + 1) * tokenizer.max_chars_per_token :]
    too_long = len(text) > limit * tokenizer.max_chars_per_token
    if not keep_last and not too_long:
        too_long = await cost.is_far_beyond(await cost.measure(text), limit, tokenizer.encode)
    given = f"{len(text)} characters"
    if keep_last or not too_long:
        limits.require_tokenizable(len(text))
        ids = await tokenizer.encode(text)
        # As in TGI, the start token is kept and counts towards `keep_last`.
        if keep_last and len(ids) > keep_last:
            start = gateway.served.training.start_ids[: keep_last - 1]
            ids = start + ids[len(start) - keep_last :]
        if len(ids) <= limit:
            return ids
        given = str(len(ids))
    raise RequestError(f"`inputs` must have at most {limit} tokens. Given: {given}", param="inputs")


@dataclass
class Generation:
    """One completion: its request and, as `run` proceeds, its tokens."""

    prompt: list[int]
    request: dict[str, Any]  # The body for /v1/completions, without the prompt.
    # Stop strings with TGI's behaviour: they match only at the end of a token, and stay in the
    # text.
    stop_at_token_end: Sequence[str] = ()
    tokens: list[Token] = field(default_factory=list)
    prefill: list[Token] = field(default_factory=list)  # The prompt's tokens, if asked for.
    finish_reason: str | None = None
    _engine_text: list[str] = field(default_factory=list)
    _tail: str = ""

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if not token.special)

    @property
    def engine_text(self) -> str:
        """The text as vLLM returned it, which ends before any of the request's `stop` strings."""
        return "".join(self._engine_text)

    async def run(
        self, gateway: Gateway, on_tokens: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        """Stream the completion from vLLM until it ends.

        Whenever tokens have been added, `on_tokens` is called with the index of the first new one.
        """
        tokenizer = tokenizer_of(gateway)
        detokenizer = Detokenizer(tokenizer, self.prompt)
        if self.request.get("echo"):
            self.prefill = await self._score_prompt(gateway, tokenizer)
        body = self.request | {
            "prompt": self.prompt,
            "echo": False,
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
        raise failures.internal("The generation ended early.")

    async def _score_prompt(self, gateway: Gateway, tokenizer: Tokenizer) -> list[Token]:
        """Return the prompt's tokens with their log-probabilities.

        They take a request of their own. vLLM refuses `prompt_logprobs` in a stream, and from 0.36
        on, `echo` leaves them out when `return_token_ids` is set.
        """
        body = {"model": self.request.get("model"), "prompt": self.prompt, "max_tokens": 1}
        reply = await gateway.json("POST", routes.COMPLETIONS, body | {"prompt_logprobs": 0})
        scores = reply["choices"][0]["prompt_logprobs"]  # The first token's entry is None.
        return [
            _lone_token(tokenizer, token, score and score[str(token)]["logprob"])
            for token, score in zip(self.prompt, scores, strict=True)
        ]

    def _add(self, choice: dict[str, Any], tokenizer: Tokenizer, detokenizer: Detokenizer) -> None:
        """Add the tokens of one streamed chunk, up to the token that ends the completion."""
        ids = choice["token_ids"]
        scores = choice.get("logprobs") or {}
        logprobs = scores.get("token_logprobs") or [None] * len(ids)
        tops = scores.get("top_logprobs") or [None] * len(ids)
        self._engine_text.append(choice["text"])
        wanted = self.request.get("logprobs") or 0
        for index, token in enumerate(ids):
            ended = choice["finish_reason"] if index == len(ids) - 1 else None
            best = sorted((tops[index] or {}).items(), key=lambda item: -item[1])[:wanted]
            text = detokenizer.add(token, last=bool(ended))
            alternatives = [_lone_token(tokenizer, int(k.partition(":")[2]), v) for k, v in best]
            special = token in tokenizer.special_ids
            self.tokens.append(Token(token, text, logprobs[index], special, alternatives))
            self.finish_reason = self._finish_reason(text, ended, choice.get("stop_reason"))
            if self.finish_reason:
                return

    def _finish_reason(self, text: str, ended: str | None, stop_reason: object) -> str | None:
        """Return TGI's finish reason if the newest token ends the completion, else None."""
        if ended == "length" or len(self.tokens) == self.request["max_tokens"]:
            return "length"
        if ended and ended != "stop":
            raise failures.internal(f"The engine ended the request: {ended}.")
        if ended:
            # A `stop` string that is a special token reaches vLLM as a stop token id.
            asked = text in (self.request.get("stop") or ())
            return "stop_sequence" if asked or isinstance(stop_reason, str) else "eos_token"
        if self.stop_at_token_end:
            self._tail = (self._tail + text)[-max(map(len, self.stop_at_token_end)) :]
            if self._tail.endswith(tuple(self.stop_at_token_end)):
                return "stop_sequence"
        return None


def _lone_token(tokenizer: Tokenizer, token: int, logprob: float | None) -> Token:
    """Return a token that is decoded by itself, without the tokens before it."""
    return Token(token, tokenizer.decode([token]), logprob, token in tokenizer.special_ids)
