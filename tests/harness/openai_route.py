"""RunPod's `/openai` route: a request becomes a job, and the job's output becomes the answer."""

import asyncio

from aiohttp import web

from tests.harness.server import LoopbackServer


async def answer_by_job(queue, path, body):
    job = queue.submit({"openai_route": path, "openai_input": body})
    result = await asyncio.to_thread(job.result)
    if body and body.get("stream"):
        return web.Response(text="".join(job.chunks), content_type="text/event-stream")
    if "error" in result:  # What RunPod answers here is not documented.
        return web.json_response({"error": job.error()}, status=400)
    (output,) = result["output"]
    return web.json_response(output)


class OpenAIRoute(LoopbackServer):
    """Puts a queue behind a URL, for real clients."""

    def __init__(self, queue):
        self._queue = queue
        super().__init__()

    async def handle(self, request):
        body = await request.json() if request.can_read_body else None
        return await answer_by_job(self._queue, request.path, body)
