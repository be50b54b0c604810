"""The one way into the app, for every dialect: allowed routes, limits, model names and errors."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from worker.api import (
    as_trained,
    audio,
    cost,
    foreign_ids,
    json_count,
    limits,
    routes,
    sse,
    validation,
)
from worker.api.asgi import App, Call
from worker.api.pooling_requests import EMBEDDINGS, TOO_LONG_REMEDY, Pooling
from worker.api.tools import Tools
from worker.errors import RequestError, excerpt
from worker.settings import Settings

_REMOVED_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
# What clients send as `model` when they are given only a URL.
_PLACEHOLDERS = (
    None,
    "",
    "tgi",
    "dummy",
    "gpt-3.5-turbo",
    "gpt-3.5-turbo-instruct",
    "whisper-1",
    foreign_ids.LANGCHAINS_MODEL,
)


class Tokenizer(Protocol):
    special_ids: frozenset[int]
    max_chars_per_token: int

    async def encode(self, text: str) -> list[int]: ...
    async def spans(self, text: str) -> list[tuple[int, int, int]] | None: ...
    async def fitted(
        self, texts: Sequence[str], longest: int, side: str | None
    ) -> tuple[list[int], list[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass
class Served:
    """What the dialects need to know about the model behind the app."""

    names: tuple[str, ...]
    max_model_len: int
    tasks: tuple[str, ...] = ("generate",)
    adapters: list[str] = field(default_factory=list)
    base_name: str | None = None  # Set when `names` stand for an adapter on this base.
    tokenizer: Tokenizer | None = None
    request_fields: Mapping[str, frozenset[str]] = field(default_factory=dict)
    revision: str | None = None
    pipeline_tag: str | None = None
    training: as_trained.Training = field(default_factory=as_trained.Training)
    tools: Tools | None = None  # Set for a model that generates.
    pooling: Pooling | None = None  # Set for a model that pools.
    fetch_audio: audio.Fetch | None = None  # Set for a model that transcribes.
    adapter_sources: dict[str, str] = field(default_factory=dict)  # As given to /adapters.
    # Raises for a bad folder. It may return a repaired one, and the adapter's request defaults.
    check_adapter: Callable[[str], tuple[str, dict[str, Any]] | None] = lambda path: None


class Gateway:
    def __init__(
        self,
        app: App,
        settings: Settings,
        served: Served,
        engine_failure: Callable[[], RequestError | None] = lambda: None,
    ) -> None:
        self.settings = settings
        self.served = served
        self._app = app
        self._engine_failure = engine_failure
        self._calls: set[Call] = set()
        self._failure: RequestError | None = None

    def fail(self, error: RequestError) -> None:
        """End every call, present and future, with this error."""
        self._failure = error
        for call in self._calls:
            call.abort(error)

    @contextlib.asynccontextmanager
    async def call(
        self,
        method: str,
        path: str,
        body: dict[str, Any] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Call]:
        """A caller's request, once it has begun well. Leaving the block frees the engine.

        A body of bytes goes through as it is, under the `content-type` in `headers`.
        """
        routes.require_allowed(method, path)
        served, warnings = self.served, {}
        if isinstance(body, dict) and path in audio.ROUTES:
            body, headers = await self._as_form(path, body, headers or {})
        elif isinstance(body, dict):
            warnings = served.tools.check(path, body, self.settings) if served.tools else {}
            encode = served.tokenizer.encode if served.tokenizer else None
            size = await cost.check_cost(path, body, self.settings, served.max_model_len, encode)
            body = await self._checked_and_filled_in(path, body)
            validation.use_quick_validator(self._app, path)
            if size.values > self.settings.max_json_values // 4:  # A job comes parsed, uncounted.
                body = await asyncio.to_thread(self._as_counted_json, body)
        async with self.own_call(method, path, body, headers) as call:
            call.headers |= warnings
            yield call

    @contextlib.asynccontextmanager
    async def own_call(
        self,
        method: str,
        path: str,
        body: dict[str, Any] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Call]:
        """A request to any route. The path must never come from a caller."""
        if self._failure:
            raise self._failure
        data = _as_json(body) if isinstance(body, dict) else body or b""
        if len(data) > self.settings.max_body_bytes:
            raise limits.too_large(self.settings)
        if path in ("/tokenize", "/v1/messages/count_tokens"):
            limits.require_tokenizable(len(data))
        call = Call(
            self._app, method, path, data, {"content-type": "application/json", **(headers or {})}
        )
        self._calls.add(call)
        seconds = self.settings.request_timeout
        late = RequestError(f"No end after {seconds:g} s (REQUEST_TIMEOUT).", 504, "TimeoutError")
        timer = asyncio.get_running_loop().call_later(seconds, call.abort, late)
        try:
            await call.begin()
            if call.status >= 400:
                raise self._refusal(path, call.status, await call.read_all())
            yield call
        finally:
            timer.cancel()
            self._calls.discard(call)
            call.close()

    async def json(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        async with self.call(method, path, body) as call:
            result = json.loads(await call.read_all() or b"{}")
        if path == routes.MODELS and self.served.base_name:  # Clients take the first as the model.
            result["data"].sort(key=lambda model: model["id"] not in self.served.names)
        return result

    async def events(self, call: Call) -> AsyncIterator[list[str]]:
        """Whole events, as many at a time as have arrived. An error event is raised instead."""
        splitter = sse.Splitter()
        transcript = audio.Transcript() if call.path in audio.ROUTES else None
        while data := await call.read():
            events = splitter.feed(data)
            if transcript:
                events = transcript.for_openais_clients(events)
            for index, event in enumerate(events):
                if failure := sse.failure(event):
                    if index:
                        yield events[:index]
                    raise self._error(500, failure)
            if events:
                yield events

    def model_name(self, asked: object) -> str:
        """The name under which the app serves what the caller asked for."""
        served = self.served
        if asked in served.adapters or (asked and asked == served.base_name):
            return str(asked)
        if asked in served.names and not served.base_name:
            return str(asked)
        any_name = self.settings.environ.get("VLLM_SKIP_MODEL_NAME_VALIDATION") in ("1", "true")
        is_url = isinstance(asked, str) and asked.startswith(("http://", "https://"))
        if asked in (*_PLACEHOLDERS, *served.names) or is_url or any_name:
            return served.names[0]
        adapters = f"Loaded adapters: {', '.join(served.adapters) or 'none'}"
        raise RequestError(
            f"The model or adapter {excerpt(asked)} does not exist. The model is "
            f"{', '.join(served.names)}. {adapters}.",
            404,
            "NotFoundError",
            "model",
        )

    async def _checked_and_filled_in(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        for key in _REMOVED_FIELDS:
            if body.get(key) is not None:
                raise RequestError(
                    f"vLLM no longer reads {key} and would not constrain the output. Use "
                    f'"structured_outputs": {{"{key.removeprefix("guided_")}": ...}}.',
                    param=key,
                )
        if not isinstance(shape := body.get("structured_outputs"), dict | None):
            message = f"structured_outputs must be an object, not {excerpt(shape)}."
            raise RequestError(message, param="structured_outputs")
        tokenizer = self.served.tokenizer
        if tokenizer and path == EMBEDDINGS and "embed" in self.served.tasks:
            await foreign_ids.refuse(body, tokenizer.encode, tokenizer.decode)
        body = body | {"model": self.model_name(body.get("model"))}
        if pooling := self.served.pooling:
            body = pooling.completed(path, body, self.settings.auto_truncate)
        training = self.served.training
        if tokenizer:
            start = training.start_text
            body = await as_trained.with_one_start(path, body, start, tokenizer.encode)
        body = as_trained.with_ends(path, body, training)
        if path == routes.COMPLETIONS and body.get("max_tokens") is None:
            body["max_tokens"] = await self._default_max_tokens(body)
        return body

    async def _as_form(
        self, path: str, body: dict[str, Any], headers: Mapping[str, str]
    ) -> tuple[bytes, Mapping[str, str]]:
        if not self.served.fetch_audio:
            raise self._no_such_route(path)
        limits.require_few_keys(body)
        limits.require_small_batch(path, body, self.settings)
        body = body | {"model": self.model_name(body.get("model"))}
        data, media_type = await audio.form(body, self.served.fetch_audio)
        return data, {**headers, "content-type": media_type}

    def _no_such_route(self, path: str) -> RequestError:
        tasks = ", ".join(self.served.tasks)
        return RequestError(f"This model ({tasks}) has no {path}.", 404, "NotFoundError")

    def _as_counted_json(self, body: dict[str, Any]) -> bytes:
        data = _as_json(body)
        json_count.require_few_values(data, self.settings.max_json_values)
        return data

    async def _default_max_tokens(self, body: dict[str, Any]) -> int:
        """vLLM would stop after 16 tokens, and refuses a limit that overruns the context."""
        default, context = self.settings.default_max_tokens, self.served.max_model_len
        tokenizer = self.served.tokenizer
        prompts = body.get("prompt")
        if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], int)):
            prompts = [prompts]
        longest = 0
        for prompt in prompts:
            length = len(prompt) if isinstance(prompt, list) else 0
            if isinstance(prompt, str) and tokenizer:
                length = len(prompt.encode(errors="replace")) + 8  # No fewer bytes than tokens.
                plausible = len(prompt) <= context * tokenizer.max_chars_per_token
                if length + default > context and plausible:
                    length = len(await tokenizer.encode(prompt.encode(errors="replace").decode()))
            longest = max(longest, length)
        if isinstance(kept := body.get("truncate_prompt_tokens"), int) and kept > 0:
            longest = min(longest, kept)
        return max(min(default, context - longest), 1)

    def _refusal(self, path: str, status: int, data: bytes) -> RequestError:
        try:
            content = json.loads(data)
        except ValueError:
            content = {"message": data.decode(errors="replace")}
        if status == 404 and "detail" in content:  # The web framework's, not vLLM's.
            return self._no_such_route(path)
        return self._error(status, content)

    def _error(self, status: int, content: dict[str, Any]) -> RequestError:
        inner = content.get("error") or content
        inner = inner if isinstance(inner, dict) else {"message": inner}
        status = inner["code"] if isinstance(inner.get("code"), int) else status
        if status >= 500 and (failure := self._engine_failure()):
            return failure  # vLLM's own message only points to the log.
        message = str(inner.get("message") or inner.get("detail") or f"HTTP {status}")
        if len(message) > 4000:  # Validation errors quote the whole input.
            message = f"{message[:4000]}..."
        if "must provide a chat template" in message:
            message = "This model has no chat template. Set CHAT_TEMPLATE, or send a prompt."
        elif self.served.pooling and "maximum context length" in message:
            message = f"{message} {TOO_LONG_REMEDY}"
        elif inner.get("param") == "audio_filesize_mb":
            message = audio.TOO_LARGE
        return RequestError(message, status, inner.get("type") or "Error", inner.get("param"))


def _as_json(body: dict[str, Any]) -> bytes:
    return limits.utf8(json.dumps(body, separators=(",", ":"), ensure_ascii=False))
