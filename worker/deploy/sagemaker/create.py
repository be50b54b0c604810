"""Create a SageMaker real-time endpoint for the llm-worker image, or update it."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from worker.deploy.sagemaker import api_requests, resources
from worker.deploy.sagemaker.resources import ScriptError

_POLL_SECONDS = 15
_LOG_LINES = 30


def parse() -> argparse.Namespace:
    parser = resources.parser(__doc__)
    add = parser.add_argument
    add("--image", required=True, help="the image's URI in ECR")
    add("--role", required=True, help="the ARN of SageMaker's execution role")
    add("--instance-type", default="ml.g6.xlarge", help="default: %(default)s")
    add("--instances", type=int, default=1, help="default: %(default)s")
    add("-e", "--env", action="append", default=[], metavar="NAME=VALUE", help="a setting")
    add("--env-file", type=Path, help="settings, one NAME=VALUE a line")
    add("--model-data", metavar="S3_URI", help="a prefix or .tar.gz to put in /opt/ml/model")
    add("--cuda", type=int, choices=api_requests.AMI_BY_CUDA, default=13, help="the image's CUDA")
    add("--startup-timeout", type=int, default=1800, help="seconds; default: %(default)s")
    add("--network-isolation", action="store_true", help="allow the container no network")
    add("--max-instances", type=int, help="turn autoscaling on, up to this many")
    add("--target-concurrency", type=float, default=32, help="requests per instance to scale at")
    add("--skip-settings-check", action="store_true", help="for an image with a newer vLLM")
    add("--dry-run", action="store_true", help="validate and print the requests; call nothing")
    return parser.parse_args()


def main() -> None:
    options = parse()
    variables = api_requests.environment(options)
    if not options.skip_settings_check:
        api_requests.check_settings(variables, options)
    if options.dry_run:
        shown = {k: "***" if api_requests.SECRET.fullmatch(k) else v for k, v in variables.items()}
        print(json.dumps(api_requests.requests(options, shown), indent=2))
        return
    requests = api_requests.requests(options, variables)
    left: list[str] = []
    try:
        deploy(options, requests, left)
    finally:
        if left:
            print(f"Left in your account: {', '.join(left)}.")
            print(
                f"To remove the endpoint and all of it: python sagemaker/delete.py {options.name}"
            )


def deploy(options: argparse.Namespace, requests: dict[str, Any], left: list[str]) -> None:
    sagemaker = resources.client("sagemaker", options)
    name, version = options.name, requests["CreateModel"]["ModelName"]
    existing = resources.describe_endpoint(sagemaker, name)
    if existing and existing["EndpointStatus"] != "InService":
        raise ScriptError(
            f"{name} is {existing['EndpointStatus']}, so it cannot be updated. Wait, or run "
            f"sagemaker/delete.py {name}."
        )
    sagemaker.create_model(**requests["CreateModel"])
    left.append(f"model {version}")
    sagemaker.create_endpoint_config(**requests["CreateEndpointConfig"])
    left.append(f"endpoint config {version}")
    began = time.time()
    if existing:
        # SageMaker will not change the instance type of a variant that is being scaled.
        scaling = resources.client("application-autoscaling", options)
        if options.max_instances and resources.stop_autoscaling(scaling, name):
            print("Autoscaling is off until this update succeeds.")
        sagemaker.update_endpoint(EndpointName=name, EndpointConfigName=version)
    else:
        sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=version)
    left.append(f"endpoint {name} (billed while it is in service)")

    endpoint = wait(sagemaker, name)
    # A failed update rolls back, and is then in service with the old config.
    if endpoint["EndpointStatus"] != "InService" or endpoint["EndpointConfigName"] != version:
        print_log(options, began)
        kept = " It still serves its previous version." if existing else ""
        raise ScriptError(
            f"{name} failed: {endpoint.get('FailureReason', 'no reason given')}{kept}"
        )
    if options.max_instances:
        autoscale(options)
        left.append(f"autoscaling from {options.instances} to {options.max_instances} instances")
    resources.delete_versions(sagemaker, name, keep=version)
    print(f"{name} is in service. Try: python sagemaker/invoke.py {name} 'Hello'")


def wait(sagemaker: Any, name: str) -> dict[str, Any]:
    began = time.monotonic()
    while True:
        endpoint: dict[str, Any] = sagemaker.describe_endpoint(EndpointName=name)
        print(f"{time.monotonic() - began:5.0f} s  {endpoint['EndpointStatus']}", flush=True)
        if endpoint["EndpointStatus"] not in ("Creating", "Updating", "RollingBack"):
            return endpoint
        time.sleep(_POLL_SECONDS)


def print_log(options: argparse.Namespace, since: float) -> None:
    logs = resources.client("logs", options)
    group = f"/aws/sagemaker/Endpoints/{options.name}"
    lines = []
    with contextlib.suppress(ClientError):
        streams = logs.describe_log_streams(
            logGroupName=group, orderBy="LastEventTime", descending=True
        )["logStreams"]
        for stream in streams[:3]:  # During an update the old instances write too.
            events = logs.get_log_events(
                logGroupName=group,
                logStreamName=stream["logStreamName"],
                startTime=int(since * 1000),
                limit=_LOG_LINES,
            )["events"]
            if events:
                lines += [f"The last lines of {stream['logStreamName']}:"]
                lines += [f"  {event['message']}" for event in events]
    missing = f"{group} has no log. If the container never ran, check --cuda and the image."
    print("\n".join(lines) or missing, file=sys.stderr)


def autoscale(options: argparse.Namespace) -> None:
    scaling = resources.client("application-autoscaling", options)
    target = resources.scaling_target(options.name)
    scaling.register_scalable_target(
        **target, MinCapacity=options.instances, MaxCapacity=options.max_instances
    )
    metric = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
    scaling.put_scaling_policy(
        **target,
        PolicyName="concurrent-requests",
        PolicyType="TargetTrackingScaling",
        TargetTrackingScalingPolicyConfiguration={
            "TargetValue": options.target_concurrency,
            "PredefinedMetricSpecification": {"PredefinedMetricType": metric},
            "ScaleOutCooldown": 60,
            "ScaleInCooldown": 600,
        },
    )
