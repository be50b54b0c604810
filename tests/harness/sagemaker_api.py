"""What moto lacks of SageMaker: passing statuses, updates, components, and running containers.

Every request is held against botocore's model of the service. moto serves the other services.
"""

import asyncio
import contextlib
import functools
import json
import re
import time
import uuid

import aiohttp
import boto3
import botocore.session
from aiohttp import web

from tests.harness.sagemaker_runtime import SageMakerRuntime
from tests.harness.server import free_port

_PASSING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_COMPONENT = "X-Amzn-SageMaker-Inference-Component"
KINDS = ("Model", "EndpointConfig", "Endpoint", "InferenceComponent")


class Invalid(Exception):
    def __init__(self, message, code="ValidationException"):
        super().__init__(message)
        self.code = code


@functools.cache
def service_model(name):
    return botocore.session.get_session().get_service_model(name)


def require_valid(value, shape, where=""):
    """botocore's own validator leaves out enums, patterns and upper limits."""
    limits = shape.metadata
    if shape.type_name == "structure":
        for name, inner in value.items():
            require_valid(inner, shape.members[name], f"{where}.{name}")
    elif shape.type_name == "list":
        for inner in value:
            require_valid(inner, shape.member, where)
    elif isinstance(value, str):
        pattern = limits.get("pattern", "")
        matches = not pattern or r"\p" in pattern or re.fullmatch(pattern, value)
        known = value in limits.get("enum", [value])
        if not (matches and known and len(value) <= limits.get("max", len(value))):
            raise Invalid(f"{where} = {value!r} breaks {limits}")
    elif isinstance(value, int | float) and value > limits.get("max", value):
        raise Invalid(f"{where} = {value} breaks {limits}")


class SageMaker(SageMakerRuntime):
    def __init__(self, start_worker=None):
        """`start_worker(env, "serve")` gives a `Process`. Without it nothing can be invoked."""
        self.start_worker = start_worker
        self.items = {kind: {} for kind in KINDS}
        self.calls = []
        self.refusals = {}  # Operation to error code.
        self.next_statuses = None  # Those that the next create or update passes through.
        self.refusals_at_zero = 0
        self.worker = None
        self.adapter_folders = {}  # By their address in S3.
        self._processes = contextlib.ExitStack()
        super().__init__(None)

    @property
    def env(self):
        return dict.fromkeys(
            ("AWS_ENDPOINT_URL_SAGEMAKER", "AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME"), self.url
        )

    def inventory(self):
        return [len(self.items[kind]) for kind in KINDS]

    def sent(self, operation):
        return [parameters for name, parameters in self.calls if name == operation]

    def set_statuses(self, kind, name, *statuses):
        """It shows each of these to one call, and stays in the last. None is for gone."""
        self.items[kind][name]["statuses"] = list(statuses)

    def __exit__(self, *failure):
        super().__exit__()
        self._processes.__exit__(*failure)

    async def handle(self, request):
        try:
            if not (target := request.headers.get("X-Amz-Target")):
                return await self._invoke(request)
            operation, given = target.partition(".")[2], json.loads(await request.read())
            self.calls.append((operation, given))
            require_valid(given, service_model("sagemaker").operation_model(operation).input_shape)
            if code := self.refusals.get(operation):
                raise Invalid(f"{operation} is refused.", code)
            verb, kind = re.fullmatch(r"([A-Z][a-z]+)(.+?)s?", operation).groups()
            work = self._tags if kind == "Tag" else getattr(self, f"_{verb.lower()}")
            result = await asyncio.to_thread(work, verb if kind == "Tag" else kind, given)
            return web.json_response(result or {})
        except Invalid as error:
            content = {"__type": error.code, "message": str(error)}
            return web.json_response(content, status=400, headers={"x-amzn-ErrorType": error.code})

    def _item(self, kind, name, *, at_rest=False):
        if not (item := self.items[kind].get(name)):
            raise Invalid(f'Could not find {kind} "{name}".')
        if at_rest and item.get("statuses", [""])[0] in _PASSING:
            raise Invalid(f"Cannot change in-progress {kind} {name}.")
        return item

    def _create(self, kind, given):
        name = given[f"{kind}Name"]
        if name in self.items[kind]:
            raise Invalid(f"Cannot create already existing {kind} {name}.")
        item = given | {f"{kind}Arn": f"arn:aws:sagemaker:us-east-1:123456789012:{kind}/{name}"}
        if kind == "InferenceComponent":
            self._item("Endpoint", given["EndpointName"], at_rest=True)
        if kind in KINDS[2:]:
            self._roll_out(kind, item, given, "Creating")
        self.items[kind][name] = item

    def _update(self, kind, given):
        item = self._item(kind, given[f"{kind}Name"], at_rest=True)
        self._roll_out(kind, item, given, "Updating")

    def _roll_out(self, kind, item, given, status):
        item["statuses"], self.next_statuses = self.next_statuses or [status, "InService"], None
        if item["statuses"][-1] != "InService" or "RollingBack" in item["statuses"]:
            item["FailureReason"] = "The primary container did not pass the ping health check."
            return
        if kind == "Endpoint":
            config = self._item("EndpointConfig", given["EndpointConfigName"])
            (holder,) = config["ProductionVariants"]
            keeps = given.get("RetainAllVariantProperties")
            if not keeps or given.get("ExcludeRetainedVariantProperties"):
                item["ProductionVariants"] = [
                    {"CurrentInstanceCount": holder["InitialInstanceCount"]}
                ]
            item["EndpointConfigName"] = given["EndpointConfigName"]
        else:
            holder = item["Specification"] = item["Specification"] | given["Specification"]
        if self.start_worker and "ModelName" in holder:
            self._start(item, self._item("Model", holder["ModelName"]))
        elif self.start_worker and "Container" in holder:
            source = str(self.adapter_folders[holder["Container"]["ArtifactUrl"]])
            adapter = {"name": item["InferenceComponentName"], "src": source}
            self.call(self._post("/adapters", json=adapter))

    async def _post(self, path, **options):
        async with aiohttp.request("POST", self.container_url + path, **options) as answer:
            return answer.status, await answer.read()

    def _start(self, item, model):
        if self.worker:
            self.worker.popen.kill()
        env, port = model["PrimaryContainer"]["Environment"], free_port()
        process = self.start_worker(env | {"SAGEMAKER_BIND_TO_PORT": port}, "serve")
        self.worker = self._processes.enter_context(process)
        self.container_url = f"http://127.0.0.1:{port}"
        group = "InferenceComponents" if "Specification" in item else "Endpoints"
        item["starting"] = process, f"/aws/sagemaker/{group}/{item['EndpointName']}"

    def _has_started(self, item):
        """As on SageMaker, a container that has ended leaves the status as it is."""
        process, group = item["starting"]
        if not (is_up := "Listening on" in process.log) and process.popen.poll() is None:
            return False
        if not hasattr(process, "logged"):
            process.logged = is_up or process.wait()
            write_log(group, f"AllTraffic/i-{process.popen.pid}", process.lines)
        return is_up

    def _describe(self, kind, given):
        item = self._item(kind, name := given[f"{kind}Name"])
        if not (statuses := item.get("statuses")):
            return item
        if statuses[0] is None:
            del self.items[kind][name]
            return self._describe(kind, given)
        shown = {k: v for k, v in item.items() if k != "starting"} | {f"{kind}Status": statuses[0]}
        if statuses[1:] and ("starting" not in item or self._has_started(item)):
            del statuses[0]
        return shown

    def _list(self, kind, given):
        found = [
            {key: item[key] for key in (f"{kind}Name", f"{kind}Arn")}
            for name, item in self.items[kind].items()
            if given.get("NameContains", "") in name
            and given.get("EndpointNameEquals") in (None, item.get("EndpointName"))
        ]
        return {f"{kind}s": found}

    def _delete(self, kind, given):
        item = self._item(kind, name := given[f"{kind}Name"], at_rest=True)
        users = [one["Specification"] for one in self.items["InferenceComponent"].values()]
        if "Specification" in item and any(
            name == u.get("BaseInferenceComponentName") for u in users
        ):
            raise Invalid("Delete its adapters first.")
        if any(one["EndpointConfigName"] == name for one in self.items["Endpoint"].values()):
            assert kind != "EndpointConfig", "The config of a live endpoint was deleted."
        if "statuses" not in item:
            del self.items[kind][name]
            return
        item["statuses"] = ["Deleting", None]
        if starting := item.pop("starting", None):
            starting[0].popen.kill()

    def _tags(self, verb, given):
        item = self._item(*given["ResourceArn"].rpartition(":")[2].split("/"))
        gone = given.get("TagKeys", [tag["Key"] for tag in given.get("Tags", ())])
        kept = [tag for tag in item.get("Tags", ()) if tag["Key"] not in gone]
        item["Tags"] = kept + given.get("Tags", [])
        return {"Tags": item["Tags"]}

    async def _invoke(self, request):
        name = request.path.split("/")[2]
        config = self._item("EndpointConfig", self._item("Endpoint", name)["EndpointConfigName"])
        if ("AsyncInferenceConfig" in config) != request.path.endswith("/async-invocations"):
            raise Invalid("The endpoint does not support this inference type.", "ValidationError")
        if "AsyncInferenceConfig" in config:
            return await self._invoke_async(request, config["AsyncInferenceConfig"]["OutputConfig"])
        if "ModelName" not in config["ProductionVariants"][0]:
            component = self._item("InferenceComponent", request.headers.get(_COMPONENT))
            if self.refusals_at_zero:
                self.refusals_at_zero -= 1
                raise Invalid("Inference Component has no capacity to process.", "ValidationError")
            if "ModelName" in component["Specification"]:  # Only an adapter's name is passed on.
                headers = request.headers.copy()
                del headers[_COMPONENT]
                request = request.clone(headers=headers)
        return await super().handle(request)

    async def _invoke_async(self, request, output):
        s3, id = boto3.client("s3"), str(uuid.uuid4())
        bucket, key = request.headers["X-Amzn-SageMaker-InputLocation"].split("/", 3)[2:]
        data = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        passed = ("Content-Type", "X-Amzn-SageMaker-Custom-Attributes")
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        status, answer = await self._post("/invocations", data=data, headers=headers)
        places = f"{output['S3OutputPath']}/{id}.out", f"{output['S3FailurePath']}/{id}-error.out"
        bucket, key = places[status >= 400].split("/", 3)[2:]
        s3.put_object(Bucket=bucket, Key=key, Body=answer)
        names = "X-Amzn-SageMaker-OutputLocation", "X-Amzn-SageMaker-FailureLocation"
        headers = dict(zip(names, places, strict=True))
        return web.json_response({"InferenceId": id}, status=202, headers=headers)


def write_log(group, stream, lines, ahead=0):
    """To moto's CloudWatch. `ahead` dates the lines so many seconds from now."""
    logs, where = boto3.client("logs"), {"logGroupName": group, "logStreamName": stream}
    with contextlib.suppress(logs.exceptions.ResourceAlreadyExistsException):
        logs.create_log_group(logGroupName=group)
    logs.create_log_stream(**where)
    now = int((time.time() + ahead) * 1000)
    logs.put_log_events(**where, logEvents=[{"timestamp": now, "message": text} for text in lines])
