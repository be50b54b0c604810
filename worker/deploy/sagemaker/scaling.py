"""Autoscaling: by load, and from zero, where there is no load to measure and an alarm wakes it."""

import argparse
from typing import Any, NamedTuple

from worker import terminal
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import Json

_BY_LOAD = "concurrent-requests"
_FROM_ZERO = "wake-from-zero"
_TARGET_CONCURRENCY = 32
_PAUSED = "llm-worker-paused-scaling"  # The endpoint's tag that holds the scale meanwhile.


class Scale(NamedTuple):
    least: int
    most: int
    concurrency: float


def target(options: argparse.Namespace) -> dict[str, str]:
    if deploy_options.uses_components(options):
        return _component_target(options.name)
    return resources.scaling_target(options.name)


def _component_target(name: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"inference-component/{name}",
        "ScalableDimension": "sagemaker:inference-component:DesiredCopyCount",
    }


def _alarm_name(name: str) -> str:
    return f"llm-worker-{name}-{_FROM_ZERO}"


def requests(options: argparse.Namespace) -> dict[str, Any]:
    if not (limits := deploy_options.limits(options)):
        return {}
    scaled, (least, most) = target(options), limits
    about = {"Namespace": "AWS/SageMaker", "Statistic": "Average"}
    about_endpoint: Json = about | {"Dimensions": [{"Name": "EndpointName", "Value": options.name}]}
    waking = about_endpoint | {"MetricName": "HasBacklogWithoutCapacity"}
    metric = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
    if deploy_options.uses_components(options):
        metric = "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution"
        waking |= {
            "MetricName": "NoCapacityInvocationFailures",
            "Statistic": "Maximum",
            "Dimensions": [{"Name": "InferenceComponentName", "Value": options.name}],
        }
    load: Json = {"PredefinedMetricSpecification": {"PredefinedMetricType": metric}}
    if options.async_folder:
        backlog = about_endpoint | {"MetricName": "ApproximateBacklogSizePerInstance"}
        load = {"CustomizedMetricSpecification": backlog}
    by_load = {
        "PolicyName": _BY_LOAD,
        "PolicyType": "TargetTrackingScaling",
        "TargetTrackingScalingPolicyConfiguration": {
            "TargetValue": options.target_concurrency or _TARGET_CONCURRENCY,
            **load,
            "ScaleOutCooldown": 60,
            "ScaleInCooldown": 600,
        },
    }
    calls: dict[str, Any] = {
        "RegisterScalableTarget": {**scaled, "MinCapacity": least, "MaxCapacity": most},
        "PutScalingPolicy": [scaled | by_load],
    }
    if least == 0:
        step = {
            "AdjustmentType": "ChangeInCapacity",
            "MetricAggregationType": waking["Statistic"],
            "Cooldown": 300,
            "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
        }
        from_zero = {"PolicyName": _FROM_ZERO, "PolicyType": "StepScaling"}
        calls["PutScalingPolicy"] += [
            {**scaled, **from_zero, "StepScalingPolicyConfiguration": step}
        ]
        calls["PutMetricAlarm"] = waking | {
            "AlarmName": _alarm_name(options.name),
            "AlarmActions": [f"ARN_OF_THE_POLICY_{_FROM_ZERO}"],
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "TreatMissingData": "notBreaching",
        }
    return calls


def present(options: argparse.Namespace, endpoint: Json) -> Scale | None:
    """The endpoint's scale, also if an update that was interrupted has paused it."""
    scaled = target(options)
    found = _client(options).describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[scaled["ResourceId"]]
    )["ScalableTargets"]
    if not found:
        return _paused(options, endpoint)
    ours = _policies(options).get(_BY_LOAD, {}).get("TargetTrackingScalingPolicyConfiguration", {})
    concurrency = ours.get("TargetValue", _TARGET_CONCURRENCY)
    return Scale(found[0]["MinCapacity"], found[0]["MaxCapacity"], concurrency)


def _paused(options: argparse.Namespace, endpoint: Json) -> Scale | None:
    tags = resources.client("sagemaker", options).list_tags(ResourceArn=endpoint["EndpointArn"])
    for tag in tags["Tags"]:
        if tag["Key"] == _PAUSED:
            least, most, concurrency = tag["Value"].split()
            return Scale(int(least), int(most), float(concurrency))
    return None


def require_only_ours(options: argparse.Namespace) -> None:
    if others := sorted(_policies(options).keys() - {_BY_LOAD, _FROM_ZERO}):
        raise DeployError(
            f"Another instance type would delete your scaling policies {', '.join(others)}. Remove "
            "them, or keep the type with --instance-type."
        )


def pause(options: argparse.Namespace, endpoint: Json) -> None:
    """SageMaker will not change the instance type of a variant that is being scaled."""
    if scale := present(options, endpoint):
        tag = {"Key": _PAUSED, "Value": " ".join(map(str, scale))}
        sagemaker = resources.client("sagemaker", options)
        sagemaker.add_tags(ResourceArn=endpoint["EndpointArn"], Tags=[tag])
        resources.stop_autoscaling(_client(options), options.name)
        terminal.say("Autoscaling is off until this update ends, or else until the next deploy.")


def apply(options: argparse.Namespace, endpoint: Json | None = None) -> None:
    if not (calls := requests(options)):
        return
    autoscaling = _client(options)
    autoscaling.register_scalable_target(**calls["RegisterScalableTarget"])
    before = _policies(options)
    by_load, *from_zero = calls["PutScalingPolicy"]
    if before.keys() <= {_BY_LOAD, _FROM_ZERO} or _BY_LOAD in before:  # Else the user's own do it.
        autoscaling.put_scaling_policy(**by_load)
    if from_zero:
        action = {"AlarmActions": [autoscaling.put_scaling_policy(**from_zero[0])["PolicyARN"]]}
        resources.client("cloudwatch", options).put_metric_alarm(**calls["PutMetricAlarm"] | action)
    elif _FROM_ZERO in before:
        delete_alarm(options)
        autoscaling.delete_scaling_policy(**target(options), PolicyName=_FROM_ZERO)
    if endpoint and _paused(options, endpoint):
        sagemaker = resources.client("sagemaker", options)
        sagemaker.delete_tags(ResourceArn=endpoint["EndpointArn"], TagKeys=[_PAUSED])


def remove(options: argparse.Namespace, *, of_component: bool) -> None:
    scaled = _component_target(options.name) if of_component else None
    if resources.stop_autoscaling(_client(options), options.name, scaled):
        terminal.say("Deleted its autoscaling.")


def delete_alarm(options: argparse.Namespace) -> None:
    cloudwatch, names = resources.client("cloudwatch", options), [_alarm_name(options.name)]
    if cloudwatch.describe_alarms(AlarmNames=names)["MetricAlarms"]:
        cloudwatch.delete_alarms(AlarmNames=names)
        terminal.say(f"Deleted alarm {names[0]}.")


def _policies(options: argparse.Namespace) -> dict[str, Json]:
    found = _client(options).describe_scaling_policies(**target(options))["ScalingPolicies"]
    return {policy["PolicyName"]: policy for policy in found}


def _client(options: argparse.Namespace) -> Any:
    return resources.client("application-autoscaling", options)
