"""An endpoint's versions. A version is what its workers run; the scaling is not part of it.

The previous version is encoded in one of the endpoint's variables, so any machine can go back.
"""

import time

from worker.deploy import changes, version_record
from worker.deploy.runpod import gpus, resources
from worker.deploy.runpod.api import Json
from worker.deploy.variables import Variables

PREVIOUS = "LLM_WORKER_PREVIOUS"
# The optional fields of a version, with the value that stands for "none".
_FIELDS: Json = {"registry": None, "args": "", "ports": [], "networkVolumes": []}


def variables_of(endpoint: Json) -> Variables:
    """Return the endpoint's variables, without those that only mark it."""
    env = endpoint.get("env") or {}
    return {name: value for name, value in env.items() if name not in (PREVIOUS, resources.MARK)}


def of(endpoint: Json) -> Json:
    """Return the endpoint's version, as the body of a request that would restore it."""
    gpu, timeout = endpoint["gpu"], endpoint["workers"].get("initTimeout")
    gpu = {"pools": gpu["pools"], "count": gpu["count"]} | {
        "excludedTypes": sorted(gpu.get("excludedTypes") or ()),
        "minCudaVersion": gpu.get("minCudaVersion") or "",
        "allowedCudaVersions": gpu.get("allowedCudaVersions") or [],
    }
    env = variables_of(endpoint) | {resources.MARK: endpoint["name"]}
    version = {key: endpoint.get(key) or none for key, none in _FIELDS.items()}
    version |= {key: endpoint[key] for key in ("image", "disk", "timeout") if endpoint.get(key)}
    version |= {"env": env, "gpu": gpu}
    return version | ({"workers": {"initTimeout": timeout}} if timeout else {})


def previous_of(endpoint: Json) -> Json | None:
    record = version_record.decode((endpoint.get("env") or {}).get(PREVIOUS, ""))
    return record and record.get("version")


def with_previous(env: Variables, version: Json | None) -> Variables:
    """Add the record of the previous `version`. Its time makes RunPod replace the workers."""
    return env | {PREVIOUS: version_record.encode({"version": version, "replaced": time.time()})}


def identity(endpoint: Json | None) -> object:
    """Return the endpoint's image and variables, which identify the deployed version."""
    return endpoint and [endpoint.get("image"), sorted((endpoint.get("env") or {}).items())]


def patched(endpoint: Json, body: Json) -> Json:
    """Return the endpoint as it will be after a PATCH with this body."""
    merged = {key: endpoint[key] | body[key] for key in ("gpu", "workers") if key in body}
    if "initTimeout" not in endpoint["workers"]:  # What RunPod does not show cannot be compared.
        merged.get("workers", {}).pop("initTimeout", None)
    return endpoint | body | merged


def facts(endpoint: Json) -> changes.Facts:
    """Describe the endpoint in the words of `deploy`'s flags."""
    version, workers = of(endpoint), endpoint["workers"]
    gpu = version["gpu"]
    options = {
        "image": version.get("image"),
        "registry": version["registry"],
        "gpu": gpus.label(gpu),
        "cuda": gpu["minCudaVersion"] or " or ".join(gpu["allowedCudaVersions"]) or None,
        "disk": version.get("disk"),
        "volume": ", ".join(version["networkVolumes"]) or None,
        "startup-timeout": workers.get("initTimeout"),
        "job timeout in ms": version.get("timeout"),
        "command": version["args"] or None,
        "ports": ", ".join(version["ports"]) or None,
        "min-workers": workers["min"],
        "max-workers": workers["max"],
        "idle-timeout": workers.get("idleTimeout"),
        "target-concurrency": endpoint["scaling"].get("requestCount"),
    }
    if gpu["minCudaVersion"] == "" and gpu["allowedCudaVersions"]:
        options["cuda"] = f"exactly {options['cuda']}"
    return changes.facts(options, variables_of(endpoint))
