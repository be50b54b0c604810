"""What moto lacks of SageMaker: passing statuses, updates, components, and running containers.

Every request is held against botocore's model of the service. moto serves the other services.
"""

import asyncio
import base64
import contextlib
import functools
import hashlib
import hmac
import json
import re
import time
import urllib.parse
import uuid

import aiohttp
import boto3
import botocore.session
from aiohttp import web

from tests.harness.processes import AWS_CREDENTIALS
from tests.harness.sagemaker_runtime import SageMakerRuntime
from tests.harness.server import free_port

_PASSING = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
_COMPONENT = "X-Amzn-SageMaker-Inference-Component"
_LOOKS_AT_A_FAILED_UPDATE = 8  # Before SageMaker gives up and rolls it back.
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
        self.sold_out, self.no_quota = set(), set()  # Instance types.
        # In place of a worker, `answer(env, body)` gives an answer, or None for an error. An
        # adapter's address is the body's `model`. A model whose env has CANNOT_START never starts.
        self.answer = None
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
        if "" in given.get("PrimaryContainer", {}).get("Environment", {}).values():
            raise Invalid("A component would get a placeholder in place of an empty variable.")
        if kind in KINDS[2:]:
            self._roll_out(kind, item, given, "Creating")
        self.items[kind][name] = item

    def _update(self, kind, given):
        item = self._item(kind, given[f"{kind}Name"], at_rest=True)
        if kind == "Endpoint":
            types = [self._types(one["EndpointConfigName"]) for one in (item, given)]
            scaled = {"ResourceIds": [f"endpoint/{given['EndpointName']}/variant/AllTraffic"]}
            if (
                types[0] != types[1]
                and boto3.client("application-autoscaling").describe_scalable_targets(
                    ServiceNamespace="sagemaker", **scaled
                )["ScalableTargets"]
            ):
                raise Invalid("The instance type of a variant with autoscaling cannot change.")
        elif "ModelName" in given["Specification"]:  # The new copy starts beside the old one.
            endpoint = self._item("Endpoint", item["EndpointName"])
            config = self._item("EndpointConfig", endpoint["EndpointConfigName"])
            most = config["ProductionVariants"][0]["ManagedInstanceScaling"]["MaxInstanceCount"]
            if most <= item["RuntimeConfig"]["DesiredCopyCount"]:
                raise Invalid("There is no room for a further instance.")
        self._roll_out(kind, item, given, "Updating")

    def _types(self, config):
        (variant,) = self._item("EndpointConfig", config)["ProductionVariants"]
        assert ("InstanceType" in variant) != ("InstancePools" in variant)
        return [one["InstanceType"] for one in variant.get("InstancePools", [variant])]

    def serving(self, name):
        """The model that the endpoint serves."""
        config = self._item("EndpointConfig", self._item("Endpoint", name)["EndpointConfigName"])
        holder = config["ProductionVariants"][0]
        if "ModelName" not in holder:
            holder = self._item("InferenceComponent", name)["Specification"]
        return self._item("Model", holder["ModelName"])

    def _roll_out(self, kind, item, given, status):
        """Begin a change. An update shows only once its last status is reached."""
        reason, types = "The primary container did not pass the ping health check.", []
        holder = given.get("Specification")
        if kind == "Endpoint":
            types = self._types(given["EndpointConfigName"])
            (holder,) = self._item("EndpointConfig", given["EndpointConfigName"])[
                "ProductionVariants"
            ]
        if lacking := next((one for one in types if one in self.no_quota), None):
            message = f"The account-level service limit '{lacking} for endpoint usage' is 0."
            raise Invalid(message, "ResourceLimitExceeded")
        model = "ModelName" in holder and self._item("Model", holder["ModelName"])
        failing = (
            [status, "Failed"] if status == "Creating" else [status, "RollingBack", "InService"]
        )
        statuses, self.next_statuses = self.next_statuses or [status, "InService"], None
        if not (free := [one for one in types if one not in self.sold_out]) and types:
            statuses, reason = failing, "Unable to provision: InsufficientInstanceCapacity error."
        elif model and "CANNOT_START" in model["PrimaryContainer"]["Environment"]:
            statuses = failing
        item["statuses"] = statuses
        for key in ("FailureReason", "change", "starting"):
            item.pop(key, None)
        if statuses[-1] != "InService" or "RollingBack" in statuses:
            item["FailureReason"] = reason
            return
        change = {"EndpointConfigName": given["EndpointConfigName"]} if types else {}
        if types and (
            not given.get("RetainAllVariantProperties")
            or given.get("ExcludeRetainedVariantProperties")
        ):
            count = {"CurrentInstanceCount": holder["InitialInstanceCount"]}
            pools = {"InstancePools": [{"InstanceType": free[0], **count}]} if types[1:] else {}
            change["ProductionVariants"] = [count | pools]
        if not types:
            change["Specification"] = item["Specification"] | holder
            if copies := given.get("RuntimeConfig"):
                change["RuntimeConfig"] = {"DesiredCopyCount": copies["CopyCount"]}
        item.update(change if status == "Creating" else {"change": change})
        if self.start_worker and model:
            self._start(item, model)
        elif self.start_worker and "Container" in holder:
            if status == "Updating":
                self.call(self._post(f"/adapters/{item['InferenceComponentName']}", "DELETE"))
            self._register(item["InferenceComponentName"], holder)

    def _register(self, name, specification):
        source = str(self.adapter_folders[specification["Container"]["ArtifactUrl"]])
        self.call(self._post("/adapters", json={"name": name, "src": source}))

    async def _post(self, path, method="POST", **options):
        async with aiohttp.request(method, self.container_url + path, **options) as answer:
            return answer.status, await answer.read()

    def _start(self, item, model):
        env, port = model["PrimaryContainer"]["Environment"], free_port()
        process = self.start_worker(env | {"SAGEMAKER_BIND_TO_PORT": port}, "serve")
        process.url, process.looks = f"http://127.0.0.1:{port}", 0
        group = "InferenceComponents" if "Specification" in item else "Endpoints"
        log_group = f"/aws/sagemaker/{group}/{item['EndpointName']}"
        item["starting"] = self._processes.enter_context(process), log_group

    def _has_started(self, item):
        """As on SageMaker, a container that has ended leaves the status as it is for a while."""
        process, group = item["starting"]
        if not (is_up := "Listening on" in process.log) and process.popen.poll() is None:
            return False
        if not process.looks:
            is_up or process.wait()
            write_log(group, f"AllTraffic/i-{process.popen.pid}", [x for x, _ in process.output()])
        process.looks += 1
        if is_up and self.worker is not process:
            if self.worker:
                self.worker.popen.kill()
            self.worker, self.container_url = process, process.url
            for name, component in self.items["InferenceComponent"].items():
                if "Container" in component["Specification"]:
                    self._register(name, component["Specification"])
        elif not is_up and "change" in item and process.looks > _LOOKS_AT_A_FAILED_UPDATE:
            del item["change"], item["starting"]
            item |= {"statuses": ["RollingBack", "InService"], "FailureReason": "No ping."}
        return is_up

    def _describe(self, kind, given):
        item = self._item(kind, name := given[f"{kind}Name"])
        if not (statuses := item.get("statuses")):
            return item
        if statuses[0] is None:
            del self.items[kind][name]
            return self._describe(kind, given)
        if statuses == ["InService"]:
            item.update(item.pop("change", {}))
        shown = {k: v for k, v in item.items() if k not in ("starting", "change")}
        shown[f"{kind}Status"] = statuses[0]
        if statuses[1:] and ("starting" not in item or self._has_started(item)):
            del statuses[0]
            item.update(item.pop("change", {}) if statuses == ["InService"] else {})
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
        endpoints = self.items["Endpoint"].values()
        if any((one | one.get("change", {}))["EndpointConfigName"] == name for one in endpoints):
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
        values = [tag["Value"] for tag in given.get("Tags", ())]
        if len(kept + values) > 50 or not re.fullmatch(r"[\w .:/=+@-]*", "".join(values)):
            raise Invalid("There are too many tags, or one has a character that is not allowed.")
        item["Tags"] = kept + given.get("Tags", [])
        return {"Tags": item["Tags"]}

    async def _invoke(self, request):
        name = request.path.split("/")[2]
        config = self._item("EndpointConfig", self._item("Endpoint", name)["EndpointConfigName"])
        if ("AsyncInferenceConfig" in config) != request.path.endswith("/async-invocations"):
            raise Invalid("The endpoint does not support this inference type.", "ValidationError")
        if self.answer or "/openai/" in request.path:
            return await self._answer_at_once(request, name)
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

    async def _answer_at_once(self, request, name):
        if "/openai/" in request.path and not _is_signed(request.headers["Authorization"]):
            return web.json_response({"error": {"message": "The key is not valid."}}, status=403)
        body, component = await request.json(), request.headers.get(_COMPONENT, name)
        if component != name:
            adapter = self._item("InferenceComponent", component)["Specification"]
            body["model"] = adapter["Container"]["ArtifactUrl"]
        if answer := self.answer(self.serving(name)["PrimaryContainer"]["Environment"], body):
            return web.json_response(answer)
        error = {"OriginalStatusCode": 500, "OriginalMessage": "broken", "Message": "broken"}
        return web.json_response(error, status=424, headers={"x-amzn-ErrorType": "ModelError"})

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


def _is_signed(header):
    """Check a key for the OpenAI URL, by AWS's published steps for Signature Version 4."""
    url = base64.b64decode(header.removeprefix("Bearer sagemaker-api-key-")).decode()
    address, _, query = url.removesuffix("&Version=1").partition("/?")
    given = dict(urllib.parse.parse_qsl(query))
    signature, scope = given.pop("X-Amz-Signature"), given["X-Amz-Credential"].partition("/")[2]
    query = urllib.parse.urlencode(sorted(given.items()), quote_via=urllib.parse.quote)
    request = f"POST\n/\n{query}\nhost:{address}\n\nhost\n{hashlib.sha256().hexdigest()}"
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{AWS_CREDENTIALS['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{given['X-Amz-Date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    is_for_a_call = given["Action"] == "CallWithBearerToken" and "/sagemaker/" in scope
    return key.hex() == signature and is_for_a_call and int(given["X-Amz-Expires"]) <= 12 * 3600


def write_log(group, stream, lines, ahead=0):
    """To moto's CloudWatch. `ahead` dates the lines so many seconds from now."""
    logs, where = boto3.client("logs"), {"logGroupName": group, "logStreamName": stream}
    with contextlib.suppress(logs.exceptions.ResourceAlreadyExistsException):
        logs.create_log_group(logGroupName=group)
    logs.create_log_stream(**where)
    now = int((time.time() + ahead) * 1000)
    logs.put_log_events(**where, logEvents=[{"timestamp": now, "message": text} for text in lines])
