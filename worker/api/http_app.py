"""The worker's own ASGI app: health, admission, and which dialect answers which route."""

import asyncio
import hmac
from collections.abc import Callable

from worker.api import invocations, limits, lmi, openai, routes, tgi
from worker.api.asgi import Message, Receive, Send
from worker.api.exchange import Exchange
from worker.api.gateway import Gateway
from worker.errors import RequestError
from worker.log import logger
from worker.settings import Settings

_BODIES_IN_MEMORY = 8  # Times MAX_BODY_BYTES, over all requests.
_WRITE_SECONDS = 5  # For a client to take the error that ends a timed-out request.


def is_health_check(settings: Settings, method: str, path: str) -> bool:
    paths = ("/ping", "/health", settings.health_check_path)
    return method in ("GET", "HEAD") if path == "/" else path in paths


class HttpApp:
    def __init__(
        self,
        gateway: Gateway,
        refusal: Callable[[], RequestError | None] = lambda: None,
        check_adapter: Callable[[str], None] = lambda path: None,
    ) -> None:
        """`refusal` says why no request can be served now; `check_adapter` raises for a bad one."""
        self.active = 0
        self._gateway = gateway
        self._settings = gateway.settings
        self._refusal = refusal
        self._check_adapter = check_adapter
        self._body_bytes = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, send)
        if is_health_check(self._settings, exchange.method, exchange.path):
            if refusal := self._refusal():
                content = {"error": "unhealthy", "error_type": "healthcheck"}
                await exchange.reply(content | {"cause": refusal.message}, 503)
            else:
                await exchange.reply_bytes(b"")
            return
        if exchange.path in ("/generate", "/generate_stream"):
            tgi.use_errors(exchange)
        elif exchange.path == "/":
            (lmi if self._settings.inputs_dialect == "lmi" else tgi).use_errors(exchange)
        self.active += 1
        try:
            async with asyncio.timeout(self._settings.request_timeout + _WRITE_SECONDS):
                await self._serve(exchange, receive)
        except TimeoutError:
            logger.warning("Dropped a client that neither sent its body nor read its answer.")
        finally:
            self.active -= 1

    async def _serve(self, exchange: Exchange, receive: Receive) -> None:
        body = bytearray()
        try:
            self._admit(exchange)
            more = True
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return
                body += (part := message.get("body", b""))
                self._body_bytes += len(part)
                self._require_room(len(body))
                more = message.get("more_body", False)
            exchange.body = bytes(body)
            await self._until_disconnect(exchange, receive)
        except RequestError as error:
            await exchange.fail(error)
        except Exception as error:
            logger.exception("A request to %s failed unexpectedly.", exchange.path)
            await exchange.fail(
                RequestError(f"Internal error: {error!r}", 500, "InternalServerError")
            )
        finally:
            self._body_bytes -= len(body)

    def _admit(self, exchange: Exchange) -> None:
        if keys := self._settings.api_key:
            scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
            offered = token if scheme.lower() == "bearer" else exchange.headers.get("x-api-key", "")
            secret = offered.strip().encode("latin-1")
            matches = [hmac.compare_digest(secret, key.get_secret_value().encode()) for key in keys]
            if not any(matches):
                message = "Send the API key as `Authorization: Bearer <key>`."
                raise RequestError(message, 401, "AuthenticationError")
        if refusal := self._refusal():
            raise refusal
        if self.active > self._settings.max_concurrent_requests:
            limit = self._settings.max_concurrent_requests
            raise _overloaded(f"{limit} requests are under way (MAX_CONCURRENT_REQUESTS)")
        declared = exchange.headers.get("content-length", "")
        self._require_room(int(declared) if declared.isdecimal() else 0)

    def _require_room(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            raise limits.too_large(self._settings)
        if self._body_bytes > _BODIES_IN_MEMORY * self._settings.max_body_bytes:
            raise _overloaded("too many large requests are under way")

    async def _until_disconnect(self, exchange: Exchange, receive: Receive) -> None:
        work = asyncio.ensure_future(self._route(exchange))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()

    async def _route(self, exchange: Exchange) -> None:
        gateway = self._gateway
        match exchange.method, exchange.path:
            case "POST", "/invocations":
                await invocations.invoke(gateway, exchange)
            case "GET", "/execution-parameters":
                await exchange.reply(invocations.execution_parameters(gateway))
            case "GET", "/info":
                await exchange.reply(tgi.info(gateway))
            case "GET", "/metrics":
                async with gateway.own_call("GET", "/metrics") as call:
                    await exchange.reply_bytes(await call.read_all(), call.headers["content-type"])
            case (("POST" | "DELETE"), path) if path.startswith("/adapters"):
                await self._adapters(exchange)
            case "POST", ("/" | "/generate" | "/generate_stream" | "/tokenize"):
                await self._tgi(exchange)
            case method, path:
                routes.require_allowed(method, path)
                body = limits.parse(exchange.body, self._settings) if method == "POST" else None
                if body is not None and (adapter := invocations.take_adapter(exchange, body)):
                    body["model"] = adapter
                await openai.forward(gateway, exchange, path, body)

    async def _tgi(self, exchange: Exchange) -> None:
        body = limits.parse(exchange.body, self._settings)
        if exchange.path == "/":
            await invocations.dispatch(self._gateway, exchange, body)
        elif exchange.path != "/tokenize":
            stream = exchange.path == "/generate_stream"
            adapter = invocations.take_adapter(exchange, body)
            await tgi.generate(self._gateway, exchange, body, stream=stream, adapter=adapter)
        elif "inputs" in body:
            await tgi.tokenize(self._gateway, exchange, body)
        else:  # vLLM has a route of the same name.
            await openai.forward(self._gateway, exchange, exchange.path, body)

    async def _adapters(self, exchange: Exchange) -> None:
        """SageMaker registers an inference component's adapter here."""
        served = self._gateway.served
        if not self._settings.allow_adapter_routes:
            raise RequestError(
                "/adapters is off; set ALLOW_ADAPTER_ROUTES=1.", 404, "NotFoundError"
            )
        if exchange.method == "DELETE":
            name = exchange.path.removeprefix("/adapters/")
            if name not in served.adapters:
                raise RequestError(f"No adapter is named {name!r}.", 404, "NotFoundError")
            path, body = "/v1/unload_lora_adapter", {"lora_name": name}
        else:
            given = exchange.query | limits.parse(exchange.body or b"{}", self._settings)
            name, source = given.get("name", ""), given.get("src", "")
            if exchange.path != "/adapters" or not all(
                v and isinstance(v, str) for v in (name, source)
            ):
                raise RequestError("POST /adapters needs `name` and `src`.")
            if name in (*served.names, served.base_name):
                raise RequestError(f"{name!r} is the model's own name.", param="name")
            await asyncio.to_thread(self._check_adapter, source)
            path, body = "/v1/load_lora_adapter", {"lora_name": name, "lora_path": source}
        async with self._gateway.own_call("POST", path, body):
            served.adapters = [other for other in served.adapters if other != name]
            served.adapters += [name] if exchange.method == "POST" else []
        done = "registered" if exchange.method == "POST" else "unregistered"
        await exchange.reply({"status": f"Adapter {name} {done}"})


def _overloaded(reason: str) -> RequestError:
    return RequestError(f"Model is overloaded: {reason}.", 429, "RateLimitError")
