"""Local stand-ins for the Hub, RunPod and SageMaker. The commands reach only loopback addresses."""

import enum
import functools
import json
import time
import types

import boto3
import botocore.session
import pytest

from tests.deploy import sites
from tests.harness import checkpoints
from tests.harness.hub import Hub
from tests.harness.price_list import PriceList
from tests.harness.runpod_api import RunPod
from tests.harness.sagemaker_api import SageMaker, service_model
from tests.harness.tiny_worker import tiny_worker

_loader = functools.cache(botocore.session.create_loader)


@pytest.fixture(autouse=True)
def _one_loader(monkeypatch):
    """Each session of boto3 would read AWS's service models again, which takes half a second."""
    monkeypatch.setattr(botocore.session, "create_loader", _loader)


@pytest.fixture(scope="session")
def _large_models(tmp_path_factory):
    folders = {}
    for name, kind in {"8b": "llama-3.1-8b", "70b": "llama-3.3-70b", "3b": "llama-3.2-3b"}.items():
        folder = folders[f"org/{name}"] = checkpoints.write(tmp_path_factory.mktemp(name), kind)
        (folder / "tokenizer.json").write_text("{}")
    return folders


@pytest.fixture
def hub(_large_models, tmp_path, monkeypatch):
    """A Hub with the models org/3b, org/8b and org/70b, whose weights are sparse files."""
    from huggingface_hub import constants

    with Hub(_large_models) as hub:
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        yield hub


@pytest.fixture
def runpod(monkeypatch):
    with RunPod(tiny_worker) as runpod:
        for name, value in runpod.env.items():
            monkeypatch.setenv(name, value)
        yield runpod


@pytest.fixture
def price_list(aws, monkeypatch):
    with PriceList() as price_list:
        monkeypatch.setenv("AWS_ENDPOINT_URL_PRICING", price_list.url)
        yield price_list


@pytest.fixture
def sagemaker(aws, price_list, monkeypatch):
    from moto.applicationautoscaling import models, responses

    # moto does not know the dimension of an inference component; botocore does.
    service = service_model("application-autoscaling")
    dimensions = enum.Enum(
        "Dimensions", {one: one for one in service.shape_for("ScalableDimension").enum}
    )
    for module in (models, responses):
        monkeypatch.setattr(module, "ScalableDimensionValueSet", dimensions)
    with SageMaker() as sagemaker:
        for name, value in sagemaker.env.items():
            monkeypatch.setenv(name, value)
        yield sagemaker


@pytest.fixture
def quick(monkeypatch):
    """No command pauses between two polls or retries, and secrets get a quick hash."""
    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None)
    for module in ("worker.deploy.command", "worker.deploy.runpod.api"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr("worker.deploy.runpod.secret_store._HASH_ROUNDS", 1)
    # Making a client costs more than a call to a stand-in does.
    client, made = boto3.client, {}

    def shared(service, **options):
        if service not in made:
            made[service] = client(service, **options)
        return made[service]

    monkeypatch.setattr(boto3, "client", shared)


@pytest.fixture
def site(request, hub, quick, tmp_path):
    """An endpoint's platform, whose stand-in answers without a worker. See `sites.py`."""
    for name in ("org/sql", "org/law"):
        hub.repos[name] = folder = tmp_path / name
        folder.mkdir(parents=True)
        config = {"peft_type": "LORA", "r": 8, "base_model_name_or_path": "org/3b"}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (folder / "adapter_model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    if request.param == "runpod":
        return sites.OnRunPod(request.getfixturevalue("runpod"))
    return sites.OnSageMaker(request.getfixturevalue("sagemaker"), request.param == "components")
