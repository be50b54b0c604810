"""Pass requests on to the models of EXTRA_MODELS, each of which has a process of its own.

A job or HTTP request is passed on unchanged. The model's process answers it and logs it.
"""

import contextlib
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from worker import request_log
from worker.api import routes
from worker.api.exchange import JSON_LINES, Exchange
from worker.api.link import Link
from worker.api.model_choice import Offer
from worker.errors import RequestError


class JobRequest(NamedTuple):
    given: object
    id: str


class HttpRequest(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes
    log_id: str | None  # None if the request is to leave no line in the log.


@dataclass(frozen=True)
class Extra:
    link: Link
    offer: Offer
    listed: list[dict[str, Any]]  # What /v1/models lists for this model and its adapters.

    async def run_job(self, given: object, id: str) -> AsyncGenerator[Any, None]:
        with request_log.written_elsewhere():
            async with contextlib.aclosing(self.link.ask(JobRequest(given, id))) as outputs:
                async for output in outputs:
                    yield output

    async def answer(self, exchange: Exchange) -> None:
        """Have the model answer an HTTP request, and relay its response."""
        where, id = (exchange.method, exchange.path), exchange.extra_headers["x-request-id"]
        request = HttpRequest(*where, exchange.query, exchange.headers, exchange.body, id)
        with request_log.written_elsewhere():
            async with contextlib.aclosing(self.link.ask(request)) as messages:
                async for message in messages:
                    await exchange.relay(message)

    async def answer_record(self, batch: Exchange, record: bytes) -> bytes:
        """Return the line that answers one record of a batch."""
        headers = batch.headers | {"content-type": JSON_LINES, "content-length": str(len(record))}
        return (await self._whole("POST", "/invocations", headers, record)).rstrip(b"\n")

    async def metrics(self) -> str:
        return (await self._whole("GET", routes.METRICS, {}, b"")).decode()

    async def _whole(self, method: str, path: str, headers: dict[str, str], body: bytes) -> bytes:
        request = HttpRequest(method, path, {}, headers, body, None)
        start, *parts = [message async for message in self.link.ask(request)]
        data = b"".join(part["body"] for part in parts)
        if start["status"] != 200:
            message = f"{self.offer.names[0]} failed: {data.decode(errors='replace')}"
            raise RequestError(message, start["status"], "ServiceUnavailableError")
        return data


def merged_metrics(main: str, extras: Sequence[str]) -> str:
    """Join the models' Prometheus texts, so that all samples of a metric follow one HELP line.

    An extra model's samples without the label `model_name` are left out, as duplicates.
    """
    families: dict[str, list[str]] = {}
    for index, text in enumerate((main, *extras)):
        for block in filter(None, re.split(r"(?m)^(?=# HELP )", text)):
            lines = block.splitlines()
            heading = [line for line in lines if line.startswith("#")]
            samples = [one for one in lines[len(heading) :] if not index or 'model_name="' in one]
            families.setdefault(lines[0], heading).extend(samples)
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
