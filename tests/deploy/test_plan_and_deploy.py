"""`plan` asks the platforms for prices, and marks the hardware that `deploy` then takes."""

import json

import pytest

from tests.harness.commands import IMAGE_AND_ROLE, run

pytestmark = pytest.mark.usefixtures("hub")


def planned(platform, *arguments):
    """The chosen option, and then its fallbacks."""
    options = json.loads(run("plan", *arguments, "--json").stdout)["options"]
    marked = [o for o in options if o["platform"] == platform and (o["chosen"] or o["fallback"])]
    return sorted(marked, key=lambda one: (not one["chosen"], one["rank"]))


@pytest.mark.parametrize(
    ("model", "load", "sold_out"),
    [("8b", [], []), ("8b", [], ["AMPERE_24"]), ("8b", ["--concurrency=64"], []), ("70b", [], [])],
)
def test_on_runpod(runpod, model, load, sold_out):
    runpod.sold_out.update(sold_out)
    marked = planned("runpod", f"org/{model}", *load)
    given = "--image=i:1", f"--env=MODEL_NAME=org/{model}", "--skip-request"
    assert run("deploy", "runpod", "chat", *given, *load).error is None
    gpu = runpod.named("chat")["gpu"]
    assert list(dict.fromkeys(option["pool"] for option in marked)) == gpu["pools"]
    assert (marked[0]["count"], marked[0]["price_date"]) == (gpu["count"], "live")
    assert marked[0]["pool"] not in sold_out


def test_on_sagemaker_from_a_file(sagemaker, tmp_path):
    keys = {"platform": "sagemaker", "name": "chat", "concurrency": 64}
    (file := tmp_path / "e.yaml").write_text(json.dumps(keys | {"env": {"MODEL_NAME": "org/8b"}}))
    marked = planned("sagemaker", "-f", file)
    assert run("deploy", "-f", file, *IMAGE_AND_ROLE, "--skip-request").error is None
    (variant,) = sagemaker.sent("CreateEndpointConfig")[-1]["ProductionVariants"]
    types = [pool["InstanceType"] for pool in variant.get("InstancePools", [variant])]
    assert [option["instance_type"] for option in marked] == types
    assert types[0] == "ml.g6e.xlarge"


def test_sagemakers_prices_are_those_of_the_region(price_list):
    price_list.hosting["eu-west-1"] = dict.fromkeys(price_list.hosting["us-east-1"], 50)
    price_list.hosting["eu-west-1"] |= {"ml.g6e.xlarge": 3, "ml.p5.4xlarge": 5}
    marked = planned("sagemaker", "org/8b", "--region=eu-west-1")
    assert [(one["instance_type"], one["usd_per_hour"]) for one in marked] == [
        ("ml.g6e.xlarge", 3),
        ("ml.p5.4xlarge", 5),
    ]


def test_a_platform_that_does_not_answer_leaves_the_dated_prices(runpod, price_list):
    price_list.denied = True
    runpod.faults.append(("GET", "/v2/catalog/gpus", 503, False))
    result = run("plan", "org/8b")
    assert result.error is None and "today's prices" not in result.stdout
    assert "pricing:GetProducts" in result.stderr and "503" in result.stderr
    assert len(runpod.requests) == 1
