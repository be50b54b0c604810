"""An endpoint's versions. A version is a model, a config and the adapters; not the scaling.

Two records are kept in the endpoint's tags, so that any machine can read them. PENDING is written
before a change and removed once that change has answered; it holds the version to go back to. That
version then becomes PREVIOUS.
"""

import argparse
import textwrap
from dataclasses import replace
from typing import Any, NamedTuple

from worker.deploy import changes, version_record
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import api_requests, components, existing, invoke, resources
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.scaling import Scale
from worker.deploy.sagemaker.spec import EndpointSpec, Options

PENDING, PREVIOUS = "llm-worker-pending", "llm-worker-previous"
S3_VERSION = "llm-worker-s3-version"  # On an adapter's component: the version of its files.
_TAG_CHARACTERS, _MOST_TAGS = 250, 15  # A record is split over several tags.


class Version(NamedTuple):
    model: str | None  # The names of SageMaker's resources. None before the first version.
    config: str | None
    startup_timeout: int | None
    # The adapters that the next version changed: each component's place in S3, or None if absent.
    adapters: dict[str, str | None]


def live(endpoint: ExistingEndpoint | None, adapters: list[str]) -> Version:
    """Return the version that the endpoint has, with these of its `adapters`."""
    if not endpoint or endpoint.variables is None:
        return Version(None, None, None, {})
    places = {name: components.artifact(endpoint.adapters.get(name)) for name in adapters}
    config = endpoint.endpoint["EndpointConfigName"]
    return Version(endpoint.model.get("ModelName"), config, endpoint.startup_timeout, places)


def recorded(tags: dict[str, str], key: str) -> Version | None:
    count, _, text = tags.get(key, "0").partition(" ")
    text += "".join(tags.get(f"{key}-{number}", "") for number in range(1, int(count)))
    found = version_record.decode(text)
    return Version(**found) if found else None


def untried_since(endpoint: ExistingEndpoint) -> Version | None:
    """Return the last version that answered, if the endpoint now has another that has not."""
    pending = recorded(endpoint.tags, PENDING)
    return pending if pending and pending != live(endpoint, list(pending.adapters)) else None


def to_go_back_to(endpoint: ExistingEndpoint) -> Version | None:
    version = untried_since(endpoint) or recorded(endpoint.tags, PREVIOUS)
    return version if version and version.model else None


def as_tags(key: str, version: Version) -> list[dict[str, str]]:
    parts = textwrap.wrap(version_record.encode(version._asdict()), _TAG_CHARACTERS)
    if len(parts) > _MOST_TAGS:
        raise DeployError("Too many adapters change at once to record them. Change fewer.")
    tags = {f"{key}-{number}": part for number, part in enumerate(parts) if number}
    return [{"Key": k, "Value": v} for k, v in ({key: f"{len(parts)} {parts[0]}"} | tags).items()]


def forget(sagemaker: Any, arn: str, key: str) -> None:
    keys = [key, *(f"{key}-{number}" for number in range(1, _MOST_TAGS))]
    sagemaker.delete_tags(ResourceArn=arn, TagKeys=keys)


def spec_of(
    options: Options, model: Json, config: Json, startup_timeout: int | None
) -> EndpointSpec:
    """Return the spec from which this model and this config would be made, without scaling."""
    container, vpc = model.get("PrimaryContainer", {}), model.get("VpcConfig", {})
    variant = config.get("ProductionVariants", [{}])[0]
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    named = argparse.Namespace(name=options.name, region=options.region, is_script=False)
    return replace(
        deploy_options.to_spec(named),
        image=container.get("Image", ""),
        role=model.get("ExecutionRoleArn", ""),
        variables=container.get("Environment", {}),
        model_data=source.get("S3Uri") or container.get("ModelDataUrl"),
        instance_type=",".join(resources.instance_types(variant)),
        cuda=12 if variant.get("InferenceAmiVersion") == deploy_options.AMI_BY_CUDA[12] else 13.2,
        startup_timeout=startup_timeout,
        network_isolation=bool(model.get("EnableNetworkIsolation")),
        components=resources.has_components(config),
        async_folder=invoke.async_folder(config),
        subnet=tuple(vpc.get("Subnets", ())),
        security_group=tuple(vpc.get("SecurityGroupIds", ())),
        kms_key=config.get("KmsKeyId"),
    )


def live_spec(options: Options, endpoint: ExistingEndpoint) -> EndpointSpec:
    spec = spec_of(options, endpoint.model, endpoint.config, endpoint.startup_timeout)
    tags = existing.users_tags(endpoint.tags)
    return replace(spec, tag=tuple(f"{key}={value}" for key, value in tags.items()))


def with_scale(spec: EndpointSpec, scale: Scale) -> EndpointSpec:
    spec = replace(spec, min_instances=scale.least, max_instances=scale.most)
    return replace(spec, instances=None, target_concurrency=scale.concurrency)


def model_facts(spec: EndpointSpec) -> changes.Facts:
    """Describe what SageMaker's model resource holds, in the words of `deploy`'s flags."""
    options = {
        "image": spec.image,
        "role": spec.role,
        "model-data": spec.model_data and spec.model_data.rstrip("/"),
        "network-isolation": spec.network_isolation or None,
        "subnet": ", ".join(sorted(spec.subnet)) or None,
        "security-group": ", ".join(sorted(spec.security_group)) or None,
    }
    return changes.facts(options, spec.variables)


def hosting_facts(spec: EndpointSpec) -> changes.Facts:
    """Describe the rest of what restarts the instances when it changes."""
    options = {
        "instance-type": ", ".join(spec.instance_types),
        "AMI": api_requests.ami(spec),
        "startup-timeout": spec.startup_timeout,
        "kms-key": spec.kms_key,
        "async": spec.async_folder and spec.async_folder.rstrip("/"),
    }
    return changes.facts(options, {})


def scaling_facts(scale: Scale | None) -> changes.Facts:
    if not scale:
        return {}
    options = {"min-instances": scale.least, "max-instances": scale.most}
    return changes.facts(options | {"target-concurrency": f"{scale.concurrency:g}"}, {})
