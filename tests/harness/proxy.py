"""Stands before the Hub stub or moto, and makes chosen requests fail."""

import asyncio
import re
import socket
import struct
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from yarl import URL

from tests.harness.server import LoopbackServer


@dataclass
class Fault:
    """An answer with this status; or "close", "reset" or "stall" after half of the body; or
    "flip", which changes one bit of it."""

    how: int | str
    headers: dict = field(default_factory=dict)
    s3_code: str = ""
    at: int = -2  # The byte that is flipped.


def flipped(data, at=-2):
    (changed := bytearray(data))[at] ^= 1
    return bytes(changed)


class Proxy(LoopbackServer):
    def __init__(self, upstream):
        self.upstream = upstream
        self.requests = []  # Each as "METHOD path range".
        self.on_request = lambda line: None
        self._rules = []
        super().__init__()

    def fail(self, pattern, fault, times=10**9):
        self._rules.append([pattern, fault, times])

    def heal(self):
        self._rules.clear()

    def seen(self, pattern):
        return [line for line in self.requests if re.search(pattern, line)]

    async def handle(self, request):
        line = f"{request.method} {request.path_qs} {request.headers.get('range', '')}".strip()
        self.requests.append(line)
        self.on_request(line)
        fault = self._fault_for(line)
        if fault and isinstance(fault.how, int):
            body = fault.s3_code and f"<Error><Code>{fault.s3_code}</Code></Error>"
            return web.Response(status=fault.how, headers=fault.headers, text=body)
        url = URL(self.upstream + request.raw_path, encoded=True)
        options = {"headers": request.headers, "data": await request.read() or None}
        async with (
            aiohttp.ClientSession(auto_decompress=False) as session,
            session.request(request.method, url, **options) as answer,
        ):
            body = await answer.read()
        response = web.StreamResponse(status=answer.status, headers=answer.headers)
        await response.prepare(request)
        if fault and fault.how == "flip":
            body, fault = flipped(body, fault.at), None
        await response.write(body[: len(body) // 2] if fault else body)
        if fault:
            await self._break_off(request.transport, fault.how)
        return response

    def _fault_for(self, line):
        for rule in self._rules:
            if rule[2] and re.search(rule[0], line):
                rule[2] -= 1
                return rule[1]
        return None

    async def _break_off(self, transport, how):
        if how == "stall":
            await asyncio.Event().wait()
        if how == "reset":
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, linger
            )
        transport.close()
