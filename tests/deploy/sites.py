"""The endpoint `chat` on either stand-in, behind one interface.

The stand-in answers at once. A model whose variable BROKEN is `all` fails every request; any other
value fails the requests to the adapters that have that value in their name.
"""

import json

import boto3

from tests.harness.commands import IMAGE_AND_ROLE, run

ALL = ("runpod", "sagemaker", "components")


class _Site:
    def __init__(self, stand_in):
        self.stand_in, self.asked = stand_in, []
        stand_in.answer = self._answer

    def _answer(self, env, body):
        self.asked.append(model := body.get("model", "the model"))
        is_broken = env.get("BROKEN") == "all" or env.get("BROKEN", "\0") in model
        lacks_secret = any("RUNPOD_SECRET" in value for value in env.values())
        return None if is_broken or lacks_secret else {"choices": [{"text": "Paris"}]}

    def arguments(self, *flags, **env):
        env = {"MODEL_NAME": "org/3b"} | env
        variables = [f"--env={name}={value}" for name, value in env.items() if value is not None]
        return [self.platform, "chat", *self.required, *variables, *flags]

    def deploy(self, *flags, **env):
        return run("deploy", *self.arguments(*flags, **env))

    def run(self, command, *flags):
        return run(command, self.platform, "chat", *flags)

    def settle(self):
        """Let the platform finish what it has been sent."""

    def json(self, command, *flags):
        result = self.run(command, *flags, "--json")
        assert result.error is None, result.all
        return json.loads(result.stdout)


class OnRunPod(_Site):
    platform, required, most = "runpod", ["--image=me/llm-worker:1"], "--max-workers"
    small, large = "--gpu=L4", "--gpu=H100"

    def env(self):
        return self.stand_in.variables(self.stand_in.named("chat")["id"])

    def limit(self):
        return self.stand_in.named("chat")["workers"]["max"]

    def writes(self):
        return [request for request in self.stand_in.requests if request[0] != "GET"]

    def billed(self):
        kinds = {"endpoint": self.stand_in.endpoints, "volume": self.stand_in.networkVolumes}
        return [f"{kind} {one['name']}" for kind, items in kinds.items() for one in items.values()]

    def state(self):
        return self.stand_in.endpoints, self.stand_in.secrets, self.stand_in.networkVolumes


class OnSageMaker(_Site):
    platform, most = "sagemaker", "--max-instances"
    small = "--instance-type=ml.g6.xlarge"

    def __init__(self, stand_in, components):
        super().__init__(stand_in)
        self.required = [*IMAGE_AND_ROLE, *["--min-instances=0"] * components]
        # Components cannot move to another type.
        self.large = self.small if components else "--instance-type=ml.g6e.xlarge"

    def settle(self):
        for kind in ("Endpoint", "InferenceComponent"):
            for name, item in list(self.stand_in.items[kind].items()):
                item["statuses"] = item["statuses"][-1:]
                item.update(item.pop("change", {}))
                if item["statuses"] == [None]:
                    del self.stand_in.items[kind][name]

    def env(self):
        return self.stand_in.serving("chat")["PrimaryContainer"]["Environment"]

    def limit(self):
        """The most instances, if autoscaling is on and has its policy."""
        scaling, ours = boto3.client("application-autoscaling"), {"ServiceNamespace": "sagemaker"}
        targets = scaling.describe_scalable_targets(**ours)["ScalableTargets"]
        has_policy = scaling.describe_scaling_policies(**ours)["ScalingPolicies"]
        return targets[0]["MaxCapacity"] if targets and has_policy else None

    def writes(self):
        return [call for call in self.stand_in.calls if not call[0].startswith(("List", "Descr"))]

    def billed(self):
        return [f"endpoint {name}" for name in self.stand_in.items["Endpoint"]]

    def state(self):
        return tuple(self.stand_in.items.values())
