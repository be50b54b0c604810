"""Access to an endpoint: its URL and key for OpenAI's clients, and the IAM policies it needs."""

import base64
import re
from collections.abc import Iterable

import boto3
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest

from worker.deploy import variables
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.spec import EndpointSpec, Options

_KEY_SECONDS = 12 * 3600  # The longest that SageMaker accepts.


def openai_url(options: Options, config: Json) -> str | None:
    """Return the `base_url` for OpenAI's clients. An asynchronous endpoint has none."""
    if "AsyncInferenceConfig" in config:
        return None
    runtime = resources.client("sagemaker-runtime", options).meta.endpoint_url
    component = f"/inference-components/{options.name}" * resources.has_components(config)
    return f"{runtime}/endpoints/{options.name}{component}/openai/v1"


def api_key(options: Options) -> str:
    """Return a key for `openai_url`. It is a presigned request, so AWS is not called."""
    session = boto3.Session(region_name=options.region)
    if not (session.region_name and (credentials := session.get_credentials())):
        raise DeployError("A key is made from AWS credentials and a region. Run `aws configure`.")
    request = AWSRequest("POST", "https://sagemaker.amazonaws.com/?Action=CallWithBearerToken")
    frozen = credentials.get_frozen_credentials()
    SigV4QueryAuth(frozen, "sagemaker", session.region_name, _KEY_SECONDS).add_auth(request)
    signed = f"{request.url.removeprefix('https://')}&Version=1"
    return "sagemaker-api-key-" + base64.b64encode(signed.encode()).decode()


def policies(spec: EndpointSpec) -> dict[str, Json]:
    """Return the IAM policies for whoever deploys, for whoever calls, and for the role."""
    _, partition, _, _, account = spec.role.split(":")[:5]

    def arns(service: str, *names: str) -> list[str]:
        return [
            f"arn:{partition}:{service}:{spec.region or '*'}:{account}:{name}" for name in names
        ]

    def on_s3(actions: str, uris: Iterable[str | None]) -> list[Json]:
        places = sorted({uri.removeprefix("s3://").rstrip("/") for uri in uris if uri})
        buckets = sorted({f"arn:{partition}:s3:::{one.partition('/')[0]}" for one in places})
        objects = [f"arn:{partition}:s3:::{one}{'*' if '/' in one else '/*'}" for one in places]
        return [_allow("s3", "ListBucket", buckets), _allow("s3", actions, objects)] * bool(places)

    # SageMaker writes names in lower case in some ARNs. A long name is cut in those of its models.
    names = dict.fromkeys([spec.name, spec.name.lower()])
    called = [f"{kind}/{name}" for name in names for kind in ("endpoint", "inference-component")]
    called = arns("sagemaker", *called, *(f"inference-component/{name}-*" for name in names))
    kinds = ("model", "endpoint-config")
    versions = arns("sagemaker", *(f"{k}/{n[:54].rstrip('-')}-*" for n in names for k in kinds))
    groups = arns("logs", f"log-group:/aws/sagemaker/*/{spec.name}*")
    in_variables = (re.findall(r"s3://[^\s\"',]+", value) for value in spec.variables.values())
    models = [spec.model_data, *deploy_options.adapters(spec).values()]
    models += [uri for found in in_variables for uri in found]
    key = spec.kms_key if (spec.kms_key or "").startswith("arn:") else "*"
    keys = [_allow("kms", _KMS, [str(key)])] if spec.kms_key else []
    cache = variables.value_of(spec.variables, "compile_cache") or ""

    caller = [
        _allow("sagemaker", "InvokeEndpoint InvokeEndpointAsync", called),
        _allow("sagemaker", "DescribeEndpoint DescribeEndpointConfig", called + versions),
        _allow("sagemaker", "CallWithBearerToken"),
        *on_s3("GetObject PutObject DeleteObject", [spec.async_folder]),
        *(keys if spec.async_folder else []),
    ]
    to_sagemaker = {"StringEquals": {"iam:PassedToService": "sagemaker.amazonaws.com"}}
    for_scaling = {"StringLike": {"iam:AWSServiceName": "sagemaker.application-autoscaling.*"}}
    deployer = [
        *caller,
        _allow("iam", "PassRole", [spec.role]) | {"Condition": to_sagemaker},
        _allow("sagemaker", _MANAGING, called + versions),
        _allow("sagemaker", _LISTING),
        _allow("logs", "DescribeLogStreams GetLogEvents FilterLogEvents", groups),
        _allow("application-autoscaling", _SCALING),
        _allow("cloudwatch", "PutMetricAlarm DescribeAlarms DeleteAlarms"),
        _allow("iam", "CreateServiceLinkedRole") | {"Condition": for_scaling},
        _allow("pricing", "GetProducts"),
        *on_s3("GetObject", models),
        *([] if spec.async_folder else keys),
    ]
    role = [
        _allow("ecr", "GetAuthorizationToken"),
        _allow("ecr", _PULLING, [_repository(partition, spec.image)]),
        _allow("logs", "CreateLogGroup CreateLogStream DescribeLogStreams PutLogEvents", groups),
        _allow("cloudwatch", "PutMetricData"),
        *on_s3("GetObject", models),
        *on_s3(
            "GetObject PutObject AbortMultipartUpload",
            [spec.async_folder, cache if cache.startswith("s3://") else None],
        ),
        *([_allow("ec2", _NETWORKING)] if spec.subnet else []),
        *keys,
    ]
    service = {"Service": "sagemaker.amazonaws.com"}
    trust = [{"Effect": "Allow", "Principal": service, "Action": "sts:AssumeRole"}]
    found = {"deployer": deployer, "caller": caller, "role": role, "role_trust": trust}
    return {name: {"Version": "2012-10-17", "Statement": one} for name, one in found.items()}


_MANAGING = """CreateModel DescribeModel DeleteModel CreateEndpointConfig DeleteEndpointConfig
    CreateEndpoint UpdateEndpoint UpdateEndpointWeightsAndCapacities DeleteEndpoint AddTags
    DeleteTags CreateInferenceComponent DescribeInferenceComponent UpdateInferenceComponent
    UpdateInferenceComponentRuntimeConfig DeleteInferenceComponent"""
_LISTING = "ListModels ListEndpointConfigs ListEndpoints ListInferenceComponents ListTags"
_SCALING = """DescribeScalableTargets DescribeScalingPolicies RegisterScalableTarget
    DeregisterScalableTarget PutScalingPolicy DeleteScalingPolicy"""
_PULLING = "BatchCheckLayerAvailability BatchGetImage GetDownloadUrlForLayer"
_NETWORKING = """CreateNetworkInterface CreateNetworkInterfacePermission DeleteNetworkInterface
    DeleteNetworkInterfacePermission DescribeNetworkInterfaces DescribeVpcs DescribeDhcpOptions
    DescribeSubnets DescribeSecurityGroups"""
_KMS = "CreateGrant Decrypt DescribeKey Encrypt GenerateDataKey"


def _allow(service: str, actions: str, arns: list[str] | None = None) -> Json:
    named = [f"{service}:{action}" for action in actions.split()]
    return {"Effect": "Allow", "Action": named, "Resource": arns or ["*"]}


def _repository(partition: str, image: str) -> str:
    """Return the ARN of an image's repository in ECR."""
    found = re.match(r"(\d+)\.dkr[.-]ecr(?:-fips)?\.([\w-]+)\.[^/]+/([^:@]+)", image)
    return f"arn:{partition}:ecr:{found[2]}:{found[1]}:repository/{found[3]}" if found else "*"
