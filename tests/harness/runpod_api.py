"""RunPod's REST v2 and its endpoints' own URLs, after the published API, on loopback.

An endpoint starts one worker for its first request, with the variables and arguments that it holds.
"""

import asyncio
import contextlib
import copy
import json
import re
import time
import uuid
from datetime import UTC, datetime
from typing import Annotated, Literal

import aiohttp
import pydantic
from aiohttp import web
from pydantic import Field

from tests.harness.openai_route import answer_by_job
from tests.harness.queue import Queue
from tests.harness.server import LoopbackServer, free_port

KEY = "loopback-runpod-key"
_CLOCK_OFFSET = time.time() - time.monotonic()
_CATALOGUE = [
    ("NVIDIA RTX A4000", "AMPERE_16", 16, 0.58),
    ("NVIDIA RTX A4500", "AMPERE_16", 20, 0.58),
    ("NVIDIA L4", "AMPERE_24", 24, 0.69),
    ("NVIDIA RTX A5000", "AMPERE_24", 24, 0.69),
    ("NVIDIA GeForce RTX 4090", "ADA_24", 24, 1.10),
    ("NVIDIA A40", "AMPERE_48", 48, 1.22),
    ("NVIDIA A100 80GB PCIe", "AMPERE_80", 80, 2.72),
    ("NVIDIA H100 80GB HBM3", "ADA_80_PRO", 80, 4.18),
    ("NVIDIA H200", "HOPPER_141", 141, 5.58),
    ("Tesla V100-SXM2-16GB", None, 16, None),
]
_JOB_URLS = {"run": "run", "runSync": "runsync", "purgeQueue": "purge-queue", "health": "health"}
_JOB_URLS |= {name: f"{name}/{{job_id}}" for name in ("status", "stream", "cancel", "retry")}


class _Body(pydantic.BaseModel, extra="forbid", strict=True):
    pass


class _Gpu(_Body):
    pools: list[str] = Field(min_length=1)
    excludedTypes: list[str] = []
    count: int = Field(1, ge=1)
    minCudaVersion: str = Field("", pattern=r"^$|^\d+\.\d+$")
    allowedCudaVersions: list[str] = []


class _Workers(_Body):
    min: int = Field(0, ge=0)
    max: int = Field(3, ge=0)
    idleTimeout: int = Field(10, ge=1, le=3600)
    initTimeout: int = Field(420, ge=60, le=14_400)


class _QueueDelay(_Body):
    type: Literal["QUEUE_DELAY"]
    queueDelay: float = Field(ge=0.5)


class _RequestCount(_Body):
    type: Literal["REQUEST_COUNT"]
    requestCount: int = Field(ge=1)


class _Change(_Body):
    image: str = ""
    args: str = ""
    disk: int = Field(20, ge=1)
    env: dict[str, str] = {}
    ports: list[str] = []
    registry: str | None = None
    gpu: _Gpu | None = None
    scaling: _QueueDelay | _RequestCount | None = None
    workers: _Workers = _Workers()
    networkVolumes: list[str] = []
    dataCenterIds: list[str] = []
    timeout: int = 300_000
    flashboot: Literal["OFF", "FLASHBOOT", "PRIORITY_FLASHBOOT"] = "OFF"


class _Endpoint(_Change):
    name: str
    type: Literal["QUEUE", "LOAD_BALANCER"]
    image: str
    gpu: _Gpu
    scaling: _QueueDelay | _RequestCount


class _Secret(_Body):
    name: str = Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_./-]{0,190}$")
    value: str = Field(min_length=1)


class _Size(_Body):
    size: Annotated[int, Field(ge=10, le=4096)]


class _Volume(_Size):
    name: str
    dataCenter: str


_KINDS = {
    "serverless": ("endpoints", _Endpoint, _Change),
    "account/secrets": ("secrets", _Secret, None),
    "network-volumes": ("networkVolumes", _Volume, _Size),
}


def _problem(status, detail, headers=None, **more):
    content = {"title": "Error", "status": status, "detail": detail, **more}
    return web.json_response(content, status=status, headers=headers)


class RunPod(LoopbackServer):
    def __init__(self, start_worker=None):
        """`start_worker(env, *arguments)` gives a `Process`. Without it no worker ever comes."""
        self.start_worker = start_worker
        self.endpoints, self.secrets, self.networkVolumes = {}, {}, {}
        self.requests = []  # Method, path with query, and body.
        # Method, path, status, and whether the call takes effect all the same. A number there is
        # how many more requests arrive before it does.
        self.faults = []
        self.sold_out = set()  # Pools, or pairs of a pool and a number of GPUs.
        self.host_error = None  # The line of a host on which the container never runs.
        self.cold_calls = 0  # How many calls the gateway ends before a worker is up.
        # In place of a worker, `answer(env, body)` gives a job's output, or None to fail it.
        self.answer = None
        self._late, self._answered = [], {}
        self.page_size = 1000
        self.cancelled = []
        self.workers, self.queues = {}, {}
        self._read = {}
        self._processes = contextlib.ExitStack()
        super().__init__()

    @property
    def env(self):
        return {"RUNPOD_API_KEY": KEY, "RUNPOD_API_BASE_URL": self.url}

    def inventory(self):
        kinds = self.endpoints, self.secrets, self.networkVolumes
        return sorted(item["name"] for items in kinds for item in items.values())

    def named(self, name):
        (found,) = [one for one in self.endpoints.values() if one["name"] == name]
        return found

    def __exit__(self, *failure):
        super().__exit__()
        self._processes.__exit__(*failure)

    async def handle(self, request):
        body = await request.json() if request.can_read_body else None
        self.requests.append((request.method, request.path_qs, body))
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return _problem(401, "invalid token")
        for late in list(self._late):
            late[0] -= 1
            if not late[0]:
                self._late.remove(late)
                await self._route(*late[1:])
        fault = next((f for f in self.faults if f[:2] == (request.method, request.path)), None)
        if not fault:
            return await self._route(request, body)
        self.faults.remove(fault)
        if fault[3] is True:
            await self._route(request, body)
        elif fault[3]:
            self._late.append([fault[3], request, body])
        headers = {"Retry-After": "0"} if fault[2] == 429 else None
        return _problem(fault[2], "injected", headers, errors=["$: a detail"])

    async def _route(self, request, body):
        if request.path == "/v2/catalog/gpus":
            count = int(request.query.get("count", 1))
            return web.json_response({"gpus": [self._card(count, *card) for card in _CATALOGUE]})
        if found := re.fullmatch(r"/v2/serverless/(\w+)/workers(/\w+/logs)?", request.path):
            return await (self._log if found[2] else self._workers)(request, found[1])
        if found := re.fullmatch(rf"/v2/({'|'.join(_KINDS)})(?:/(\w+))?", request.path):
            try:
                return self._manage(request, body, *found.groups())
            except pydantic.ValidationError as error:
                errors = [f"{one['loc']}: {one['msg']}" for one in error.errors()]
                return _problem(422, "validation failed", errors=errors)
        _, kind, id, rest = request.path.split("/", 3)
        if id not in self.endpoints:
            return _problem(404, "not found")
        if self.cold_calls and rest.startswith(("openai", "runsync")):
            self.cold_calls -= 1
            return web.Response(status=524, headers={"Retry-After-Ms": "1"})
        if self.answer:
            return self._answer_at_once(body, id, rest)
        self._start(id)
        answer = self._balance if kind == "balancer" else self._queue
        return await answer(request, body, id, rest)

    def _answer_at_once(self, body, id, path):
        if path == "run":
            output = self.answer(self.variables(id), body["input"]["openai_input"])
            done = {"status": "COMPLETED", "output": [output]}
            job = {"id": uuid.uuid4().hex}
            self._answered[job["id"]] = done if output else {"status": "FAILED", "error": "broken"}
            return web.json_response(job | {"status": "IN_QUEUE"})
        return web.json_response(self._answered[path.partition("/")[2]])

    def variables(self, id):
        """The variables that a worker of this endpoint gets."""
        values = {f"{{{{ RUNPOD_SECRET_{s['name']} }}}}": s["value"] for s in self.secrets.values()}
        return {name: values.get(value, value) for name, value in self.endpoints[id]["env"].items()}

    def _card(self, count, id, pool, memory, price):
        level = "NONE" if self.sold_out & {pool, (pool, count)} else "HIGH"
        place = "EU-RO-1" if pool != "AMPERE_16" else "US-TX-3"
        return {
            "id": id,
            "name": id,
            "pool": pool,
            "manufacturer": "NVIDIA",
            "memory": memory,
            "secure": True,
            "community": False,
            "maxCount": {"secure": 8, "community": 0},
            "price": {"secure": 1, "community": 1} | ({"serverless": price} if price else {}),
            "availability": level,
            "dataCenters": [{"id": place, "name": place, "availability": level}],
        }

    def _manage(self, request, body, kind, id):
        key, new, change = _KINDS[kind]
        items = getattr(self, key)
        if id and id not in items:
            return _problem(404, "not found")
        if request.method == "GET":
            start = int(request.query.get("cursor", 0))
            end = start + self.page_size
            page = [{k: v for k, v in one.items() if k != "value"} for one in items.values()]
            more = {"hasNextPage": end < len(page), "nextCursor": str(end)}
            return web.json_response({key: page[start:end], "pagination": more})
        if request.method == "DELETE":
            del items[id]
            self._stop(id)
            return web.Response(status=204)
        if request.method == "POST":
            item = new.model_validate(body).model_dump() | {"id": uuid.uuid4().hex[:10]}
            item |= {"createdAt": f"{datetime.now(UTC):%FT%TZ}"} | self._additions(key, item)
        else:
            change.model_validate(body)
            item = copy.deepcopy(items[id])
            for name, value in body.items():
                item[name] = item[name] | value if name in ("gpu", "workers") else value
        if key == "endpoints" and (rule := self._broken_rule(item)):
            return _problem(400, rule)
        items[item["id"]] = item
        if (worker := self.workers.get(id)) and body.keys() - {"workers", "scaling"}:
            worker.is_stale = True
        shown = {name: value for name, value in item.items() if name != "value"}
        return web.json_response(shown, status=200 if id else 201)

    def _additions(self, key, item):
        if key != "endpoints":
            return {"type": "STANDARD"} if key == "networkVolumes" else {}
        if item["type"] == "LOAD_BALANCER":
            base = f"{self.url}/balancer/{item['id']}"
            return {"requestUrls": {"base": base, "health": f"{base}/ping"}}
        base = f"{self.url}/queue/{item['id']}"
        return {"requestUrls": {name: f"{base}/{path}" for name, path in _JOB_URLS.items()}}

    def _broken_rule(self, endpoint):
        gpu = endpoint["gpu"]
        cards = [card[0] for card in _CATALOGUE if card[1] in gpu["pools"]]
        rules = {
            "unknown pool": {*gpu["pools"]} - {card[1] for card in _CATALOGUE},
            "an excluded type is in none of the pools": {*gpu["excludedTypes"]} - {*cards},
            "a CUDA floor beside a list": gpu["minCudaVersion"] and gpu["allowedCudaVersions"],
            "min above max": endpoint["workers"]["min"] > endpoint["workers"]["max"],
            "unknown volume": {*endpoint["networkVolumes"]} - self.networkVolumes.keys(),
            "a load balancer scales on REQUEST_COUNT": endpoint["type"] == "LOAD_BALANCER"
            and endpoint["scaling"]["type"] != "REQUEST_COUNT",
        }
        return next((rule for rule, broken in rules.items() if broken), None)

    def _start(self, id):
        if id not in self.queues:
            self.queues[id] = self._processes.enter_context(Queue())
        if id in self.workers or not self.start_worker or self.host_error:
            return
        endpoint, port = self.endpoints[id], free_port()
        env = self.variables(id)
        own = self.queues[id].env if endpoint["type"] == "QUEUE" else {"PORT": port}
        process = self.start_worker(
            env | own | {"RUNPOD_ENDPOINT_ID": id}, *endpoint["args"].split()
        )
        self.workers[id] = self._processes.enter_context(process)
        process.port, process.is_stale, process.env = port, False, env

    def _stop(self, id):
        if worker := self.workers.pop(id, None):
            worker.popen.kill()
            worker.popen.wait()

    async def _workers(self, request, id):
        listed = []
        if self.host_error:
            listed = [{"id": "w0", "status": "INITIALIZING", "isStale": False, "gpuCount": 1}]
        if worker := self.workers.get(id):
            status = "RUNNING" if worker.popen.poll() is None else "UNHEALTHY"
            name = f"w{worker.popen.pid}"
            listed = [{"id": name, "status": status, "isStale": worker.is_stale, "gpuCount": 1}]
            if worker.is_stale:  # It is replaced once it has been seen.
                self._stop(id)
        return web.json_response({"workers": listed})

    async def _log(self, request, id):
        if self.host_error:
            event = {
                "source": "system",
                "line": self.host_error,
                "ts": datetime.now(UTC).isoformat(),
            }
            return web.Response(text=f"data: {json.dumps(event)}\n\n")
        if not (worker := self.workers.get(id)):
            return _problem(404, "worker not found")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        sent = max(len(worker.output()) - int(request.query["tail"]), 0)
        since = request.query.get("since")  # It takes the place of `tail`.
        sent, since = (0, datetime.fromisoformat(since)) if since else (sent, None)
        while True:
            for line, at in worker.output()[sent:]:
                sent, ts = sent + 1, datetime.fromtimestamp(at + _CLOCK_OFFSET, UTC)
                if since and ts < since:
                    continue
                event = {"source": "container", "line": line, "ts": ts.isoformat()}
                await response.write(f"id: {sent}\ndata: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(0.1)

    async def _balance(self, request, body, id, path):
        url = f"http://127.0.0.1:{self.workers[id].port}/{path}"
        try:
            async with aiohttp.request(request.method, url, json=body) as answer:
                response = web.StreamResponse(status=answer.status)
                response.content_type = answer.content_type
                await response.prepare(request)
                async for part in answer.content.iter_any():
                    await response.write(part)
                return response
        except aiohttp.ClientError:
            return web.Response(status=502, text="no workers available")

    async def _queue(self, request, body, id, path):
        queue, (operation, _, rest) = self.queues[id], path.partition("/")
        if operation == "run":
            return web.json_response({"id": queue.submit(body["input"]).id, "status": "IN_QUEUE"})
        if operation == "runsync":
            return web.json_response(await asyncio.to_thread(queue.submit(body["input"]).result))
        if operation == "openai":
            return await answer_by_job(queue, f"/{rest}", body)
        job = queue.jobs[rest]
        state = {"id": job.id, "status": "IN_PROGRESS" if job.taken.is_set() else "IN_QUEUE"}
        if job.ended.is_set():
            state |= job.results[0] | {
                "status": "FAILED" if "error" in job.result() else "COMPLETED"
            }
        if operation == "cancel":
            self.cancelled.append(job.id)
            queue.cancel(job)
        elif operation == "stream":
            news = job.chunks[self._read.setdefault((id, job.id), 0) :]
            self._read[id, job.id] += len(news)
            state = {"status": state["status"], "stream": [{"output": one} for one in news]}
        return web.json_response(state)
