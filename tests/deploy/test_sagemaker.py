"""`deploy`, `invoke`, `logs` and `delete` against moto and a stand-in for what moto lacks."""

import argparse
import copy
import json
import signal
import socket

import boto3
import pytest
from botocore.stub import Stubber

from tests.harness.commands import BASE_INSTALL, IMAGE_AND_ROLE, run, run_snippet
from tests.harness.processes import Process, run_command, worker
from tests.harness.sagemaker_api import write_log
from tests.harness.tiny_worker import tiny_worker
from worker.deploy.sagemaker import api_requests, create, existing
from worker.legacy.deploy import keep

pytestmark = pytest.mark.usefixtures("hub")
NOTHING = [0, 0, 0, 0]
GROUP = "/aws/sagemaker/Endpoints/chat"
KINDS = {
    "real-time": ["--max-instances=3"],
    "components": ["--min-instances=0", "--max-instances=3"],
    "async": ["--async=s3://answers/chat/", "--min-instances=0", "--max-instances=3"],
}


def deploy(*arguments, model="org/8b", name="chat", request=False):
    given = [*IMAGE_AND_ROLE, *(["-e", f"MODEL_NAME={model}"] if model else []), *arguments]
    return run("deploy", "sagemaker", name, *given, *([] if request else ["--skip-request"]))


def script(*arguments):
    return run("deploy.py", "chat", *IMAGE_AND_ROLE, "-e", "HF_MODEL_ID=org/model", *arguments)


def parsed(*arguments):
    parser = argparse.ArgumentParser()
    create.add_arguments(parser)
    return parser.parse_args(["chat", *IMAGE_AND_ROLE, "--skip-request", *arguments])


def variables(sagemaker):
    return sagemaker.sent("CreateModel")[-1]["PrimaryContainer"]["Environment"]


def variant(sagemaker):
    return sagemaker.sent("CreateEndpointConfig")[-1]["ProductionVariants"][0]


def types(sagemaker):
    found = variant(sagemaker)
    return [one["InstanceType"] for one in found.get("InstancePools", [found])]


def scale():
    """Return the account's autoscaling limits, its scaling policies by name, and its alarms."""
    scaling, ours = boto3.client("application-autoscaling"), {"ServiceNamespace": "sagemaker"}
    targets = scaling.describe_scalable_targets(**ours)["ScalableTargets"]
    policies = scaling.describe_scaling_policies(**ours)["ScalingPolicies"] if targets else []
    alarms = boto3.client("cloudwatch").describe_alarms()["MetricAlarms"]
    return (
        [(one["ResourceId"], one["MinCapacity"], one["MaxCapacity"]) for one in targets],
        {policy["PolicyName"]: policy for policy in policies},
        [alarm for alarm in alarms if "TargetTracking" not in alarm["AlarmName"]],
    )


def test_a_large_model_gets_the_instance_and_the_time_that_it_needs(sagemaker):
    result = deploy(model="org/70b")
    assert types(sagemaker) == ["ml.g7e.12xlarge"]  # Two GPUs, and cheaper than four or eight.
    assert variant(sagemaker)["ContainerStartupHealthCheckTimeoutInSeconds"] == 3600
    assert variant(sagemaker)["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert "With --model-data the download has an hour of its own" in result.stderr
    assert variables(sagemaker)["REASONING_PARSER"] == "auto"
    assert variables(sagemaker)["SERVED_MODEL_NAME"] == '["org/70b", "chat"]'


@pytest.mark.parametrize(("dtype", "family"), [("auto", "g6"), ("half", "g4dn")])
def test_a_model_in_bfloat16_gets_a_gpu_that_has_it(sagemaker, dtype, family):
    deploy("-e", f"DTYPE={dtype}", model="org/3b")
    assert types(sagemaker)[0] == f"ml.{family}.xlarge"


def test_an_adapter_that_must_be_merged_gets_a_host_with_memory_for_it(sagemaker, hub, tmp_path):
    config = {"peft_type": "LORA", "r": 8, "use_dora": True, "base_model_name_or_path": "org/8b"}
    hub.repos["org/dora"] = folder = tmp_path / "dora"
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    deploy()
    assert types(sagemaker)[0] == "ml.g6.xlarge"
    deploy(model="org/dora", name="merged")
    assert types(sagemaker)[0] == "ml.g6.2xlarge"


def test_model_data_is_checked_with_its_serving_properties(sagemaker):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="models")
    properties = "option.model_id=org/70b\noption.reasoning_parser=qwen3"
    s3.put_object(Bucket="models", Key="lmi/serving.properties", Body=properties)
    s3.put_object(Bucket="models", Key="empty/config.json", Body='{"model_type": "llama"}')
    assert deploy("--model-data=s3://models/lmi", model=None).error is None
    assert types(sagemaker)[0].endswith(("12xlarge", "48xlarge"))
    assert "REASONING_PARSER" not in variables(sagemaker)
    assert "has no weights" in deploy("--model-data=s3://models/empty", model=None).error
    archive = deploy("--model-data=s3://models/m.tar.gz", model=None, name="other")
    assert "Give --instance-type" in archive.error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-e SM_VLLM_API_KEY=my-own-key", "Remove SM_VLLM_API_KEY"),
        ("-e PORT=80", "Remove PORT"),
        ("--instance-type ml.p3.2xlarge", "ml.g5 or ml.g6"),
        ("--instance-type ml.p2.xlarge", "ml.g5 or ml.g6"),
        ("--min-instances -1", "--min-instances"),
        ("--min-instances 3 --max-instances 2", "--min-instances"),
        ("--max-instances 2 --target-concurrency 0", "--target-concurrency"),
        ("--adapter sql=s3://b/a.zip", ".tar.gz"),
        ("--image ghcr.io/me/llm-worker:1", "only from ECR"),
        ("--instance-type ml.m5.large", "has no NVIDIA GPU"),
        ("--instance-type ml.g5.xlarge,ml.g5.12xlarge", "same number of GPUs"),
        ("--subnet subnet-1", "both --subnet and --security-group"),
        ("--subnet sg-1", "begin with subnet-"),
        ("--tag team", "KEY=VALUE"),
        ("--adapter my_sql=s3://b/a.tar.gz", "hyphens"),
        ("--adapter a=s3://b/a.tar.gz --async s3://b", "--async cannot"),
        ("--adapter a=s3://b/a.tar.gz -e ALLOW_ADAPTER_ROUTES=0", "Remove ALLOW_ADAPTER_ROUTES"),
        ("--async /tmp", "s3://"),
    ],
)
@pytest.mark.parametrize("way", [deploy, script])
def test_nothing_is_created_from_bad_input(sagemaker, way, arguments, message):
    assert message in str(way(*arguments.split()).error)
    assert sagemaker.inventory() == NOTHING


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--instances 0", "at least 1"),
        ("--instance-type g5.xlarge", "boto3 knows no instance type"),
        ("--instance-type ml.m5.large --components", "must claim its GPUs"),
    ],
)
def test_bad_options_are_refused_before_aws_or_the_hub_is_asked(sagemaker, arguments, message):
    assert message in deploy(*arguments.split(), model="org/typo").error
    assert sagemaker.calls == []


def test_an_update_changes_neither_its_options_nor_its_requests(sagemaker):
    deploy("--components", "--max-instances=3")
    options = parsed("-e", "MODEL_NAME=org/8b")
    create.execute(options)
    assert options == parsed("-e", "MODEL_NAME=org/8b")

    sagemaker.items["Endpoint"]["chat"]["ProductionVariants"] = [{"CurrentInstanceCount": 3}]
    options = parsed("--components", "--max-instances=4")
    requests = api_requests.requests(options, {})
    built = copy.deepcopy(requests)
    create.deploy(options, requests, [])
    assert (variant(sagemaker)["InitialInstanceCount"], requests) == (3, built)


def test_the_released_keep_still_fills_in_a_namespace(sagemaker):
    deploy(*KINDS["components"], "--target-concurrency=5")
    options = parsed()
    keep(options, existing.find(options))
    assert options == parsed("--components", *KINDS["components"], "--target-concurrency=5")


def test_nothing_is_created_for_a_model_that_would_not_start(sagemaker):
    assert "was not found on the Hub" in deploy(model="org/typo").error
    assert "does not fit safely" in deploy("--instance-type=ml.g5.xlarge", model="org/70b").error
    assert sagemaker.inventory() == NOTHING


def test_values_arrive_as_they_were_typed(sagemaker, tmp_path):
    file = tmp_path / "env"
    file.write_bytes(
        'A="b" # note\r\n\r\nexport CUSTOM_CHAT_TEMPLATE="{{ x }} # A: "\r\n'.encode("utf-16")
    )
    assert script("--env-file", file, "--model-data=s3://b/m.tgz").error is None
    assert variables(sagemaker) == {
        "A": "b",
        "CUSTOM_CHAT_TEMPLATE": "{{ x }} # A: ",
        "HF_MODEL_ID": "org/model",
    }
    source = sagemaker.sent("CreateModel")[0]["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]
    assert source == {"S3Uri": "s3://b/m.tgz", "S3DataType": "S3Object", "CompressionType": "Gzip"}
    script("-e", "CHAT_TEMPLATE={{ x }} A: ")
    assert variables(sagemaker)["CHAT_TEMPLATE"] == "{{ x }} A: "
    for ending in (" ", " ### Answer:"):
        file.write_text(f"A=b\n\nCHAT_TEMPLATE={{{{ x }}}}{ending}\n")
        assert "Line 3 of" in script("--env-file", file).error


def test_the_script_adds_the_endpoints_name_where_a_wrong_name_is_an_error(sagemaker):
    script("-e", "LORA_MODULES=sql=org/sql")
    assert variables(sagemaker)["SERVED_MODEL_NAME"] == '["org/model", "chat"]'


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_shows_every_request_and_calls_nothing(sagemaker, kind):
    result = deploy(*KINDS[kind], "--dry-run", "-e", "VLLM_EXTRA_ARGS=--hf-token hf_inArguments")
    assert "hf_inArguments" not in result.all
    shown = json.loads(result.stdout)
    assert ("CreateInferenceComponent" in shown) == (kind == "components")
    assert ("PutMetricAlarm" in shown) == (kind != "real-time")
    assert {"CreateModel", "CreateEndpoint", "RegisterScalableTarget"} < shown.keys()
    assert sagemaker.calls == []


@pytest.mark.parametrize("kind", KINDS)
def test_deploy_invoke_logs_and_delete(sagemaker, kind):
    sagemaker.start_worker, sagemaker.refusals_at_zero = tiny_worker, 2
    boto3.client("s3").create_bucket(Bucket="answers")
    result = deploy(*KINDS[kind], request=True)
    assert result.error is None
    assert "token token" in result.stdout
    assert ("Scaling up" in result.stderr) == (kind == "components")
    assert run("invoke", "sagemaker", "chat", "Hi", "--max-tokens=2").stdout == " token token\n"
    streamed = run("invoke", "sagemaker", "chat", "Hi", "--max-tokens=2", "--stream")
    assert ("cannot stream" if kind == "async" else " token token\n") in streamed.all
    assert "max_n" in run("invoke", "sagemaker", "chat", '{"prompt": "a", "n": 999}').error.lower()
    assert "Contents" not in boto3.client("s3").list_objects_v2(Bucket="answers")
    assert "token token" in run_snippet(result.stdout)
    assert "Listening on" in run("logs", "sagemaker", "chat").stdout

    limits, policies, alarms = scale()
    scaled = (
        "inference-component/chat" if kind == "components" else "endpoint/chat/variant/AllTraffic"
    )
    assert limits == [(scaled, int(kind == "real-time"), 3)]
    if kind != "real-time":
        metric = "HasBacklogWithoutCapacity" if kind == "async" else "NoCapacityInvocationFailures"
        waking = [policies["wake-from-zero"]["PolicyARN"]]
        assert [(one["MetricName"], one["AlarmActions"]) for one in alarms] == [(metric, waking)]
    assert run("delete", "sagemaker", "chat").error is None
    assert (sagemaker.inventory(), scale()) == (NOTHING, ([], {}, []))


@pytest.mark.parametrize("kind", KINDS)
def test_an_update_keeps_the_kind_the_type_and_the_scale(sagemaker, kind):
    deploy(*KINDS[kind], "--target-concurrency=5", "--instance-type=ml.g6e.xlarge")
    before = scale()[0]
    for model in ("org/3b", "org/8b"):  # One previous version is kept, and no more.
        assert deploy(model=model).error is None
        kept = [2, 1, 1, 1] if kind == "components" else [2, 2, 1, 0]
        assert (scale()[0], sagemaker.inventory()) == (before, kept)
    policy = scale()[1]["concurrent-requests"]["TargetTrackingScalingPolicyConfiguration"]
    assert (policy["TargetValue"], types(sagemaker)[0]) == (5, "ml.g6e.xlarge")
    assert variables(sagemaker)["REASONING_PARSER"] == "auto"
    assert deploy("--min-instances=2", "--max-instances=6").error is None
    assert (scale()[0][0][1:], scale()[2]) == ((2, 6), [])
    other_kind = "--async=s3://b" if kind == "components" else "--components"
    assert "another kind" in deploy(other_kind).error


def test_a_redeploy_keeps_the_fleet_unless_a_count_is_given(sagemaker):
    script()
    fleet = sagemaker.items["Endpoint"]["chat"]
    fleet["ProductionVariants"] = [{"CurrentInstanceCount": 4}]
    script()
    assert fleet["ProductionVariants"] == [{"CurrentInstanceCount": 4}]
    script("--instances=2")
    assert fleet["ProductionVariants"] == [{"CurrentInstanceCount": 2}]
    deploy()
    assert "REASONING_PARSER" not in variables(sagemaker)  # It would change its callers' answers.


def test_autoscaling_outlives_a_change_of_type_that_fails_or_is_interrupted(
    sagemaker, aws, tmp_path
):
    script("--instances=2", "--max-instances=5")
    before = scale()[0]
    sagemaker.next_statuses = ["Updating", "RollingBack", "InService"]
    assert "still serves its previous version" in script("--instance-type=ml.g5.xlarge").error
    assert scale()[0] == before

    sagemaker.next_statuses = [*["Updating"] * 1000, "InService"]
    arguments = ["chat", *IMAGE_AND_ROLE, "--instance-type=ml.g5.xlarge", "--baked-model"]
    with Process(
        [*BASE_INSTALL, "deploy", "sagemaker", *arguments], aws | sagemaker.env
    ) as process:
        process.wait_for_log("Endpoint chat: Updating")
        process.popen.send_signal(signal.SIGINT)
        assert process.wait() == 1
        assert "Left in your account: model chat-" in process.log
    assert scale()[0] == []
    sagemaker.set_statuses("Endpoint", "chat", "Updating", "InService")
    assert script().error is None
    assert (scale()[0], sagemaker.inventory()) == (before, [1, 1, 1, 0])


def test_adapters_are_components_that_stay_until_they_are_deleted(sagemaker):
    assert deploy("--adapter=sql=s3://b/1.tar.gz", "--adapter=law=s3://b/2.tgz").error is None
    assert deploy("--adapter=sql=s3://b/3.tar.gz").error is None
    assert deploy().error is None
    assert variables(sagemaker)["ALLOW_ADAPTER_ROUTES"] == "1"
    parts = sagemaker.items["InferenceComponent"]
    assert parts["chat-sql"]["Specification"] == {
        "BaseInferenceComponentName": "chat",
        "Container": {"ArtifactUrl": "s3://b/3.tar.gz"},
    }
    assert "is taken" in deploy("--components", name="chat-law").error
    assert run("delete", "sagemaker", "chat", "--adapter=law").error is None
    assert list(parts) == ["chat", "chat-sql"]

    tags, parts["chat-sql"]["Tags"] = parts["chat-sql"]["Tags"], []
    assert "nothing was deleted" in run("delete", "sagemaker", "chat").error
    parts["chat-sql"]["Tags"] = tags
    del sagemaker.items["Endpoint"]["chat"]  # Components outlive their endpoint.
    sagemaker.set_statuses("InferenceComponent", "chat", "Updating", "Updating", "InService")
    assert run("delete", "sagemaker", "chat").error is None
    assert sagemaker.inventory() == NOTHING


def test_an_endpoint_that_was_made_otherwise_is_left_alone(sagemaker):
    deploy()
    for items in sagemaker.items.values():
        for item in items.values():
            item["Tags"] = []
    assert "did not make" in run("delete", "sagemaker", "chat").error
    assert "--take-over" in deploy().error
    assert deploy("--take-over").error is None
    assert run("delete", "sagemaker", "chat").error is None
    assert sagemaker.inventory() == [1, 1, 0, 0]


@pytest.mark.parametrize("status", ["Creating", "Updating", "SystemUpdating"])
def test_delete_waits_for_a_deployment_and_for_the_endpoint_to_go(sagemaker, status):
    script()
    sagemaker.set_statuses("Endpoint", "chat", status, status, status, "InService")
    assert run("delete.py", "chat").error is None
    assert sagemaker.inventory() == NOTHING


def test_maintenance_is_waited_through_and_a_failed_rollback_is_explained(sagemaker):
    sagemaker.next_statuses = ["Creating", "SystemUpdating", "InService"]
    assert script("--max-instances=2").error is None
    assert len(scale()[0]) == 1
    sagemaker.set_statuses("Endpoint", "chat", "SystemUpdating", "SystemUpdating", "InService")
    assert script().error is None
    sagemaker.next_statuses = ["Updating", "RollingBack", "UpdateRollbackFailed"]
    for _ in range(2):
        assert "both serving" in script().error


@pytest.mark.parametrize("kind", [[], ["--min-instances=0"]])
def test_a_failed_start_gives_the_workers_cause_without_waiting_for_sagemaker(sagemaker, kind):
    sagemaker.start_worker = worker
    result = deploy("--instance-type=ml.g5.xlarge", *kind, model="/nowhere")
    assert "The worker cannot start: /nowhere (MODEL_NAME) is not a folder" in result.error
    assert "endpoint chat (billed while it runs)" in result.stderr

    sagemaker.start_worker = None
    sagemaker.set_statuses("InferenceComponent" if kind else "Endpoint", "chat", "Failed")
    assert deploy(*kind).error is None  # The failed endpoint or component is replaced.
    assert sagemaker.inventory() == [1, 1, 1, len(kind)]


def test_a_start_that_failed_for_a_transient_reason_is_not_the_end(sagemaker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, _, log = run_command({"MODEL_NAME": "a/b", "PORT": taken.getsockname()[1]}, "serve")
    write_log(GROUP, "first", log.splitlines(), ahead=600)
    sagemaker.next_statuses = ["Creating", "Creating", "Creating", "InService"]
    result = script()
    assert result.error is None
    assert result.stderr.count("A start failed, and the next may succeed: Cannot listen") == 1


def test_a_missing_quota_is_named(sagemaker):
    sagemaker.refusals["CreateEndpoint"] = "ResourceLimitExceeded"
    result = deploy("--instance-type=ml.g5.xlarge")
    assert '"ml.g5.xlarge for endpoint usage" in Service Quotas' in result.error
    assert "endpoint chat (billed" not in result.stderr


@pytest.fixture
def failing_with_logs(sagemaker, monkeypatch):
    """A deployment that fails, and a `Stubber` for CloudWatch's answers."""
    sagemaker.next_statuses = ["Failed"]
    logs, client = boto3.client("logs"), boto3.client
    monkeypatch.setattr(
        boto3, "client", lambda name, **more: logs if name == "logs" else client(name, **more)
    )
    with Stubber(logs) as stubber:
        yield stubber


def test_the_log_is_read_past_empty_pages_from_the_new_instance(failing_with_logs):
    old = [{"logStreamName": f"old-{number}", "creationTime": 0} for number in range(5)]
    streams = [*old, {"logStreamName": "new", "creationTime": 2**50}]
    failing_with_logs.add_response("describe_log_streams", {"logStreams": streams})
    for token, messages in (("a", []), ("b", ["second"]), ("c", ["first"]), ("c", [])):
        events = [{"timestamp": 1, "message": message} for message in messages]
        failing_with_logs.add_response(
            "get_log_events", {"events": events, "nextBackwardToken": token}
        )
    failing_with_logs.add_client_error("describe_log_streams", "ResourceNotFoundException")
    assert "The last lines of new:\n  first\n  second\n" in script().stderr


@pytest.mark.parametrize("code", ["ResourceNotFoundException", "AccessDeniedException"])
def test_only_a_missing_log_is_called_missing(failing_with_logs, code):
    for _ in range(2):
        failing_with_logs.add_client_error("describe_log_streams", code)
    printed = script().stderr
    assert ("has no log" in printed, "AccessDenied" in printed) == (
        "Found" in code,
        "Access" in code,
    )
