"""SageMaker's runtime in front of a container: ModelError, and streams cut at arbitrary bytes."""

import struct
import zlib

import aiohttp
from aiohttp import web

from tests.harness.server import LoopbackServer

_PART_BYTES = 37


def _frame(payload):
    """One message of AWS's event stream encoding."""
    fields = {
        ":message-type": "event",
        ":event-type": "PayloadPart",
        ":content-type": "application/octet-stream",
    }
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


class SageMakerRuntime(LoopbackServer):
    def __init__(self, container_url):
        self.container_url = container_url
        super().__init__()

    async def handle(self, request):
        passed = ("Content-Type", "Accept", "X-Amzn-SageMaker-Custom-Attributes")
        passed += ("X-Amzn-SageMaker-Inference-Id",)
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        if component := request.headers.get("X-Amzn-SageMaker-Inference-Component"):
            headers["X-Amzn-SageMaker-Adapter-Identifier"] = component
        url, data = f"{self.container_url}/invocations", await request.read()
        async with aiohttp.request("POST", url, data=data, headers=headers) as answer:
            if answer.status >= 400:
                message = (await answer.text())[:2048]
                error = {"OriginalStatusCode": answer.status, "OriginalMessage": message}
                kind = {"x-amzn-ErrorType": "ModelError"}
                return web.json_response(error | {"Message": message}, status=424, headers=kind)
            if not request.path.endswith("-response-stream"):
                return web.Response(body=await answer.read(), content_type=answer.content_type)
            response = web.StreamResponse(
                headers={"X-Amzn-SageMaker-Content-Type": answer.content_type}
            )
            await response.prepare(request)
            async for part in answer.content.iter_chunked(_PART_BYTES):
                await response.write(_frame(part))
            return response
