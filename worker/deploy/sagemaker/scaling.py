"""Set up, pause and remove an endpoint's autoscaling.

One policy scales by load. At zero instances there is no load to measure, so a CloudWatch alarm
triggers a second policy, which starts the first instance.
"""

from typing import Any, NamedTuple

from worker import terminal
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker import resources
from worker.deploy.sagemaker.resources import Json
from worker.deploy.sagemaker.spec import Options

_BY_LOAD = "concurrent-requests"
_FROM_ZERO = "wake-from-zero"
_TARGET_CONCURRENCY = 32
# While autoscaling is paused, this tag on the endpoint holds the `Scale` to restore.
_PAUSED_TAG = "llm-worker-paused-scaling"


class Scale(NamedTuple):
    """The minimum and maximum number of instances, and the target of requests per instance."""

    least: int
    most: int
    concurrency: float


def target(options: Options) -> dict[str, str]:
    """Identify what is scaled: the copies of the model's component, or else the instances."""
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


def requests(options: Options) -> dict[str, Any]:
    """Return the parameters of the autoscaling calls by operation. Empty for no autoscaling."""
    if not (limits := deploy_options.limits(options)):
        return {}
    scaled, (least, most) = target(options), limits
    endpoint_metric: Json = {
        "Namespace": "AWS/SageMaker",
        "Statistic": "Average",
        "Dimensions": [{"Name": "EndpointName", "Value": options.name}],
    }
    alarm = endpoint_metric | {"MetricName": "HasBacklogWithoutCapacity"}
    metric = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
    if deploy_options.uses_components(options):
        metric = "SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution"
        alarm |= {
            "MetricName": "NoCapacityInvocationFailures",
            "Statistic": "Maximum",
            "Dimensions": [{"Name": "InferenceComponentName", "Value": options.name}],
        }
    load: Json = {"PredefinedMetricSpecification": {"PredefinedMetricType": metric}}
    if options.async_folder:
        backlog = endpoint_metric | {"MetricName": "ApproximateBacklogSizePerInstance"}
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
            "MetricAggregationType": alarm["Statistic"],
            "Cooldown": 300,
            "StepAdjustments": [{"MetricIntervalLowerBound": 0, "ScalingAdjustment": 1}],
        }
        from_zero = scaled | {"PolicyName": _FROM_ZERO, "PolicyType": "StepScaling"}
        calls["PutScalingPolicy"].append({**from_zero, "StepScalingPolicyConfiguration": step})
        calls["PutMetricAlarm"] = alarm | {
            "AlarmName": _alarm_name(options.name),
            "AlarmActions": [f"ARN_OF_THE_POLICY_{_FROM_ZERO}"],  # `apply` sends the real ARN.
            "Period": 60,
            "EvaluationPeriods": 1,
            "Threshold": 1,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "TreatMissingData": "notBreaching",
        }
    return calls


def current_scale(options: Options, endpoint: Json) -> Scale | None:
    """Return the endpoint's autoscaling, even if an interrupted update has left it paused."""
    # An overlapping update may pause or resume between two reads, so the tag is read around them.
    paused = paused_scale(options, endpoint)
    found = _client(options).describe_scalable_targets(
        ServiceNamespace="sagemaker", ResourceIds=[target(options)["ResourceId"]]
    )["ScalableTargets"]
    if not found:
        return paused or paused_scale(options, endpoint)
    ours = _policies(options).get(_BY_LOAD, {}).get("TargetTrackingScalingPolicyConfiguration", {})
    concurrency = ours.get("TargetValue", paused.concurrency if paused else _TARGET_CONCURRENCY)
    return Scale(found[0]["MinCapacity"], found[0]["MaxCapacity"], concurrency)


def paused_scale(options: Options, endpoint: Json) -> Scale | None:
    """Return the autoscaling that `pause` has turned off and nothing has restored yet."""
    tags = resources.tags_of(resources.client("sagemaker", options), endpoint["EndpointArn"])
    if _PAUSED_TAG not in tags:
        return None
    least, most, concurrency = tags[_PAUSED_TAG].split()
    return Scale(int(least), int(most), float(concurrency))


def wanted_scale(options: Options) -> Scale | None:
    limits = deploy_options.limits(options)
    return limits and Scale(*limits, options.target_concurrency or _TARGET_CONCURRENCY)


def require_only_ours(options: Options) -> None:
    """Raise if the endpoint has scaling policies of the user's own, which `pause` would delete."""
    if others := sorted(_policies(options).keys() - {_BY_LOAD, _FROM_ZERO}):
        raise DeployError(
            f"Another instance type would delete your scaling policies {', '.join(others)}. Remove "
            "them, or keep the type with --instance-type."
        )


def pause(options: Options, endpoint: Json) -> None:
    """Turn autoscaling off, and save its settings in a tag on the endpoint.

    SageMaker refuses to change the instance type of a variant while autoscaling is on.
    """
    if scale := current_scale(options, endpoint):
        tag = {"Key": _PAUSED_TAG, "Value": " ".join(map(str, scale))}
        sagemaker = resources.client("sagemaker", options)
        sagemaker.add_tags(ResourceArn=endpoint["EndpointArn"], Tags=[tag])
        resources.stop_autoscaling(_client(options), options.name)
        terminal.say("Autoscaling is off until this update ends, or else until the next deploy.")


def apply(options: Options, endpoint: Json | None = None) -> None:
    """Set up the autoscaling that the options ask for, and remove the tag that `pause` set."""
    if not (calls := requests(options)):
        return
    autoscaling = _client(options)
    autoscaling.register_scalable_target(**calls["RegisterScalableTarget"])
    before = _policies(options)
    by_load, *from_zero = calls["PutScalingPolicy"]
    # Do not add our load policy if the user has replaced it with policies of their own.
    if before.keys() <= {_BY_LOAD, _FROM_ZERO} or _BY_LOAD in before:
        autoscaling.put_scaling_policy(**by_load)
    if from_zero:
        action = {"AlarmActions": [autoscaling.put_scaling_policy(**from_zero[0])["PolicyARN"]]}
        resources.client("cloudwatch", options).put_metric_alarm(**calls["PutMetricAlarm"] | action)
    elif _FROM_ZERO in before:
        delete_alarm(options)
        autoscaling.delete_scaling_policy(**target(options), PolicyName=_FROM_ZERO)
    if endpoint and paused_scale(options, endpoint):
        sagemaker = resources.client("sagemaker", options)
        sagemaker.delete_tags(ResourceArn=endpoint["EndpointArn"], TagKeys=[_PAUSED_TAG])


def remove(options: Options, *, of_component: bool) -> None:
    """Delete the autoscaling of the model's component, or else that of the endpoint's variant."""
    scaled = _component_target(options.name) if of_component else None
    if resources.stop_autoscaling(_client(options), options.name, scaled):
        terminal.say("Deleted its autoscaling.")


def delete_alarm(options: Options) -> None:
    cloudwatch, names = resources.client("cloudwatch", options), [_alarm_name(options.name)]
    if cloudwatch.describe_alarms(AlarmNames=names)["MetricAlarms"]:
        cloudwatch.delete_alarms(AlarmNames=names)
        terminal.say(f"Deleted alarm {names[0]}.")


def _policies(options: Options) -> dict[str, Json]:
    found = _client(options).describe_scaling_policies(**target(options))["ScalingPolicies"]
    return {policy["PolicyName"]: policy for policy in found}


def _client(options: Options) -> Any:
    return resources.client("application-autoscaling", options)
