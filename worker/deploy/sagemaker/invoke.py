"""Send a chat message, or a request as JSON, to a SageMaker endpoint."""

import argparse
import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import urllib3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as NoConnection

from worker.deploy import answers, client, invocation, live_prices
from worker.deploy.answers import Body, NoAnswer, Refused
from worker.deploy.answers import text_of as text_of
from worker.deploy.client import Call, Rent
from worker.deploy.command import DeployError, polls
from worker.deploy.sagemaker import logs, programs, resources
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.spec import Options
from worker.sizing import prices

# The time to get an instance, plus the longest startup that SageMaker allows.
_SCALE_UP_SECONDS = 4500
_ASYNC_SECONDS = 3600  # SageMaker's upper limit for processing an asynchronous request.
_PASSING_ERRORS = ("ThrottlingException", "ModelError", "ModelStreamError", "InternalStreamFailure")
_MAKING_CLIENTS = (
    threading.Lock()
)  # boto3's clients can be shared by threads, but not made by them.


def add_endpoint(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    which = parser.add_mutually_exclusive_group().add_argument
    which("--adapter", metavar="NAME", help="one that `deploy --adapter` added")
    which("--component", help="any inference component")


def connect(options: argparse.Namespace) -> "Client":
    component = f"{options.name}-{options.adapter}" if options.adapter else options.component
    detects = programs.of(options).detects_endpoint_kind and not component
    with _our_errors():
        return Client(options, _config(options) if detects else {}, component)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_endpoint(parser)
    invocation.add_arguments(parser)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.set_defaults(**programs.INVOKE_SCRIPT_DEFAULTS)
    execute(parser.parse_intermixed_args())


def execute(options: argparse.Namespace) -> None:
    invocation.run(connect(options), options)


def _config(options: argparse.Namespace) -> Json:
    sagemaker = resources.client("sagemaker", options)
    try:
        if not (endpoint := resources.describe_endpoint(sagemaker, options.name)):
            raise DeployError(
                f"There is no endpoint {options.name} in {sagemaker.meta.region_name}."
            )
        return resources.config_of(sagemaker, endpoint)
    except ClientError as error:
        if resources.error_code(error) != "AccessDeniedException":
            raise
        # The caller may only invoke. Assume a real-time endpoint; SageMaker objects if it is not.
        return {}


def events(parts: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects in a response stream of SageMaker's runtime."""
    return answers.events(part["PayloadPart"]["Bytes"] for part in parts)


def async_folder(config: Json) -> str | None:
    """Return the S3 prefix of an asynchronous endpoint's config, or None for any other kind."""
    output = config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    return output.get("S3OutputPath", "").rstrip("/").removesuffix("/output") or None


class Client(client.Client):
    """Calls a real-time, asynchronous or component endpoint, and waits if it is scaled to zero."""

    def __init__(self, options: Options, config: Json, component: str | None = None) -> None:
        self._options = options
        self.folder = async_folder(config)
        self._prices: prices.Prices = {}
        self.can_stream = not self.folder
        self.target = {"EndpointName": options.name}
        if component or resources.has_components(config):
            self.target["InferenceComponentName"] = component or options.name
        # boto3 must not retry, because that would generate and bill the answer again.
        no_retries = Config(
            read_timeout=480,
            retries={"total_max_attempts": 1},
            max_pool_connections=client.MOST_CONNECTIONS,
        )
        self.runtime = resources.client("sagemaker-runtime", options, config=no_retries)
        self._s3: Any = self.folder and resources.client("s3", options)

    def send(
        self, route: str | None, body: Body | None, call: Call | None = None
    ) -> Iterator[bytes]:
        # SageMaker sends only POST. The worker turns that into a GET if the route in
        # CustomAttributes is one that takes no body.
        call, body = call or Call(), body or {}
        request = self.target | {"ContentType": "application/json", "InferenceId": call.id}
        request |= {"CustomAttributes": f"route={route}"} if route else {}
        with _our_errors():
            if self.folder:
                if answers.is_streamed(body):
                    raise DeployError("An asynchronous endpoint cannot stream; leave --stream out.")
                yield self._through_s3(request, body)
            elif answers.is_streamed(body):
                invoke = self.runtime.invoke_endpoint_with_response_stream
                stream = self._call_when_up(invoke, request, body, call)
                yield from (part["PayloadPart"]["Bytes"] for part in stream)
            else:
                yield self._call_when_up(self.runtime.invoke_endpoint, request, body, call).read()

    def rent(self) -> Rent | None:
        name, options = self._options.name, self._options
        try:
            sagemaker = resources.client("sagemaker", options)
            endpoint = resources.describe_endpoint(sagemaker, name) or {}
            variant, *_ = resources.config_of(sagemaker, endpoint)["ProductionVariants"]
            scaled = f"endpoint/{name}/variant/{variant['VariantName']}"
            if "ModelName" not in variant:  # One copy of the component takes one instance.
                scaled = f"inference-component/{name}"
            scaling = resources.client("application-autoscaling", options)
            targets = scaling.describe_scalable_targets(
                ServiceNamespace="sagemaker", ResourceIds=[scaled]
            )["ScalableTargets"]
        except (ClientError, BotoCoreError, KeyError):  # The caller may only invoke.
            return None
        self._prices = self._prices or live_prices.of_sagemaker(options.region) or prices.TABLE
        kinds = [one.get("InstanceType", "") for one in variant.get("InstancePools") or [variant]]
        if not (dearest := max(self._prices.get(kind, 0) for kind in kinds)):
            return None
        running, *_ = endpoint.get("ProductionVariants") or [{}]
        count = running.get("CurrentInstanceCount") or 1
        now = sum(
            self._prices.get(pool["InstanceType"], dearest) * pool.get("CurrentInstanceCount", 0)
            for pool in running.get("InstancePools", ())
        )
        most = max([count, *(target["MaxCapacity"] for target in targets)])
        return Rent(now or dearest * count, dearest * most)

    def _call_when_up(self, invoke: Any, request: Json, body: Body, call: Call) -> Any:
        """Make the call, and repeat it while the endpoint has no instance.

        SageMaker refuses calls to an endpoint at zero instances, and the refusal starts the first.
        """
        watch = None
        with contextlib.ExitStack() as stack:
            for _ in polls(_SCALE_UP_SECONDS, longest_pause=15):
                try:
                    return invoke(**request, Body=json.dumps(body))["Body"]
                except ClientError as error:
                    if message := error.response.get("OriginalMessage"):
                        raise Refused(message, error.response.get("OriginalStatusCode")) from None
                    if "no capacity" not in str(error):
                        raise
                if not watch:
                    call.cold, watch = True, self._watcher()
                    stack.enter_context(self.waiting("Scaling up"))("this takes minutes")
                watch()
        raise DeployError(f"{self._options.name} got no instance within {_SCALE_UP_SECONDS} s.")

    def _watcher(self) -> Callable[[], None]:
        """Return a function that raises FailedStart if a start fails from now on."""
        with _MAKING_CLIENTS:
            return logs.watcher(self._options, time.time())

    def _through_s3(self, request: Json, body: Body) -> bytes:
        """Call an asynchronous endpoint: upload the request to S3, and poll S3 for the answer."""
        s3, watch = self._s3, self._watcher()
        input_uri = f"{self.folder}/input/{uuid.uuid4()}.json"
        s3.put_object(**_in_s3(input_uri), Body=json.dumps(body))
        call = self.runtime.invoke_endpoint_async(
            **request,
            InputLocation=input_uri,
            InvocationTimeoutSeconds=_ASYNC_SECONDS,
            RequestTTLSeconds=_SCALE_UP_SECONDS,
        )
        results = list(filter(None, [call["OutputLocation"], call.get("FailureLocation")]))
        with self.waiting("Waiting for the answer") as show:
            show(call["OutputLocation"])
            for _ in polls(_SCALE_UP_SECONDS + _ASYNC_SECONDS, longest_pause=5):
                for location in results:
                    with contextlib.suppress(s3.exceptions.NoSuchKey):
                        content: bytes = s3.get_object(**_in_s3(location))["Body"].read()
                        for used in (input_uri, location):
                            # Cleaning up is optional: the caller may lack the right to delete.
                            with contextlib.suppress(ClientError):
                                s3.delete_object(**_in_s3(used))
                        if location != call["OutputLocation"]:
                            raise Refused(content.decode(errors="replace"))
                        return content
                watch()
        raise DeployError(f"No answer has come to {call['OutputLocation']}.")


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    """Raise boto3's errors as the client's own, which say whether a retry can help."""
    try:
        yield
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        may_pass = status >= 500 or resources.error_code(error) in _PASSING_ERRORS
        raise (NoAnswer if may_pass else DeployError)(str(error)) from None
    except (NoConnection, HTTPClientError, urllib3.exceptions.HTTPError) as error:
        raise NoAnswer(str(error)) from None
    except BotoCoreError as error:
        raise DeployError(str(error)) from None


def _in_s3(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}
