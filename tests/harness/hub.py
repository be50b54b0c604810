"""The parts of the Hugging Face Hub that a download uses, with its ways of failing."""

import asyncio
import functools
import hashlib
import re
import subprocess
from pathlib import Path

from aiohttp import web

from tests.harness.server import LoopbackServer

COMMIT = "1" * 40


@functools.cache
def _etag(path, _version):
    if path.stat().st_size > 2**32:  # A sparse stand-in for a large model, read only in parts.
        return "0" * 64
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hashes(path):
    """A file's fields in the Hub's listing. Only weights are in LFS."""
    if path.suffix != ".safetensors":
        blob = subprocess.check_output(["git", "hash-object", path], text=True).strip()
        return {"blobId": blob}
    sha256, size = _etag(path, path.stat().st_mtime_ns), path.stat().st_size
    return {"blobId": "b" * 40, "lfs": {"sha256": sha256, "size": size, "pointerSize": 130}}


class Hub(LoopbackServer):
    def __init__(self, repos, *, bytes_per_second=None):
        self.repos = {name: Path(folder) for name, folder in repos.items()}
        self.commit = COMMIT
        self.earlier_commits = []  # They can still be asked for, and have the same files.
        self.serves_parts = True
        self.lists_hashes = False  # The Hub does, and a mirror may not.
        self.lists_sizes = True  # A mirror may give them only in the tree of a branch.
        self.gated = {}  # Repository to the token that opens it.
        self.cards = {}  # Repository to its card's metadata.
        self.outage = None  # A status, or "hang".
        self.requests = []
        self.downloads = []  # The files that were asked for whole.
        self.bytes_per_second = bytes_per_second  # For each connection.
        super().__init__()

    async def handle(self, request):
        self.requests.append(request.path)
        if self.outage == "hang":
            await asyncio.Event().wait()
        if self.outage:
            return web.Response(status=self.outage)
        if tree := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/(.+)", request.path):
            return self._tree(self.repos[tree[1]]) if tree[2] == "main" else web.HTTPNotFound()
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(.+)()", request.path)
        match = info or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", request.path)
        if not match or match[1] not in self.repos:
            return web.Response(status=401, headers={"x-error-code": "RepoNotFound"})
        repo, revision, name = match.groups()
        if revision not in ("main", "v1", "refs/pr/1", self.commit, *self.earlier_commits):
            return web.Response(status=404, headers={"x-error-code": "RevisionNotFound"})
        folder = self.repos[repo]
        if info:
            siblings = [
                {"rfilename": str(path.relative_to(folder))}
                | ({"size": path.stat().st_size} if self.lists_sizes else {})
                | (_hashes(path) if self.lists_hashes else {})
                for path in folder.rglob("*")
                if path.is_file()
            ]
            card = {"cardData": self.cards.get(repo)}
            commit = revision if revision in self.earlier_commits else self.commit
            return web.json_response({"id": repo, "sha": commit, "siblings": siblings} | card)
        token = self.gated.get(repo)
        if token and request.headers.get("authorization") != f"Bearer {token}":
            return web.Response(status=401, headers={"x-error-code": "GatedRepo"})
        return await self._send(request, folder / name)

    def _tree(self, folder):
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        files = [{"type": "file", "oid": "", "path": n, "size": s} for n, s in sizes.items()]
        return web.json_response(files)

    async def _send(self, request, path):
        stat, part = path.stat(), request.http_range
        headers = {"x-repo-commit": self.commit, "etag": _etag(path, stat.st_mtime_ns)}
        if self.lists_hashes and path.suffix != ".safetensors":
            headers["etag"] = _hashes(path)["blobId"]
        response, start, end = web.StreamResponse(headers=headers), 0, stat.st_size
        if part.start is not None and self.serves_parts:
            start, end = part.start, min(part.stop or end, end)
            response.set_status(206)
            response.headers["content-range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        elif request.method == "GET":
            self.downloads.append(path.name)
        response.content_length = end - start
        await response.prepare(request)
        with path.open("rb") as file:
            file.seek(start)
            while request.method == "GET" and (block := file.read(min(end - file.tell(), 2**20))):
                await response.write(block)
                if self.bytes_per_second:
                    await asyncio.sleep(len(block) / self.bytes_per_second)
        return response
