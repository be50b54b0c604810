"""A deployment whose calls fail, come late or are cut off, and two deployments that overlap.

The suite tries a seeded sample. `make fuzz` gives every fault to each call that writes, and one to
each call that reads.
"""

import copy
import random

import boto3
import pytest

from tests.deploy.calls import FAULTS, Calls
from tests.deploy.sites import ALL
from tests.harness.commands import run
from tests.harness.properties import LONGER

pytestmark = [pytest.mark.parametrize("site", ALL, indirect=True), pytest.mark.timeout(3600)]
IS_THOROUGH = LONGER > 1
READS = ("GET", "List", "Describe", "Get", "Head", "Filter")


@pytest.fixture
def calls(site, monkeypatch):
    return Calls(monkeypatch)


def arguments(site, version, *flags):
    """Each version has a secret of its own. The model's check, which calls no platform, is off."""
    if site.platform == "runpod":
        flags += ("--new-volume=EU-RO-1",)
    elif "--min-instances=0" in site.required:
        flags += (f"--adapter=sql=s3://b/{version}.tar.gz",)
    env = {"VERSION": version, "HF_TOKEN": f"hf_token_of_{version}"}
    return site.arguments("--skip-model-check", *flags, **env)[2 + len(site.required) :]


def served(site):
    """Return the version that the endpoint has, which must have its own secret."""
    env = site.env()
    assert env["HF_TOKEN"] == f"hf_token_of_{env['VERSION']}"
    return env["VERSION"]


def adapter(site):
    found = site.platform == "sagemaker" and site.stand_in.items["InferenceComponent"]
    return found and found["chat-sql"]["Specification"]["Container"]["ArtifactUrl"][7:-7]


def snapshot(site):
    """Return a function that puts the account back as it is now."""
    saved, limit = copy.deepcopy(site.state()), site.platform == "sagemaker" and site.limit()
    if limit:
        scaling, ours = boto3.client("application-autoscaling"), {"ServiceNamespace": "sagemaker"}
        (target,) = scaling.describe_scalable_targets(**ours)["ScalableTargets"]
        keys = ("ServiceNamespace", "ResourceId", "ScalableDimension", "MinCapacity", "MaxCapacity")

    def restore():
        for items, before in zip(site.state(), copy.deepcopy(saved), strict=True):
            items.clear()
            items.update(before)
        if limit:
            scaling.register_scalable_target(**{key: target[key] for key in keys})

    return restore


def faults(calls, deploy):
    """Pair the calls of a deployment with faults, as (number, name, fault)."""
    with calls.with_fault() as names:
        assert deploy().error is None
    rng, numbered = random.Random(0), list(enumerate(names))
    writes = [call for call in numbered if not call[1].startswith(READS)]
    if not IS_THOROUGH:
        return [
            (*call, rng.choice(FAULTS)) for call in rng.sample(writes, 4) + rng.sample(numbered, 1)
        ]
    reads = [(*call, rng.choice(FAULTS)) for call in numbered if call not in writes]
    return [(*call, fault) for call in writes for fault in FAULTS] + reads


def test_an_update_ends_on_the_old_version_or_the_new_with_its_scaling(site, calls):
    for version in ("older", "old"):
        assert site.deploy(*arguments(site, version, site.small, f"{site.most}=4")).error is None
    restore, update = snapshot(site), arguments(site, "new", site.large)
    for case in faults(calls, lambda: site.deploy(*update)):
        restore()
        result = None
        with calls.with_fault(case[0], case[2]):
            result = site.deploy(*update)
        site.settle()
        assert served(site) in ("old", "new"), case
        if result and not result.error:
            assert (served(site), site.limit()) == ("new", 4), case
        elif result and case[2] in ("refused", "failed", "lost"):
            assert site.limit() == 4 and adapter(site) in (False, {}, served(site)), case
        else:  # Nothing can restore paused autoscaling for a command that is no longer running.
            assert site.limit() == 4 or "Autoscaling is paused" in site.run("status").stdout, case
        assert site.deploy(*update).error is None, case
        assert (served(site), site.limit(), adapter(site) or "new") == ("new", 4, "new"), case
        assert site.run("rollback", "--skip-request").error is None, case
        assert (served(site), site.limit(), adapter(site) or "old") == ("old", 4, "old"), case


def test_a_first_deployment_lists_all_that_is_billed_and_makes_nothing_twice(site, calls):
    create = arguments(site, "new", site.small, f"{site.most}=4")
    for case in faults(calls, lambda: site.deploy(*create)):
        assert site.run("delete").error is None
        assert not any(site.state()), case
        result = None
        with calls.with_fault(case[0], case[2]):
            result = site.deploy(*create)
        site.settle()
        billed = site.billed()
        assert len(billed) == len({*billed}), case
        listed = result.stderr.partition("Left in")[2] if result else None
        if listed is None:  # It was killed.
            listed = run("status", site.platform).stdout
            billed = [what.split()[1] for what in billed]
        assert [what for what in billed if what not in listed] == [], case
        assert site.deploy(*create).error is None, case
        assert (served(site), site.limit()) == ("new", 4), case


@pytest.mark.parametrize("exists", [True, False])
def test_of_two_overlapping_deployments_one_stays_whole(site, calls, exists):
    for version in ("older", "old") * exists:
        site.deploy(*arguments(site, version, site.small, f"{site.most}=4"))
    restore = snapshot(site)
    for seed in range(40 if IS_THOROUGH else 3):
        restore()
        flags = {"a": site.small, "b": site.large}
        lines = [arguments(site, version, one, f"{site.most}=4") for version, one in flags.items()]
        start = [site.platform, "chat", *site.required]
        errors = calls.overlap(random.Random(seed), *(start + line for line in lines))
        site.settle()
        case, version = (seed, errors), served(site)
        succeeded = [name for name, error in zip(flags, errors, strict=True) if not error]
        assert version in (succeeded or ["old"]), case
        assert site.limit() == 4 and len(site.billed()) == len({*site.billed()}), case
        assert adapter(site) in (False, {}, version), case
        if exists and succeeded:
            assert site.run("rollback").error is None, case
            assert served(site) in {"old", *flags} - {version}, case
        elif not exists:
            assert site.run("delete").error is None and not any(site.state()), case
