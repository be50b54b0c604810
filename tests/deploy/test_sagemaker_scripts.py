"""The deploy and delete scripts against moto. Invoking is tested on the real engine."""

import argparse
import json
import runpy
import sys
import time

import boto3
import pytest

from tests.harness.processes import ROOT

REQUIRED = [
    *("--image", "123456789012.dkr.ecr.us-east-1.amazonaws.com/llm-worker:1"),
    *("--role", "arn:aws:iam::123456789012:role/sagemaker"),
    *("--instance-type", "ml.g4dn.xlarge"),
]


@pytest.fixture
def script(aws, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "sagemaker")

    def run(name, *arguments):
        """Returns the error, if any, and all that was printed."""
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        error = None
        try:
            runpy.run_path(str(ROOT / "sagemaker" / f"{name}.py"), run_name="__main__")
        except SystemExit as exit:
            error = exit.code
        return error, "".join(capsys.readouterr())

    return run


def inventory():
    sagemaker = boto3.client("sagemaker")
    return [
        len(sagemaker.list_models()["Models"]),
        len(sagemaker.list_endpoint_configs()["EndpointConfigs"]),
        len(sagemaker.list_endpoints()["Endpoints"]),
    ]


def deployed(name):
    sagemaker = boto3.client("sagemaker")
    config = sagemaker.describe_endpoint(EndpointName=name)["EndpointConfigName"]
    (variant,) = sagemaker.describe_endpoint_config(EndpointConfigName=config)["ProductionVariants"]
    return variant, sagemaker.describe_model(ModelName=variant["ModelName"])["PrimaryContainer"]


def test_deploy_then_delete_leaves_only_other_endpoints(script):
    script("deploy", "chat-2", *REQUIRED, "-e", "HF_MODEL_ID=org/other")
    arguments = ["--model-data", "s3://bucket/model", "--max-instances", 3, "-e", "SM_NUM_GPUS=1"]
    error, output = script("deploy", "chat", *REQUIRED, *arguments)
    assert error is None
    assert "Left in your account: model chat-" in output
    variant, container = deployed("chat")
    assert variant["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert variant["ContainerStartupHealthCheckTimeoutInSeconds"] == 1800
    assert container["Environment"] == {"SM_NUM_GPUS": "1"}
    assert container["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://bucket/model/"
    scaling = boto3.client("application-autoscaling")
    (target,) = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    assert (target["MinCapacity"], target["MaxCapacity"]) == (1, 3)

    assert script("delete", "chat")[0] is None
    assert inventory() == [1, 1, 1]
    assert deployed("chat-2")[1]["Environment"] == {"HF_MODEL_ID": "org/other"}
    assert scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"] == []


def test_the_scripts_functions_take_the_options_of_the_first_release(script):
    import blueprint
    import deploy

    options = argparse.Namespace(
        name="chat",
        region=None,
        image=REQUIRED[1],
        role=REQUIRED[3],
        instance_type="ml.g4dn.xlarge",
        instances=1,
        env=["HF_MODEL_ID=org/model"],
        env_file=None,
        model_data=None,
        cuda=13,
        startup_timeout=1800,
        network_isolation=False,
        max_instances=2,
        target_concurrency=32,
        skip_settings_check=False,
        dry_run=False,
    )
    variables = blueprint.environment(options)
    blueprint.check_settings(variables, options)
    deploy.deploy(options, blueprint.requests(options, variables), [])
    deploy.print_log(options, 0)
    assert deployed("chat")[1]["Environment"] == {"HF_MODEL_ID": "org/model"}
    options.max_instances = 5
    deploy.autoscale(options)
    scaling = boto3.client("application-autoscaling")
    (target,) = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
    assert target["MaxCapacity"] == 5


def test_a_second_deploy_updates_and_removes_the_old_version(script, monkeypatch):
    from moto.sagemaker.models import sagemaker_backends
    from moto.sagemaker.responses import SageMakerResponse

    def update_endpoint(self):  # moto has no UpdateEndpoint.
        endpoints = sagemaker_backends["123456789012"]["us-east-1"].endpoints
        endpoint = endpoints[self._get_param("EndpointName")]
        endpoint.endpoint_config_name = self._get_param("EndpointConfigName")
        return json.dumps({"EndpointArn": endpoint.arn})

    monkeypatch.setattr(SageMakerResponse, "update_endpoint", update_endpoint, raising=False)
    for model in ("org/old", "org/new"):
        arguments = ["-e", f"HF_MODEL_ID={model}", "--max-instances", 2]
        assert script("deploy", "chat", *REQUIRED, *arguments)[0] is None
    assert deployed("chat")[1]["Environment"] == {"HF_MODEL_ID": "org/new"}
    assert inventory() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-e", "HF_MODEL_TRUST_REMOTE_CODE=maybe"], "HF_MODEL_TRUST_REMOTE_CODE='maybe'"),
        (["-e", "CHAT_TEMPLATE=" + "x" * 1025], "allows 1,024"),
        (["-e", "bad-name=1"], "NAME=value"),
        ([f"--env=V{number}=1" for number in range(101)], "100 variables"),
        (["--startup-timeout", 5], "60 to 3600"),
        (["--instance-type", "g5.xlarge"], "instance type"),
        (["--instances", 0], "InitialInstanceCount"),
        (["--model-data", "/tmp/model"], "s3://"),
    ],
)
def test_nothing_is_created_from_bad_input(script, arguments, message):
    assert message in script("deploy", "chat", *REQUIRED, *arguments)[0]
    assert inventory() == [0, 0, 0]


def test_a_dry_run_shows_the_requests_without_secrets(script, tmp_path):
    file = tmp_path / "env"
    file.write_bytes(
        b"\xef\xbb\xbf# Model\r\nHF_MODEL_ID=org/model # Ours\r\nHF_TOKEN=hf_secret\r\n"
    )
    error, output = script("deploy", "chat", *REQUIRED, "--env-file", file, "--dry-run")
    assert error is None
    variables = json.loads(output)["CreateModel"]["PrimaryContainer"]["Environment"]
    assert variables == {"HF_MODEL_ID": "org/model", "HF_TOKEN": "***"}
    assert inventory() == [0, 0, 0]


def test_a_failure_shows_its_reason_the_log_and_what_is_left(script, monkeypatch):
    from moto.sagemaker.responses import SageMakerResponse

    describe = SageMakerResponse.describe_endpoint

    def describe_failed(self):
        describe(self)  # Raises until the endpoint exists.
        return json.dumps({"EndpointStatus": "Failed", "FailureReason": "no ping"})

    monkeypatch.setattr(SageMakerResponse, "describe_endpoint", describe_failed)
    logs = boto3.client("logs")
    stream = {"logGroupName": "/aws/sagemaker/Endpoints/chat", "logStreamName": "AllTraffic/i-1"}
    logs.create_log_group(logGroupName=stream["logGroupName"])
    logs.create_log_stream(**stream)
    event = {"timestamp": int(time.time() + 60) * 1000, "message": "Cannot start: gated"}
    logs.put_log_events(**stream, logEvents=[event])

    error, output = script("deploy", "chat", *REQUIRED, "-e", "HF_MODEL_ID=org/model")
    assert "no ping" in error
    assert "Cannot start: gated" in output
    assert "sagemaker/delete.py chat" in output
