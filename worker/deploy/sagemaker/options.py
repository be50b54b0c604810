"""The options of `deploy sagemaker`, and the checks that need neither AWS nor the model."""

import argparse
import dataclasses
import math
import re

from worker.deploy import changes, preflight, variables
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.spec import EndpointSpec, Options

AMI_BY_CUDA = {
    # SageMaker's newest driver is 580, for CUDA 13.0. An image of CUDA 13.2 accepts that driver on
    # a data-centre GPU, and the entry point then adds NVIDIA's compatibility libraries.
    13.2: "al2023-ami-sagemaker-inference-gpu-4-1",
    13: "al2023-ami-sagemaker-inference-gpu-4-1",
    12: "al2-ami-sagemaker-inference-gpu-3-1",
}
DEFAULT_INSTANCE_TYPE = "ml.g6.xlarge"
LONGEST_START_SECONDS = 3600
NONE = "none"  # As a value, it removes what an endpoint would otherwise keep.
RESERVED_TAGS = ("aws:", "llm-worker-")
_NAME = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", required=True, help="the image's URI in ECR")
    add("--role", required=True, help="the ARN of SageMaker's execution role")
    variables.add_arguments(parser)
    add("--model-data", metavar="S3_URI", help="a prefix or .tar.gz to put in /opt/ml/model")
    add("--instance-type", help="one, or up to five by priority, as a,b; default: by the model")
    add("--cuda", type=float, choices=AMI_BY_CUDA, help="the image's CUDA; default: by the image")
    add("--startup-timeout", type=int, metavar="SECONDS", help="default: by the model")
    add("--network-isolation", action="store_true", help="allow the container no network")
    add("--instances", type=int, metavar="N", help="default: 1, or as many as it has")
    add("--min-instances", type=int, metavar="N", help="0 scales to zero when it is idle")
    add("--max-instances", type=int, metavar="N", help="turn autoscaling on, up to this many")
    add("--target-concurrency", type=float, metavar="N", help="requests per instance (32)")
    add("--components", action="store_true", help="use inference components in any case")
    text = "a LoRA adapter's .tar.gz or prefix, served as the component ENDPOINT-NAME"
    add("--adapter", action="append", default=[], metavar="NAME=S3_URI", help=text)
    text = "asynchronous inference, with requests and answers under this prefix"
    add("--async", dest="async_folder", metavar="S3_URI", help=text)
    add("--subnet", action="append", metavar="ID", help="run in your VPC; `none` leaves it")
    add("--security-group", action="append", metavar="ID", help="needed with --subnet")
    add("--kms-key", metavar="ID_OR_ARN", help="encrypts the volume and --async's answers")
    add("--tag", action="append", metavar="KEY=VALUE", help="tag all resources; KEY= removes one")
    preflight.add_arguments(parser)
    changes.add_arguments(parser)
    add("--dry-run", action="store_true", help="print a new endpoint's requests; send none")


def completed(options: Options) -> argparse.Namespace:
    """Return a copy of the options in which every missing one has its default.

    Code that was written for the first release passes a namespace that lacks the newer options.
    """
    parser = resources.parser(None)
    add_arguments(parser)
    defaults = parser.parse_args(["", "--image=", "--role="])
    return argparse.Namespace(**vars(defaults) | vars(options))


def to_spec(options: Options) -> EndpointSpec:
    """Build the endpoint's description from a parsed command line. Its variables are left empty."""
    if isinstance(options, EndpointSpec):
        return options
    given = vars(completed(options))
    given |= {"variables": {}, **{key: tuple(given[key] or ()) for key in ("adapter", "tag")}}
    for key in ("subnet", "security_group"):
        given[key] = tuple(" ".join(given[key] or ()).replace(",", " ").split())
    return EndpointSpec(**{one.name: given[one.name] for one in dataclasses.fields(EndpointSpec)})


def uses_components(options: Options) -> bool:
    """Whether the endpoint needs inference components.

    Without components, a real-time endpoint can neither scale to zero nor load adapters.
    """
    reaches_zero = options.min_instances == 0 and not options.async_folder
    return bool(options.components or options.adapter or reaches_zero)


def adapters(options: Options) -> dict[str, str]:
    """Parse --adapter into a map from each adapter's component name to its place in S3."""
    found = {}
    for entry in options.adapter:
        name, _, uri = entry.partition("=")
        component = f"{options.name}-{name}"
        if not (re.fullmatch(_NAME, component) and uri.startswith("s3://")) or component in found:
            raise DeployError(
                f"--adapter {entry}: give NAME=s3://..., each name once. With the endpoint's name, "
                "it may have 63 letters, digits and hyphens."
            )
        if uri.endswith((".zip", ".tar", ".safetensors", ".bin", ".json")):
            raise DeployError(f"--adapter {entry}: give a .tar.gz, or the prefix of its files.")
        found[component] = uri
    return found


def limits(options: Options) -> tuple[int, int] | None:
    """Return the minimum and maximum number of instances, or None for no autoscaling."""
    least, most, count = options.min_instances, options.max_instances, options.instances or 1
    if least is None and most is None and not uses_components(options):
        return None
    least = count if least is None else least
    return least, max(least, count) if most is None else most


def check(options: Options) -> None:
    """Raise a DeployError for options that are invalid or that contradict each other."""
    if not re.fullmatch(_NAME, options.name):
        raise DeployError("An endpoint's name has up to 63 letters, digits and inner hyphens.")
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", options.role):
        raise DeployError("--role must be an ARN: arn:aws:iam::ACCOUNT:role/NAME.")
    if options.startup_timeout is not None and not 60 <= options.startup_timeout <= 3600:
        raise DeployError("--startup-timeout must be from 60 to 3600 seconds.")
    if old := re.search(r"ml\.p[23]\D[\w.]*", options.instance_type or ""):
        raise DeployError(f"The GPU of {old[0]} is too old for vLLM. Use an ml.g5 or ml.g6 type.")
    if options.instances is not None and options.instances < 1:
        raise DeployError(
            "--instances (InitialInstanceCount) is at least 1; --min-instances 0 scales to zero."
        )
    if span := limits(options):
        least, most = span
        if most < (options.instances or 1):
            raise DeployError("--max-instances must not be below --instances.")
        if not 0 <= least <= min(most, options.instances or most):
            raise DeployError("--min-instances must be from 0 to --instances and --max-instances.")
    if options.target_concurrency is not None and not 0 < options.target_concurrency < math.inf:
        raise DeployError("--target-concurrency must be above 0.")
    if options.model_data and not re.match(r"s3://[^/]+", options.model_data):
        raise DeployError("--model-data must be an s3:// prefix or .tar.gz.")
    if options.async_folder and not re.match(r"s3://[^/]+", options.async_folder):
        raise DeployError("--async must be an s3:// prefix.")
    if options.async_folder and uses_components(options):
        raise DeployError("--async cannot be used with inference components or --adapter.")
    adapters(options)  # Raises for an invalid --adapter.
    _check_account_options(to_spec(options))


def _check_account_options(spec: EndpointSpec) -> None:
    for flag, ids, start in (
        ("--subnet", spec.subnet, "subnet-"),
        ("--security-group", spec.security_group, "sg-"),
    ):
        if ids != (NONE,) and not all(re.fullmatch(f"{start}[0-9a-z]+", one) for one in ids):
            raise DeployError(f"{flag} takes ids that begin with {start}.")
    for entry in spec.tag:
        is_valid = re.fullmatch(r"[\w .:/+@-]{1,128}=[\w .:/=+@-]{0,256}", entry)
        if not is_valid or entry.lower().startswith(RESERVED_TAGS):
            raise DeployError(
                f"--tag {entry}: give KEY=VALUE in letters, digits, spaces and _.:/=+-@. A key may "
                f"not begin with {' or '.join(RESERVED_TAGS)}."
            )
