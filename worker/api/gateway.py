"""The gateway, through which every dialect calls vLLM's app.

The gateway checks the route, applies `request_rules.RULES` to the body, enforces the timeout, and
raises vLLM's error responses as `RequestError`.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from worker import __version__, ignored, request_log
from worker.api import (
    audio,
    failures,
    field_aliases,
    limits,
    old_functions,
    pacing,
    request_rules,
    routes,
    sse,
    unknown_fields,
    vllm_errors,
)
from worker.api.asgi import App, Call
from worker.api.extras import merged_metrics
from worker.api.model_names import ModelNames
from worker.api.on_demand import Key
from worker.api.review import Review
from worker.api.schema_check import SchemaCheck
from worker.api.served import Served
from worker.api.validation import use_quick_validator
from worker.errors import RequestError, excerpt
from worker.settings import Settings

_Payload = dict[str, Any] | bytes | None
_ABORT_SECONDS = 10
_LONGEST_NAME = 300  # No adapter has so long a name. The cut bounds the memory for remembered ones.
_Headers = Mapping[str, str] | None


class Gateway:
    """Calls vLLM's app for the dialects. `engine_failure` returns why the engine died, or None."""

    def __init__(
        self,
        app: App,
        settings: Settings,
        served: Served,
        engine_failure: Callable[[], RequestError | None] = lambda: None,
    ) -> None:
        self.settings = settings
        self.served = served
        self.names = ModelNames(served, settings)
        # Called with the number of running calls, whenever that changes.
        self.on_load: Callable[[int], None] = lambda calls: None
        self._app = app
        self._engine_failure = engine_failure
        self._calls: set[Call] = set()
        self._reviews: dict[Call, Review] = {}
        self._failure: RequestError | None = None

    def fail(self, error: RequestError) -> None:
        """Fail every running call, and every later one, with this error."""
        self._failure = error
        for call in self._calls:
            call.abort(error)
        if self.served.on_demand:
            self.served.on_demand.fail(error)
        for extra in self.served.extras:
            extra.link.fail(error)

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, body: _Payload = None, headers: _Headers = None
    ) -> AsyncIterator[Call]:
        """Check a caller's request, send it to the app, and yield the call once it has a status.

        An error status is raised as `RequestError`. Leaving the block disconnects, which makes vLLM
        stop working on the request. A body of bytes skips the rules and is sent unchanged, with the
        `content-type` in `headers`.
        """
        routes.require_allowed(method, path)
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(body, dict):
                call, review = await self._translated_call(stack, path, body, headers)
            else:
                call = await stack.enter_async_context(self.own_call(method, path, body, headers))
                review = Review()
            ignored.current().refuse_if_strict()  # vLLM's app may have reported a field too.
            if review and call.headers.get("content-type", "").startswith("application/json"):
                call.put_back(await review.whole(await call.read_all()))
            if path == routes.METRICS and self.served.extras:
                others = [await extra.metrics() for extra in self.served.extras]
                call.put_back(merged_metrics((await call.read_all()).decode(), others).encode())
            self._reviews[call] = review
            stack.callback(self._reviews.pop, call)
            yield call

    @contextlib.asynccontextmanager
    async def own_call(
        self, method: str, path: str, body: _Payload = None, headers: _Headers = None
    ) -> AsyncIterator[Call]:
        """Like `call`, but for the worker's own requests: no route check and no request rules.

        This method reaches vLLM's admin routes, so `path` must never come from a caller.
        """
        if self._failure:
            raise self._failure
        ignored.current().refuse_if_strict()
        data = limits.as_json(body) if isinstance(body, dict) else body or b""
        if len(data) > self.settings.max_body_bytes:
            raise limits.too_large(self.settings)
        if path in ("/tokenize", "/v1/messages/count_tokens"):
            limits.require_tokenizable(len(data))
        headers = {"content-type": "application/json", **(headers or {})}
        call = Call(self._app, method, path, data, headers)
        self._calls.add(call)
        self.on_load(len(self._calls))
        seconds, late = self.settings.request_timeout, self._too_late()
        timer = asyncio.get_running_loop().call_later(seconds, call.abort, late)
        try:
            await call.begin()
            if call.status >= 400:
                content = vllm_errors.parse(await call.read_all())
                # FastAPI answers with `detail` when vLLM has not registered the route.
                no_route = call.status == 404 and "detail" in content
                raise self._no_such_route(path) if no_route else self._error(call.status, content)
            yield call
        finally:
            timer.cancel()
            self._calls.discard(call)
            self.on_load(len(self._calls))
            call.close()

    async def json(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """Make a `call` and return its response as parsed JSON."""
        async with self.call(method, path, body) as call:
            result = json.loads(await call.read_all() or b"{}")
        if path == routes.MODELS:
            self.names.amend_listing(result)
        return result | {"llm_worker": __version__} if path == routes.VERSION else result

    async def events(self, call: Call) -> AsyncIterator[list[str]]:
        """Yield a stream's events in lists. Each list has the events completed since the last one.

        An error event is raised as `RequestError`, after the events before it have been yielded.
        """
        splitter = sse.Splitter()
        transcript = audio.Transcript() if call.path in audio.ROUTES else None
        review = self._reviews.get(call)
        while data := await call.read():
            events = splitter.feed(data)
            if transcript:
                events = transcript.for_openais_clients(events)
            for index, event in enumerate(events):
                try:
                    if failure := sse.failure(event):
                        raise self._error(500, failure)
                    if review:
                        events[index] = await review.event(event)
                except RequestError:
                    if index:
                        yield events[:index]
                    raise
            if events:
                yield events

    def model_name(self, asked: object) -> str:
        return self.names.resolve(asked)

    async def _translated_call(
        self, stack: contextlib.AsyncExitStack, path: str, body: dict[str, Any], headers: _Headers
    ) -> tuple[Call, Review]:
        """Begin a call with other servers' fields translated, or untranslated if that fails."""
        limits.require_few_keys(body)
        plain = field_aliases.translated(body, unknown_fields.shape_of(self._app, path).fields)
        wanted = old_functions.as_tools(plain) if path == routes.CHAT else plain
        reshape = None if wanted is plain else old_functions.as_function_call
        try:
            call, check = await self._checked_call(stack, path, wanted, headers)
            return call, Review(check, reshape)
        except RequestError as error:
            if wanted is body or error.status != 400:
                raise
            for key in sorted(body.keys() - wanted.keys()):
                ignored.report(key, f"could not be applied: {excerpt(error.message, 200)}.")
            with contextlib.suppress(RequestError):
                call, check = await self._checked_call(stack, path, body, headers)
                return call, Review(check)
            raise

    async def _checked_call(
        self, stack: contextlib.AsyncExitStack, path: str, body: dict[str, Any], headers: _Headers
    ) -> tuple[Call, SchemaCheck | None]:
        """Apply the rules to a body, and begin the call. It ends when `stack` is closed."""
        payload: _Payload
        if self.names.is_on_demand(body.get("model")):
            body = body | {"model": await self._load_adapter(stack, body["model"])}
        if path in audio.ROUTES:
            payload, headers = await self._as_form(path, body, headers or {})
        else:
            request = self._request(path, body)
            for rule in request_rules.RULES:
                await rule(request)
            payload = request.encoded or request.body
            use_quick_validator(self._app, path)
            pacing.decide(path, request.body, parses_every_chat=self.served.parses_every_chat)
        if self.settings.allow_adapter_routes:
            await self._hold_adapter(stack, self.model_name(body.get("model")))
        call = await stack.enter_async_context(self.own_call("POST", path, payload, headers))
        misfit, all_forced = self.served.misfit, "tool_strict_level" not in self.settings.engine
        return call, SchemaCheck(path, body, misfit, all_forced) if misfit else None

    async def _load_adapter(self, stack: contextlib.AsyncExitStack, asked: str) -> Key | None:
        """Return vLLM's name for an adapter of LORA_SOURCE, which stays until `stack` is closed."""
        assert self.served.on_demand
        request_log.note_model(asked := asked[:_LONGEST_NAME])
        if self._failure:
            raise self._failure
        try:
            async with asyncio.timeout(self.settings.request_timeout):
                adapter = await stack.enter_async_context(self.served.on_demand.use(asked))
        except TimeoutError:
            raise self._too_late() from None
        request_log.note_model(asked, adapter.version.id)
        return adapter.key

    def _too_late(self) -> RequestError:
        message = f"No end after {self.settings.request_timeout:g} s (REQUEST_TIMEOUT)."
        return RequestError(message, 504, "TimeoutError")

    async def _hold_adapter(self, stack: contextlib.AsyncExitStack, name: str) -> None:
        """Refuse a request whose adapter's files are gone, and keep our copy of them meanwhile.

        A registration can push any adapter out of vLLM's memory, and vLLM then reads it again.
        """
        if folder := self.served.adapter_folders.get(name):
            # Our copy lasts while something refers to `folder`. vLLM needs a moment to abort.
            loop = asyncio.get_running_loop()
            stack.callback(loop.call_later, _ABORT_SECONDS, lambda: folder)
            if not await asyncio.to_thread(_has_adapter, Path(folder)):
                message = f"The files of the adapter {excerpt(name)} are gone; register it again."
                raise failures.not_found(message, "model")

    def _request(self, path: str, body: dict[str, Any]) -> request_rules.Request:
        shape = unknown_fields.shape_of(self._app, path)
        return request_rules.Request(path, body, self.settings, self.served, self.model_name, shape)

    async def _as_form(
        self, path: str, body: dict[str, Any], headers: Mapping[str, str]
    ) -> tuple[bytes, Mapping[str, str]]:
        """Check a speech request and encode it as the multipart form that vLLM takes."""
        if not self.served.fetch_audio:
            raise self._no_such_route(path)
        limits.require_few_keys(body)
        limits.require_small_batch(path, body, self.settings)
        body = body | {"model": self.model_name(body.get("model"))}
        await request_rules.report_fields_without_effect(self._request(path, body))
        data, media_type = await audio.form(body, self.served.fetch_audio)
        return data, {**headers, "content-type": media_type}

    def _no_such_route(self, path: str) -> RequestError:
        return failures.not_found(f"This model ({', '.join(self.served.tasks)}) has no {path}.")

    def _error(self, status: int, content: dict[str, Any]) -> RequestError:
        error = vllm_errors.translate(status, content, pooling=bool(self.served.pooling))
        # When the engine has died, vLLM's message only points to the log. `_engine_failure` gives
        # the cause.
        return (self._engine_failure() or error) if error.status >= 500 else error


def _has_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and any(folder.glob("adapter_model.*"))
