"""What only SageMaker has of operating an endpoint: components, instance pools, VPCs and IAM."""

import fnmatch
import json
import re
import socket

import boto3
import botocore.client
import openai
import pytest
from botocore.exceptions import ClientError

from tests.deploy.test_sagemaker import types, variant
from tests.harness.commands import IMAGE_AND_ROLE, run
from tests.harness.processes import worker
from tests.harness.tiny_worker import tiny_worker

on_sagemaker = pytest.mark.parametrize("site", ["sagemaker"], indirect=True)
on_components = pytest.mark.parametrize("site", ["components"], indirect=True)
ADAPTERS = "--adapter=sql=s3://b/sql-1.tar.gz", "--adapter=law=s3://b/law/"


def adapters(site):
    parts = site.stand_in.items["InferenceComponent"].items()
    return {k: v["Specification"]["Container"]["ArtifactUrl"] for k, v in parts if k != "chat"}


@on_components
def test_a_changed_adapter_changes_only_its_component_and_can_be_rolled_back(site):
    site.deploy(*ADAPTERS)
    first, written = adapters(site), len(site.writes())
    site.asked.clear()
    assert site.deploy("--adapter=sql=s3://b/sql-2.tar.gz", "--adapter=new=s3://b/n/").error is None
    sent = [(call, given.get("InferenceComponentName")) for call, given in site.writes()[written:]]
    assert [one for one in sent if "Tags" not in one[0]] == [
        ("UpdateInferenceComponent", "chat-sql"),
        ("CreateInferenceComponent", "chat-new"),
    ]
    assert sorted(site.asked) == ["s3://b/law/", "s3://b/n/", "s3://b/sql-2.tar.gz", "the model"]
    second = adapters(site)
    assert "- adapter new" in site.run("rollback").stdout
    assert adapters(site) == first
    site.run("rollback")
    assert adapters(site) == second


@on_components
def test_a_base_on_which_an_unnamed_adapter_fails_is_undone(site):
    site.deploy(*ADAPTERS)
    before = site.env(), adapters(site)
    result = site.deploy("--adapter=sql=s3://b/sql-2.tar.gz", BROKEN="law")
    assert "The adapter chat-law does not answer" in result.error
    assert (site.env(), adapters(site)) == before


@on_components
def test_an_update_whose_end_could_not_be_awaited_is_undone(site, monkeypatch):
    site.deploy(*ADAPTERS)
    before, call = (site.env(), adapters(site)), botocore.client.BaseClient._make_api_call
    site.stand_in.next_statuses, faults = ["Updating"] * 5 + ["InService"], ["Throttling"]

    def throttled_once(client, operation, given):
        if site.stand_in.calls[-1][0] == "UpdateInferenceComponent" and faults:
            raise ClientError({"Error": {"Code": faults.pop()}}, operation)
        return call(client, operation, given)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", throttled_once)
    result = site.deploy("--adapter=sql=s3://b/sql-2.tar.gz", A=1)
    site.settle()
    assert "Throttling" in result.error and (site.env(), adapters(site)) == before


@on_components
def test_new_files_of_an_adapter_are_a_change(site):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="bucket")
    for content, applied in ((b"1", True), (b"1", False), (b"2", True)):
        s3.put_object(Bucket="bucket", Key="a/adapter_model.safetensors", Body=content)
        result = site.deploy("--json", "--adapter=a=s3://bucket/a")
        assert json.loads(result.stdout)["applied"] == applied


@on_components
def test_an_endpoint_of_an_earlier_release_gets_room_for_its_update(site):
    site.deploy("--no-pin", "--max-instances=1")
    variant(site.stand_in)["ManagedInstanceScaling"]["MaxInstanceCount"] = 1
    assert site.deploy("--no-pin").stdout == "Nothing to change.\n"
    assert site.run("update", "-e", "A=1").error is None
    assert (site.env()["A"], site.limit()) == ("1", 1)


@on_sagemaker
def test_a_type_on_which_the_worker_cannot_start_leaves_autoscaling_on(site, monkeypatch):
    """AWS refuses to turn autoscaling on until it has rolled the update back."""
    site.deploy(site.small, "--max-instances=4")
    site.stand_in.start_worker = worker
    endpoint, call = (
        site.stand_in.items["Endpoint"]["chat"],
        botocore.client.BaseClient._make_api_call,
    )

    def only_at_rest(client, operation, given):
        if operation == "RegisterScalableTarget" and endpoint["statuses"] != ["InService"]:
            raise ClientError({"Error": {"Code": "ValidationException"}}, operation)
        return call(client, operation, given)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", only_at_rest)
    result = site.deploy(site.large, MODEL_NAME="/nowhere")
    assert "The worker cannot start: /nowhere" in result.error
    assert (site.env()["MODEL_NAME"], site.limit()) == ("org/3b", 4)
    assert site.stand_in.inventory() == [1, 1, 1, 0]


@on_sagemaker
def test_a_passing_fault_is_known_as_one_at_any_log_level(site):
    site.deploy()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = {"SAGEMAKER_BIND_TO_PORT": taken.getsockname()[1]}
        site.stand_in.start_worker = lambda env, *words: tiny_worker(env | given, *words)
        result = site.run("update", "-e", "LOG_LEVEL=ERROR")
    assert "A start failed, and the next may succeed: Cannot listen" in result.stderr


@on_sagemaker
def test_a_type_without_capacity_or_quota_is_passed_over(site, price_list):
    price_list.hosting["us-east-1"]["ml.g6.xlarge"] = 0.9
    shown = json.loads(site.deploy("--dry-run").stdout)
    assert shown["usd_per_hour"] == 0.9
    site.stand_in.sold_out, site.stand_in.no_quota = {"ml.g6.xlarge"}, {"ml.g5.xlarge"}
    price_list.hosting["us-east-1"] |= {
        "ml.g6.xlarge": 1.4,
        "ml.g5.xlarge": 1.5,
        "ml.g6e.xlarge": 2.6,
    }
    assert "no quota for ml.g5.xlarge" in site.deploy().stderr
    assert types(site.stand_in) == ["ml.g6.xlarge", "ml.g6e.xlarge"]
    assert site.json("status")["usd_per_hour"] == 2.6
    assert site.stand_in.inventory() == [1, 1, 1, 0]
    result = site.deploy(site.small)
    assert "AWS has no ml.g6.xlarge free" in result.error and "--cuda" not in result.all


@on_sagemaker
@pytest.mark.parametrize(("count", "pinned"), [(15, 15), (20, 0)])
def test_many_adapters_are_pinned_as_far_as_a_variable_has_room(site, count, pinned):
    result = site.deploy(
        "--diff", "--json", LORA_MODULES=" ".join(f"a{n}=org/sql" for n in range(count))
    )
    assert len(json.loads(result.stdout)["commits"]) == 1 + pinned
    assert ("adapters are not pinned" in result.stderr) == (not pinned)


@on_sagemaker
def test_empty_variables_are_left_out_and_an_empty_switch_is_on(site):
    assert site.deploy(API_KEY="", MAX_MODEL_LEN="", SM_VLLM_ENFORCE_EAGER="").error is None
    assert site.env()["SM_VLLM_ENFORCE_EAGER"] == "true" and "API_KEY" not in site.env()


@pytest.mark.parametrize("site", ["sagemaker", "components"], indirect=True)
def test_a_vpc_a_key_and_tags_stay_until_they_are_removed(site):
    flags = "--subnet=subnet-1,subnet-2 --security-group=sg-1 --kms-key=alias/k --tag=team=ml"
    site.deploy(*flags.split(), "--tag=old=1")
    site.deploy(A=1)
    model, config = site.stand_in.serving("chat"), site.stand_in.sent("CreateEndpointConfig")[-1]
    vpc = {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
    assert (model["VpcConfig"], config["KmsKeyId"]) == (vpc, "alias/k")
    assert config.get("VpcConfig") == (vpc if "--min-instances=0" in site.required else None)
    assert {"Key": "team", "Value": "ml"} in model["Tags"]
    metrics = model["PrimaryContainer"]["ContainerMetricsConfig"]["MetricsEndpoints"]
    assert metrics == [{"MetricsEndpointPath": "/metrics"}]

    site.run("update", "--tag=old=", "--tag=team=ops")
    tags = site.stand_in.items["Endpoint"]["chat"]["Tags"]
    assert [one for one in tags if "llm-" not in one["Key"]] == [{"Key": "team", "Value": "ops"}]
    assert site.stand_in.serving("chat") is model
    site.run("update", "--subnet=none", "--kms-key=none")
    assert "VpcConfig" not in site.stand_in.serving("chat")
    assert "KmsKeyId" not in site.stand_in.sent("CreateEndpointConfig")[-1]


@on_components
def test_openais_client_calls_the_printed_url_with_the_printed_key(site, monkeypatch):
    url = re.search(r"OpenAI URL +(\S+)", site.deploy().stdout)[1]
    assert url == f"{site.stand_in.url}/endpoints/chat/inference-components/chat/openai/v1"

    def ask():
        key = site.run("status", "--api-key").stdout.strip()
        with openai.OpenAI(base_url=url, api_key=key) as client:
            return client.chat.completions.create(model="", messages=[]).choices[0].text

    assert ask() == "Paris"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(openai.PermissionDeniedError):
        ask()


@on_components
def test_the_printed_policy_allows_every_call_on_the_resource_that_it_names(site, monkeypatch):
    policies = json.loads(site.deploy(*ADAPTERS, "--iam-policies").stdout)
    assert site.stand_in.calls == []
    made, call = set(), botocore.client.BaseClient._make_api_call
    kinds = {"InferenceComponent": "inference-component", "Endpoint": "endpoint"}
    kinds |= {"EndpointConfig": "endpoint-config", "Model": "model"}

    def record(client, operation, given):
        named = [
            f"{kinds[kind]}/{given[f'{kind}Name']}" for kind in kinds if f"{kind}Name" in given
        ]
        arns = [f"arn:aws:sagemaker:us-east-1:123456789012:{one}" for one in named]
        service = client.meta.service_model.signing_name.replace("monitoring", "cloudwatch")
        action = {"HeadObject": "GetObject", "ListObjectsV2": "ListBucket"}.get(
            operation, operation
        )
        made.update((f"{service}:{action}", arn) for arn in arns or [None])
        return call(client, operation, given)

    def allows(policy, action, arn):
        statements = [one for one in policies[policy]["Statement"] if action in one["Action"]]
        patterns = [pattern for one in statements for pattern in one["Resource"]]
        return any(not arn or fnmatch.fnmatchcase(arn, pattern) for pattern in patterns)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", record)
    site.deploy(*ADAPTERS)
    for words in (["update", "-eA=1", "--max-instances=3"], ["rollback"], ["logs"], ["delete"]):
        assert run("status", "sagemaker").error is site.run(*words).error is None
    assert [one for one in made if not allows("deployer", *one)] == []
    called = [arn for action, arn in made if action == "sagemaker:InvokeEndpoint"]
    assert len(called) == 4 and all(allows("caller", "sagemaker:InvokeEndpoint", x) for x in called)
    assert not allows("deployer", "sagemaker:DeleteEndpoint", called[0].replace("chat", "other"))

    flags = "--async=s3://answers/chat", "--iam-policies"
    policies = json.loads(run("deploy", "sagemaker", "chat", *IMAGE_AND_ROLE, *flags).stdout)
    assert allows("role", "s3:AbortMultipartUpload", "arn:aws:s3:::answers/chat/output/1.out")
    assert allows(
        "role", "ecr:BatchGetImage", "arn:aws:ecr:us-east-1:123456789012:repository/llm-worker"
    )
