"""The parts of the Hugging Face Hub that a download uses, with its ways of failing."""

import asyncio
import functools
import hashlib
import re
from pathlib import Path

from aiohttp import web

from tests.harness.server import LoopbackServer

COMMIT = "1" * 40


@functools.cache
def _etag(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Hub(LoopbackServer):
    def __init__(self, repos, *, bytes_per_second=None):
        self.repos = {name: Path(folder) for name, folder in repos.items()}
        self.gated = {}  # Repository to the token that opens it.
        self.outage = None  # A status, or "hang".
        self.requests = []
        self.downloads = []
        self.bytes_per_second = bytes_per_second
        super().__init__()

    async def handle(self, request):
        self.requests.append(request.path)
        if self.outage == "hang":
            await asyncio.Event().wait()
        if self.outage:
            return web.Response(status=self.outage)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(.+)()", request.path)
        match = info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", request.path)
        if not match or match[1] not in self.repos:
            return web.Response(status=401, headers={"x-error-code": "RepoNotFound"})
        repo, revision, name = match.groups()
        if revision not in ("main", "v1", COMMIT):
            return web.Response(status=404, headers={"x-error-code": "RevisionNotFound"})
        folder = self.repos[repo]
        if info:
            siblings = [
                {"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size}
                for path in folder.rglob("*")
                if path.is_file()
            ]
            return web.json_response({"id": repo, "sha": COMMIT, "siblings": siblings})
        token = self.gated.get(repo)
        if token and request.headers.get("authorization") != f"Bearer {token}":
            return web.Response(status=401, headers={"x-error-code": "GatedRepo"})
        return await self._send(request, folder / name)

    async def _send(self, request, path):
        if (part := request.http_range).stop:
            with path.open("rb") as file:
                file.seek(part.start)
                return web.Response(status=206, body=file.read(part.stop - part.start))
        response = web.StreamResponse(headers={"x-repo-commit": COMMIT, "etag": _etag(path)})
        response.content_length = path.stat().st_size
        await response.prepare(request)
        if request.method == "GET":
            self.downloads.append(path.name)
            with path.open("rb") as file:
                while block := file.read(2**20):
                    await response.write(block)
                    if self.bytes_per_second:
                        await asyncio.sleep(len(block) / self.bytes_per_second)
        return response
