"""Send a chat message, or a request as JSON, to a SageMaker endpoint."""

import argparse
import contextlib
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from botocore.config import Config
from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import answers
from worker.deploy.answers import Body, Refused
from worker.deploy.answers import text_of as text_of
from worker.deploy.command import DeployError, polls
from worker.deploy.sagemaker import logs, resources
from worker.deploy.sagemaker.resources import Json

_WAKING_SECONDS = 4500  # To get an instance, and the longest start that SageMaker allows.
_ASYNC_SECONDS = 3600  # The longest that SageMaker allows.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    resources.add_name(parser)
    answers.add_arguments(parser)
    which = parser.add_mutually_exclusive_group().add_argument
    which("--adapter", metavar="NAME", help="one that `deploy --adapter` added")
    which("--component", help="any inference component")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.set_defaults(is_script=True, json=True)
    execute(parser.parse_args())


def execute(options: argparse.Namespace) -> None:
    component = f"{options.name}-{options.adapter}" if options.adapter else options.component
    config = {} if component or options.is_script else _config(options)
    answers.invoke(Client(options, config, component).send, options)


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
        return {}  # A caller that may only invoke. SageMaker says so if it is not real-time.


def events(parts: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return answers.events(part["PayloadPart"]["Bytes"] for part in parts)


def async_folder(config: Json) -> str | None:
    output = config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    return output.get("S3OutputPath", "").rstrip("/").removesuffix("/output") or None


class Client:
    """Calls an endpoint in the way that its config asks for, and waits for one that is at zero."""

    def __init__(
        self, options: argparse.Namespace, config: Json, component: str | None = None
    ) -> None:
        self._options = options
        self.folder = async_folder(config)
        self.target = {"EndpointName": options.name}
        if component or resources.has_components(config):
            self.target["InferenceComponentName"] = component or options.name
        # A retry would generate, and bill, the answer again.
        once = Config(read_timeout=480, retries={"total_max_attempts": 1})
        self.runtime = resources.client("sagemaker-runtime", options, config=once)

    def send(self, route: str | None, body: Body) -> Iterator[bytes]:
        request = self.target | {"ContentType": "application/json"}
        request |= {"CustomAttributes": f"route={route}"} if route else {}
        if self.folder:
            if answers.is_streamed(body):
                raise DeployError("An asynchronous endpoint cannot stream; leave --stream out.")
            yield self._through_s3(request, body)
        elif answers.is_streamed(body):
            stream = self._when_awake(
                self.runtime.invoke_endpoint_with_response_stream, request, body
            )
            yield from (part["PayloadPart"]["Bytes"] for part in stream)
        else:
            yield self._when_awake(self.runtime.invoke_endpoint, request, body).read()

    def _when_awake(self, call: Any, request: Json, body: Body) -> Any:
        """At zero SageMaker refuses the call, and that refusal is what starts an instance."""
        watch = None
        with contextlib.ExitStack() as stack:
            for _ in polls(_WAKING_SECONDS, longest_pause=15):
                try:
                    return call(**request, Body=json.dumps(body))["Body"]
                except ClientError as error:
                    if said := error.response.get("OriginalMessage"):
                        raise Refused(said, error.response.get("OriginalStatusCode")) from None
                    if "no capacity" not in str(error):
                        raise
                if not watch:
                    watch = logs.watcher(self._options, time.time())
                    stack.enter_context(terminal.waiting("Scaling up"))("this takes minutes")
                watch()
        raise DeployError(f"{self._options.name} got no instance within {_WAKING_SECONDS} s.")

    def _through_s3(self, request: Json, body: Body) -> bytes:
        s3, watch = resources.client("s3", self._options), logs.watcher(self._options, time.time())
        question = f"{self.folder}/input/{uuid.uuid4()}.json"
        s3.put_object(**_in_s3(question), Body=json.dumps(body))
        call = self.runtime.invoke_endpoint_async(
            **request,
            InputLocation=question,
            InvocationTimeoutSeconds=_ASYNC_SECONDS,
            RequestTTLSeconds=_WAKING_SECONDS,
        )
        results = list(filter(None, [call["OutputLocation"], call.get("FailureLocation")]))
        with terminal.waiting("Waiting for the answer") as show:
            show(call["OutputLocation"])
            for _ in polls(_WAKING_SECONDS + _ASYNC_SECONDS, longest_pause=5):
                for place in results:
                    with contextlib.suppress(s3.exceptions.NoSuchKey):
                        content: bytes = s3.get_object(**_in_s3(place))["Body"].read()
                        for used in (question, place):
                            with contextlib.suppress(ClientError):  # Tidying is no right we need.
                                s3.delete_object(**_in_s3(used))
                        if place != call["OutputLocation"]:
                            raise Refused(content.decode(errors="replace"))
                        return content
                watch()
        raise DeployError(f"No answer has come to {call['OutputLocation']}.")


def _in_s3(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}
