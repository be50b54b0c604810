"""Send the requests that create or update an endpoint, try the result, and undo a failure.

SageMaker has no locks. So each step that could harm an overlapping deployment first reads the
endpoint again, and touches only what this deployment made or found there.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from worker import terminal
from worker.deploy import trial
from worker.deploy.command import DeployError
from worker.deploy.sagemaker import (
    api_requests,
    components,
    delete,
    existing,
    hosting,
    invoke,
    logs,
    programs,
    resources,
    scaling,
    versions,
)
from worker.deploy.sagemaker import options as deploy_options
from worker.deploy.sagemaker.difference import Plan
from worker.deploy.sagemaker.existing import ExistingEndpoint
from worker.deploy.sagemaker.hosting import RolloutFailed
from worker.deploy.sagemaker.hosting import wait as wait
from worker.deploy.sagemaker.spec import Options
from worker.deploy.sagemaker.versions import PENDING, PREVIOUS, Version
from worker.deploy.worker_log import FailedStart

_FAILURES = (DeployError, *resources.ERRORS)
_KINDS = {"Model": "model", "EndpointConfig": "endpoint config"}


def deploy(options: Options, requests: dict[str, Any], left: list[str]) -> None:
    """Create or update the endpoint from the result of `api_requests.build`, and wait for it.

    Each resource that then exists in the account is appended to `left`, even if a later step fails.
    """
    spec = deploy_options.to_spec(options)
    Rollout(Plan(spec, requests, existing.find(spec)), left).run(tries=False)


class Rollout:
    def __init__(self, plan: Plan, left: list[str], *, replays: bool = False) -> None:
        self._replays = replays  # Whether to replay training records on the new version.
        self._plan, self._left, self._spec, self._name = plan, left, plan.spec, plan.spec.name
        self._sagemaker = resources.client("sagemaker", plan.spec)
        self._keeps_versions = programs.of(plan.spec).keeps_versions
        self._before = before = None if not plan.before or plan.before.has_failed else plan.before
        self._components = plan.requests.get("CreateInferenceComponent", [])
        self._scale = before and scaling.current_scale(plan.spec, before.endpoint)
        self._has_sent = self._has_touched_scaling = False
        self._overwritten: dict[str, str | None] = {}  # Each adapter just before it was sent.

        places = {
            one["InferenceComponentName"]: components.artifact(one) for one in self._components
        }
        places.pop(self._name, None)
        places |= dict.fromkeys(plan.removed_adapters)
        self._old = old = versions.live(before, list(places))
        # If an earlier deployment never got an answer, go back to the version before that one.
        self._untried = before and versions.untried_since(before)
        if before and self._untried:
            self._old = self._untried._replace(adapters=old.adapters | self._untried.adapters)
            places = versions.live(before, list(self._untried.adapters)).adapters | places
        model = plan.requests.get("CreateModel", {}).get("ModelName", old.model)
        self._config = hosting.config_to_send(plan.requests.get("CreateEndpointConfig"), before)
        config = self._config["EndpointConfigName"] if self._config else None
        config = config or (before.endpoint["EndpointConfigName"] if before else None)
        self._new = Version(model, config, plan.spec.startup_timeout, places)

    def run(self, *, tries: bool) -> trial.Tried | None:
        """Carry out the plan. Returns the new version's answers, if it `tries` that version."""
        self._check()
        retired = self._versions_so_far()
        if self._plan.before and not self._before:  # A failed endpoint can only be deleted.
            delete.delete_endpoint(self._sagemaker, self._name)
        began = time.time()
        watch = logs.watcher(self._spec, began)
        tried = None
        try:
            self._send(watch)
            if tries and (self._plan.is_new_version or self._untried):
                tried = self._try_new_version()
            now = self._read()
            if not now or not self._has_new_model_and_config(now):
                raise self._overtaken()
        except KeyboardInterrupt:
            terminal.say("SageMaker goes on with what was sent. Deploy again to finish and try it.")
            raise
        except _FAILURES as failure:
            message = self._explain(failure, watch, began)
            try:
                message += self._undo(waits=self._has_sent and not isinstance(failure, FailedStart))
            except _FAILURES as error:
                message += f" The update was not undone: {error}"
            if message == str(failure):
                raise
            raise DeployError(message) from failure
        self._record(now)
        self._delete_unused(retired)
        return tried

    def _try_new_version(self) -> trial.Tried:
        """Raise a DeployError unless the new version answers. The previous one is still kept."""
        if not (now := self._read()):
            raise DeployError(f"{self._name} was deleted meanwhile.")
        client = invoke.Client(self._spec, now.config)
        adapters = {name: invoke.Client(self._spec, {}, name).send for name in now.adapters}
        spec, replays = self._spec, self._replays
        return trial.run(
            client.send, spec.variables, adapters, replays=replays, model_data=spec.model_data
        )

    def _check(self) -> None:
        for request in self._components:
            components.require_free(self._sagemaker, request)
        before, config = self._before, self._config
        if not (before and config and hosting.changes_type(before.config, config)):
            return
        if not resources.has_components(config):
            scaling.require_only_ours(self._spec)
        elif not hosting.shares_type(before.config, config):
            raise DeployError(
                f"The components of {self._name} cannot move to another instance type. Choose "
                "another name, or delete it first."
            )

    def _send(self, watch: Callable[[], None]) -> None:
        sagemaker, spec, left, before = self._sagemaker, self._spec, self._left, self._before
        self._create("Model", self._plan.requests.get("CreateModel"))
        self._create("EndpointConfig", self._config)
        pending = versions.as_tags(PENDING, self._old) if self._keeps_versions else []
        if not before:
            request = self._plan.requests["CreateEndpoint"]
            hosting.create(spec, request | {"Tags": request["Tags"] + pending}, left, watch)
        else:
            left.append(hosting.billed(self._name))
            now = self._read()
            if (
                not now
                or self._state(now) != self._state(before)
                or self._is_busy(now, copies=False)
            ):
                raise DeployError(
                    f"Another deployment of {self._name} has changed it meanwhile, so this one was "
                    "not sent."
                )
            if pending:
                sagemaker.add_tags(ResourceArn=before.endpoint["EndpointArn"], Tags=pending)
            self._has_sent = True
            if self._config:
                self._has_touched_scaling = hosting.changes_type(before.config, self._config)
                hosting.update(spec, self._config, before, watch)
        for name in self._plan.removed_adapters:
            components.delete(sagemaker, name)
        for request in self._components:
            if (name := request["InferenceComponentName"]) != self._name:
                if self._place_of(self._name) != self._new.model:
                    raise self._overtaken()
                self._overwritten[name] = self._place_of(name)
            self._put_component(request, watch, spec.instances)
        endpoint = wait(sagemaker, self._name)
        if limits := deploy_options.limits(spec):
            left.append(f"autoscaling from {limits[0]} to {limits[1]} instances")
            self._has_touched_scaling = True
            scaling.apply(spec, endpoint)
        elif self._scale:
            scaling.apply(versions.with_scale(spec, self._scale), endpoint)

    def _create(self, kind: str, request: dict[str, Any] | None) -> None:
        if not request:
            return
        name, verb = request[f"{kind}Name"], _KINDS[kind].replace(" ", "_")
        describe = getattr(self._sagemaker, f"describe_{verb}")
        resources.send(
            getattr(self._sagemaker, f"create_{verb}"),
            request,
            lambda: resources.if_found(describe, **{f"{kind}Name": name}),
            f"{_KINDS[kind]} {name}",
            self._left,
        )

    def _put_component(
        self, request: dict[str, Any], watch: Callable[[], None], copies: int | None = None
    ) -> None:
        left: list[str] = []
        try:
            if reason := components.put(self._sagemaker, request, left, watch, copies):
                name = request["InferenceComponentName"]
                raise RolloutFailed(f"The component {name} failed: {reason}")
        finally:
            self._left += [what for what in left if what not in self._left]

    def _explain(self, failure: Exception, watch: Callable[[], None], began: float) -> str:
        """Print the end of the log of a failed start, and return the message for the failure."""
        if isinstance(failure, RolloutFailed) and hosting.lacks_capacity(str(failure)):
            types = " or ".join(self._spec.instance_types)
            return (
                f"{failure} AWS has no {types} free in this region now. "
                "Try later, another --region, or several types, as in --instance-type a,b."
            )
        if isinstance(failure, RolloutFailed | FailedStart):
            logs.say_last(self._spec, began)
        if isinstance(failure, RolloutFailed):
            try:  # Look for the cause in the log. SageMaker only says that the health check failed.
                watch()
            except FailedStart as cause:
                return f"{failure} {cause}"
        return str(failure)

    def _undo(self, *, waits: bool) -> str:
        """Put back what this deployment has changed. Returns a sentence for the user, or "".

        It `waits` for an update that is under way and may still succeed.
        """
        before, old, new, outcome = self._before, self._old, self._new, ""
        if before and waits:
            self._settle()
        if before and old.model and (now := self._read()):
            if self._is_busy(now) and not self._has_taken_effect(now):
                terminal.say("The previous version serves on while SageMaker ends the update.")
            elif self._has_taken_effect(now):
                self._go_back()
                outcome = " The endpoint is back at its previous version."
            else:  # Another deployment's model may be live, which must not get these adapters.
                ours = [k for k in self._overwritten if self._place_of(k) == new.adapters[k]]
                self._put_adapters({name: self._overwritten[name] for name in ours})
        if before and self._has_touched_scaling:
            self._restore_scaling(before)
        if not before and resources.describe_endpoint(self._sagemaker, self._name):
            return outcome  # A new endpoint stays as it is, for its log and for another try.
        now = self._read()
        if now and not self._is_busy(now) and before and not versions.untried_since(now):
            versions.forget(self._sagemaker, now.endpoint["EndpointArn"], PENDING)
        if not now or not self._is_busy(now):
            made = {"Model": self._plan.requests.get("CreateModel"), "EndpointConfig": self._config}
            names = {"Model": new.model, "EndpointConfig": new.config}
            self._delete_unused({kind: [names[kind] or ""] for kind in made if made[kind]})
        return outcome

    def _has_taken_effect(self, now: ExistingEndpoint) -> bool:
        """Whether the endpoint has any part of the new version that the old one lacks."""
        live, old, new = versions.live(now, list(self._new.adapters)), self._old, self._new
        if live.model not in (old.model, new.model) or live.config not in (old.config, new.config):
            return False  # Another deployment has replaced both.
        adapters = (live.adapters[k] == v != old.adapters[k] for k, v in new.adapters.items())
        return live.model != old.model or live.config != old.config or any(adapters)

    def _go_back(self) -> None:
        sagemaker, old = self._sagemaker, self._old
        terminal.say("Going back to the previous version.")
        self._settle()
        if not (now := self._read()) or not self._has_taken_effect(now):
            return
        live = versions.live(now, list(old.adapters))
        changed = {k: uri for k, uri in old.adapters.items() if live.adapters[k] != uri}
        # The old model may not be able to load adapters, so the added ones go first.
        self._put_adapters({name: None for name, uri in changed.items() if not uri})
        if now.base and live.model != old.model:
            self._put_component(hosting.with_model(now.base, old), lambda: None)
        self._put_adapters({name: uri for name, uri in changed.items() if uri})
        if live.config != old.config:
            config = sagemaker.describe_endpoint_config(EndpointConfigName=old.config)
            self._has_touched_scaling |= hosting.changes_type(now.config, config)
            hosting.update(self._spec, config, now, lambda: None)

    def _settle(self) -> None:
        wait(self._sagemaker, self._name)
        if self._before and resources.has_components(self._before.config):
            for name in (self._name, *self._old.adapters):
                components.settled(self._sagemaker, name)

    def _put_adapters(self, places: dict[str, str | None]) -> None:
        for name, uri in places.items():
            if uri:
                self._put_component(api_requests.adapter(self._name, name, uri), lambda: None)
            else:
                components.delete(self._sagemaker, name)

    def _restore_scaling(self, before: ExistingEndpoint) -> None:
        if not self._scale:
            if deploy_options.limits(self._spec):
                scaling.remove(self._spec, of_component=resources.has_components(before.config))
            return
        spec = versions.with_scale(self._spec, self._scale)
        with contextlib.suppress(ClientError):  # AWS refuses this while the endpoint is updating.
            scaling.apply(spec, before.endpoint)
            return
        terminal.say("Autoscaling is restored once SageMaker has ended the update.")
        scaling.apply(spec, wait(self._sagemaker, self._name))

    def _record(self, now: ExistingEndpoint) -> None:
        """Write the tags of a deployment that has succeeded."""
        sagemaker, arn = self._sagemaker, now.endpoint["EndpointArn"]
        if not self._keeps_versions:
            return
        for name, version in self._plan.s3_versions.items():
            tag = {"Key": versions.S3_VERSION, "Value": version}
            sagemaker.add_tags(ResourceArn=now.adapters[name]["InferenceComponentArn"], Tags=[tag])
        if self._old.model and (self._plan.is_new_version or self._untried):
            sagemaker.add_tags(ResourceArn=arn, Tags=versions.as_tags(PREVIOUS, self._old))
        hosting.set_tags(sagemaker, now, self._spec.tags)
        versions.forget(sagemaker, arn, PENDING)

    def _versions_so_far(self) -> dict[str, list[str]]:
        """List the models and configs up to those in use now, which a success makes outdated.

        A newer one may belong to an overlapping deployment.
        """
        if not (before := self._plan.before):
            return {}
        found = {}
        in_use = before.model.get("ModelName"), before.endpoint["EndpointConfigName"]
        for kind, live in zip(_KINDS, in_use, strict=True):
            own = resources.own_versions(self._sagemaker, self._name, kind)
            found[kind] = own[: own.index(live) + 1] if live in own else []
        return found

    def _delete_unused(self, candidates: dict[str, list[str]]) -> None:
        used: dict[str, set[str | None]] = {kind: set() for kind in _KINDS}
        if now := self._read() if any(candidates.values()) else None:
            keys = (PENDING, PREVIOUS) if self._keeps_versions else ()
            kept = list(filter(None, (versions.recorded(now.tags, key) for key in keys)))
            coming = now.endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
            used["Model"] = {now.model.get("ModelName"), *(one.model for one in kept)}
            used["EndpointConfig"] = {now.endpoint.get("EndpointConfigName"), coming}
            used["EndpointConfig"] |= {one.config for one in kept}
        for kind, names in candidates.items():
            for name in (name for name in names if name not in used[kind]):
                resources.delete_version(self._sagemaker, kind, name)
                self._left[:] = [what for what in self._left if what != f"{_KINDS[kind]} {name}"]

    def _read(self) -> ExistingEndpoint | None:
        if not (endpoint := resources.describe_endpoint(self._sagemaker, self._name)):
            return None
        config = resources.config_of(self._sagemaker, endpoint)
        return existing.read(self._sagemaker, endpoint, config)

    def _place_of(self, component: str) -> str | None:
        return components.artifact(components.settled(self._sagemaker, component))

    def _overtaken(self) -> DeployError:
        return DeployError(f"Another deployment of {self._name} has replaced this version.")

    def _has_new_model_and_config(self, now: ExistingEndpoint) -> bool:
        return self._state(now) == (self._new.model, self._new.config)

    @staticmethod
    def _state(endpoint: ExistingEndpoint) -> tuple[str | None, str]:
        return endpoint.model.get("ModelName"), endpoint.endpoint["EndpointConfigName"]

    @staticmethod
    def _is_busy(now: ExistingEndpoint, *, copies: bool = True) -> bool:
        """Whether a change is under way. Autoscaling also changes a component's `copies`."""
        return resources.is_in_progress(now.endpoint) or (
            copies and resources.is_in_progress(now.base)
        )
