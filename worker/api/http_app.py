"""The worker's own ASGI app: health checks, admission, and reading a request's body."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request

from worker import ignored, request_log
from worker.api import failures, http_dispatch, limits, routes
from worker.api.asgi import Message, Receive, Send
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError
from worker.log import logger
from worker.settings import Settings

# The key of the ASGI scope under which the main process passes on its id for a request.
LOG_ID = "llm_worker.log_id"
_BODIES_IN_MEMORY = 8  # All request bodies together may take this many times MAX_BODY_BYTES.
_UPLOAD_STEP_BYTES = 10_000  # An upload must grow by this much within each UPLOAD_TIMEOUT.
_WRITE_SECONDS = 5  # Extra time for a client to read the error after REQUEST_TIMEOUT.


def is_health_check(settings: Settings, method: str, path: str) -> bool:
    paths = ("/ping", "/health", settings.health_check_path)
    return method in ("GET", "HEAD") if path == "/" else path in paths


class HttpApp:
    def __init__(
        self,
        gateway: Gateway,
        refusal: Callable[[], RequestError | None] = lambda: None,
        check_adapter: Callable[[str], Any] = lambda path: None,
    ) -> None:
        """Make the ASGI app that serves HTTP requests through `gateway`.

        `refusal` returns the reason why no request can be served now, or None.

        `check_adapter` becomes the gateway's `Served.check_adapter`, for the /adapters routes.
        """
        self.active = 0  # The number of requests in progress.
        self._gateway = gateway
        self._settings = gateway.settings
        self._refusal = refusal
        gateway.served.check_adapter = check_adapter
        self._body_bytes = 0
        self._logged_key_remedy = False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        ignored.begin(self._settings.strict_requests)
        exchange = Exchange(scope, send)
        if is_health_check(self._settings, exchange.method, exchange.path):
            if refusal := self._refusal():
                content = {"error": "unhealthy", "error_type": "healthcheck"}
                await exchange.reply(content | {"cause": refusal.message}, 503)
            else:
                await exchange.reply_bytes(b"")
            return
        row = http_dispatch.row_for(scope)
        http_dispatch.use_errors(row, self._settings, exchange)
        entry = self._log_entry(exchange, scope)
        self.active += 1
        try:
            async with asyncio.timeout(self._settings.request_timeout + _WRITE_SECONDS):
                await self._serve(row, exchange, Request(scope, receive))
        except TimeoutError:
            logger.warning("Dropped a client that did not send or read within REQUEST_TIMEOUT.")
        finally:
            self.active -= 1
            entry.route = exchange.path  # A request to /invocations has its real route by now.
            has_status = exchange.ended or exchange.error
            entry.write(exchange.status if has_status else request_log.CALLER_LEFT, exchange.error)

    def _log_entry(self, exchange: Exchange, scope: Message) -> request_log.Entry:
        """Begin the request's line in the log, and put its id in the response's headers."""
        headers = exchange.headers
        id = headers.get("x-amzn-sagemaker-inference-id") or headers.get("x-request-id")
        enabled = self._settings.request_log and exchange.path != routes.METRICS
        if LOG_ID in scope:
            id, enabled = scope[LOG_ID], enabled and scope[LOG_ID] is not None
        entry = request_log.begin(id, exchange.path, enabled=enabled)
        exchange.extra_headers["x-request-id"] = entry.id
        return entry

    async def _serve(self, row: http_dispatch.Row, exchange: Exchange, request: Request) -> None:
        body = bytearray()
        try:
            self._admit(exchange)
            await self._upload(request, exchange, body)
            answering = http_dispatch.answer(row, self._gateway, exchange)
            await _until_disconnect(answering, request.receive)
        except ClientDisconnect:
            return
        except RequestError as error:
            await exchange.fail(error.without_frames())
        except Exception as error:
            logger.exception("A request to %s failed unexpectedly.", exchange.path)
            await exchange.fail(failures.internal(f"Internal error: {error!r}"))
        finally:
            self._body_bytes -= len(body) + len(exchange.body)

    async def _upload(self, request: Request, exchange: Exchange, body: bytearray) -> None:
        """Read the request body into `exchange.body`, using `body` as the buffer.

        An upload that stalls or is very slow is dropped, because it holds memory and one of the
        MAX_CONCURRENT_REQUESTS slots.
        """
        seconds, size_at_reset = self._settings.upload_timeout, 0
        try:
            async with asyncio.timeout(seconds) as timer:
                async for part in request.stream():
                    body += part
                    self._body_bytes += len(part)
                    self._require_room(len(body))
                    if len(body) >= size_at_reset + _UPLOAD_STEP_BYTES:
                        size_at_reset = len(body)
                        timer.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            exchange.extra_headers["connection"] = "close"
            message = f"The upload stalled for {seconds:g} s (UPLOAD_TIMEOUT)."
            raise RequestError(message, 408, "TimeoutError") from None
        exchange.body = bytes(body)
        body.clear()

    def _admit(self, exchange: Exchange) -> None:
        """Check the API key, the worker's health and its load, before the body is read."""
        if keys := self._settings.api_key:
            scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
            offered = token if scheme.lower() == "bearer" else exchange.headers.get("x-api-key", "")
            secret = offered.strip().encode("latin-1")
            matches = [hmac.compare_digest(secret, key.get_secret_value().encode()) for key in keys]
            if not any(matches):
                message = "Send the API key as `Authorization: Bearer <key>`."
                if exchange.path == "/invocations":
                    message += self._sagemaker_key_remedy()
                raise RequestError(message, 401, "AuthenticationError")
        if refusal := self._refusal():
            raise refusal
        if self.active > (limit := self._settings.max_concurrent_requests):
            raise _overloaded(f"{limit} requests are under way (MAX_CONCURRENT_REQUESTS)")
        declared = exchange.headers.get("content-length", "")
        self._require_room(int(declared) if declared.isdecimal() else 0)

    def _sagemaker_key_remedy(self) -> str:
        """Return the advice for an API key on SageMaker, and log it the first time."""
        remedy = (
            f" On SageMaker, remove {self._settings.variable('api_key')}: it passes no key on to "
            "the container, and IAM checks the caller."
        )
        if not self._logged_key_remedy:
            self._logged_key_remedy = True
            logger.warning("A call to /invocations came without the API key.%s", remedy)
        return remedy

    def _require_room(self, size: int) -> None:
        """Raise if this body of `size` bytes, or all bodies together, would be too large."""
        if size > self._settings.max_body_bytes:
            raise limits.too_large(self._settings)
        if self._body_bytes > _BODIES_IN_MEMORY * self._settings.max_body_bytes:
            raise _overloaded("too many large requests are under way")


async def _until_disconnect(answering: Awaitable[None], receive: Receive) -> None:
    """Await `answering`, and cancel it if the client disconnects first."""
    work = asyncio.ensure_future(answering)
    gone = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        work.cancel()
        gone.cancel()


def _overloaded(reason: str) -> RequestError:
    return RequestError(f"Model is overloaded: {reason}.", 429, "RateLimitError")
