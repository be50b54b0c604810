"""Compare a spec with the endpoint, and keep only the requests that the difference calls for."""

from dataclasses import dataclass, field
from typing import Any

from worker.deploy import changes, pins
from worker.deploy.changes import Change, Facts
from worker.deploy.sagemaker import api_requests, components, resources, scaling, versions
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.spec import EndpointSpec


@dataclass(frozen=True)
class Plan:
    spec: EndpointSpec
    # The result of `api_requests.build`, less the model, config and components that stay.
    requests: dict[str, Any]
    before: ExistingEndpoint | None
    changes: list[Change] = field(default_factory=list)
    removed_adapters: tuple[str, ...] = ()  # The names of their components.
    s3_versions: dict[str, str] = field(default_factory=dict)  # Of the adapters' files.
    is_new_version: bool = True  # False if only the scaling or the tags change.


def plan(
    spec: EndpointSpec,
    before: ExistingEndpoint | None,
    *,
    force: bool = False,
    sets_count: bool = False,
    removed_adapters: tuple[str, ...] = (),
) -> Plan:
    """Work out what to send. `sets_count` applies --instances even if autoscaling has moved on."""
    adapters = deploy_options.adapters(spec)
    s3_versions = {name: v for name, uri in adapters.items() if (v := pins.s3_version([uri]))}
    wanted = _parts(spec, scaling.wanted_scale(spec))
    if not before or before.has_failed or before.variables is None:
        facts = _merged(wanted) | {_adapter_key(spec, name): uri for name, uri in adapters.items()}
        found = changes.between({}, facts)
        return Plan(spec, api_requests.build(spec), before, found, (), s3_versions)

    live_spec = versions.live_spec(spec, before)
    live = _parts(live_spec, scale := scaling.current_scale(live_spec, before.endpoint))
    if scaling.paused_scale(spec, before.endpoint):
        live["scaling"]["option", "autoscaling"] = "paused"
    floats = scale and scale.least < scale.most and live["scaling"] == wanted["scaling"]
    if spec.instances and (sets_count or not floats):
        live["count"]["option", "instances"] = str(before.count)
        wanted["count"]["option", "instances"] = str(spec.instances)
    for name in (*adapters, *removed_adapters):
        if name in before.adapters:
            place = _live_adapter(spec, before.adapters[name], name in s3_versions)
            live["adapters"][_adapter_key(spec, name)] = place
    for name, uri in adapters.items():
        wanted["adapters"][_adapter_key(spec, name)] = _place(uri, s3_versions.get(name))
    changed = {part for part in wanted if wanted[part] != live[part]}
    changed |= {"model"} if force or not before.model else set()

    requests = api_requests.build(spec, None if "model" in changed else before.model["ModelName"])
    restarts = changed & {"model", "hosting", "count"}
    if "model" not in changed:
        del requests["CreateModel"]
    if not (restarts or (live_spec.components and "scaling" in changed)):
        del requests["CreateEndpointConfig"]

    def is_sent(name: str) -> bool:
        key = _adapter_key(spec, name)
        differs = force or live["adapters"].get(key) != wanted["adapters"].get(key)
        return bool(restarts if name == spec.name else differs)

    parts = requests.pop("CreateInferenceComponent", [])
    requests["CreateInferenceComponent"] = [
        p for p in parts if is_sent(p["InferenceComponentName"])
    ]
    found = changes.between(_merged(live), _merged(wanted))
    is_new_version = bool(changed & {"model", "hosting", "adapters"})
    return Plan(spec, requests, before, found, removed_adapters, s3_versions, is_new_version)


def _parts(spec: EndpointSpec, scale: scaling.Scale | None) -> dict[str, Facts]:
    """Describe an endpoint in parts, each of which has its own way of being changed."""
    return {
        "model": versions.model_facts(spec),
        "hosting": versions.hosting_facts(spec),
        "scaling": versions.scaling_facts(scale),
        "tags": {("tag", key): value for key, value in spec.tags.items()},
        "count": {},
        "adapters": {},
    }


def _merged(parts: dict[str, Facts]) -> Facts:
    return {key: value for facts in parts.values() for key, value in facts.items()}


def _adapter_key(spec: EndpointSpec, component: str) -> tuple[str, str]:
    return "adapter", component.removeprefix(f"{spec.name}-")


def _live_adapter(spec: EndpointSpec, component: Json, with_version: bool) -> str:
    if component["InferenceComponentStatus"] == "Failed":
        return "failed"
    sagemaker, arn = resources.client("sagemaker", spec), component["InferenceComponentArn"]
    version = resources.tags_of(sagemaker, arn).get(versions.S3_VERSION) if with_version else None
    return _place(str(components.artifact(component)), version)


def _place(uri: str, s3_version: str | None) -> str:
    return uri + (f" (version {s3_version})" if s3_version else "")
