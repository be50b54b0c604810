"""As much of S3 as a download uses, fast enough for gigabytes, which moto is not."""

import hashlib
import html

from aiohttp import web

from tests.harness.hub import Hub


class Bucket(Hub):
    """Serves a folder as `s3://models/m`, with the Hub stub's limit on each connection."""

    def __init__(self, folder, **options):
        super().__init__({"m": folder}, **options)
        self.etags = {}
        for path in folder.iterdir():
            with path.open("rb") as file:
                self.etags[path] = hashlib.file_digest(file, "md5").hexdigest()

    async def handle(self, request):
        folder = self.repos["m"]
        if "list-type" not in request.query:
            return await self._send(request, folder / request.path.removeprefix("/models/m/"))
        items = "".join(
            f"<Contents><Key>m/{html.escape(path.name)}</Key><Size>{path.stat().st_size}</Size>"
            f"<ETag>{self.etags[path]}</ETag></Contents>"
            for path in folder.iterdir()
        )
        return web.Response(text=f"<ListBucketResult>{items}</ListBucketResult>")
